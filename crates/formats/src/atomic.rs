//! Replaces a file or a folder so that a crash at any moment leaves the old one or the new, whole.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::{Error, Result};

/// Lets `create` make a file or folder at the path that it is given, then moves that to `target`.
/// Whatever was at `target` is deleted, so the caller must know that it may be.
pub fn replace<E: From<Error>>(
    target: &Path,
    create: impl FnOnce(&Path) -> Result<(), E>,
) -> Result<(), E> {
    // Following a link keeps the user's arrangement of disks.
    let resolved = target.canonicalize().or_else(|_| std::path::absolute(target));
    let resolved = resolved.map_err(Error::writing(target))?;
    let (Some(parent), Some(name)) = (resolved.parent(), resolved.file_name()) else {
        return Err(
            Error::file(target, "cannot be replaced; name a file or folder inside it").into()
        );
    };
    let mut hidden = OsString::from(".");
    hidden.extend([name, ".partial".as_ref()]);
    let staging = Staging::claim(parent.join(hidden)).map_err(Error::writing(target))?;
    let new = staging.folder.join(name);
    create(&new)?;
    let publish = || {
        sync(&new)?;
        swap(&new, &resolved)?;
        File::open(parent)?.sync_all()
    };
    Ok(publish().map_err(Error::writing(target))?)
}

/// Like [`replace`], for a folder. `fill` is given an empty one.
pub fn replace_folder<E: From<Error>>(
    target: &Path,
    fill: impl FnOnce(&Path) -> Result<(), E>,
) -> Result<(), E> {
    replace(target, |folder| {
        fs::create_dir(folder).map_err(Error::writing(target))?;
        fill(folder)
    })
}

/// A folder beside the target. Its name is fixed, so that the next writer clears what a killed
/// one left, and it is locked, so that two writers do not meet.
struct Staging {
    folder: PathBuf,
    _lock: File,
}

impl Staging {
    fn claim(folder: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        let lock = File::open(&folder)?;
        // Some network file systems have no locks, and writing must still work there.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(io::Error::new(
                io::ErrorKind::ResourceBusy,
                "another process is writing it",
            ));
        }
        for entry in fs::read_dir(&folder)? {
            let path = entry?.path();
            if path.is_dir() { fs::remove_dir_all(path)? } else { fs::remove_file(path)? }
        }
        Ok(Self { folder, _lock: lock })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // What cannot be removed now is removed by the next writer.
        let _ = fs::remove_dir_all(&self.folder);
    }
}

fn sync(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| sync(&entry?.path()))?;
    }
    File::open(path)?.sync_all()
}

fn swap(new: &Path, target: &Path) -> io::Result<()> {
    if !(target.is_dir() || new.is_dir() && target.exists()) {
        return fs::rename(new, target);
    }
    if renameat_with(CWD, new, CWD, target, RenameFlags::EXCHANGE).is_ok() {
        return Ok(());
    }
    // This file system cannot exchange two names, so for an instant there is neither.
    let old = new.with_added_extension("old");
    fs::rename(target, &old)?;
    fs::rename(new, target).or_else(|error| fs::rename(&old, target).and(Err(error)))
}
