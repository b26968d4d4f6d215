//! The CPU device and its SIMD kernels.
//!
//! Internal to anetrain: nothing here is a stable interface.

#![expect(unsafe_op_in_unsafe_fn, reason = "a kernel is unsafe as a whole, under one contract")]
#![allow(dead_code)]

#[cfg(target_os = "macos")]
mod accelerate;
mod gemm;
mod kernels;
mod simd;

pub use gemm::{Matrix, Write, gemm, gemm_serial};
pub use kernels::optimizer::{optimizer_step, sum_of_squares};
