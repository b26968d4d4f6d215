//! The GPU device, on wgpu: Metal on a Mac and Vulkan elsewhere. It evaluates and generates.
//!
//! `steps` turns each function of the schedule into a few steps, `layers` binds those to buffers once for each
//! call, and `engine` runs the resulting launches. Matrices and cached keys and values are f16
//! where the adapter has it. Activations and all arithmetic are f32.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod context;
mod decoder;
mod device;
mod engine;
mod evaluator;
mod handover;
mod kernels;
mod launch;
mod layers;
#[cfg(target_vendor = "apple")]
mod metal;
mod sizes;
mod steps;
mod weights;

pub use context::GpuOptions;
pub use device::Gpu;
