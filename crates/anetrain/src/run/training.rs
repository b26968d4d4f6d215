//! The training loop.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anetrain_data::Split;
use anetrain_events::{self as events, End, Event, Notice, Outcome, Start, Writer};
use anetrain_power::{KeepAwake, Meter};

use super::folder::Folder;
use super::job::Job;
use super::sample::SampleMaker;
use super::step;
use crate::checkpoint::{Header, Progress};
use crate::int8::Qat;
use crate::objective::{self, Measured, Work};
use crate::options::Settings;
use crate::session::check_finite;
use crate::store::layout::BEST;
use crate::store::record::Record;
use crate::store::scores::Scores;
use crate::{Error, ErrorKind, Objective, Ranks, Result, Session};

/// The time between saves when no number of steps is given.
const SAVE_INTERVAL: Duration = Duration::from_secs(300);

/// Where rank 0 puts what the run makes.
pub(crate) struct Output<'a> {
    folder: Folder,
    log: Writer,
    observer: &'a mut dyn FnMut(&Event),
}

impl<'a> Output<'a> {
    /// Records the run, and takes its events back to the step that was `saved`.
    pub fn open(
        folder: Folder,
        record: &Record,
        saved: Option<u64>,
        observer: &'a mut dyn FnMut(&Event),
    ) -> Result<Self> {
        folder.write_record(record)?;
        folder.rewind_events(saved)?;
        let log = folder.open_events()?;
        Ok(Self { folder, log, observer })
    }

    fn emit(&mut self, event: Event) -> Result<()> {
        let written = self.log.write(&event);
        (self.observer)(&event);
        written.map_err(|cause| Error::writing(&self.folder.join(events::FILE_NAME), cause))
    }
}

/// A run that is ready for its next step.
pub(crate) struct Run<'a> {
    pub job: &'a Job<'a>,
    pub session: Session,
    pub split: Split,
    pub ranks: &'a mut Ranks,
    pub output: Option<Output<'a>>,
    pub progress: Progress,
    /// The step of the checkpoint on disk.
    pub saved: Option<u64>,
    pub qat: Option<Qat>,
    /// Those of the reference or the teacher, if the objective has one.
    pub scores: Option<Scores>,
    pub sample_maker: Option<SampleMaker>,
    pub meter: Meter,
    /// The first event. Its placement is kept up to date, so that a step can report a change.
    pub start: Start,
    /// Notices that are not yet sent as events.
    pub notices: Vec<String>,
}

