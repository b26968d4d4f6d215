//! Generating text on any device's [`anetrain_ir::Decoder`].
//!
//! A [`Prompter`] makes prompts, and a `Batcher` continues several at once. A [`Generator`] loads a model
//! for one, and holds conversations. The server and a session each drive a `Batcher` of their own.

mod batcher;
mod bench;
mod generator;
mod options;
mod prompt;
mod sampler;
mod writing;

pub(crate) use batcher::{Batcher, default_sequences};
pub use bench::Rates;
pub use generator::{Conversation, Generator};
pub use options::{Finish, GenerateOptions, Generation};
pub(crate) use prompt::check_room;
pub use prompt::{Prompt, Prompter};
pub(crate) use sampler::Sampler;
pub(crate) use writing::Request;
