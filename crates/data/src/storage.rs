//! Bytes that are in memory when they are few, and in a file when they are many.
//!
//! Files are read with `pread`, not mapped: the process stays small, and a file that is cut short
//! during a run gives an error rather than a signal.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::{Error, Result};

/// The most that stays in memory.
const MEMORY_BYTES: usize = 32 << 20;
/// How much is read at a time in a pass over everything. A multiple of every id width.
const BLOCK_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub enum Storage {
    Memory(Vec<u8>),
    /// These bytes of the file.
    File(Arc<File>, Range<u64>),
}

impl Storage {
    pub fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File(_, range) => range.end - range.start,
        }
    }

    /// `range` must lie within [`Storage::len`].
    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        match self {
            Self::Memory(bytes) => Ok(bytes[range.start as usize..range.end as usize].to_vec()),
            Self::File(file, within) => {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                file.read_exact_at(&mut bytes, within.start + range.start)
                    .map_err(Error::Reread)?;
                Ok(bytes)
            }
        }
    }

    /// Everything, a block at a time.
    pub fn blocks(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        blocks_of(0..self.len()).map(|range| self.read(range))
    }
}

/// `range` in consecutive parts of at most [`BLOCK_BYTES`].
pub fn blocks_of(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = range.end;
    range.step_by(BLOCK_BYTES as usize).map(move |start| start..end.min(start + BLOCK_BYTES))
}

/// A [`Storage`] that is being written.
#[derive(Default)]
pub struct Spool {
    recent: Vec<u8>,
    /// Has no name, so the system removes it however the process ends.
    file: Option<File>,
    spilled: u64,
}

impl Spool {
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.recent.extend_from_slice(bytes);
        if self.recent.len() >= MEMORY_BYTES {
            self.spill()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Storage> {
        if self.file.is_some() {
            self.spill()?;
        }
        Ok(match self.file {
            Some(file) => Storage::File(Arc::new(file), 0..self.spilled),
            None => Storage::Memory(self.recent),
        })
    }

    fn spill(&mut self) -> Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile().map_err(Error::Spill)?),
        };
        file.write_all(&self.recent).map_err(Error::Spill)?;
        self.spilled += self.recent.len() as u64;
        self.recent.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_past_the_memory_limit_move_to_a_file_in_order() {
        let mut spool = Spool::default();
        for part in [&vec![1; MEMORY_BYTES - 1][..], &[2, 3], &[4]] {
            spool.append(part).unwrap();
        }
        let (storage, limit) = (spool.finish().unwrap(), MEMORY_BYTES as u64);
        assert!(matches!(storage, Storage::File(..)));
        assert_eq!(storage.read(limit - 2..storage.len()).unwrap(), [1, 2, 3, 4]);
    }
}
