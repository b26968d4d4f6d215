//! Views of a run. Each one reads events and nothing else.
//!
//! Internal to anetrain: nothing here is a stable interface.

pub mod dashboard;
mod figures;
mod metric;
mod progress;
pub mod report;
mod tensorboard;
mod wording;

pub use progress::Progress;
pub use tensorboard::TensorBoard;
pub use wording::{power, state};
