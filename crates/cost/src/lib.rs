//! Estimates the Neural Engine's time for one call of a MIL program.
//!
//! A [`CostModel`] charges each op the longer of its arithmetic and its memory traffic, and gives
//! the sum as a [`Cost`], by [`OpKind`]. It measures nothing: `docs/cost-model.md` has the sources
//! of its constants, and its errors against published timings.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod cost;
mod dataflow;
mod kind;
mod model;
mod traffic;

pub use cost::Cost;
pub use kind::OpKind;
pub use model::CostModel;
