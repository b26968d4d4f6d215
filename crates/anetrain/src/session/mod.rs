//! A model on a device, which its caller trains step by step.

mod sample;
mod trace;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::time::{Duration, Instant};

use anetrain_events::{self as events, Step};
use anetrain_formats::{Float, StoredModel, Trained, export};
use anetrain_ir::{
    self as ir, Activity, Batch, Dropout, Executable, GradientSum, Program, Update, cross_entropy,
};
use anetrain_text::Tokenizer;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::options::Settings;
use crate::{Device, Error, Model, Objective, Ranks, Result, TrainOptions, memory};
pub(crate) use trace::Trace;

impl Model {
    /// Loads the model on `device`, for a training loop or a loss of your own.
    ///
    /// `options` give the shape of a batch, the optimizer, LoRA and the use of memory. With no
    /// `steps` the learning rate stays at its peak. `accum` and the options for data, saving and
    /// evaluating have no effect, as the caller does those.
    ///
    /// ```
    /// use anetrain::{Device, DeviceKind, Model, TrainOptions};
    ///
    /// let model = Model::load("tiny")?;
    /// let mut options = TrainOptions::default();
    /// (options.batch, options.seq) = (Some(1), Some(16));
    /// let mut session = model.session(&Device::new(DeviceKind::CPU)?, &options)?;
    ///
    /// let batch = session.batch(&[(&model.encode("1 + 1 = 2")?, 8)])?;
    /// let before: f64 = session.forward(&batch)?.iter().sum();
    /// session.backward(&[1.0; 16])?;
    /// session.step()?;
    /// assert!(session.score(&batch)?.iter().sum::<f64>() > before);
    /// # Ok::<(), anetrain::Error>(())
    /// ```
    pub fn session(&self, device: &Device, options: &TrainOptions) -> Result<Session> {
        if options.resume || options.epochs.is_some() {
            let rule = "a session has no run and no data; leave `resume` and `epochs` out";
            return Err(Error::options(rule));
        }
        if options.qat.is_some() && self.stored.scales.is_none() {
            return Err(Error::options(
                "a session has no data to calibrate int8 scales on; start from a run that had --qat",
            ));
        }
        let mut session = Session::with_options(self, device, options)?;
        session.trace =
            options.trace.as_deref().map(|path| Trace::create(path, device)).transpose()?;
        Ok(session)
    }
}

/// A model's weights, gradients and optimizer state on a device, from [`Model::session`]. It
/// borrows nothing, and can move to another thread.
pub struct Session {
    pub(crate) settings: Settings,
    /// As it trains: whole, or under its adapter.
    pub(crate) model: StoredModel,
    pub(crate) program: Program,
    pub(crate) executable: Box<dyn Executable>,
    /// The steps taken.
    pub(crate) steps: u64,
    pub(crate) trace: Option<Trace>,
    /// For samples, with the memory that training leaves free for them.
    pub(crate) tokenizer: Option<Tokenizer>,
    pub(crate) spare_bytes: u64,
    pending: Pending,
    activity: Vec<Activity>,
}

/// What is known of the step that is under way.
#[derive(Default)]
struct Pending {
    /// When its first pass began, if one has.
    started: Option<Instant>,
    /// The index in the step of the next pass's batch, which decides its dropout masks.
    micro_batch: usize,
    /// Of the last forward pass, until a backward pass adds it to `totals`.
    forwarded: Totals,
    /// Of all the batches whose gradients the step has.
    totals: Totals,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    loss: f64,
    trained_tokens: f64,
    input_tokens: f64,
}

impl Totals {
    fn of(batch: &Batch, loss: f64) -> Self {
        let inputs = (0..batch.tokens.len()).filter(|&token| !batch.is_padding(token)).count();
        Self { loss, trained_tokens: batch.trained_tokens() as f64, input_tokens: inputs as f64 }
    }

    fn add(&mut self, other: Self) {
        self.loss += other.loss;
        self.trained_tokens += other.trained_tokens;
        self.input_tokens += other.input_tokens;
    }
}

impl Session {
    /// `executable` has loaded `program`, which is that of `model`.
    pub(crate) fn new(
        settings: Settings,
        model: StoredModel,
        program: Program,
        executable: Box<dyn Executable>,
    ) -> Self {
        let (pending, activity) = (Pending::default(), Vec::new());
        Self {
            settings,
            model,
            program,
            executable,
            steps: 0,
            trace: None,
            tokenizer: None,
            spare_bytes: 0,
            pending,
            activity,
        }
    }

