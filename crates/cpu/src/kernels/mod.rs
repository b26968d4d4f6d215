//! The arithmetic, written once for every instruction set.
//!
//! Every `unsafe fn` here has one contract. Each [`Panels`] that it is given is laid out for its
//! vector type, has the shape that the function's comment gives, and lies in memory that nothing
//! else writes meanwhile. A result overlaps an operand only where the comment allows it. A
//! `workspace` has as many floats as the module's `workspace` function asks for.

pub(crate) mod attention;
#[cfg(any(test, target_os = "macos"))]
mod blas;
pub(crate) mod classifier;
pub(crate) mod elementwise;
pub(crate) mod embedding;
pub(crate) mod norm;
pub(crate) mod one_token;
pub(crate) mod optimizer;
pub(crate) mod panels;
pub(crate) mod product;
pub(crate) mod rope;
mod rows;
pub(crate) mod tile;

pub(crate) use panels::Panels;
