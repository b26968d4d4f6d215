//! The CPU device.
//!
//! [`Cpu`] unrolls the IR's schedule into a list of kernels with planned memory (`schedule`), and
//! runs them (`pass`) on a pool of threads. `ops` has the kernels other than products. Every matrix
//! stays in the one layout that products read, [`anetrain_kernels::Panels`], and a frozen one in its
//! storage type.
//!
//! Internal to anetrain: nothing here is a stable interface.

#![expect(unsafe_op_in_unsafe_fn, reason = "a kernel is unsafe as a whole, under one contract")]

mod decoder;
mod device;
mod loan;
mod model;
mod offsets;
mod ops;
mod pass;
mod recurrence;
mod schedule;
mod sequence;
mod state;
mod targets;
mod trainer;

pub use device::Cpu;

#[cfg(test)]
mod tests;
