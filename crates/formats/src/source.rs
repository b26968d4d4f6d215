//! A file of weights, open for reading at any offset.
//!
//! Files are read, not mapped: mapped pages would count as the process's memory, and a file that
//! shrank would end it with a signal. They stay open, so replacing their folder disturbs nothing.

use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anetrain_disk as disk;

use crate::{Error, Result};

/// An open file.
#[derive(Debug)]
pub(crate) struct Source {
    file: File,
    pub path: PathBuf,
    pub length: u64,
}

impl Source {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let (file, length) = disk::open_regular(path)?;
        Ok(Arc::new(Self { file, path: path.into(), length }))
    }

    pub fn bytes(&self, offset: u64, count: usize) -> Result<Vec<u8>> {
        if offset.saturating_add(count as u64) > self.length {
            let cause = format!("the file is cut short at {} bytes", self.length);
            return Err(self.problem(format!("{cause}; download or copy it again")));
        }
        let mut bytes = vec![0; count];
        self.fill(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// The first `N` little-endian i32 of the file.
    pub fn header<const N: usize>(&self) -> Result<[i64; N]> {
        let bytes = self.bytes(0, 4 * N)?;
        Ok(std::array::from_fn(|i| i32::from_le_bytes(bytes.as_chunks().0[i]).into()))
    }

    pub fn problem(&self, problem: impl Display) -> Error {
        Error::file(&self.path, problem)
    }

    pub fn fill(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        Ok(self.file.read_exact_at(into, offset).map_err(disk::Error::reading(&self.path))?)
    }
}
