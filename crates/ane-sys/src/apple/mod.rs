//! Apple's driver, over the private `AppleNeuralEngine` framework.
//!
//! It has not run on a Mac. Its calls follow public reports (see `docs/hardware.md`), and are
//! tested against the Objective-C double in `anetrain-ane-double`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::{Driver, DriverError};

#[cfg(any(target_os = "macos", feature = "gnustep"))]
mod native;

#[cfg(not(any(target_os = "macos", feature = "gnustep")))]
mod native {
    use super::{Arc, Driver, DriverError, Options, Survey};

    pub fn open(_: &Options) -> Result<Arc<dyn Driver>, DriverError> {
        Err(not_a_mac())
    }

    pub fn survey(_: &Options) -> Result<Survey, DriverError> {
        Err(not_a_mac())
    }

    fn not_a_mac() -> DriverError {
        DriverError::new(crate::ErrorKind::Unavailable, "this is not a Mac with Apple silicon")
    }
}

/// Opens this machine's Neural Engine, or says why there is none.
pub fn open() -> Result<Arc<dyn Driver>, DriverError> {
    Options::default().open()
}

/// How to reach the engine.
#[derive(Clone, Debug)]
pub struct Options {
    /// The library that defines the private classes.
    pub framework: PathBuf,
    /// Ignores the system's cache of compiled programs, which can hold a bad build (R51).
    /// By default it is on if `ANETRAIN_RECOMPILE` is `1`.
    pub recompile: bool,
    /// How long the compiler service is left alone after it has crashed (R46).
    pub pause_after_crash: Duration,
    /// How long to wait when a load is cancelled, as it is just after another process exits (R55).
    pub pause_after_cancel: Duration,
    /// A load or a call that takes this long counts as a stall. A stalled one takes 100 s (R53).
    pub longest_call: Duration,
    /// The file in the user's temporary folder whose lock keeps other processes off the engine.
    pub lock_name: String,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            framework:
                "/System/Library/PrivateFrameworks/AppleNeuralEngine.framework/AppleNeuralEngine"
                    .into(),
            recompile: std::env::var_os("ANETRAIN_RECOMPILE").is_some_and(|value| value == "1"),
            pause_after_crash: Duration::from_secs(15),
            pause_after_cancel: Duration::from_secs(10),
            longest_call: Duration::from_secs(60),
            lock_name: "anetrain-engine.lock".into(),
        }
    }
}

impl Options {
    /// Opens the engine, or says why there is none.
    pub fn open(&self) -> Result<Arc<dyn Driver>, DriverError> {
        if std::env::var_os("ANETRAIN_ENGINE").is_some_and(|value| value == "off") {
            return Err(DriverError::new(crate::ErrorKind::Unavailable, "ANETRAIN_ENGINE is off"));
        }
        native::open(self)
    }

    /// What the framework offers. It works wherever the library loads, even if `open` fails.
    pub fn survey(&self) -> Result<Survey, DriverError> {
        native::survey(self)
    }
}

/// The private API as this system has it.
#[derive(Clone, Debug)]
pub struct Survey {
    /// Every private method that the driver may call.
    pub selectors: Vec<Selector>,
    /// What `_ANEDeviceInfo` answers, by selector. None of it identifies a machine or a person.
    pub device: Vec<(&'static str, String)>,
}

/// One private method.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Selector {
    /// Such as `-[_ANEInMemoryModel unloadWithQoS:error:]`.
    pub name: String,
    /// Whether the driver cannot work without it.
    pub required: bool,
    /// The runtime's type encoding; `None` if the class or the method is missing.
    pub encoding: Option<String>,
    /// Whether it exists with the types that the driver passes and expects.
    pub usable: bool,
}
