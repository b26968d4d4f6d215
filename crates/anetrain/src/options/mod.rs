//! The options of training, and the settings that a run makes of them.

mod changes;
mod defaults;
mod schedule;
mod settings;
mod table;
mod values;

pub(crate) use defaults::{default_batch, default_seq};
pub use schedule::Schedule;
pub(crate) use settings::check_shape;
pub(crate) use table::Settings;
pub use table::TrainOptions;
pub use values::{Optimizer, Quantization};
pub(crate) use values::{from_names, non_negative, positive, probability, unknown};
