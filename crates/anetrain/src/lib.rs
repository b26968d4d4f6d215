//! Train and fine-tune transformers on Apple's Neural Engine, or on any CPU.
//!
//! Open a [`Model`] and a [`Device`], and train. The run folder then opens as a model of its own.
//!
//! ```no_run
//! use anetrain::events::Event;
//! use anetrain::{Device, DeviceKind, EvalOptions, Model, TrainOptions};
//!
//! let device = Device::new(DeviceKind::AUTO)?;
//! let mut options = TrainOptions::default();
//! options.lora_rank = Some(8);
//!
//! let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! model.train(&device, "train.jsonl", "run", &options, |event| {
//!     if let Event::Step(step) = event {
//!         println!("step {}: loss {:.3}", step.step, step.loss);
//!     }
//! })?;
//!
//! let score = Model::load("run")?.evaluate(&device, "test.jsonl", &EvalOptions::default())?;
//! println!("perplexity {:.2}", score.perplexity());
//! # Ok::<(), anetrain::Error>(())
//! ```
//!
//! [`Model::generate`], [`Model::server`] and [`Model::export`] put the result to use. [`Model::with_layer`] adds a
//! layer of your own, [`Model::session`] a loss of your own, and [`mil`] checks and runs your own MIL.

// The commands reach the library by its public name, as any other program does.
extern crate self as anetrain;

mod answers;
mod card;
mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod device;
#[doc(hidden)]
pub mod diagnostics;
mod error;
mod evaluate;
mod export;
mod generate;
#[cfg(feature = "hub")]
mod hub;
mod int8;
mod layer;
mod memory;
pub mod mil;
mod model;
mod objective;
mod options;
mod plan;
mod ranks;
mod run;
mod serve;
mod session;
mod store;
mod tokenize;
mod train_tokenizer;

pub use anetrain_data::{DataOptions, HoldOut};
pub use anetrain_formats::BaseDtype;
pub use anetrain_ir::{Batch, Estimate};
pub use anetrain_kernels::default_threads;
pub use answers::{Answer, AnswerOptions, Answering, Matches};
pub use device::{AneForm, Device, DeviceKind, DeviceOptions, Precision, WeightGrads};
pub use error::{Error, ErrorKind, Result};
pub use evaluate::{EvalOptions, Score};
pub use export::{Dtype, ExportOptions, Format};
pub use generate::{
    Conversation, Finish, GenerateOptions, Generation, Generator, Prompt, Prompter,
};
pub use layer::{Init, Layer, Tensor};
pub use model::{LoadOptions, Model};
pub use objective::Objective;
pub use options::{Optimizer, Quantization, Schedule, TrainOptions};
pub use plan::Plan;
pub use ranks::Ranks;
pub use run::SavedRun;
pub use serve::{ServeOptions, Server};
pub use session::Session;
pub use tokenize::{Example, TokenizeOptions, Tokenized};
pub use train_tokenizer::{TokenizerOptions, TrainedTokenizer, train_tokenizer};

/// What a run reports as it goes. `events.jsonl` and `--json` hold the same events as JSON.
pub mod events {
    pub use anetrain_events::{
        Checkpoint, DataSummary, End, Evaluation, Event, Metrics, Notice, Outcome, Placement,
        Power, Sample, Scoring, Start, Step,
    };
}
