//! One suite that holds every device to the f64 interpreter.
//!
//! A device's tests make a [`Suite`] and call each group that the device supports, one group to a
//! test. A group runs all of its cases, then panics with every failure by case and parameter.
//! [`Llama`], [`cases`] and the random inputs are here for a device's own tests too.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod cases;
mod compare;
mod contract;
mod decoding;
mod family_cases;
mod layers;
mod lending;
mod llama;
mod objectives;
mod optimizer;
mod passes;
mod random;
mod shapes;
mod suite;

pub use cases::{Case, cases, with_token_rows};
pub use compare::{read_slot, relative_error};
pub use family_cases::{delta_rule, windowed};
pub use layers::{Layer, Params, assemble};
pub use llama::Llama;
pub use random::{packed_batch, random_tokens, random_weights, whole_batch};
pub use suite::Suite;

/// The tolerance for a device that computes in f32.
pub const F32_TOLERANCE: f64 = 1e-4;
/// The tolerance for a device that rounds to fp16.
pub const FP16_TOLERANCE: f64 = 0.03;

/// AdamW with betas far enough apart that swapping them shows. The large epsilon keeps the step
/// a smooth function of the gradient, so that two precisions can be compared.
pub const ADAMW: anetrain_ir::Optimizer =
    anetrain_ir::Optimizer::AdamW { betas: [0.8, 0.95], epsilon: 0.02 };
