//! The tensor IR, its autodiff and the seam that devices implement.
//!
//! A model is a [`Program`]: an embedding, a chain of calls to [`Function`]s, and a classifier.
//! [`differentiate`] derives each function's backward pass once, and a [`Device`] compiles the
//! result. [`Reference`] is the f64 interpreter that every device answers to.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod autodiff;
mod builder;
mod device;
mod error;
mod function;
pub mod int8;
pub mod interpret;
mod op;
mod program;
mod reference;
mod text;

pub use autodiff::{Derivative, Operand, differentiate};
pub use builder::{Builder, Tensor};
pub use device::{
    Activity, Batch, Decoder, Device, Executable, GradientSink, KvCache, Optimizer, Placement,
    Plan, Slot, Update, Weights, Workload, check_feed,
};
pub use error::{Error, Result};
pub use function::{Function, Node, Type, Value};
pub use op::{Heads, Op, Rotation};
pub use program::{Call, Param, ParamId, Program};
pub use reference::Reference;
