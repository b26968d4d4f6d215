//! Takes MIL text to a loaded program: from the system's cache if it can, else by compiling.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use objc2::msg_send;
use objc2::rc::autoreleasepool;
use objc2::runtime::AnyObject;

use super::failure::{MOMENT, RECOMPILE, Stage, attempt, is_cancelled, retry_once};
use super::foundation::{NIL, Object, data, dictionary, number, text};
use super::framework::Classes;
use super::staging::Staging;
use super::watchdog::Watchdog;
use super::{QOS, failed};
use crate::apple::Options;
use crate::{DriverError, ErrorKind, Result, refused, stalled};

/// An object of the framework that the watchdog's thread may use.
#[derive(Clone)]
pub struct Shared(pub Object);

// SAFETY: models and requests belong to no thread. A loaded model is only read, and public reports
// run one from several threads at once. Whoever owns a request submits it once at a time.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

impl Shared {
    pub fn object(&self) -> &AnyObject {
        &self.0
    }
}

/// An `_ANEInMemoryModel` that holds one of the engine's program slots until it is dropped.
pub struct Program {
    pub model: Shared,
    pub watchdog: Arc<Watchdog>,
}

impl Drop for Program {
    /// Releasing a model does not unload it, and slots are few (R10).
    fn drop(&mut self) {
        // An unload is a request too, which a stalled engine must not get (R53).
        if self.watchdog.check().is_err() {
            return;
        }
        autoreleasepool(|_| {
            // An unload deletes the staging folder, which another compile may be reading. Freeing
            // the slot matters more than the lock, and nobody is left to act on a failure.
            let _staging = Staging::lock();
            let model = self.model.clone();
            let _ = self.watchdog.run(move || {
                // SAFETY: `Classes` has checked the method's types.
                attempt(Stage::Unload, |error| unsafe {
                    msg_send![model.object(), unloadWithQoS: QOS, error: error]
                })
            });
        });
    }
}

pub struct Loader {
    pub classes: Classes,
    pub watchdog: Arc<Watchdog>,
    options: Options,
    last_crash: Mutex<Option<Instant>>,
}

impl Loader {
    pub fn new(classes: Classes, options: &Options) -> Self {
        let watchdog = Arc::new(Watchdog::new(options.longest_call));
        Self { classes, watchdog, options: options.clone(), last_crash: Mutex::new(None) }
    }

    pub fn load(&self, source: &str, blob: Option<&[u8]>) -> Result<Program> {
        self.watchdog.check()?;
        let descriptor = self.descriptor(source, blob)?;
        let mut model = self.model(&descriptor)?;
        let mut staging = Staging::lock()?;
        if self.is_cached(&model) {
            if !self.options.recompile {
                match self.load_compiled(&model) {
                    Err(error) if compile_may_mend(&error) => model = self.model(&descriptor)?,
                    result => return result,
                }
            }
            // A compile would find the bad build in the cache, and keep it (R51).
            purge(self.classes, &model);
        }
        // SAFETY: `Classes` has checked the method's types.
        let name: Option<Object> = unsafe { msg_send![&model, hexStringIdentifier] };
        let name = name.as_deref().and_then(text);
        let name = name.ok_or_else(|| failed("the program has no identifier"))?;
        staging.write(&name, source, blob)?;
        self.compile(&model)?;
        self.load_compiled(&model)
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

    /// Loads can fail for a moment for no reason of ours, and for seconds after another process's
    /// exit (R55). One that is still cancelled after that has met a stalled engine.
    fn load_compiled(&self, model: &Object) -> Result<Program> {
        let model = Shared(model.clone());
        let load = || {
            let model = model.clone();
            self.watchdog.run(move || {
                // SAFETY: `Classes` has checked the method's types; the options must not be nil.
                attempt(Stage::Load, |error| unsafe {
                    msg_send![model.object(), loadWithQoS: QOS, options: &*dictionary([]), error: error]
                })
            })
        };
        let pause = |error: &DriverError| {
            Some(if is_cancelled(&error.message) {
                self.options.pause_after_cancel
            } else {
                MOMENT
            })
        };
        match retry_once(pause, load) {
            Ok(()) => Ok(Program { model, watchdog: self.watchdog.clone() }),
            Err(error) if error.kind != ErrorKind::Stalled && is_cancelled(&error.message) => {
                Err(self.watchdog.note(stalled(&error.message)))
            }
            Err(error) => Err(error),
        }
    }

    fn compile(&self, model: &Object) -> Result<()> {
        let mut last_crash = self.last_crash.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(crash) = last_crash.take() {
            std::thread::sleep(self.options.pause_after_crash.saturating_sub(crash.elapsed()));
        }
        let compile = || {
            let model = Shared(model.clone());
            self.watchdog.run_compile(move || {
                // SAFETY: `Classes` has checked the method's types; the options must not be nil.
                attempt(Stage::Compile, |error| unsafe {
                    msg_send![model.object(), compileWithQoS: QOS, options: &*dictionary([]), error: error]
                })
            })
        };
        let pause =
            |error: &DriverError| (error.kind == ErrorKind::OutOfResources).then_some(MOMENT);
        retry_once(pause, compile).inspect_err(|error| {
            if error.kind == ErrorKind::CompilerCrashed {
                *last_crash = Some(Instant::now());
            }
        })
    }
}

/// A full engine is still full after a compile, unless a compile is what the system asks for.
fn compile_may_mend(error: &DriverError) -> bool {
    match error.kind {
        ErrorKind::Stalled => false,
        ErrorKind::OutOfResources => error.message.contains(RECOMPILE),
        _ => true,
    }
}

/// Removes a model's compiled program from the system's cache.
pub fn purge(classes: Classes, model: &AnyObject) {
    if classes.can_purge {
        // SAFETY: `can_purge` says that the method exists with these types.
        let () = unsafe { msg_send![model, purgeCompiledModel] };
    }
}
