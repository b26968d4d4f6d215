//! The CPU device and its SIMD kernels.
//!
//! [`Cpu`] unrolls a program into a `schedule` of steps with planned memory, and runs them through
//! `kernels` on a `pool` of threads. Every matrix stays in the one layout that products read
//! (`kernels::panels`), so nothing is packed during a step. [`gemm`], [`optimizer_step`] and
//! [`sum_of_squares`] offer the same arithmetic on plain slices.
//!
//! Internal to anetrain: nothing here is a stable interface.

#![expect(unsafe_op_in_unsafe_fn, reason = "a kernel is unsafe as a whole, under one contract")]

#[cfg(target_os = "macos")]
mod accelerate;
mod decoder;
mod device;
mod gemm;
mod kernels;
mod loan;
mod memory;
mod model;
mod pass;
mod peak;
mod pool;
mod schedule;
mod simd;
mod state;
mod trainer;

pub use device::Cpu;
pub use gemm::{Matrix, gemm};
pub use kernels::optimizer::{optimizer_step, sum_of_squares};

#[cfg(test)]
mod tests;
