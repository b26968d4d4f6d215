//! The options of a training run, which `train`, `plan` and `bench train` all take.

use std::path::PathBuf;

use anetrain::{
    DeviceOptions, HoldOut, Optimizer, Quantization, Schedule, TrainOptions, WeightGrads,
};

use super::Common;
use super::data_options::DataArgs;
use super::options::{DeviceArgs, non_negative, positive};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct TrainingArgs {
    #[command(flatten)]
    pub device: DeviceArgs,
    /// auto, ane or cpu: where weight gradients run beside a Neural Engine [default: auto]
    #[arg(long, value_name = "WHERE")]
    pub weight_grads: Option<WeightGrads>,

    /// Optimizer updates; the data repeats as needed [default: by --epochs; 5 in a benchmark]
    #[arg(long, value_name = "N", value_parser = positive, help_heading = "Steps")]
    pub steps: Option<usize>,
    /// Passes over the data [default: 1, or up to 10 so that small data gets 90 updates]
    #[arg(long, value_name = "N", value_parser = positive, conflicts_with = "steps", help_heading = "Steps")]
    epochs: Option<usize>,
    /// Tokens in a row [default: 256; up to 2048 for long examples, and less for few short ones]
    #[arg(long, value_name = "S", value_parser = positive, help_heading = "Steps")]
    pub seq: Option<usize>,
    /// Rows in a micro-batch [default: 4; fewer for small data, and for over 1024 tokens]
    #[arg(long, value_name = "B", value_parser = positive, help_heading = "Steps")]
    batch: Option<usize>,
    /// Micro-batches in a step [default: 1]
    #[arg(long, value_name = "N", value_parser = positive, help_heading = "Steps")]
    accum: Option<usize>,

    /// adamw or sgd [default: adamw]
    #[arg(long, value_name = "NAME", help_heading = "Optimizer")]
    optimizer: Option<Optimizer>,
    /// The peak learning rate [default: 5e-5 to fine-tune, 2e-4 to 1e-3 for LoRA, 0.384 / width
    /// from random weights]
    #[arg(long, value_name = "F", value_parser = non_negative, allow_negative_numbers = true, help_heading = "Optimizer")]
    lr: Option<f64>,
    /// Steps in which the rate climbs to its peak [default: a tenth of the run, at most 200]
    #[arg(long, value_name = "N", help_heading = "Optimizer")]
    warmup: Option<u64>,
    /// cosine, which ends at 10% of the peak, or constant [default: cosine]
    #[arg(long, value_name = "NAME", help_heading = "Optimizer")]
    schedule: Option<Schedule>,
    /// Applies to matrices only [default: 0.1]
    #[arg(long, value_name = "F", value_parser = non_negative, allow_negative_numbers = true, help_heading = "Optimizer")]
    weight_decay: Option<f64>,
    /// The largest norm of all gradients together; 0 turns clipping off [default: 1]
    #[arg(long, value_name = "F", value_parser = non_negative, allow_negative_numbers = true, help_heading = "Optimizer")]
    clip: Option<f64>,

    /// Train a low-rank adapter of this rank, and freeze the model
    #[arg(long, value_name = "R", value_parser = positive, help_heading = "LoRA")]
    lora_rank: Option<usize>,
    /// The adapter is scaled by A / R [default: 2R]
    #[arg(long, value_name = "A", help_heading = "LoRA")]
    lora_alpha: Option<f32>,
    /// The linears to adapt, such as q_proj,v_proj [default: all of a layer's]
    #[arg(long, value_name = "NAMES", num_args = 1.., help_heading = "LoRA")]
    lora_targets: Vec<String>,

    /// int8: train with weights and activations rounded as `eval --quantize int8` rounds them
    #[arg(long, value_name = "TYPE", help_heading = "Quantisation")]
    qat: Option<Quantization>,

    #[command(flatten)]
    data: DataArgs,
    /// Held-out data, in place of a split of --data
    #[arg(long, value_name = "P", help_heading = "Data")]
    valid: Option<PathBuf>,
    /// Take windows or examples in order
    #[arg(long, help_heading = "Data")]
    no_shuffle: bool,
    /// The share held out when there is no validation split; 0 holds out none [default: 0.05, up
    /// to about 8192 tokens]
    #[arg(long, value_name = "F", value_parser = fraction, allow_negative_numbers = true, help_heading = "Data")]
    val_fraction: Option<f64>,
    /// random, or end to hold out the last examples and look for no duplicates [default: random]
    #[arg(long, value_name = "WHICH", help_heading = "Data")]
    hold_out: Option<HoldOut>,
    /// Train on prompts and users' turns too, not only on answers
    #[arg(long, help_heading = "Data")]
    train_on_prompts: bool,

    /// Steps between saves; 0 saves only at the end [default: every five minutes]
    #[arg(long, value_name = "N", help_heading = "Saving and evaluating")]
    save_every: Option<u64>,
    /// Steps between evaluations; 0 leaves the first and the last [default: 20 to 500]
    #[arg(long, value_name = "N", help_heading = "Saving and evaluating")]
    eval_every: Option<u64>,
    /// The most held-out micro-batches to score; 0 scores all [default: a few seconds' worth, or
    /// 5% of the training]
    #[arg(long, value_name = "N", help_heading = "Saving and evaluating")]
    eval_batches: Option<usize>,
    /// Stop after this many evaluations with no new lowest held-out loss
    #[arg(long, value_name = "N", value_parser = positive, help_heading = "Saving and evaluating")]
    patience: Option<usize>,
    /// The length of the sample at each evaluation; 0 makes none [default: 64]
    #[arg(long, value_name = "N", help_heading = "Saving and evaluating")]
    sample_tokens: Option<usize>,

    /// Repeat each layer in the backward pass, to keep fewer activations
    #[arg(long, help_heading = "Memory and speed")]
    recompute: bool,
    /// The memory that the run may plan for [default: the machine's, or its cgroup's]
    #[arg(long, value_name = "GIB", value_parser = non_negative, help_heading = "Memory and speed")]
    memory_limit: Option<f64>,
    /// Write a Chrome trace of the first steps
    #[arg(long, value_name = "FILE", help_heading = "Memory and speed")]
    trace: Option<PathBuf>,
}

