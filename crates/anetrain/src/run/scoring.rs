//! Scores a run's data once, with the model at the start or with a teacher, before the first step.
//!
//! Only the rows that the run's steps and evaluations take are scored. A resume scores any that it lacks.

use std::path::Path;
use std::sync::atomic::Ordering;

use anetrain_events::{Event, Scoring, size};
use anetrain_ir::{Batch, Executable};
use xxhash_rust::xxh3::xxh3_64;

use super::folder::Folder;
use super::inputs::Inputs;
use super::job::{Job, model_changed};
use super::teacher::Teacher;
use crate::objective::{Work, distillation, preferences};
use crate::store::layout::SCORES;
use crate::store::record::Record;
use crate::store::scores::{Additions, Scores};
use crate::{Error, Ranks, Result};

/// The scores, or `None` if the run was asked to stop before it had them all.
type Scored = Result<Option<Scores>>;

pub(crate) struct Scorer<'a> {
    job: &'a Job<'a>,
    inputs: &'a Inputs,
    /// Rank 0 has it.
    folder: Option<&'a Folder>,
    record: &'a mut Record,
    ranks: &'a mut Ranks,
    observer: &'a mut dyn FnMut(&Event),
}

impl<'a> Scorer<'a> {
    pub fn new(
        job: &'a Job<'a>,
        inputs: &'a Inputs,
        folder: Option<&'a Folder>,
        record: &'a mut Record,
        ranks: &'a mut Ranks,
        observer: &'a mut dyn FnMut(&Event),
    ) -> Self {
        Self { job, inputs, folder, record, ranks, observer }
    }

    /// `model` has the weights of the start, with this `hash`, and has run nothing yet.
    pub fn with_reference(
        mut self,
        model: &mut dyn Executable,
        hash: &str,
        has_checkpoint: bool,
    ) -> Scored {
        let kept = self.kept()?;
        if has_checkpoint && self.is_complete(kept.as_ref()) {
            return Ok(kept);
        }
        if self.record.identity.scorer.as_ref().is_some_and(|then| then != hash) {
            return Err(model_changed(self.job, "weights"));
        }
        let scores = kept.map_or_else(|| self.begin(hash), Ok)?;
        // A device in fp16 rounds by what it last saw. Each step's rows are scored from the state that the
        // first step starts in, so that neither depends on where an earlier scoring stopped.
        model.forward(&self.first_batch()?)?;
        let state = model.save_state();
        self.fill(scores, "reference", &self.inputs.notices, |work| {
            let additions = preferences::score_reference(work, model)?;
            model.restore_state(&state)?;
            Ok(additions)
        })
    }

    /// `opened` is the teacher if the run is new, or if the user has named one again. Otherwise it is
    /// needed only for rows that are missing. It is unloaded by the time this returns.
    pub fn with_teacher(mut self, opened: Option<Teacher>, notices: &mut Vec<String>) -> Scored {
        let kept = self.kept()?;
        // Ranks may differ in whether they name it, and must all take the same way.
        let mut named = [f64::from(opened.is_some())];
        self.ranks.sum(&mut named)?;
        if self.is_complete(kept.as_ref()) && named == [0.0] {
            return Ok(kept);
        }
        let name = self.record.origin.teacher.clone().unwrap_or_default();
        let open = || Teacher::open(Path::new(&name), self.inputs, self.job);
        let teacher = opened.map_or_else(open, Ok)?;
        let (mut model, hash) = teacher.load(self.job.device)?;
        if self.record.identity.scorer.as_ref().is_some_and(|then| *then != hash) {
            return Err(Error::run(format!(
                "the teacher has changed since the run started: {name} differs in its weights; resume \
                 with the --teacher that the run started with"
            )));
        }
        let is_new = kept.is_none();
        let scores = kept.map_or_else(|| self.begin(&hash), Ok)?;
        notices.extend(self.size_notice(teacher.wanted.count).filter(|_| is_new));
        notices.extend_from_slice(&teacher.notices);
        // As for the reference, a row's rounding must not depend on where an earlier scoring stopped.
        model.score(&self.first_batch()?)?;
        let state = model.save_state();
        let scored = self.fill(scores, "teacher", notices, |work| {
            model.restore_state(&state)?;
            distillation::score_teacher(work, &mut *model, teacher.wanted)
        });
        notices.extend(model.take_notices());
        scored
    }

    fn first_batch(&self) -> Result<Batch> {
        let Inputs { split, settings, .. } = self.inputs;
        Ok(split.train.micro_batch(0, settings.accum, 0, settings.batch)?)
    }

