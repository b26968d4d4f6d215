//! Turns the framework's `BOOL` and `NSError` into errors that say what to do.

use std::time::Duration;

use objc2::runtime::AnyObject;

use super::foundation::error_parts;
use crate::{DriverError, ErrorKind, stalled};

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Compile,
    Load,
    Evaluate,
    Unload,
}

/// Makes a call that reports failure through its result and, sometimes, an `NSError`.
pub fn attempt(
    stage: Stage,
    call: impl FnOnce(*mut *mut AnyObject) -> bool,
) -> Result<(), DriverError> {
    let mut error: *mut AnyObject = std::ptr::null_mut();
    if call(&raw mut error) {
        return Ok(());
    }
    // SAFETY: it is still nil, or an autoreleased object, and the caller's pool is open.
    let parts = unsafe { error.as_ref() }.and_then(error_parts);
    let verb = match stage {
        Stage::Compile => "compile",
        Stage::Load => "load",
        Stage::Evaluate => "run",
        Stage::Unload => "unload",
    };
    let (code, cause) = match parts {
        Some((domain, code, text)) => (code, format!("{text} ({domain}, code {code})")),
        None => (0, "the system gave no reason".into()),
    };
    // A load may be cancelled for a passing reason (R55), so the loader decides.
    if stage != Stage::Load && is_cancelled(&cause) {
        return Err(stalled(&cause));
    }
    let message = format!("the Neural Engine could not {verb} the program: {cause}");
    Err(DriverError::new(classify(stage, code, &cause), message))
}

/// The telling words are often in a nested error, so the whole text is searched.
fn classify(stage: Stage, code: isize, text: &str) -> ErrorKind {
    let says = |words: &str| text.contains(words);
    match stage {
        Stage::Evaluate | Stage::Unload => ErrorKind::Failed,
        // A refusal can name the service too, in the path of a file.
        _ if says("InvalidMILProgram") || says("CompilationFailure") => ErrorKind::Refused,
        _ if says("com.apple.ANECompilerService") && text.to_lowercase().contains("connection") => {
            ErrorKind::CompilerCrashed
        }
        _ if says("no ANE resources") || says(RECOMPILE) || says(TRANSIENT) => {
            ErrorKind::OutOfResources
        }
        // Otherwise this code is for a graph that the compiler refuses (R54).
        Stage::Compile if code == 22 && says("allocate") => ErrorKind::OutOfResources,
        Stage::Load if code == 54 => ErrorKind::OutOfResources,
        Stage::Compile | Stage::Load => ErrorKind::Refused,
    }
}

/// Whether an error is that of a stalled engine (R53), or of a load that came too soon after
/// another process's exit (R55).
pub fn is_cancelled(text: &str) -> bool {
    let mut words = text.split(|c: char| !c.is_alphanumeric() && c != '=');
    text.contains("Request cancelled") || words.any(|word| word == "status=0xf")
}

/// What a load may say when too many programs are loaded (R10).
pub const RECOMPILE: &str = "must re-compile";

/// What macOS 27 says when the engine is not ready, was preempted, or is short of memory.
pub const TRANSIENT: &str = "transient; retry";

/// The pause before a call is repeated, if no rule asks for a longer one.
pub const MOMENT: Duration = Duration::from_millis(100);

/// Repeats a call once, if `pause` gives a time to wait after its error. It never loops (R46).
pub fn retry_once(
    pause: impl Fn(&DriverError) -> Option<Duration>,
    call: impl Fn() -> Result<(), DriverError>,
) -> Result<(), DriverError> {
    let Err(error) = call() else { return Ok(()) };
    let pause = pause(&error).filter(|_| error.kind != ErrorKind::Stalled).ok_or(error)?;
    std::thread::sleep(pause);
    call()
}
