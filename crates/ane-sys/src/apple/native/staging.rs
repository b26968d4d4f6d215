//! The folder that the "in-memory" compiler reads its program from.
//!
//! The framework fixes its name, so equal programs share it, in all of a user's processes, and an
//! unload deletes it. One file lock therefore covers compiling, loading and unloading. That also
//! keeps to one compile at a time (R46).

use std::fs::{self, File};
use std::io::{self, ErrorKind::NotFound, Read, Seek, Write};
use std::path::{Path, PathBuf};

use super::failed;
use super::foundation::temporary_folder;
use crate::{DriverError, Result};

/// The right to use staging folders. While one exists the lock file holds its name, so that the
/// next holder can remove what a killed process left.
pub struct Staging {
    lock: File,
    root: PathBuf,
}

/// Whether a name is safe to create and to delete under the temporary folder.
fn is_identifier(name: &str) -> bool {
    !name.is_empty()
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

fn trouble(root: &Path, cause: io::Error) -> DriverError {
    failed(format!("could not stage the program in {}: {cause}", root.display()))
}

impl Staging {
    /// Waits for the lock.
    pub fn lock() -> Result<Self> {
        let root = temporary_folder()?;
        let acquire = || {
            let mut options = File::options();
            let lock =
                options.read(true).write(true).create(true).open(root.join("anetrain.lock"))?;
            lock.lock()?;
            let mut staging = Self { lock, root: root.clone() };
            staging.clear()?;
            Ok(staging)
        };
        acquire().map_err(|cause| trouble(&root, cause))
    }

    /// Writes plain files under the program's exact name (R3). They last as long as the lock.
    pub fn write(&mut self, name: &str, text: &str, blob: Option<&[u8]>) -> Result<()> {
        if !is_identifier(name) {
            return Err(failed(format!(
                "the framework named the program {name:?}, which is no folder name"
            )));
        }
        let folder = self.root.join(name);
        let mut write = || {
            self.lock.write_all(name.as_bytes())?;
            remove(&folder)?;
            fs::create_dir(&folder)?;
            fs::write(folder.join("model.mil"), text)?;
            if let Some(blob) = blob {
                fs::create_dir(folder.join("weights"))?;
                fs::write(folder.join("weights/weight.bin"), blob)?;
            }
            Ok(())
        };
        write().map_err(|cause| trouble(&self.root, cause))
    }

    fn clear(&mut self) -> io::Result<()> {
        let mut name = Vec::new();
        self.lock.rewind()?;
        self.lock.read_to_end(&mut name)?;
        if let Some(name) = str::from_utf8(&name).ok().filter(|name| is_identifier(name)) {
            remove(&self.root.join(name))?;
        }
        self.lock.set_len(0)?;
        self.lock.rewind()
    }
}

fn remove(folder: &Path) -> io::Result<()> {
    fs::remove_dir_all(folder)
        .or_else(|cause| if cause.kind() == NotFound { Ok(()) } else { Err(cause) })
}

impl Drop for Staging {
    fn drop(&mut self) {
        // On a failure the name stays on record, and the next holder tries again and reports it.
        let _ = self.clear();
    }
}
