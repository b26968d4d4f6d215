//! A run's settings, with their defaults and their limits.

mod changes;

use anetrain_data::{Dataset, Layout};
use anetrain_formats::Model;
use anetrain_ir::{Program, Workload};
use anetrain_models::{Lora, Scales};
use serde::{Deserialize, Serialize};

use crate::{Error, Optimizer, Quantization, Result, Schedule, TrainOptions};

const DEFAULT_SEQ: usize = 256;
/// Long examples raise the default row length up to this.
const LONGEST_DEFAULT_SEQ: usize = 2048;
/// The default micro-batch has at most this many rows and, beyond one row, this many tokens.
const DEFAULT_ROWS: usize = 4;
const DEFAULT_TOKENS: usize = 1024;
/// An evaluation may always cost this much: a few seconds on a laptop's CPU.
const EVALUATION_FLOPS: f64 = 1e12;
/// Beyond that, it may cost this share of the training between two evaluations.
const EVALUATION_SHARE: f64 = 0.05;

const MAX_MICRO_BATCH_TOKENS: usize = 1 << 24;
const MAX_MICRO_BATCHES: usize = 1 << 20;
const MAX_SAMPLE_TOKENS: usize = 1 << 16;

/// Every setting of a run, under the name of its option. `run.json` stores it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "`TrainOptions` describes each")]
pub struct Settings {
    pub steps: u64,
    pub epochs: Option<u64>,
    pub seq: usize,
    pub batch: usize,
    /// Over all ranks.
    pub accum: usize,
    pub optimizer: Optimizer,
    pub lr: f64,
    pub warmup: u64,
    pub schedule: Schedule,
    pub weight_decay: f64,
    pub clip: f64,
    pub seed: u64,
    pub shuffle: bool,
    pub val_fraction: Option<f64>,
    pub text_field: Option<String>,
    pub train_on_prompts: bool,
    pub lora_rank: Option<usize>,
    pub lora_alpha: Option<f32>,
    pub lora_targets: Vec<String>,
    /// The ids whose rows train beside the adapter. The run finds them, so no option sets this.
    #[serde(default)]
    pub lora_tokens: Vec<u32>,
    #[serde(default)]
    pub qat: Option<Quantization>,
    pub recompute: bool,
    pub save_every: Option<u64>,
    pub eval_every: u64,
    pub eval_batches: usize,
    pub sample_tokens: usize,
}

impl Settings {
    /// Fills in the defaults. Those that need the rows wait for [`Settings::fit_to_rows`].
    pub fn new(
        options: &TrainOptions,
        model: &Model,
        data: Option<&Dataset>,
        ranks: usize,
    ) -> Result<Self> {
        let lora = lora(options.lora_rank, options.lora_alpha, &options.lora_targets)?;
        let optimizer = options.optimizer.unwrap_or_default();
        let seq = options.seq.unwrap_or_else(|| default_seq(model, data));
        let settings = Self {
            steps: options.steps.unwrap_or(1),
            epochs: options.epochs.or(options.steps.is_none().then_some(1)),
            seq,
            batch: options.batch.unwrap_or(default_batch(seq)),
            accum: options.accum.unwrap_or(1).saturating_mul(ranks),
            optimizer,
            lr: options.lr.unwrap_or(default_lr(model, lora.is_some(), optimizer)),
            warmup: options.warmup.unwrap_or(0),
            schedule: options.schedule.unwrap_or_default(),
            weight_decay: options.weight_decay.unwrap_or(0.1),
            clip: options.clip.unwrap_or(1.0),
            seed: options.seed.unwrap_or(0),
            shuffle: options.shuffle.unwrap_or(true),
            val_fraction: options.val_fraction,
            text_field: options.text_field.clone(),
            train_on_prompts: options.train_on_prompts.unwrap_or(false),
            lora_rank: options.lora_rank,
            lora_alpha: lora.as_ref().map(|lora| lora.alpha),
            lora_targets: lora.as_ref().map(target_names).unwrap_or_default(),
            lora_tokens: Vec::new(),
            qat: options.qat,
            recompute: options.recompute.unwrap_or(false),
            save_every: options.save_every,
            eval_every: options.eval_every.unwrap_or(0),
            eval_batches: options.eval_batches.unwrap_or(0),
            sample_tokens: options.sample_tokens.unwrap_or(64),
        };
        if options.steps.is_some() && options.epochs.is_some() {
            return Err(Error::new("give --steps or --epochs, not both"));
        }
        settings.check()?;
        Ok(settings)
    }

    /// Fills in the defaults that follow from the length of the run.
    pub(crate) fn fit_to_rows(&mut self, options: &TrainOptions, rows: usize, program: &Program) {
        self.count_steps(rows);
        self.warmup = options.warmup.unwrap_or((self.steps / 10).min(200));
        let tenth = (self.steps / 10).clamp(50, 500).next_multiple_of(50);
        self.eval_every = options.eval_every.unwrap_or(tenth);

        // A forward pass is about a third of a micro-batch's work.
        let forward = program.training_flops(self.batch, self.seq) as f64 / 3.0;
        let interval = if self.eval_every == 0 { self.steps } else { self.eval_every };
        let between = 3.0 * self.accum as f64 * interval.min(self.steps) as f64;
        let affordable = (EVALUATION_FLOPS / forward).max(EVALUATION_SHARE * between).max(4.0);
        self.eval_batches = options.eval_batches.unwrap_or(affordable as usize);
    }

