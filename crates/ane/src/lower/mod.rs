//! Lowers IR functions to fp16 graphs. `function` has the stages, `walk` goes through a function's
//! ops, and most other files have the fp16 form of some ops.
//!
//! Activations are `[1, C, 1, T]`, matrices `[1, 1, O, I]` and vectors `[1, C, 1, 1]`. Channels
//! and each sequence are padded to [`crate::graph::ALIGN`], and padding channels always hold zero.

mod attention;
mod attention_grad;
mod classifier;
mod conv;
mod delta_rule;
mod elementwise;
mod function;
mod gate;
mod heads;
mod norm;
mod ports;
mod product;
mod rewrites;
mod rope;
mod saved;
mod scaled;
mod sum_of_products;
mod tiles;
mod walk;

pub use attention::cached_attention;
pub use classifier::{
    LARGEST_LOGIT_CAP, LOGIT_GRADIENT_SCALE, Shard, cap_slope, classifier_backward,
    classifier_forward,
};
pub use function::{FunctionWork, decompose, is_residual};
pub use ports::{ChunkMask, Feed, Geometry, Input, Lowered, Span, Table, Turn, port_shape};
pub use rewrites::Rewrites;
pub use saved::{Saved, SavedKind};
pub use sum_of_products::THIN;
pub use tiles::{MOST_PARTS, Tiling, is_short_row};
