//! An Objective-C stand-in for Apple's private framework, to test the driver on Linux:
//! `cargo test -p anetrain-ane-double --features gnustep`.
//!
//! It shows that the driver agrees with our reading of public reports, not with a Mac.
//! `objc/engine.m` describes the scripts that it takes for programs.
//!
//! Internal to anetrain: nothing here is a stable interface.
#![cfg(feature = "gnustep")]

use std::ffi::{CStr, c_char};
use std::path::Path;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use anetrain_ane_sys::apple::Options;

unsafe extern "C" {
    fn double_cell(name: *const c_char) -> &'static AtomicI64;
}

fn cell(name: &CStr) -> &'static AtomicI64 {
    // SAFETY: the function copies the name, and returns a static `long` that is used atomically.
    unsafe { double_cell(name.as_ptr()) }
}

/// One of the double's counts, such as `compiles`, loaded `programs` or living `objects`.
pub fn count(name: &CStr) -> i64 {
    cell(name).load(SeqCst)
}

/// Runs `work` with a fault switched on, such as `null_surface`.
pub fn with_fault<T>(name: &CStr, work: impl FnOnce() -> T) -> T {
    cell(name).store(1, SeqCst);
    let result = work();
    cell(name).store(0, SeqCst);
    result
}

/// A run of bytes that belongs to the other side of a call.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Bytes {
    /// Null if there are none.
    pub start: *mut u8,
    /// How many.
    pub length: usize,
}

/// Something that understands MIL, to stand behind the double.
#[repr(C)]
#[derive(Debug)]
pub struct Backend {
    /// The script for a program. It must last for good, and number the program under `program`.
    pub script: unsafe extern "C" fn(text: Bytes, blob: Bytes) -> Bytes,
    /// Runs a program on one surface for each of its ports.
    pub run:
        unsafe extern "C" fn(program: i64, inputs: *const Bytes, outputs: *const Bytes) -> bool,
}

/// Makes the double take real MIL from now on.
pub fn set_backend(backend: &'static Backend) {
    cell(c"backend").store(std::ptr::from_ref(backend).expose_provenance() as i64, SeqCst);
}

/// Options that reach the framework as reports describe it.
pub fn known_api() -> Options {
    options("libdouble_engine.so")
}

/// Options that reach a framework with a class and a method gone, and a type changed.
pub fn changed_api() -> Options {
    options("libdouble_engine_changed.so")
}

fn options(library: &str) -> Options {
    let framework = Path::new(env!("OUT_DIR")).join(library);
    // Test processes do not keep each other off the double.
    let lock_name = format!("anetrain-double-{}.lock", std::process::id());
    let (pause_after_crash, pause_after_cancel) = (Duration::ZERO, Duration::ZERO);
    Options {
        framework,
        recompile: false,
        pause_after_crash,
        pause_after_cancel,
        lock_name,
        ..Options::default()
    }
}