    fn count_steps(&mut self, rows: usize) {
        if let Some(epochs) = self.epochs {
            self.steps = epochs.saturating_mul(rows.div_ceil(self.batch * self.accum) as u64);
        }
    }

    fn check(&self) -> Result<()> {
        check_shape(self.batch, self.seq)?;
        if self.steps == 0 || self.epochs == Some(0) {
            return Err(Error::new("--steps and --epochs must be at least 1"));
        }
        if !(1..=MAX_MICRO_BATCHES).contains(&self.accum) {
            return Err(Error(format!("--accum must be from 1 to {MAX_MICRO_BATCHES}")));
        }
        if self.sample_tokens > MAX_SAMPLE_TOKENS {
            return Err(Error(format!("--sample-tokens must be at most {MAX_SAMPLE_TOKENS}")));
        }
        let rates =
            [("--lr", self.lr), ("--weight-decay", self.weight_decay), ("--clip", self.clip)];
        match rates.iter().find(|(_, value)| !(0.0..=f64::from(f32::MAX)).contains(value)) {
            Some((name, value)) => {
                Err(Error(format!("{name} must be a finite number of at least 0, not {value}")))
            }
            None => Ok(()),
        }
    }

    /// The model as the run trains it: whole, or frozen under an adapter. Any int8 scales are
    /// stand-ins until the run has calibrated.
    pub fn trainee(&self, model: &Model) -> Result<Model> {
        model.config().check_length(self.seq)?;
        let scales = || model.scales.clone().unwrap_or_else(|| Scales::nominal(model.config()));
        let model = model.clone().with_int8(self.qat.map(|_| scales()));
        Ok(match lora(self.lora_rank, self.lora_alpha, &self.lora_targets)? {
            Some(lora) => model.with_lora(lora.with_tokens(&self.lora_tokens))?,
            None => model.merged(),
        })
    }

    /// What a device is asked to compile.
    pub fn workload(&self) -> Workload {
        let optimizer = match self.optimizer {
            Optimizer::AdamW => anetrain_ir::Optimizer::AdamW { betas: [0.9, 0.95], epsilon: 1e-8 },
            Optimizer::Sgd => anetrain_ir::Optimizer::Sgd,
        };
        let Self { batch, seq, recompute, .. } = *self;
        Workload { batch, seq, optimizer: Some(optimizer), recompute }
    }

    pub(crate) fn layout(&self) -> Layout {
        let shuffle = self.shuffle.then_some(self.seed);
        Layout { seq: self.seq, held_out: self.val_fraction, shuffle }
    }

    pub(crate) fn learning_rate(&self, step: u64) -> f64 {
        self.lr * self.schedule.factor(step, self.warmup, self.steps)
    }

    /// Those that have a value, by name.
    pub(crate) fn by_name(&self) -> serde_json::Map<String, serde_json::Value> {
        let mut all = serde_json::json!(self).as_object().cloned().unwrap_or_default();
        all.retain(|_, value| !value.is_null() && value.as_array().is_none_or(|a| !a.is_empty()));
        all
    }
}

fn lora(rank: Option<usize>, alpha: Option<f32>, targets: &[String]) -> Result<Option<Lora>> {
    if rank.is_none() && (alpha.is_some() || !targets.is_empty()) {
        return Err(Error::new("--lora-alpha and --lora-targets need --lora-rank, such as 8"));
    }
    Ok(rank.map(|rank| Lora::new(rank, alpha, targets)).transpose()?)
}

fn target_names(lora: &Lora) -> Vec<String> {
    lora.target_names().into_iter().map(String::from).collect()
}

/// Keeps every size that a device derives from a micro-batch far from overflow.
pub(crate) fn check_shape(batch: usize, seq: usize) -> Result<()> {
    if (1..=MAX_MICRO_BATCH_TOKENS).contains(&batch.saturating_mul(seq)) {
        return Ok(());
    }
    Err(Error(format!(
        "a micro-batch of --batch {batch} and --seq {seq} cannot fit in memory: it must have from \
         1 to {MAX_MICRO_BATCH_TOKENS} tokens; lower them, and use --accum for a larger step"
    )))
}

/// Long enough for every example, within reason.
pub(crate) fn default_seq(model: &Model, data: Option<&Dataset>) -> usize {
    let corpora = data.into_iter().flat_map(Dataset::corpora).filter(|corpus| !corpus.is_stream());
    let lengths = corpora.flat_map(|corpus| corpus.examples()).map(|range| range.end - range.start);
    let longest = lengths.max().unwrap_or(0).saturating_sub(1) as usize;
    longest.next_multiple_of(64).clamp(DEFAULT_SEQ, LONGEST_DEFAULT_SEQ).min(model.config().context)
}

pub(crate) fn default_batch(seq: usize) -> usize {
    (DEFAULT_TOKENS / seq.max(1)).clamp(1, DEFAULT_ROWS)
}

fn default_lr(model: &Model, lora: bool, optimizer: Optimizer) -> f64 {
    match (optimizer, lora, model.is_random()) {
        (Optimizer::AdamW, true, _) => 4e-4,
        // Adam's best rate falls as a model widens: 3e-3 at 128 channels, and 5e-4 at 768.
        (Optimizer::AdamW, false, true) => {
            (384e3 / model.config().width.max(128) as f64).round() / 1e6
        }
        (Optimizer::AdamW, false, false) => 5e-5,
        (Optimizer::Sgd, true, _) => 0.05,
        (Optimizer::Sgd, false, true) => 0.1,
        (Optimizer::Sgd, false, false) => 0.005,
    }
}
