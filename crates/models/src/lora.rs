//! Low-rank adapters, with PEFT's names and scaling.

use crate::{Error, Linear, Result};

const MAX_RANK: usize = 4096;

/// Adds `alpha / rank · B · A` to the weight of each target, in every layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    /// The rows of A and the columns of B.
    pub rank: usize,
    /// The numerator of the scaling.
    pub alpha: f32,
    /// Sorted, with no repeats.
    pub targets: Vec<Linear>,
    /// The ids whose rows of the embedding and the classifier train too. Sorted, with no repeats.
    pub tokens: Vec<u32>,
}

impl Lora {
    /// `alpha` defaults to twice the rank. A target is a name such as `q_proj` or `q`, or a list
    /// of them with commas. No targets, or `all-linear`, means all seven linears.
    pub fn new(rank: usize, alpha: Option<f32>, targets: &[String]) -> Result<Self> {
        if !(1..=MAX_RANK).contains(&rank) {
            let rule = format!("the LoRA rank is {rank}; it must be from 1 to {MAX_RANK}");
            return Err(Error::Invalid(rule));
        }
        let alpha = alpha.unwrap_or(2.0 * rank as f32);
        if !(alpha.is_finite() && alpha > 0.0) {
            let rule = format!("the LoRA alpha is {alpha}; it must be a positive number");
            return Err(Error::Invalid(rule));
        }
        let mut linears = Vec::new();
        for name in targets.iter().flat_map(|list| list.split(',')) {
            linears.extend(targets_named(name.trim())?);
        }
        let wanted = |linear: &Linear| targets.is_empty() || linears.contains(linear);
        let targets = Linear::ALL.into_iter().filter(wanted).collect();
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

    /// The targets' module names, such as `q_proj`.
    pub fn target_names(&self) -> Vec<&'static str> {
        self.targets.iter().map(|linear| linear.name()).collect()
    }

    /// The names of a linear's A and B, as in PEFT's files.
    pub fn factors(linear: Linear, layer: usize) -> [String; 2] {
        Self::factors_of(&linear.path(layer))
    }

    /// The same, for the linear whose module has this path.
    pub fn factors_of(module: &str) -> [String; 2] {
        ["A", "B"].map(|factor| format!("base_model.model.{module}.lora_{factor}.weight"))
    }

    /// The name of the trained rows of the embedding or the classifier, as in PEFT's files.
    pub fn token_rows_of(table: &str) -> String {
        let module = table.trim_end_matches(".weight");
        format!("base_model.model.{module}.token_adapter.trainable_tokens_delta")
    }
}

impl std::fmt::Display for Lora {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (rank, alpha, targets) = (self.rank, self.alpha, self.target_names().join(","));
        write!(f, "--lora-rank {rank} --lora-alpha {alpha} --lora-targets {targets}")
    }
}

fn targets_named(name: &str) -> Result<Vec<Linear>> {
    let module = name.trim_start_matches("self_attn.").trim_start_matches("mlp.");
    let matches = |linear: &Linear| {
        matches!(name, "all" | "all-linear")
            || linear.name() == module
            || linear.name().strip_suffix("_proj") == Some(module)
    };
    let found: Vec<Linear> = Linear::ALL.into_iter().filter(matches).collect();
    if found.is_empty() {
        let known = Linear::ALL.map(Linear::name).join(", ");
        return Err(Error::Invalid(format!("{name:?} is not a LoRA target; choose from {known}")));
    }
    Ok(found)
}
