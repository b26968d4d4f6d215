//! The training loop, checkpoints, evaluation and generation. It never names a device.
//!
//! [`train`] checks a [`Job`] in `inputs` and `resume`, loads it in `start`, and takes its steps in
//! `run`. All that a user sees of it is a stream of events.
//!
//! The options and [`Score`] are public through the `anetrain` crate and are kept for good. The
//! rest is internal to anetrain.

pub mod answers;
mod bench;
mod checkpoint;
mod error;
mod evaluate;
mod folder;
pub mod generate;
mod inputs;
mod int8;
pub mod memory;
mod options;
mod ranks;
mod record;
mod resume;
mod run;
mod sample;
mod schedule;
mod settings;
mod start;
mod step;
mod subject;
mod trace;

pub use bench::Bench;
pub use checkpoint::Checkpoint;
pub use error::{Error, Result};
pub use evaluate::{EvalOptions, Score, evaluate};
pub use inputs::Prepared;
pub use int8::{Calibration, Quantization, quantized};
pub use options::{Optimizer, TrainOptions};
pub use ranks::{Alone, Ranks};
pub use record::{Origin, Record};
pub use schedule::Schedule;
pub use settings::Settings;
pub use start::{Job, train};
pub use subject::{Hub, Subject};
