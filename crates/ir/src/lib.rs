//! The tensor IR, its autodiff and passes, and the seam that devices implement.
//!
//! A model is a [`Program`]: an embedding, calls to [`Function`]s, and a classifier.
//! [`differentiate`] derives each function's backward pass once, and a [`Schedule`] puts both passes
//! of the whole model in order. A [`Device`] runs [`passes`] on that and compiles the result.
//! [`Reference`] is the f64 interpreter that every device answers to.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod autodiff;
mod batch;
mod builder;
mod decoder;
mod device;
mod dropout;
mod error;
mod function;
mod fused;
pub mod int8;
pub mod interpret;
mod likeliest;
mod op;
mod optimizer;
pub mod passes;
mod plan;
mod program;
mod reference;
mod schedule;
mod shapes;
mod storage;
mod sum;
mod text;
mod token_rows;
mod weights;
mod whole_decoder;

pub use autodiff::{Derivative, Operand, Repeats, differentiate};
pub use batch::Batch;
pub use builder::{Builder, Expr};
pub use decoder::{
    Decoder, Feed, KvCache, MOST_SEQUENCES, check_caches, check_capacity, check_feed, check_feeds,
};
pub use device::{Activity, Device, Executable, Slot, Workload, cross_entropy, take_forward};
pub use dropout::Dropout;
pub use error::{Error, Result};
pub use function::{Function, Node, Type, Value};
pub use fused::{Activation, Fused};
pub use likeliest::{Highest, TopK};
pub use op::Op;
pub use optimizer::{Optimizer, Update};
pub use plan::{Estimate, Placement, Plan};
pub use program::{Call, Param, ParamId, Program, Skip};
pub use reference::Reference;
pub use schedule::{Action, Buffers, Callee, Schedule, Step, ValueId};
pub use shapes::{DeltaHeads, Heads, Rotation};
pub use storage::{Affine, Float, Grid, Storage};
pub use sum::{BackwardPass, GradientSum, Lend, Loan, PART_ROWS};
pub use token_rows::{TokenRows, WithTokenRows};
pub use weights::{BLOCK_ROWS, Weights};
pub use whole_decoder::whole_decoder;