impl TrainingArgs {
    /// The options as the library takes them.
    pub fn options(&self, common: &Common) -> TrainOptions {
        let mut options = TrainOptions::default();
        options.steps = self.steps.map(|steps| steps as u64);
        options.epochs = self.epochs.map(|epochs| epochs as u64);
        (options.seq, options.batch, options.accum) = (self.seq, self.batch, self.accum);
        (options.optimizer, options.lr) = (self.optimizer, self.lr);
        (options.warmup, options.schedule) = (self.warmup, self.schedule);
        (options.weight_decay, options.clip) = (self.weight_decay, self.clip);
        (options.lora_rank, options.lora_alpha) = (self.lora_rank, self.lora_alpha);
        options.lora_targets = self.lora_targets.clone();
        options.qat = self.qat;
        (options.seed, options.shuffle) = (common.seed, self.no_shuffle.then_some(false));
        (options.val_fraction, options.hold_out) = (self.val_fraction, self.hold_out);
        (options.data, options.text_field) = (self.data.options(), self.data.text_field.clone());
        options.valid = self.valid.clone();
        options.patience = self.patience.map(|evaluations| evaluations as u64);
        options.train_on_prompts = self.train_on_prompts.then_some(true);
        (options.save_every, options.eval_every) = (self.save_every, self.eval_every);
        (options.eval_batches, options.sample_tokens) = (self.eval_batches, self.sample_tokens);
        options.recompute = self.recompute.then_some(true);
        options.memory_limit = self.memory_limit.map(|gib| (gib * f64::from(1 << 30)) as u64);
        options.trace = self.trace.clone();
        options
    }

    /// The device's options as the library takes them.
    pub fn device_options(&self) -> DeviceOptions {
        let mut options = self.device.options();
        options.weight_grads = self.weight_grads.unwrap_or_default();
        options
    }
}

fn fraction(text: &str) -> Result<f64, String> {
    let share = text.parse().ok().filter(|share| (0.0..1.0).contains(share));
    share.ok_or_else(|| "give a number of at least 0 and less than 1".into())
}
