//! The Neural Engine driver seam, and Apple's driver.
//!
//! A [`Driver`] takes MIL text and a weight blob, and runs the compiled program on raw surfaces.
//! Apple's driver and the simulator get the very same bytes.
//!
//! Internal to anetrain: nothing here is a stable interface.

pub mod apple;
mod driver;
mod memory;

pub use anetrain_chip::Chip;
pub use driver::*;
pub use memory::MemorySurface;
