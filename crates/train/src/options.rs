//! What a user may ask of a run. [`crate::Settings`] is the same with every default filled in.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anetrain_data::{DataOptions, HoldOut};
use serde::{Deserialize, Serialize};

use crate::{Quantization, Schedule};

/// How to train. Start from `TrainOptions::default()`.
///
/// `None` takes a default that suits the kind of run (pre-training, full fine-tuning or LoRA),
/// or on a resume the saved value.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TrainOptions {
    /// Optimizer updates. The data repeats as needed.
    pub steps: Option<u64>,
    /// Passes over the data, in place of `steps`. The default is one, or more for small data.
    pub epochs: Option<u64>,
    /// Tokens in a row.
    pub seq: Option<usize>,
    /// Rows in a micro-batch.
    pub batch: Option<usize>,
    /// Micro-batches in a step, weighted by their trained tokens.
    pub accum: Option<usize>,
    /// How gradients become updates.
    pub optimizer: Option<Optimizer>,
    /// The peak learning rate.
    pub lr: Option<f64>,
    /// The steps in which the learning rate climbs to its peak.
    pub warmup: Option<u64>,
    /// How the learning rate moves after that.
    pub schedule: Option<Schedule>,
    /// Applies to matrices only.
    pub weight_decay: Option<f64>,
    /// The largest norm of all gradients together. 0 turns clipping off.
    pub clip: Option<f64>,
    /// Seeds the order of the data and the samples.
    pub seed: Option<u64>,
    /// Whether each epoch takes the data in a new random order, as it does by default.
    pub shuffle: Option<bool>,
    /// The share of the data to hold out when it has no `valid` split. 0 holds out none.
    pub val_fraction: Option<f64>,
    /// Which examples that share is.
    pub hold_out: Option<HoldOut>,
    /// Held-out data, in place of a split of the training data.
    pub valid: Option<PathBuf>,
    /// Which rows are read, and how each becomes an example.
    pub data: DataOptions,
    /// The field that holds each example's text.
    pub text_field: Option<String>,
    /// Whether prompts and users' turns train too. By default only answers do.
    pub train_on_prompts: Option<bool>,
    /// Trains a low-rank adapter of this rank, and freezes the model.
    pub lora_rank: Option<usize>,
    /// The adapter is scaled by this over its rank. The default is twice the rank.
    pub lora_alpha: Option<f32>,
    /// The linears to adapt, such as `q_proj`. Empty means all of a layer's.
    pub lora_targets: Vec<String>,
    /// Trains with the linears rounded as they will be when the model is deployed.
    pub qat: Option<Quantization>,
    /// Repeats each layer in the backward pass, to keep fewer activations.
    pub recompute: Option<bool>,
    /// Steps between saves; 0 saves only at the end. The default is a save every five minutes.
    pub save_every: Option<u64>,
    /// Steps between evaluations; 0 evaluates only at the start and the end.
    pub eval_every: Option<u64>,
    /// The most held-out micro-batches that an evaluation scores; 0 scores all.
    pub eval_batches: Option<usize>,
    /// The length of the text that is generated at each evaluation; 0 generates none.
    pub sample_tokens: Option<usize>,
    /// Ends the run after this many evaluations in a row with no new lowest held-out loss.
    pub patience: Option<u64>,
    /// Continues the run in the output folder. A setting that differs from its own is an error.
    pub resume: bool,
    /// Lets a resume change the length of the run, the learning rate and its schedule, the weight
    /// decay and the clipping.
    pub accept_changes: bool,
    /// The bytes of memory that the run may plan for, in place of what the machine has.
    pub memory_limit: Option<u64>,
    /// Where to write a Chrome trace of the first steps.
    pub trace: Option<PathBuf>,
    /// Once this is set, the run finishes its step, saves, and ends as interrupted.
    pub stop: Arc<AtomicBool>,
}

/// How gradients become updates, as in PyTorch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Optimizer {
    /// With betas 0.9 and 0.95, and epsilon 1e-8.
    #[default]
    AdamW,
    /// With no momentum.
    Sgd,
}

impl FromStr for Optimizer {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "adamw" => Ok(Self::AdamW),
            "sgd" => Ok(Self::Sgd),
            _ => Err(format!("unknown optimizer {name:?}; use adamw or sgd")),
        }
    }
}
