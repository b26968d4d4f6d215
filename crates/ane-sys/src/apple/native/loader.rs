//! Takes MIL text to a loaded program: from the system's cache if it can, else by compiling.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use objc2::msg_send;
use objc2::rc::autoreleasepool;
use objc2::runtime::AnyObject;

use super::failure::{RECOMPILE, Stage, attempt, retry_once};
use super::foundation::{NIL, Object, data, dictionary, number, text};
use super::framework::Classes;
use super::staging::Staging;
use super::{QOS, failed};
use crate::apple::Options;
use crate::{DriverError, ErrorKind, Result, refused};

/// An `_ANEInMemoryModel` that holds one of the engine's program slots until it is dropped.
pub struct Program(Object);

// SAFETY: a loaded model is only read, and public reports run one from several threads at once.
unsafe impl Send for Program {}
// SAFETY: as above.
unsafe impl Sync for Program {}

impl Program {
    pub fn object(&self) -> &AnyObject {
        &self.0
    }
}

impl Drop for Program {
    /// Releasing a model does not unload it, and slots are few (R10).
    fn drop(&mut self) {
        autoreleasepool(|_| {
            // An unload deletes the staging folder, which another compile may be reading. Freeing
            // the slot matters more than the lock, and nobody is left to act on a failure.
            let _staging = Staging::lock();
            // SAFETY: `Classes` has checked the method's types.
            let _ = attempt(Stage::Unload, |error| unsafe {
                msg_send![&self.0, unloadWithQoS: QOS, error: error]
            });
        });
    }
}

pub struct Loader {
    pub classes: Classes,
    recompile: bool,
    pause_after_crash: Duration,
    last_crash: Mutex<Option<Instant>>,
}

impl Loader {
    pub fn new(classes: Classes, options: &Options) -> Self {
        let (recompile, pause_after_crash) = (options.recompile, options.pause_after_crash);
        Self { classes, recompile, pause_after_crash, last_crash: Mutex::new(None) }
    }

    pub fn load(&self, source: &str, blob: Option<&[u8]>) -> Result<Program> {
        let descriptor = self.descriptor(source, blob)?;
        let mut model = self.model(&descriptor)?;
        let mut staging = Staging::lock()?;
        if self.is_cached(&model) {
            if self.recompile {
                self.purge(&model);
            } else {
                match load(&model) {
                    Ok(()) => return Ok(Program(model)),
                    Err(error) if !compile_may_mend(&error) => return Err(error),
                    Err(_) => model = self.model(&descriptor)?,
                }
            }
        }
        // SAFETY: `Classes` has checked the method's types.
        let name: Option<Object> = unsafe { msg_send![&model, hexStringIdentifier] };
        let name = name.as_deref().and_then(text);
        let name = name.ok_or_else(|| failed("the program has no identifier"))?;
        staging.write(&name, source, blob)?;
        self.compile(&model)?;
        load(&model)?;
        Ok(Program(model))
    }

    fn descriptor(&self, source: &str, blob: Option<&[u8]>) -> Result<Object> {
        // At most one file (R1), and an empty dictionary rather than nil (R3).
        let weights = match blob {
            Some(blob) => {
                let file = dictionary([("offset", number(0)), ("data", data(blob)?)]);
                dictionary([("@model_path/weights/weight.bin", file)])
            }
            None => dictionary([]),
        };
        let source = data(source.as_bytes())?;
        // SAFETY: `Classes` has checked the method's types; it takes data and a dictionary.
        let descriptor: Option<Object> = unsafe {
            msg_send![self.classes.descriptor, modelWithMILText: &*source, weights: &*weights, optionsPlist: NIL]
        };
        descriptor.ok_or_else(|| refused("the framework made no descriptor of the program"))
    }

    fn model(&self, descriptor: &AnyObject) -> Result<Object> {
        // SAFETY: `Classes` has checked the method's types; it takes a descriptor.
        let model: Option<Object> =
            unsafe { msg_send![self.classes.model, inMemoryModelWithDescriptor: descriptor] };
        model.ok_or_else(|| refused("the framework made no model of the program"))
    }

    fn is_cached(&self, model: &AnyObject) -> bool {
        // SAFETY: `has_cache` says that the method exists with these types.
        self.classes.has_cache && unsafe { msg_send![model, compiledModelExists] }
    }

    fn purge(&self, model: &AnyObject) {
        if self.classes.can_purge {
            // SAFETY: `can_purge` says that the method exists with these types.
            let () = unsafe { msg_send![model, purgeCompiledModel] };
        }
    }

    fn compile(&self, model: &AnyObject) -> Result<()> {
        let mut last_crash = self.last_crash.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(crash) = last_crash.take() {
            std::thread::sleep(self.pause_after_crash.saturating_sub(crash.elapsed()));
        }
        let compile = || {
            // SAFETY: `Classes` has checked the method's types; the options must not be nil.
            attempt(Stage::Compile, |error| unsafe {
                msg_send![model, compileWithQoS: QOS, options: &*dictionary([]), error: error]
            })
        };
        retry_once(|error| error.kind == ErrorKind::OutOfResources, compile).inspect_err(|error| {
            if error.kind == ErrorKind::CompilerCrashed {
                *last_crash = Some(Instant::now());
            }
        })
    }
}

/// A full engine is still full after a compile, unless a compile is what the system asks for.
fn compile_may_mend(error: &DriverError) -> bool {
    error.kind != ErrorKind::OutOfResources || error.message.contains(RECOMPILE)
}

/// Loads can fail for a moment for no reason of ours, such as another process's exit (R48).
fn load(model: &AnyObject) -> Result<()> {
    let load = || {
        // SAFETY: `Classes` has checked the method's types; the options must not be nil.
        attempt(Stage::Load, |error| unsafe {
            msg_send![model, loadWithQoS: QOS, options: &*dictionary([]), error: error]
        })
    };
    retry_once(|_| true, load)
}