    /// Loads a model with no data to fit the settings to. Any int8 scales may be stand-ins.
    pub(crate) fn with_options(
        model: &Model,
        device: &Device,
        options: &TrainOptions,
    ) -> Result<Self> {
        let mut settings = Settings::new(options, &model.stored, None, 1)?;
        if settings.objective != Objective::Sft {
            return Err(Error::options(
                "only a run on data has an objective; leave out --objective",
            ));
        }
        match options.steps {
            Some(_) => settings.fit_warmup(options),
            None => settings.steps = u64::MAX,
        }
        let spare_bytes = memory::check_training(
            &*device.inner,
            &model.stored,
            &settings,
            1,
            options.memory_limit,
        )?;
        let tokenizer = model.tokenizer.clone();
        let model = settings.trainee(&model.stored)?;
        let program = model.program()?;
        let executable =
            device.inner.load(&program, &settings.workload(), &model.weights(&program))?;
        Ok(Self { tokenizer, spare_bytes, ..Self::new(settings, model, program, executable) })
    }

    /// The rows of every batch, and the tokens in each row.
    pub fn shape(&self) -> (usize, usize) {
        (self.settings.batch, self.settings.row_tokens())
    }

    /// A padded batch with a row for each example. An example is its token ids, and how many of the
    /// first are a prompt. Each of the others is the target of the token before it.
    pub fn batch(&self, examples: &[(&[u32], usize)]) -> Result<Batch> {
        let (rows, seq) = self.shape();
        let most = seq + 1;
        if examples.len() > rows || examples.iter().any(|(ids, _)| ids.len() > most) {
            let limit = format!("a batch takes {rows} examples of up to {most} tokens");
            return Err(Error::data(format!("{limit}; raise `batch` or `seq`")));
        }
        let mut batch = Batch::padding(rows * seq);
        for (row, &(ids, prompt)) in examples.iter().enumerate() {
            for (position, pair) in ids.windows(2).enumerate() {
                let token = row * seq + position;
                batch.tokens[token] = pair[0];
                batch.targets[token] =
                    if position + 1 < prompt { Batch::UNTRAINED } else { pair[1] };
                batch.positions[token] = position as u32;
            }
        }
        Ok(batch)
    }

    /// For each token of the batch, the log-probability of its target, or 0 if it has none.
    pub fn score(&mut self, batch: &Batch) -> Result<&[f64]> {
        Ok(self.executable.score(batch)?)
    }

    /// The same, keeping what [`Session::backward`] needs until the next score or step.
    pub fn forward(&mut self, batch: &Batch) -> Result<&[f64]> {
        self.forward_choices(batch, &batch.targets)
    }

    /// The same for several ids at each token. See [`Executable::score_choices`].
    pub(crate) fn forward_choices(&mut self, batch: &Batch, choices: &[u32]) -> Result<&[f64]> {
        self.begin_pass();
        let log_probabilities = self.executable.forward_choices(batch, choices)?;
        self.pending.forwarded = Totals::of(batch, cross_entropy(log_probabilities));
        Ok(log_probabilities)
    }

    /// Adds the gradient of `-Σ weight · log-probability`, with a weight for each token of the last
    /// forward pass. For any loss, a token's weight is minus the loss's slope in its log-probability.
    /// If the device fails midway, here or in `accumulate`, all of the step's gradients are dropped.
    pub fn backward(&mut self, weights: &[f32]) -> Result<()> {
        self.backward_and_sum(weights, None)
    }

    pub(crate) fn backward_and_sum(
        &mut self,
        weights: &[f32],
        sum: Option<&mut dyn GradientSum>,
    ) -> Result<()> {
        self.executable.backward(weights, sum).map_err(|error| self.fail_pass(error))?;
        self.pending.totals.add(self.pending.forwarded);
        Ok(())
    }

    /// Both passes with one weight for all tokens, which is faster than making them apart. Returns
    /// the sum of the tokens' cross-entropies.
    pub fn accumulate(&mut self, batch: &Batch, weight: f32) -> Result<f64> {
        self.accumulate_and_sum(batch, weight, None)
    }

    pub(crate) fn accumulate_and_sum(
        &mut self,
        batch: &Batch,
        weight: f32,
        sum: Option<&mut dyn GradientSum>,
    ) -> Result<f64> {
        self.begin_pass();
        let loss = self.executable.accumulate(batch, weight, sum);
        let loss = loss.map_err(|error| self.fail_pass(error))?;
        self.pending.totals.add(Totals::of(batch, loss));
        Ok(loss)
    }

    /// Clips the gradients that have been added since the last step, updates the weights, and clears
    /// the gradients. The result's loss is the mean cross-entropy of their tokens. If that or the
    /// gradient is not finite, it fails and drops the gradients, and the weights stay as they are.
    pub fn step(&mut self) -> Result<Step> {
        self.step_on(&mut Ranks::alone()).or_else(|error| self.drop_gradients().and(Err(error)))
    }

    /// A pass that fails midway has added to some gradients and not to others.
    fn fail_pass(&mut self, error: ir::Error) -> Error {
        let was_refused = matches!(error, ir::Error::Input(_));
        let dropped = if was_refused { Ok(()) } else { self.drop_gradients() };
        dropped.err().unwrap_or_else(|| error.into())
    }

    fn drop_gradients(&mut self) -> Result<()> {
        self.pending = Pending::default();
        for (id, param) in self.program.each_param().filter(|(_, param)| param.trainable) {
            self.executable.write(ir::Slot::Gradient(id), &vec![0.0; param.elements()])?;
        }
        Ok(())
    }

