//! The Objective-C side. One source serves macOS and, in tests, GNUstep, so it uses `objc2` alone
//! and finds every class by name.
//!
//! Rust threads have no autorelease pool, so each entry from outside opens one.

mod claim;
mod device;
mod failure;
mod foundation;
mod framework;
mod loader;
mod model;
mod ports;
mod staging;
mod surface;
mod watchdog;

use std::sync::Arc;

use objc2::rc::autoreleasepool;

use self::device::DeviceFacts;
use self::framework::Framework;
use self::loader::Loader;
use self::model::LoadedModel;
use self::surface::IoSurface;
use super::{Options, Survey};
use crate::{CompiledProgram, Driver, DriverError, DriverInfo, ErrorKind, Result, Surface, failed};

/// The default quality of service, which nearly every report uses.
const QOS: u32 = 21;

struct AppleDriver {
    info: DriverInfo,
    loader: Loader,
    lock_name: String,
}

pub fn open(options: &Options) -> Result<Arc<dyn Driver>> {
    if cfg!(all(target_os = "macos", not(target_arch = "aarch64"))) {
        return Err(unavailable("this is an Intel build, and only Apple silicon has the engine"));
    }
    autoreleasepool(|_| {
        let framework = Framework::load(&options.framework)?;
        let classes = framework.classes()?;
        let info = DeviceFacts::read(&framework).engine()?;
        let loader = Loader::new(classes, options);
        Ok(Arc::new(AppleDriver { info, loader, lock_name: options.lock_name.clone() })
            as Arc<dyn Driver>)
    })
}

pub fn survey(options: &Options) -> Result<Survey> {
    autoreleasepool(|_| {
        let framework = Framework::load(&options.framework)?;
        let selectors = framework.selectors();
        Ok(Survey { selectors, device: DeviceFacts::read(&framework).rows() })
    })
}

fn unavailable(reason: impl Into<String>) -> DriverError {
    DriverError::new(ErrorKind::Unavailable, reason)
}

impl Driver for AppleDriver {
    fn info(&self) -> DriverInfo {
        self.info.clone()
    }

    fn load(&self, text: &str, blob: Option<&[u8]>) -> Result<Box<dyn CompiledProgram>> {
        self.claim()?;
        autoreleasepool(|_| {
            let model = LoadedModel::new(self.loader.classes, self.loader.load(text, blob)?)?;
            Ok(Box::new(model) as Box<dyn CompiledProgram>)
        })
    }

    fn surface(&self, bytes: usize) -> Result<Arc<dyn Surface>> {
        Ok(Arc::new(autoreleasepool(|_| IoSurface::new(bytes, self.loader.watchdog.clone()))?))
    }

    fn claim(&self) -> Result<()> {
        autoreleasepool(|_| claim::claim(&self.lock_name))
    }
}
