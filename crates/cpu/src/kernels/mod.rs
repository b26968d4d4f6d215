//! The arithmetic, written once for every instruction set.
//!
//! Every `unsafe fn` here has one contract. Each [`Panels`] that it is given is laid out for its
//! vector type, has the shape that the function's comment gives, and lies in memory that nothing
//! else writes meanwhile. A result overlaps an operand only where the comment allows it.

pub(crate) mod optimizer;
pub(crate) mod panels;
pub(crate) mod tile;

pub(crate) use panels::Panels;
