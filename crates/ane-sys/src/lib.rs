//! The Neural Engine driver seam, and Apple's driver.
//!
//! A [`Driver`] takes MIL text and a weight blob, and runs the compiled program on raw surfaces.
//! Apple's driver and the simulator get the very same bytes.
//!
//! Internal to anetrain: nothing here is a stable interface.

pub mod apple;
mod chip;
mod driver;
mod memory;

pub use chip::Chip;
pub use driver::{
    Driver, DriverError, DriverInfo, Element, ErrorKind, Model, Port, Request, Surface,
};
pub use memory::MemorySurface;
