//! Low-rank adapters, with PEFT's names and scaling.

use crate::{Architecture, Config, Error, Result};

const MAX_RANK: usize = 4096;

/// Adds `alpha / rank · B · A` to the weight of each target, in every layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    /// The rows of A and the columns of B.
    pub rank: usize,
    /// The numerator of the scaling.
    pub alpha: f32,
    /// Module names such as `q_proj`, in the order that the model first runs them.
    pub targets: Vec<String>,
    /// The ids whose rows of the embedding and the classifier train too. Sorted, with no repeats.
    pub tokens: Vec<u32>,
}

impl Lora {
    /// `alpha` defaults to twice the rank. A target is a name such as `q_proj` or `q`, or a list
    /// of them with commas. No targets, or `all-linear`, means all linears of the model's layers.
    pub fn new(
        rank: usize,
        alpha: Option<f32>,
        targets: &[String],
        config: &Config,
    ) -> Result<Self> {
        if !(1..=MAX_RANK).contains(&rank) {
            let rule = format!("the LoRA rank is {rank}; it must be from 1 to {MAX_RANK}");
            return Err(Error::Invalid(rule));
        }
        let alpha = alpha.unwrap_or(2.0 * rank as f32);
        if !(alpha.is_finite() && alpha > 0.0) {
            let rule = format!("the LoRA alpha is {alpha}; it must be a positive number");
            return Err(Error::Invalid(rule));
        }
        let (all, mut linears) = (Architecture::new(config.clone()).linears()?, Vec::new());
        for name in targets.iter().flat_map(|list| list.split(',')) {
            linears.extend(targets_named(name.trim(), &all)?);
        }
        let wanted = |linear: &&String| targets.is_empty() || linears.contains(linear);
        let targets = all.iter().filter(wanted).cloned().collect();
        Ok(Self { rank, alpha, targets, tokens: Vec::new() })
    }

    /// Makes the rows of these ids train as well, in any order and besides any that already do.
    pub fn with_tokens(mut self, ids: &[u32]) -> Self {
        self.tokens.extend(ids);
        self.tokens.sort_unstable();
        self.tokens.dedup();
        self
    }

    /// The factor on `B · A`.
    pub fn scaling(&self) -> f32 {
        self.alpha / self.rank as f32
    }

    /// The names of A and B for the linear whose module has this path, as in PEFT's files.
    pub fn factors_of(module: &str) -> [String; 2] {
        ["A", "B"].map(|factor| format!("base_model.model.{module}.lora_{factor}.weight"))
    }

    /// Whether the parameter with this name is an adapter's: a factor, or token rows.
    pub fn owns(param: &str) -> bool {
        param.starts_with("base_model.model.")
    }

    /// The reverse of [`Lora::factors_of`].
    pub fn module_of(factor: &str) -> Option<&str> {
        Some(factor.strip_prefix("base_model.model.")?.split_once(".lora_")?.0)
    }

    /// The name of the trained rows of the embedding or the classifier, as in PEFT's files.
    pub fn token_rows_of(table: &str) -> String {
        let module = table.trim_end_matches(".weight");
        format!("base_model.model.{module}.token_adapter.trainable_tokens_delta")
    }
}

impl std::fmt::Display for Lora {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (rank, alpha, targets) = (self.rank, self.alpha, self.targets.join(","));
        write!(f, "--lora-rank {rank} --lora-alpha {alpha} --lora-targets {targets}")
    }
}

fn targets_named<'a>(name: &str, all: &'a [String]) -> Result<Vec<&'a String>> {
    let blocks = ["self_attn.", "linear_attn.", "conv.", "mlp.", "feed_forward.", "shared_mlp."];
    let module = blocks.iter().find_map(|block| name.strip_prefix(block)).unwrap_or(name);
    let matches = |linear: &&String| {
        matches!(name, "all" | "all-linear")
            || *linear == module
            || linear.strip_suffix("_proj") == Some(module)
    };
    let found: Vec<&String> = all.iter().filter(matches).collect();
    if found.is_empty() {
        let known = all.join(", ");
        return Err(Error::Invalid(format!("{name:?} is not a LoRA target; choose from {known}")));
    }
    Ok(found)
}
