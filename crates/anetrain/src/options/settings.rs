//! Makes a run's settings from its options, checks them, and says what they ask of a device.

use anetrain_data::{DataOptions, Dataset, Feedback, SplitOptions};
use anetrain_formats::StoredModel;
use anetrain_ir::Workload;
use anetrain_models::{Lora, Scales};

use super::defaults::{BETA, TEACHER_TOP_K, default_batch, default_lr, default_seq};
use super::table::{Settings, TrainOptions};
use super::values::Optimizer;
use crate::{Error, Objective, Result};

const MAX_MICRO_BATCH_TOKENS: usize = 1 << 24;
const MAX_MICRO_BATCHES: usize = 1 << 20;
const MAX_TEACHER_TOP_K: usize = 4096;
const MAX_SAMPLE_TOKENS: usize = 1 << 16;

impl Settings {
    /// Fills in the defaults. Those that need the rows wait for [`Settings::fit_to_rows`].
    pub fn new(
        options: &TrainOptions,
        model: &StoredModel,
        data: Option<&Dataset>,
        ranks: usize,
    ) -> Result<Self> {
        let seq = options.seq.unwrap_or_else(|| default_seq(model, data));
        let (optimizer, objective) =
            (options.optimizer.unwrap_or_default(), options.objective.unwrap_or_default());
        let kto_weight = (objective == Objective::Kto).then_some(1.0);
        let mut settings = Self {
            steps: 1,
            epochs: options.steps.is_none().then_some(1),
            seq,
            batch: default_batch(seq.saturating_mul(objective.feedback().sequences())),
            lr: default_lr(model, options.lora_rank.is_some(), optimizer, objective),
            beta: (objective.feedback() != Feedback::None).then_some(BETA),
            desirable_weight: kto_weight,
            undesirable_weight: kto_weight,
            teacher_top_k: (objective == Objective::Distill)
                .then(|| TEACHER_TOP_K.min(model.config().vocabulary)),
            accum: ranks,
            lora_targets: options.lora_targets.clone(),
            ..Self::default()
        };
        settings.take(options, ranks);
        if let Some(lora) = settings.lora(model)? {
            (settings.lora_alpha, settings.lora_targets) = (Some(lora.alpha), lora.targets);
        }
        if options.steps.is_some() && options.epochs.is_some() {
            return Err(Error::options("give --steps or --epochs, not both"));
        }
        settings.check_teacher(options)?;
        settings.check()?;
        Ok(settings)
    }

    /// Takes each setting that `options` gives, but for the LoRA targets, in the form that is saved.
    pub(super) fn take(&mut self, options: &TrainOptions, ranks: usize) {
        self.take_table(options);
        // The setting counts the micro-batches of all ranks, and the option those of one.
        self.accum = options.accum.map_or(self.accum, |accum| accum.saturating_mul(ranks));
        self.data = with_absolute_template(&options.data).or(self.data.clone());
    }

    fn lora(&self, model: &StoredModel) -> Result<Option<Lora>> {
        let Self { lora_rank: rank, lora_alpha: alpha, lora_targets: targets, .. } = self;
        if rank.is_none() && (alpha.is_some() || !targets.is_empty() || self.lora_dropout > 0.0) {
            let rule =
                "--lora-alpha, --lora-targets and --lora-dropout need --lora-rank, such as 8";
            return Err(Error::options(rule));
        }
        if rank.is_none() && self.base_dtype.rounds() {
            let rule =
                "is for frozen weights, and here all of them train; add --lora-rank, such as 8";
            return Err(Error::options(format!("--base-dtype {} {rule}", self.base_dtype)));
        }
        rank.map(|rank| Lora::new(rank, *alpha, targets, model.config()))
            .transpose()
            .map_err(Error::options)
    }

    pub fn check(&self) -> Result<()> {
        check_shape(self.batch, self.row_tokens())?;
        self.check_objective()?;
        let refuse = |rule: &str| Err(Error::options(rule));
        if self.steps == 0 || self.epochs == Some(0) {
            return refuse("--steps and --epochs must be at least 1");
        }
        if self.patience == Some(0) {
            return refuse("--patience must be at least 1");
        }
        if !(1..=MAX_MICRO_BATCHES).contains(&self.accum) {
            return refuse(&format!("--accum must be from 1 to {MAX_MICRO_BATCHES}"));
        }
        if self.sample_tokens > MAX_SAMPLE_TOKENS {
            return refuse(&format!("--sample-tokens must be at most {MAX_SAMPLE_TOKENS}"));
        }
        if !(0.0..1.0).contains(&(self.lora_dropout as f32)) {
            return refuse("--lora-dropout must be at least 0 and less than 1");
        }
        if self.lora_dropout > 0.0 && self.qat.is_some() {
            return refuse(
                "--qat merges the adapter into each weight, so --lora-dropout cannot apply",
            );
        }
        let Self { lr, weight_decay, clip, .. } = *self;
        for (name, value) in [("--lr", lr), ("--weight-decay", weight_decay), ("--clip", clip)] {
            if !(0.0..=f64::from(f32::MAX)).contains(&value) {
                let rule = "must be a finite number of at least 0";
                return refuse(&format!("{name} {rule}, not {value}"));
            }
        }
        Ok(())
    }