    pub(crate) fn step_on(&mut self, ranks: &mut Ranks) -> Result<Step> {
        let Pending { started, totals: mine, .. } = self.pending;
        let mut totals = [mine.loss, mine.trained_tokens, mine.input_tokens];
        ranks.sum(&mut totals)?;
        let [loss, tokens, input_tokens] = totals;
        let Some(started) = started.filter(|_| tokens > 0.0) else {
            return Err(Error::data("a step needs a backward pass over at least one target"));
        };
        let mut step = Step::default();
        step.step = self.steps + 1;
        step.loss = loss / tokens;
        step.grad_norm = match ranks.gradient_sum() {
            Some(sum) => sum.norm(),
            None => self.executable.gradient_norm()?,
        };
        check_finite("loss", step.loss, self.steps)?;
        check_finite("gradient norm", step.grad_norm, self.steps)?;

        let Settings { clip, weight_decay, .. } = self.settings;
        step.lr = self.settings.learning_rate(step.step);
        // The constant is that of PyTorch's `clip_grad_norm_`.
        let clipped = (clip / (step.grad_norm + 1e-6)).min(1.0);
        self.executable.update(&Update {
            step: step.step,
            learning_rate: step.lr as f32,
            weight_decay: weight_decay as f32,
            gradient_scale: if clip > 0.0 { clipped as f32 } else { 1.0 },
        })?;
        self.steps = step.step;
        self.pending = Pending::default();

        step.ms = started.elapsed().as_secs_f64() * 1e3;
        step.tokens = tokens as u64;
        step.input_tokens = Some(input_tokens as u64);
        step.loss_scale = self.executable.loss_scale();
        step.self_check_error = self.executable.take_checked_error();
        let peak = memory::peak_use();
        (step.memory_bytes, step.neural_memory_bytes) = (peak.process, peak.neural_engine);
        self.executable.take_activity(&mut self.activity);
        step.phase_ms = phases(&self.activity);
        if let Some(trace) = &mut self.trace {
            trace.record(step.step, started, &self.activity)?;
        }
        Ok(step)
    }

    /// Makes the next pass that of the step's micro-batch with this index among those of all ranks.
    pub(crate) fn at_micro_batch(&mut self, index: usize) -> &mut Self {
        self.pending.micro_batch = index;
        self
    }

    fn begin_pass(&mut self) {
        self.begin_step();
        self.executable.set_dropout(Dropout {
            rate: self.settings.lora_dropout as f32,
            key: xxh3_64_with_seed(&self.steps.to_le_bytes(), self.settings.seed),
            first_token: self.pending.micro_batch as u64 * self.settings.workload().tokens() as u64,
        });
        self.pending.micro_batch += 1;
    }

    pub(crate) fn begin_step(&mut self) {
        if self.pending.started.is_none() {
            // Drops the spans of an evaluation or a load.
            self.executable.take_activity(&mut self.activity);
            self.pending.started = Some(Instant::now());
        }
    }

    /// Writes the present weights to a folder that [`Model::load`] opens: the adapter under LoRA,
    /// and else the whole model. If `out` exists, it must be empty or an earlier save or export.
    pub fn save(&self, out: impl AsRef<Path>) -> Result<()> {
        Ok(export::folder(&self.model, out.as_ref(), &self.program, &self.weights(), Float::F32)?)
    }

    /// What the device has to tell the user, such as a fallback. Each notice is returned once.
    pub fn take_notices(&mut self) -> Vec<String> {
        self.executable.take_notices()
    }

    /// Where each part of the work runs at present.
    pub fn placement(&self) -> Vec<events::Placement> {
        self.executable.placement().into_iter().map(placement_event).collect()
    }

    pub(crate) fn weights(&self) -> Trained<'_> {
        Trained(&*self.executable)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("steps", &self.steps).finish_non_exhaustive()
    }
}

pub(crate) fn placement_event(part: ir::Placement) -> events::Placement {
    let mut event = events::Placement::default();
    (event.name, event.unit) = (part.name, part.unit.into());
    (event.calls, event.flops) = (part.calls, part.flops);
    event
}

/// `steps` is how many the weights have taken.
pub(crate) fn check_finite(what: &str, value: f64, steps: u64) -> Result<()> {
    let remedy = match steps {
        _ if value.is_finite() => return Ok(()),
        0 => "the model overflows on this data, so check its weights",
        _ => "training has diverged, so use a lower --lr",
    };
    Err(Error::numeric(format!("the {what} is not finite ({value}): {remedy}")))
}

/// Milliseconds by phase on the calling thread, to the microsecond.
fn phases(activity: &[Activity]) -> BTreeMap<String, f64> {
    let mut totals = BTreeMap::<_, Duration>::new();
    for span in activity.iter().filter(|span| span.lane == 0) {
        *totals.entry(span.phase).or_default() += span.duration;
    }
    totals.into_iter().map(|(phase, time)| (phase.into(), time.as_micros() as f64 / 1e3)).collect()
}
