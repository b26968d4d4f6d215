//! The CPU device and its SIMD kernels.
//!
//! Internal to anetrain: nothing here is a stable interface.
