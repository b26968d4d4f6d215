//! A run's settings, with their defaults and their limits.

mod changes;
mod defaults;

use anetrain_data::{DataOptions, Dataset, HoldOut, SplitOptions};
use anetrain_formats::Model;
use anetrain_ir::Workload;
use anetrain_models::{Lora, Scales};
use serde::{Deserialize, Serialize};

use crate::{Error, Optimizer, Quantization, Result, Schedule, TrainOptions};
use defaults::default_lr;
pub(crate) use defaults::{default_batch, default_seq};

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
    pub hold_out: HoldOut,
    #[serde(flatten)]
    pub data: DataOptions,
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
    pub patience: Option<u64>,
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
            hold_out: options.hold_out.unwrap_or_default(),
            data: with_absolute_template(&options.data),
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
            patience: options.patience,
        };
        if options.steps.is_some() && options.epochs.is_some() {
            return Err(Error::new("give --steps or --epochs, not both"));
        }
        settings.check()?;
        Ok(settings)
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
        if self.patience == Some(0) {
            return Err(Error::new("--patience must be at least 1"));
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

    pub(crate) fn split_options(&self) -> SplitOptions {
        let Self { seq, val_fraction: share, hold_out, seed, shuffle, .. } = *self;
        SplitOptions { seq, share, hold_out, seed, shuffle }
    }

    /// Whether this many evaluations in a row without a new best end the run.
    pub(crate) fn is_out_of_patience(&self, evaluations_since_best: u64) -> bool {
        self.patience.is_some_and(|patience| evaluations_since_best >= patience)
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

/// With a template's path made absolute, so that a resume finds it from any working directory.
fn with_absolute_template(data: &DataOptions) -> DataOptions {
    let mut data = data.clone();
    let path = data.chat_template.as_deref().filter(|name| !["chatml", "none"].contains(name));
    if let Some(path) = path.and_then(|path| std::fs::canonicalize(path).ok()) {
        data.chat_template = Some(path.display().to_string());
    }
    data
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
