//! Model files: reading whatever `--model` names, and writing a model for other programs.
//!
//! A [`StoredModel`] holds open files and no weights. Each tensor is read when a device asks for it and
//! written as soon as it is fetched, so no second copy of a model is ever resident.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod base;
mod base_dtype;
mod error;
pub mod export;
mod float;
pub mod hugging_face;
mod kept;
mod layout;
mod llama2c;
mod maderix;
mod mlx;
mod model;
mod model_weights;
mod open;
mod outer_model;
mod peft;
mod peft_tables;
mod rounding;
mod safetensors;
mod save;
mod save_adapter;
mod scales;
mod side_files;
mod source;
mod tensors;
mod vocabulary;

pub use anetrain_disk::is_plain_name;
pub use anetrain_ir::Float;
pub use base_dtype::BaseDtype;
pub use error::{Error, Result};
pub use model::{Kind, StoredModel};
pub use model_weights::{ModelWeights, Trained, TrainedOn};
pub use open::{Resolver, is_hub_id};
pub use side_files::{PROCESSOR_FILES, SideFiles};