    /// A warning of a file that could fill a disk.
    fn size_notice(&self, top_k: usize) -> Option<String> {
        let Inputs { split, settings, .. } = self.inputs;
        let steps = split.train.steps_per_epoch(settings.accum * settings.batch);
        let tokens = split.train.trained_tokens() / steps * settings.steps.min(steps);
        let bytes = distillation::kept_bytes(tokens, top_k);
        let path = self.folder.filter(|_| bytes >= 1 << 30)?.join(SCORES);
        Some(format!(
            "{} will take about {}; a lower --teacher-top-k takes less.",
            path.display(),
            size(bytes)
        ))
    }

    /// The scores so far, if any scoring has begun.
    fn kept(&mut self) -> Result<Option<Scores>> {
        let has_begun = self.record.identity.scorer.is_some();
        has_begun.then(|| self.open()).transpose()
    }

    /// Records the run first, so that it can be resumed from here on.
    fn begin(&mut self, hash: &str) -> Result<Scores> {
        self.ranks.agree(&[("the weights that score the data".into(), hash.into())])?;
        self.record.identity.scorer = Some(hash.into());
        if let Some(folder) = self.folder {
            folder.write_record(self.record)?;
            // So that `watch` finds a run here.
            folder.open_events()?;
        }
        self.open()
    }

    fn open(&mut self) -> Result<Scores> {
        let Record { settings, identity, .. } = &*self.record;
        let facts = (&identity.scorer, &identity.data, settings.objective, settings.teacher_top_k);
        let layout = (
            settings.seq,
            settings.seed,
            settings.shuffle,
            settings.val_fraction,
            settings.hold_out,
        );
        let identity = xxh3_64(serde_json::json!([facts, layout]).to_string().as_bytes());
        Scores::open(self.folder.map(|folder| folder.join(SCORES)).as_deref(), identity, self.ranks)
    }

    /// How many pieces of work there are: the steps of one epoch at most, and then an evaluation.
    fn pieces(&self) -> u64 {
        let Inputs { split, settings, .. } = self.inputs;
        let epoch = split.train.steps_per_epoch(settings.accum * settings.batch);
        settings.steps.min(epoch) + u64::from(split.valid.is_some())
    }

    /// One of those, or the share of it that `ranks` gives this rank.
    fn piece(&self, index: u64, ranks: &Ranks) -> Work<'a> {
        let Inputs { split, settings, .. } = self.inputs;
        match split.valid.as_ref().filter(|_| index + 1 == self.pieces()) {
            Some(rows) => Work::held_out(rows, settings.batch, settings.eval_batches, ranks),
            None => Work::of_step(&split.train, settings, index, ranks),
        }
    }

    /// How many rows of a piece lack their scores.
    fn missing(&self, scores: Option<&Scores>, index: u64) -> u64 {
        let work = self.piece(index, &Ranks::alone());
        work.each()
            .flatten()
            .filter(|&&row| !scores.is_some_and(|it| it.has(work.key(row))))
            .count() as u64
    }

    fn is_complete(&self, scores: Option<&Scores>) -> bool {
        (0..self.pieces()).all(|index| self.missing(scores, index) == 0)
    }

    fn fill(
        &mut self,
        mut scores: Scores,
        model: &str,
        notices: &[String],
        mut score: impl FnMut(&Work) -> Result<Additions>,
    ) -> Scored {
        let (mut progress, pieces) = (Scoring::default(), 0..self.pieces());
        let lacking = |scores| pieces.clone().map(|index| self.missing(scores, index)).sum::<u64>();
        (progress.model, progress.total) = (model.into(), lacking(None));
        progress.done = progress.total - lacking(Some(&scores));
        let mut has_told = false;
        for index in pieces {
            let missing = self.missing(Some(&scores), index);
            if missing == 0 {
                continue;
            }
            if !std::mem::replace(&mut has_told, true) {
                let mut first = progress.clone();
                first.notices = notices.into();
                self.tell(&first);
            }
            let mut votes = [f64::from(self.job.options.stop.load(Ordering::Relaxed))];
            self.ranks.sum(&mut votes)?;
            if votes[0] > 0.0 {
                return scores.sync().map(|()| None);
            }
            let work = self.piece(index, self.ranks);
            let additions =
                score(&work).map_err(|error| error.at(format!("scoring with the {model}")))?;
            scores.add(additions, self.ranks)?;
            progress.done += missing;
            self.tell(&progress);
        }
        scores.sync().map(|()| Some(scores))
    }

    fn tell(&mut self, progress: &Scoring) {
        if self.folder.is_some() {
            (self.observer)(&Event::Scoring(progress.clone()));
        }
    }
}
