//! IOSurfaces: flat buffers that the host and the engine share.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, PoisonError, RwLock};

use objc2::encode::{Encoding, RefEncode};
use objc2::runtime::AnyObject;

use super::failed;
use super::foundation::{dictionary, number};
use super::watchdog::Watchdog;
use crate::{DriverError, ErrorKind, Surface};

/// What an `IOSurfaceRef` points to.
#[repr(C)]
pub struct Opaque([u8; 0]);

// SAFETY: this is the encoding of `IOSurfaceRef`.
unsafe impl RefEncode for Opaque {
    const ENCODING_REF: Encoding = Encoding::Pointer(&Encoding::Struct("__IOSurface", &[]));
}

#[cfg_attr(target_os = "macos", link(name = "IOSurface", kind = "framework"))]
unsafe extern "C" {
    fn IOSurfaceCreate(properties: &AnyObject) -> Option<NonNull<Opaque>>;
    fn IOSurfaceGetAllocSize(surface: NonNull<Opaque>) -> usize;
    fn IOSurfaceGetBaseAddress(surface: NonNull<Opaque>) -> *mut c_void;
    fn IOSurfaceLock(surface: NonNull<Opaque>, options: u32, seed: *mut u32) -> i32;
    fn IOSurfaceUnlock(surface: NonNull<Opaque>, options: u32, seed: *mut u32) -> i32;
}

#[cfg_attr(target_os = "macos", link(name = "CoreFoundation", kind = "framework"))]
unsafe extern "C" {
    fn CFRelease(object: *const c_void);
}

/// A page on Apple silicon. Whole pages satisfy every report on small surfaces (R7), and Metal.
const PAGE: usize = 16_384;
const READ_WRITE: u32 = 0;
const READ_ONLY: u32 = 1;

pub struct IoSurface {
    handle: NonNull<Opaque>,
    bytes: usize,
    /// The system's lock only keeps caches coherent. This one keeps a writer, be it the host or
    /// the engine, apart from everybody else.
    pub access: RwLock<()>,
    watchdog: Arc<Watchdog>,
}

// SAFETY: IOSurface's functions may be called from any thread, and `access` guards the memory.
unsafe impl Send for IoSurface {}
// SAFETY: as above.
unsafe impl Sync for IoSurface {}

impl IoSurface {
    pub fn new(wanted: usize, watchdog: Arc<Watchdog>) -> Result<Self, DriverError> {
        let refused = || {
            let message = format!("the system gave no surface of {wanted} bytes");
            DriverError::new(ErrorKind::OutOfResources, message)
        };
        let bytes = wanted.max(1).checked_next_multiple_of(PAGE).ok_or_else(refused)?;
        let properties = dictionary([
            ("IOSurfaceWidth", number(bytes)),
            ("IOSurfaceHeight", number(1)),
            ("IOSurfaceBytesPerElement", number(1)),
            ("IOSurfaceBytesPerRow", number(bytes)),
            ("IOSurfaceAllocSize", number(bytes)),
            ("IOSurfacePixelFormat", number(0)),
        ]);
        // SAFETY: an `NSDictionary` is a `CFDictionary`. We own the result, and release it on drop.
        let handle = unsafe { IOSurfaceCreate(&properties) }.ok_or_else(refused)?;
        let surface = Self { handle, bytes, access: RwLock::new(()), watchdog };
        // SAFETY: the surface is alive.
        if unsafe { IOSurfaceGetAllocSize(handle) } < bytes {
            return Err(refused());
        }
        // SAFETY: the surface has this many bytes, and nothing else refers to it yet.
        surface.locked(READ_WRITE, |start| unsafe { start.write_bytes(0, bytes) })?;
        Ok(surface)
    }

    pub fn handle(&self) -> *mut Opaque {
        self.handle.as_ptr()
    }

    fn locked(&self, options: u32, work: impl FnOnce(NonNull<u8>)) -> Result<(), DriverError> {
        let check = |verb: &str, status: i32| match status {
            0 => Ok(()),
            _ => Err(failed(format!("could not {verb} a surface: status {status:#x}"))),
        };
        // SAFETY: the surface is alive, and the seed may be null.
        check("lock", unsafe { IOSurfaceLock(self.handle, options, null_mut()) })?;
        // SAFETY: the surface is alive and locked.
        let start = NonNull::new(unsafe { IOSurfaceGetBaseAddress(self.handle) });
        let worked = start.map(|start| work(start.cast()));
        // SAFETY: it was locked above, with the same options.
        check("unlock", unsafe { IOSurfaceUnlock(self.handle, options, null_mut()) })?;
        worked.ok_or_else(|| failed("a surface has no address"))
    }
}

// Any bytes are a valid surface, so a lock that a panic poisoned is still good.
impl Surface for IoSurface {
    fn size(&self) -> usize {
        self.bytes
    }

    fn read(&self, view: &mut dyn FnMut(&[u8])) -> Result<(), DriverError> {
        let _shared = self.access.read().unwrap_or_else(PoisonError::into_inner);
        self.locked(READ_ONLY, |start| {
            // SAFETY: the bytes are initialised, and `access` keeps writers out.
            view(unsafe { std::slice::from_raw_parts(start.as_ptr(), self.bytes) });
        })
    }

    fn write(&self, fill: &mut dyn FnMut(&mut [u8])) -> Result<(), DriverError> {
        // An abandoned call may still be using the surface.
        self.watchdog.check()?;
        let _alone = self.access.write().unwrap_or_else(PoisonError::into_inner);
        self.locked(READ_WRITE, |start| {
            // SAFETY: the bytes are initialised, and `access` keeps everybody else out.
            fill(unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), self.bytes) });
        })
    }
}

impl Drop for IoSurface {
    fn drop(&mut self) {
        // SAFETY: this gives up the reference that `IOSurfaceCreate` returned.
        unsafe { CFRelease(self.handle.as_ptr().cast()) }
    }
}