impl Run<'_> {
    /// Takes the remaining steps. The last event is the result, whatever it is.
    pub fn train(&mut self) -> Result<End> {
        let started = Instant::now();
        let _awake = KeepAwake::start();
        let mut result = self.steps();
        if let Err(error) = &result
            && error.kind() == ErrorKind::Stalled
        {
            self.save_after_stall();
        }
        if let Some(step) = self.saved {
            let kept = format!(". The checkpoint of step {step} is kept for --resume");
            result = result.map_err(|error| error.reworded(|cause| cause + &kept));
        }
        let mut end = self.progress.end(&self.session.settings);
        end.seconds = started.elapsed().as_secs_f64();
        if let Some(output) = self.output.as_ref().filter(|_| self.saved.is_some()) {
            output.folder.name_weights(&mut end, &self.session.settings);
        }
        match &result {
            Ok(outcome) => end.outcome = *outcome,
            Err(error) => (end.outcome, end.error) = (Outcome::Failed, Some(error.to_string())),
        }
        // A device may have explained itself on the way to its error.
        let told = self.tell_notices().and(self.emit(Event::End(end.clone())));
        result.and(told).map(|()| end)
    }

    fn steps(&mut self) -> Result<Outcome> {
        let first = if self.saved.is_some() { Event::Resume } else { Event::Start };
        self.emit(first(self.start.clone()))?;
        self.tell_notices()?;
        if self.saved.is_none() {
            self.evaluate()?;
        }
        let mut last_save = Instant::now();
        let Settings { steps, eval_every, save_every, .. } = self.session.settings;
        while self.progress.step < steps {
            if self.should_stop()? {
                return self.save().map(|()| Outcome::Interrupted);
            }
            let step = self.progress.step + 1;
            self.step(step).map_err(|error| error.at(format!("step {step}")))?;

            // The evaluation comes first, so that a checkpoint leaves nothing of its step undone.
            let is_due = |every: u64| step == steps || step.is_multiple_of(every);
            let saves = match save_every {
                Some(every) => is_due(every),
                None => step == steps || last_save.elapsed() >= SAVE_INTERVAL,
            };
            if is_due(eval_every) {
                self.evaluate().map_err(|error| error.at(format!("after step {step}")))?;
            }
            if self.session.settings.is_out_of_patience(self.progress.evaluations_since_best) {
                return self.save().map(|()| Outcome::Finished);
            }
            if saves {
                self.save()?;
                last_save = Instant::now();
            }
        }
        Ok(Outcome::Finished)
    }

    /// The trained weights and the optimizer's state are on the host, so no finished step is lost.
    fn save_after_stall(&mut self) {
        self.notices.push("The Neural Engine has stalled, so the run saves and stops.".into());
        if self.progress.step > 0
            && let Err(error) = self.tell_notices().and_then(|()| self.save())
        {
            self.notices.push(format!("The save failed: {error}"));
        }
    }

    /// Whether any rank has been asked to stop. The others' notices reach rank 0 here too.
    fn should_stop(&mut self) -> Result<bool> {
        let mut votes = [self.job.options.stop.load(Ordering::Relaxed), !self.notices.is_empty()]
            .map(f64::from);
        self.ranks.sum(&mut votes)?;
        if votes[1] > 0.0 {
            let all = self.ranks.gather(&std::mem::take(&mut self.notices).join(" "))?;
            for (rank, text) in all.iter().enumerate().filter(|(_, text)| !text.is_empty()) {
                self.emit(Event::Notice(Notice::new(format!("Rank {rank}: {text}"))))?;
            }
        }
        Ok(votes[0] > 0.0)
    }

    fn step(&mut self, number: u64) -> Result<()> {
        let Settings { accum, batch, steps, objective, .. } = self.session.settings;
        let (rows, session) = (&self.split.train, &mut self.session);
        let mut step = if objective == Objective::Sft {
            let micro_batch = |index| Ok(rows.micro_batch(number - 1, accum, index, batch)?);
            step::take(session, &micro_batch, self.ranks)?
        } else {
            let work = Work::of_step(rows, &session.settings, number - 1, self.ranks);
            step::take_with_objective(session, &work, self.scores.as_ref(), self.ranks)?
        };
        (self.progress.step, self.progress.loss) = (number, Some(step.loss));
        // The meter sees this machine, and the tokens are those of all ranks.
        let own_tokens = step.tokens as f64 / self.ranks.size() as f64;
        step.power = self.meter.recent(own_tokens * 1e3 / step.ms);
        let placement = self.session.placement();
        if placement != self.start.placement {
            self.start.placement = placement.clone();
            step.placement = Some(placement);
        }
        if let Some(qat) = self.qat.as_mut().filter(|_| Qat::refresh_is_due(number, steps)) {
            qat.refresh(&self.session.program, &mut *self.session.executable, self.ranks)?;
        }
        self.tell_notices()?;
        self.emit(Event::Step(step))
    }

    fn evaluate(&mut self) -> Result<()> {
        let Some(rows) = &self.split.valid else { return Ok(()) };
        let Settings { batch, eval_batches, .. } = self.session.settings;
        let work = Work::held_out(rows, batch, eval_batches, self.ranks);
        let Measured { loss, tokens, metrics } =
            objective::measure(&work, &mut self.session, self.scores.as_ref(), self.ranks)?;
        let progress = &mut self.progress;
        check_finite("held-out loss", loss, progress.step)?;
        let mut evaluation = events::Evaluation::default();
        (evaluation.step, evaluation.loss, evaluation.tokens) = (progress.step, loss, tokens);
        evaluation.metrics = metrics;
        evaluation.best = progress.best_val_loss.is_none_or(|best| loss < best);
        progress.val_loss = Some(loss);
        progress.evaluations_since_best += 1;
        if evaluation.best {
            (progress.best_val_loss, progress.best_step) = (Some(loss), Some(progress.step));
            progress.evaluations_since_best = 0;
            if let Some(output) = &self.output {
                let Session { model, program, .. } = &self.session;
                model.save(&output.folder.join(BEST), program, &self.session.weights())?;
            }
        }
        self.emit(Event::Evaluation(evaluation))?;
        self.sample()?;
        self.tell_notices()
    }

    /// A sample is an extra, so one that fails ends the samples and not the run.
    fn sample(&mut self) -> Result<()> {
        if self.progress.step == 0 && self.session.model.is_random() {
            return Ok(());
        }
        let (Some(sample_maker), Some(output)) = (&self.sample_maker, &mut self.output) else {
            return Ok(());
        };
        match sample_maker.sample(&mut self.session) {
            Ok(sample) => output.emit(Event::Sample(sample)),
            Err(error) => {
                self.notices.push(format!("There will be no samples: {error}"));
                self.sample_maker = None;
                Ok(())
            }
        }
    }

    /// The weights come before the checkpoint, so that a run which says it is finished has them.
    fn save(&mut self) -> Result<()> {
        let step = self.progress.step;
        let Some(output) = self.output.as_mut().filter(|_| self.saved != Some(step)) else {
            return Ok(());
        };
        let Session { settings, model, program, .. } = &self.session;
        let path = output.folder.latest(settings);
        model.save(&path, program, &self.session.weights())?;
        if let Some(qat) = &self.qat {
            self.progress.int8_scales = qat.scales.0.clone();
        }
        let (device, threads) = (&self.start.device, self.job.threads);
        let header = Header::new(self.progress.clone(), &self.session, device, threads);
        output.folder.write_checkpoint(header, &self.session)?;
        self.saved = Some(step);
        let mut checkpoint = events::Checkpoint::default();
        (checkpoint.step, checkpoint.path) = (step, path.display().to_string());
        output.emit(Event::Checkpoint(checkpoint))
    }

    fn tell_notices(&mut self) -> Result<()> {
        self.notices.extend(self.session.take_notices());
        if self.output.is_none() {
            return Ok(());
        }
        let notices = std::mem::take(&mut self.notices);
        notices.into_iter().try_for_each(|message| self.emit(Event::Notice(Notice::new(message))))
    }

    fn emit(&mut self, event: Event) -> Result<()> {
        self.output.as_mut().map_or(Ok(()), |output| output.emit(event))
    }
}