    /// A run has the settings of its objective, and those of no other.
    fn check_objective(&self) -> Result<()> {
        let Self { objective, beta, desirable_weight, undesirable_weight, teacher_top_k, .. } =
            *self;
        let (is_kto, top_k) =
            (objective == Objective::Kto, teacher_top_k.map(|count| count as f64));
        let own = [
            ("--beta", beta, objective.feedback() != Feedback::None, "dpo, orpo or kto"),
            ("--desirable-weight", desirable_weight, is_kto, "kto"),
            ("--undesirable-weight", undesirable_weight, is_kto, "kto"),
            ("--teacher-top-k", top_k, objective == Objective::Distill, "distill"),
        ];
        for (name, value, belongs, owners) in own {
            if value.is_some() && !belongs {
                return Err(Error::options(format!(
                    "{name} is for --objective {owners}, not {objective}"
                )));
            }
            if belongs && !value.is_some_and(|value| value > 0.0 && value <= 1e6) {
                return Err(Error::options(format!(
                    "{name} must be above 0, and at most a million"
                )));
            }
        }
        if teacher_top_k > Some(MAX_TEACHER_TOP_K) {
            return Err(Error::options(format!(
                "--teacher-top-k must be at most {MAX_TEACHER_TOP_K}"
            )));
        }
        if objective.has_reference() && self.qat.is_some() {
            return Err(Error::options(format!(
                "--qat moves its scales as it trains, so --objective {objective} would have no fixed \
                 reference; align first, or use --objective orpo"
            )));
        }
        Ok(())
    }

    pub(super) fn check_teacher(&self, options: &TrainOptions) -> Result<()> {
        match options.teacher.is_some() && self.objective != Objective::Distill {
            true => Err(Error::options(format!(
                "--teacher is for --objective distill, not {}",
                self.objective
            ))),
            false => Ok(()),
        }
    }

    /// The tokens in a row. One of pairs has room for both sides of the longest.
    pub fn row_tokens(&self) -> usize {
        self.seq.saturating_mul(self.objective.feedback().sequences())
    }

    /// The model as the run trains it: whole, or frozen under an adapter. Any int8 scales are
    /// stand-ins until the run has calibrated.
    pub fn trainee(&self, model: &StoredModel) -> Result<StoredModel> {
        let scales = || model.scales.clone().unwrap_or_else(|| Scales::nominal(model.config()));
        let model = model.clone().for_length(self.seq).with_int8(self.qat.map(|_| scales()));
        let model = model.with_base_dtype(self.base_dtype)?;
        Ok(match self.lora(&model)? {
            Some(lora) => model
                .with_lora(lora.with_tokens(&self.lora_tokens))?
                .with_dropout(self.lora_dropout),
            None => model.merged(),
        })
    }

    pub fn device_optimizer(&self) -> anetrain_ir::Optimizer {
        let (betas, epsilon) = ([0.9, 0.95], 1e-8);
        match self.optimizer {
            Optimizer::AdamW => anetrain_ir::Optimizer::AdamW { betas, epsilon },
            Optimizer::Muon => anetrain_ir::Optimizer::Muon { momentum: 0.95, betas, epsilon },
            Optimizer::Sgd => anetrain_ir::Optimizer::Sgd,
        }
    }

    /// What a device is asked to compile.
    pub fn workload(&self) -> Workload {
        let (&Self { batch, recompute, .. }, seq) = (self, self.row_tokens());
        Workload { batch, seq, optimizer: Some(self.device_optimizer()), recompute }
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

    /// The name and value of each setting that all ranks must share. A template's path may differ
    /// between machines, and the hash of the tokens covers it.
    pub fn shared_by_ranks(&self) -> Vec<(String, String)> {
        let shared = self.by_name().into_iter().filter(|(name, _)| name != "chat_template");
        shared.map(|(name, value)| (flag(&name), value.to_string())).collect()
    }

    /// Those that have a value, by name.
    pub(crate) fn by_name(&self) -> serde_json::Map<String, serde_json::Value> {
        let mut all = serde_json::json!(self).as_object().cloned().unwrap_or_default();
        all.retain(|_, value| !value.is_null() && value.as_array().is_none_or(|a| !a.is_empty()));
        all
    }
}

pub(super) fn flag(name: &str) -> String {
    format!("--{}", name.replace('_', "-"))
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

/// Keeps every size that a device derives from a micro-batch far from overflow.
pub(crate) fn check_shape(batch: usize, seq: usize) -> Result<()> {
    if (1..=MAX_MICRO_BATCH_TOKENS).contains(&batch.saturating_mul(seq)) {
        return Ok(());
    }
    Err(Error::options(format!(
        "a micro-batch of --batch {batch} and --seq {seq} cannot fit in memory: it must have from \
         1 to {MAX_MICRO_BATCH_TOKENS} tokens; lower them, and use --accum for a larger step"
    )))
}
