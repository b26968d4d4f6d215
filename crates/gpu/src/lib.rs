//! The GPU device, on wgpu.
//!
//! Internal to anetrain: nothing here is a stable interface.
