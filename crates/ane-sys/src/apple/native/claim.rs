//! Lets only one of a user's processes use the engine. Two at once have frozen an M1 (R48).

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io::{self, Read, Write};
use std::sync::{Mutex, PoisonError};

use super::foundation::temporary_folder;
use crate::{DriverError, ErrorKind, Result, failed};

/// The locks of this process, by name. The system lifts them when it ends, however it ends.
static HELD: Mutex<BTreeMap<String, File>> = Mutex::new(BTreeMap::new());

/// Takes the lock of this name, unless the process has it. Its file then names the process.
pub fn claim(name: &str) -> Result<()> {
    let mut held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
    if held.contains_key(name) {
        return Ok(());
    }
    let path = temporary_folder()?.join(name);
    let trouble = |cause: io::Error| failed(format!("could not lock {}: {cause}", path.display()));
    let mut file =
        File::options().read(true).append(true).create(true).open(&path).map_err(trouble)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Err(in_use(file)),
        Err(TryLockError::Error(cause)) => return Err(trouble(cause)),
    }
    let program = std::env::current_exe().unwrap_or_default();
    let program = program.file_name().unwrap_or_default().display();
    let holder = format!("process {} ({program})", std::process::id());
    file.set_len(0).and_then(|()| file.write_all(holder.as_bytes())).map_err(trouble)?;
    held.insert(name.into(), file);
    Ok(())
}

fn in_use(lock: File) -> DriverError {
    // The holder may not have written its name yet.
    let holder = io::read_to_string(lock.take(256)).ok().filter(|name| !name.is_empty());
    let holder = holder.as_deref().unwrap_or("another process");
    DriverError::new(ErrorKind::Unavailable, format!("{holder} is using the Neural Engine"))
}
