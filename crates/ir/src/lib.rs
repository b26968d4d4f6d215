//! The tensor IR, its autodiff and the seam that devices implement.
//!
//! A model is a [`Program`]: an embedding, a chain of calls to [`Function`]s, and a classifier.
//! [`differentiate`] derives each function's backward pass once, and a [`Device`] compiles the
//! result. [`Reference`] is the f64 interpreter that every device answers to.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod autodiff;
mod batch;
mod builder;
mod decoder;
mod device;
mod error;
mod function;
pub mod int8;
pub mod interpret;
mod op;
mod plan;
mod program;
mod reference;
mod sum;
mod text;
mod token_rows;

pub use autodiff::{Derivative, Operand, differentiate};
pub use batch::Batch;
pub use builder::{Builder, Tensor};
pub use decoder::{Decoder, KvCache, check_caches, check_capacity, check_feed};
pub use device::{Activity, Device, Executable, Optimizer, Slot, Update, Weights, Workload};
pub use error::{Error, Result};
pub use function::{Function, Node, Type, Value};
pub use op::{Heads, Op, Rotation};
pub use plan::{Placement, Plan};
pub use program::{Call, Param, ParamId, Program};
pub use reference::Reference;
pub use sum::{BackwardPass, GradientSum, Lend, Loan, PART_ROWS, Stage, Unfinished};
pub use token_rows::{TokenRows, WithTokenRows};
