//! Every option of training, declared once.
//!
//! One entry gives the field of [`TrainOptions`], the flag and its help, the key in `run.json`, the
//! default, and what a resume may do with it.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anetrain_data::{DataOptions, HoldOut};
use anetrain_formats::BaseDtype;
use serde::{Deserialize, Serialize};

use super::schedule::Schedule;
use super::values::{Optimizer, Quantization, fraction, gib_as_bytes, non_negative, positive};
use crate::Objective;

/// Whether a resumed run takes another value of a setting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum OnResume {
    /// Never. The optimizer's state, the place in the data or the best loss so far depends on it.
    Fixed,
    /// With `--accept-changes`, since it bears on the weights.
    Accepted,
    /// Always.
    Free,
}

/// Each entry is `name: type = default, OnResume;`. With no default, the setting may stay unset.
/// `options` has the other fields of [`TrainOptions`]: those that `run.json` does not store, or
/// stores in another form.
macro_rules! training_options {
    (@setting $ty:ty) => { Option<$ty> };
    (@setting $ty:ty, $default:expr) => { $ty };
    (@default) => { None };
    (@default $default:expr) => { $default };
    (
        settings { $($(#[$attribute:meta])* $name:ident: $ty:ty $(= $default:expr)?, $on_resume:ident;)* }
        options { $($others:tt)* }
    ) => {
        /// How to train. Start from `TrainOptions::default()`.
        ///
        /// Each field is the flag of its name. `None` takes a default that suits the kind of run
        /// (pre-training, full fine-tuning or LoRA), or on a resume the saved value. In JSON any
        /// key may be left out, those of `data` stand beside the rest, and an unknown one is an error.
        #[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
        #[command(about = None, long_about = None)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct TrainOptions {
            $($(#[$attribute])* pub $name: Option<$ty>,)*
            $($others)*
        }

        /// A run's options with every default filled in, as `run.json` stores them. A key that the
        /// file lacks belongs to a later option, and takes its default.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        pub(crate) struct Settings {
            $(pub $name: training_options!(@setting $ty $(, $default)?),)*
            #[serde(flatten)]
            pub data: DataOptions,
            pub lora_targets: Vec<String>,
            /// The ids whose rows train beside the adapter. The run finds them, so no option sets this.
            pub lora_tokens: Vec<u32>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self {
                    $($name: training_options!(@default $($default)?),)*
                    data: DataOptions::default(),
                    lora_targets: Vec::new(),
                    lora_tokens: Vec::new(),
                }
            }
        }

        impl Settings {
            pub(super) const ON_RESUME: &[(&str, OnResume)] = &[$((stringify!($name), OnResume::$on_resume)),*];

            /// Takes each of the table's settings that `options` gives.
            pub(super) fn take_table(&mut self, options: &TrainOptions) {
                $(if let Some(value) = options.$name.clone() {
                    self.$name = value.into();
                })*
            }
        }
    };
}

// `defaults.rs` replaces the defaults that depend on the model or the data, such as those of `seq`
// and `lr`.
training_options! {
    settings {
        /// Optimizer updates; the data repeats as needed [default: by --epochs; 5 in a benchmark].
        #[arg(long, value_name = "N", value_parser = positive::<u64>, help_heading = "Steps")]
        steps: u64 = 0, Accepted;
        /// Passes over the data [default: 1, or up to 10 so that small data gets 90 updates].
        #[arg(long, value_name = "N", value_parser = positive::<u64>, conflicts_with = "steps",
            help_heading = "Steps")]
        epochs: u64, Accepted;
        /// Tokens in a row; a row of pairs has twice as many [default: 256; up to 2048 for long examples,
        /// and less for few short ones].
        #[arg(long, value_name = "S", value_parser = positive::<usize>, help_heading = "Steps")]
        seq: usize = 0, Fixed;
        /// Rows in a micro-batch [default: 4; fewer for small data, and for over 1024 tokens].
        #[arg(long, value_name = "B", value_parser = positive::<usize>, help_heading = "Steps")]
        batch: usize = 0, Fixed;
        /// Micro-batches in a step, weighted by their trained tokens [default: 1].
        #[arg(long, value_name = "N", value_parser = positive::<usize>, help_heading = "Steps")]
        accum: usize = 1, Fixed;

        /// adamw, muon or sgd [default: adamw].
        #[arg(long, value_name = "NAME", help_heading = "Optimizer")]
        optimizer: Optimizer = Optimizer::AdamW, Fixed;
        /// The peak learning rate [default: 5e-5 to fine-tune, 2e-4 to 1e-3 for LoRA, 0.384 / width
        /// from random weights; more for muon, and less for preferences].
        #[arg(long, value_name = "F", value_parser = non_negative, allow_negative_numbers = true,
            help_heading = "Optimizer")]
        lr: f64 = f64::NAN, Accepted;
        /// Steps in which the rate climbs to its peak [default: a tenth of the run, at most 200].
        #[arg(long, value_name = "N", help_heading = "Optimizer")]
        warmup: u64 = 0, Accepted;
        /// cosine, which ends at 10% of the peak, or constant [default: cosine].
        #[arg(long, value_name = "NAME", help_heading = "Optimizer")]
        schedule: Schedule = Schedule::Cosine, Accepted;
        /// Applies to matrices only [default: 0.1].
        #[arg(long, value_name = "F", value_parser = non_negative, allow_negative_numbers = true,
            help_heading = "Optimizer")]
        weight_decay: f64 = 0.1, Accepted;
        /// The largest norm of all gradients together; 0 turns clipping off [default: 1].
        #[arg(long, value_name = "F", value_parser = non_negative, allow_negative_numbers = true,
            help_heading = "Optimizer")]
        clip: f64 = 1.0, Accepted;

        /// sft, which imitates the data; dpo or orpo, for pairs of a better and a worse answer; kto, for
        /// answers with a label; or distill [default: sft].
        #[arg(long, value_name = "NAME", help_heading = "Objective")]
        objective: Objective = Objective::Sft, Fixed;
        /// For dpo and kto, how closely the model stays to its start. For orpo, the weight of the odds
        /// ratio [default: 0.1].
        #[arg(long, value_name = "F", value_parser = non_negative, allow_negative_numbers = true,
            help_heading = "Objective")]
        beta: f64, Fixed;
        /// For kto, the weight of the good answers [default: 1].
        #[arg(long, value_name = "F", value_parser = non_negative, allow_negative_numbers = true,
            help_heading = "Objective")]
        desirable_weight: f64, Fixed;
        /// For kto, the weight of the bad answers [default: 1].
        #[arg(long, value_name = "F", value_parser = non_negative, allow_negative_numbers = true,
            help_heading = "Objective")]
        undesirable_weight: f64, Fixed;
        /// For distill, how many of the teacher's likeliest tokens are kept at each place [default: 32].
        #[arg(long, value_name = "K", value_parser = positive::<usize>, help_heading = "Objective")]
        teacher_top_k: usize, Fixed;

        /// Train a low-rank adapter of this rank, and freeze the model.
        #[arg(long, value_name = "R", value_parser = positive::<usize>, help_heading = "LoRA")]
        lora_rank: usize, Fixed;
        /// The adapter is scaled by this over its rank [default: twice the rank].
        #[arg(long, value_name = "A", help_heading = "LoRA")]
        lora_alpha: f32, Fixed;
        /// The share of the adapter's inputs that each step zeroes at random [default: 0].
        #[arg(long, value_name = "F", value_parser = fraction, allow_negative_numbers = true,
            help_heading = "LoRA")]
        lora_dropout: f64 = 0.0, Fixed;
        /// int8: train with weights and activations rounded as `eval --quantize int8` rounds them.
        #[arg(long, value_name = "TYPE", help_heading = "Quantisation")]
        qat: Quantization, Fixed;

        /// Seeds the order of the data and the samples.
        #[arg(skip)]
        seed: u64 = 0, Fixed;
        /// The column or key of each plain text.
        #[arg(long, value_name = "NAME", conflicts_with = "prompt_field", help_heading = "Data")]
        text_field: String, Fixed;
        /// Whether each epoch takes the data in a new random order, as it does by default.
        #[arg(long = "no-shuffle", help = "Take windows or examples in order", num_args = 0, default_missing_value = "false",
            help_heading = "Data")]
        shuffle: bool = true, Fixed;
        /// The share held out when there is no validation split; 0 holds out none [default: 0.05, up
        /// to about 8192 tokens].
        #[arg(long, value_name = "F", value_parser = fraction, allow_negative_numbers = true,
            help_heading = "Data")]
        val_fraction: f64, Fixed;
        /// random, or end to hold out the last examples and look for no duplicates [default: random].
        #[arg(long, value_name = "WHICH", help_heading = "Data")]
        hold_out: HoldOut = HoldOut::Random, Fixed;
        /// Train on prompts and users' turns too, not only on answers.
        #[arg(long, num_args = 0, default_missing_value = "true", help_heading = "Data")]
        train_on_prompts: bool = false, Fixed;

        /// Steps between saves; 0 saves only at the end [default: every five minutes].
        #[arg(long, value_name = "N", help_heading = "Saving and evaluating")]
        save_every: u64, Free;
        /// Steps between evaluations; 0 leaves the first and the last [default: 20 to 500].
        #[arg(long, value_name = "N", help_heading = "Saving and evaluating")]
        eval_every: u64 = 0, Free;
        /// The most held-out micro-batches to score; 0 scores all [default: a few seconds' worth, or
        /// 5% of the training].
        #[arg(long, value_name = "N", help_heading = "Saving and evaluating")]
        eval_batches: usize = 0, Fixed;
        /// Stop after this many evaluations in a row with no new lowest held-out loss.
        #[arg(long, value_name = "N", value_parser = positive::<u64>, help_heading = "Saving and evaluating")]
        patience: u64, Free;
        /// The length of the sample at each evaluation; 0 makes none [default: 64].
        #[arg(long, value_name = "N", help_heading = "Saving and evaluating")]
        sample_tokens: usize = 64, Free;

        /// auto, f32, bf16, int8 or int4: how the weights that LoRA freezes are kept [default: auto,
        /// their file's own type].
        #[arg(long, value_name = "TYPE", help_heading = "Memory and speed")]
        base_dtype: BaseDtype = BaseDtype::Auto, Fixed;
        /// Repeat each layer in the backward pass, to keep fewer activations.
        #[arg(long, num_args = 0, default_missing_value = "true", help_heading = "Memory and speed")]
        recompute: bool = false, Free;
    }

    options {
        /// The linears to adapt, such as q_proj,v_proj [default: all of a layer's].
        #[arg(long, value_name = "NAMES", num_args = 1.., help_heading = "LoRA")]
        pub lora_targets: Vec<String>,
        /// For distill, the model to learn from. It needs the same tokenizer.
        #[arg(long, value_name = "M", help_heading = "Objective")]
        pub teacher: Option<PathBuf>,
        /// Which rows are read, and how each becomes an example.
        #[command(flatten)]
        #[serde(flatten)]
        pub data: DataOptions,
        /// Held-out data, in place of a split of the training data.
        #[arg(long, value_name = "P", help_heading = "Data")]
        pub valid: Option<PathBuf>,
        /// The bytes of memory that the run may plan for, in place of what the machine has.
        #[arg(long, value_name = "GIB", value_parser = gib_as_bytes, help_heading = "Memory and speed",
            help = "The memory that the run may plan for [default: the machine's less a quarter, or less 4 GiB; or its cgroup's]")]
        pub memory_limit: Option<u64>,
        /// Write a Chrome trace of the first steps to this file.
        #[arg(long, value_name = "FILE", help_heading = "Memory and speed")]
        pub trace: Option<PathBuf>,
        /// Continues the run in the output folder. A setting that differs from its own is an error.
        #[arg(skip)]
        pub resume: bool,
        /// Lets a resume change the length of the run, the learning rate and its schedule, the weight
        /// decay and the clipping.
        #[arg(skip)]
        pub accept_changes: bool,
        /// Once this is set, the run finishes its step, saves, and ends as interrupted.
        #[arg(skip)]
        #[serde(skip)]
        pub stop: Arc<AtomicBool>,
    }
}
