//! The record of a training run.
//!
//! A run is a stream of [`Event`]s, one JSON object a line. Every view of a run derives from it.
//! The event types are public through the `anetrain` crate and are kept for good: a later release
//! may add events and fields, and readers ignore those that they do not know. The rest of this
//! crate is internal to anetrain.

mod event;
mod history;
mod log;
mod size;
mod terminal;

pub use event::{
    Checkpoint, DataSummary, End, Evaluation, Event, FORMAT_VERSION, Metrics, Notice, Outcome,
    Placement, Power, Sample, Scoring, Start, Step,
};
pub use history::History;
pub use log::{Error, FILE_NAME, MAX_LINE_BYTES, Reader, Writer};
pub use size::size;
pub use terminal::{printable, printable_json};
