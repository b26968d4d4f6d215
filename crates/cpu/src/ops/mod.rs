//! The kernels of the IR's ops, written once for every instruction set.
//!
//! Every `unsafe fn` here has the contract that [`anetrain_kernels`] states. A `workspace` has as
//! many floats as the module's `workspace` function asks for.

pub(crate) mod attention;
pub(crate) mod cached_attention;
pub(crate) mod classifier;
pub(crate) mod conv;
pub(crate) mod delta_rule;
pub(crate) mod dropout;
pub(crate) mod elementwise;
pub(crate) mod embedding;
pub(crate) mod norm;
pub(crate) mod one_token;
pub(crate) mod rope;
mod rows;
