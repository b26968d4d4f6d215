//! A surface in ordinary memory.

use std::sync::{PoisonError, RwLock};

use crate::{DriverError, ErrorKind, Surface};

/// A [`Surface`] for drivers that compute on the host.
#[derive(Debug)]
pub struct MemorySurface(RwLock<memmap2::MmapMut>);

impl MemorySurface {
    /// A zeroed, page-aligned surface of exactly `bytes`.
    pub fn new(bytes: usize) -> Result<Self, DriverError> {
        let memory = memmap2::MmapMut::map_anon(bytes).map_err(|cause| {
            let message = format!("no surface of {bytes} bytes: {cause}");
            DriverError::new(ErrorKind::OutOfResources, message)
        })?;
        Ok(Self(RwLock::new(memory)))
    }
}

// Any bytes are a valid surface, so a lock that a panic poisoned is still good.
impl Surface for MemorySurface {
    fn size(&self) -> usize {
        self.0.read().unwrap_or_else(PoisonError::into_inner).len()
    }

    fn read(&self, view: &mut dyn FnMut(&[u8])) -> Result<(), DriverError> {
        view(&self.0.read().unwrap_or_else(PoisonError::into_inner));
        Ok(())
    }

    fn write(&self, fill: &mut dyn FnMut(&mut [u8])) -> Result<(), DriverError> {
        fill(&mut self.0.write().unwrap_or_else(PoisonError::into_inner));
        Ok(())
    }
}
