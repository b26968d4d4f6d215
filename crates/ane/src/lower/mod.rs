//! Lowers IR functions to fp16 graphs. `function` has the stages, and each other file some ops.
//!
//! Activations are `[1, C, 1, T]`, matrices `[1, 1, O, I]` and vectors `[1, C, 1, 1]`. Channels
//! and each sequence are padded to [`crate::graph::ALIGN`], and padding channels always hold zero.

mod attention;
mod classifier;
mod elementwise;
mod function;
mod norm;
mod ports;
mod product;
mod scaled;

pub use attention::cached_attention;
pub use classifier::{SHARE_SCALE, classifier_backward, classifier_forward};
pub use function::{decompose, insert_scales, is_residual, residual_block, rewrite};
pub use ports::{Feed, Geometry, Input, Lowered, Span, Table, port_shape};
