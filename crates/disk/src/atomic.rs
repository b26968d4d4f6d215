//! Replaces a file or a folder so that a crash at any moment leaves the old one or the new, whole.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::{Error, Output, Result, sync_file};

/// Lets `create` make a file or folder at the path that it is given, then moves that to `target`.
/// One of the same kind at `target` is deleted, so the caller must know that it may be.
pub fn replace<E: From<Error>>(
    target: &Path,
    create: impl FnOnce(&Path) -> Result<(), E>,
) -> Result<(), E> {
    // Following a link keeps the user's arrangement of disks.
    replace_at(target.canonicalize().as_deref().unwrap_or(target), target, create)
}

/// Replaces whatever is at `place`, even a link. Errors name `target`.
fn replace_at<E: From<Error>>(
    place: &Path,
    target: &Path,
    create: impl FnOnce(&Path) -> Result<(), E>,
) -> Result<(), E> {
    let resolved = std::path::absolute(place).map_err(Error::writing(target))?;
    let (Some(parent), Some(name)) = (resolved.parent(), resolved.file_name()) else {
        let problem = "cannot be replaced; name a file or folder inside it";
        return Err(Error::unfit(target, problem).into());
    };
    let mut hidden = OsString::from(".");
    hidden.extend([name, ".partial".as_ref()]);
    let staging = Staging::claim(parent.join(hidden)).map_err(Error::writing(target))?;
    let new = staging.folder.join(name);
    create(&new)?;
    sync(&new).and_then(|()| swap(&new, &resolved)).map_err(Error::writing(target))?;
    sync_names(parent);
    Ok(())
}

/// Like [`replace`], for a file that `fill` writes a piece at a time.
pub fn replace_file<E: From<Error>>(
    target: &Path,
    fill: impl FnOnce(&mut Output) -> Result<(), E>,
) -> Result<(), E> {
    replace(target, |file| write_in_pieces(file, target, fill))
}

/// Like [`replace_file`], but a link at `target` is itself replaced, and its file left alone.
pub fn replace_file_or_link<E: From<Error>>(
    target: &Path,
    fill: impl FnOnce(&mut Output) -> Result<(), E>,
) -> Result<(), E> {
    replace_at(target, target, |file| write_in_pieces(file, target, fill))
}

fn write_in_pieces<E: From<Error>>(
    file: &Path,
    target: &Path,
    fill: impl FnOnce(&mut Output) -> Result<(), E>,
) -> Result<(), E> {
    let mut output = Output::create(file, target)?;
    fill(&mut output)?;
    Ok(output.finish()?)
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
            let cause = "another process is writing it";
            return Err(io::Error::new(io::ErrorKind::ResourceBusy, cause));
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
    if !path.is_dir() {
        return sync_file(&File::open(path)?);
    }
    fs::read_dir(path)?.try_for_each(|entry| sync(&entry?.path()))?;
    sync_names(path);
    Ok(())
}

/// Some file systems cannot sync a folder. A rename is atomic there all the same.
fn sync_names(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| sync_file(&folder));
}

fn swap(new: &Path, target: &Path) -> io::Result<()> {
    if !(new.is_dir() && target.is_dir()) {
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
