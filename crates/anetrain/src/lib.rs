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
//! [`Model::generate`] and [`Model::export`] put the result to use. [`Model::with_layer`] adds a
//! layer of your own, and [`mil`] checks and runs your own MIL.

mod answers;
mod device;
mod error;
mod export;
mod generate;
#[cfg(feature = "hub")]
mod hub;
mod layer;
pub mod mil;
mod model;

pub use anetrain_data::{DataOptions, HoldOut};
pub use anetrain_train::answers::{Answer, AnswerOptions, Answering, Matches};
pub use anetrain_train::generate::{Finish, GenerateOptions, Generation};
pub use anetrain_train::{EvalOptions, Optimizer, Quantization, Schedule, Score, TrainOptions};
pub use device::{AneForm, Device, DeviceKind, DeviceOptions, WeightGrads};
pub use error::{Error, Result};
pub use export::{Dtype, ExportOptions, Format};
pub use generate::{Conversation, Generator};
pub use layer::{Init, Layer, Tensor};
pub use model::{LoadOptions, Model};

/// What a run reports as it goes. `events.jsonl` and `--json` hold the same events as JSON.
pub mod events {
    pub use anetrain_events::{
        Checkpoint, DataSummary, End, Evaluation, Event, Notice, Outcome, Placement, Power, Sample,
        Start, Step,
    };
}

/// What the command line needs beyond the library. None of it is a stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::device::driver;
    pub use crate::model::{open, train, with_tokenizer};

    /// The device as the internal crates know it.
    pub fn device(device: &crate::Device) -> &dyn anetrain_ir::Device {
        &*device.inner
    }

    /// The model and its tokenizer as the internal crates know them.
    pub fn subject(model: &crate::Model) -> &anetrain_train::Subject {
        &model.subject
    }
}
