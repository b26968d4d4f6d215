//! Train and fine-tune transformers on Apple's Neural Engine, or on any CPU.

mod device;
mod error;
#[cfg(feature = "hub")]
mod hub;

pub use device::{AneForm, Device, DeviceKind, DeviceOptions, WeightGrads};
pub use error::{Error, Result};

/// What the command line needs beyond the library. None of it is a stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::device::driver;
    #[cfg(feature = "hub")]
    pub use crate::hub::fetch;

    /// The device as the internal crates know it.
    pub fn device(device: &crate::Device) -> &dyn anetrain_ir::Device {
        &*device.inner
    }
}
