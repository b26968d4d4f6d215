//! Model architectures, under Hugging Face's parameter names.
//!
//! A [`Config`] is a checked `config.json`. An [`Architecture`] adds what training may put on top
//! of it (an adapter, int8 scales, a researcher's layers) and builds the program that devices run.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod architecture;
mod config;
mod custom;
mod families;
mod fields;
mod file_types;
mod init;
mod layers;
mod linear;
mod lora;
mod mlx_config;
mod presets;
mod rope;
mod scales;
mod spec;
mod stored;

pub use architecture::{Architecture, CLASSIFIER, EMBEDDING, FINAL_NORM};
pub use config::Config;
pub use custom::{CUSTOM_PREFIX, CustomLayer, Declared, LayerBuilder};
pub use families::Family;
pub use file_types::FileTypes;
pub use init::Init;
pub use linear::{Linear, Site};
pub use lora::Lora;
pub use presets::{PRESETS, preset};
pub use rope::{Rope, RopeScaling};
pub use scales::Scales;
pub use spec::{Attention, Features, LayerSpec, Mixer};
pub use stored::{Part, Place};

/// A model that cannot be built, with a message that is fit to show to the user.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A setting is malformed or out of range.
    #[error("{0}")]
    Invalid(String),
    /// A setting asks for mathematics that anetrain does not support.
    #[error("{0}")]
    Unsupported(String),
    /// A layer breaks a rule of the IR.
    #[error(transparent)]
    Ir(#[from] anetrain_ir::Error),
}

/// The result of anything that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
