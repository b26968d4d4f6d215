//! `scores`: what a reference or a teacher says of each row of a run's data. `docs/run-folder.md` gives
//! its layout.
//!
//! Rows are only ever added, each with its own checksum, so a kill loses only the last. The file stays
//! on disk, as a teacher's may be far larger than memory.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anetrain_disk as disk;
use bytemuck::Pod;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Error, Ranks, Result};

const MAGIC: [u8; 12] = *b"ANETRAINSCOR";
const VERSION: u32 = 1;
/// The magic, the version and the run's identity.
const PREFIX_BYTES: usize = 24;
/// A record starts with its key, the length of its values and their checksum.
const HEAD_BYTES: u64 = 24;
/// How much goes to the other ranks at a time.
const BLOCK_BYTES: u64 = 16 << 20;

/// Names a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(u64);

impl Key {
    pub fn new(is_held_out: bool, row: usize) -> Self {
        Self(2 * row as u64 + u64::from(is_held_out))
    }
}

/// Records, as the file has them.
#[derive(Default)]
pub struct Additions(Vec<u8>);

impl Additions {
    pub fn add<T: Pod>(&mut self, Key(key): Key, values: &[T]) {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let head = [key, bytes.len() as u64, xxh3_64_with_seed(bytes, key)];
        self.0.extend(head.into_iter().flat_map(u64::to_le_bytes));
        self.0.extend(bytes);
    }
}

/// Every rank has all rows: rank 0 in the run's folder, and the others in a temporary file.
pub struct Scores {
    file: File,
    /// Names the file in errors.
    path: PathBuf,
    places: HashMap<Key, Range<u64>>,
    /// Where the last whole record ends.
    end: u64,
}

impl Scores {
    /// Opens or makes the file, whose `path` rank 0 alone has. `identity` is a hash of all that the scores
    /// depend on. Any that are damaged or have another identity count as missing.
    pub fn open(path: Option<&Path>, identity: u64, ranks: &mut Ranks) -> Result<Self> {
        let file = match path {
            Some(path) => {
                File::options().read(true).write(true).create(true).truncate(false).open(path)
            }
            None => tempfile::tempfile(),
        };
        let path = path.map_or_else(std::env::temp_dir, Path::to_owned);
        let file = file.map_err(|cause| Error::writing(&path, cause))?;
        let mut scores = Self { file, path, places: HashMap::new(), end: PREFIX_BYTES as u64 };
        scores.check_prefix(identity)?;
        scores.share(ranks)?;
        scores.index_new_records().map_err(disk::Error::reading(&scores.path))?;
        scores.file.set_len(scores.end).map_err(|cause| Error::writing(&scores.path, cause))?;
        Ok(scores)
    }

    /// Starts the file anew unless it is of this run.
    fn check_prefix(&self, identity: u64) -> Result<()> {
        let prefix = [&MAGIC[..], &VERSION.to_le_bytes(), &identity.to_le_bytes()].concat();
        let mut found = [0; PREFIX_BYTES];
        if self.file.read_exact_at(&mut found, 0).is_ok() && found[..] == prefix {
            return Ok(());
        }
        let version = u32::from_le_bytes(std::array::from_fn(|index| found[MAGIC.len() + index]));
        if found.starts_with(&MAGIC) && version > VERSION {
            return Err(Error::run(format!(
                "{} has format version {version}, and this release reads {VERSION}; update anetrain",
                self.path.display()
            )));
        }
        self.file.set_len(0).map_err(|cause| Error::writing(&self.path, cause))?;
        self.write(&prefix, 0)
    }

    /// Copies rank 0's file to the others.
    fn share(&self, ranks: &mut Ranks) -> Result<()> {
        let length = self.file.metadata().map_err(disk::Error::reading(&self.path))?.len();
        let length = ranks.broadcast_value((ranks.size() > 1).then_some(length))?.unwrap_or(0);
        for start in (0..length).step_by(BLOCK_BYTES as usize) {
            let mut block = vec![0; BLOCK_BYTES.min(length - start) as usize];
            if ranks.is_first() {
                self.file
                    .read_exact_at(&mut block, start)
                    .map_err(disk::Error::reading(&self.path))?;
            }
            ranks.broadcast(&mut block)?;
            if !ranks.is_first() {
                self.write(&block, start)?;
            }
        }
        Ok(())
    }

    /// Takes in the records after `end`, up to the first that is not whole.
    fn index_new_records(&mut self) -> io::Result<()> {
        let (size, mut bytes) = (self.file.metadata()?.len(), Vec::new());
        while self.end + HEAD_BYTES <= size {
            let mut head = [0u64; 3];
            self.file.read_exact_at(bytemuck::cast_slice_mut(&mut head), self.end)?;
            let ([key, length, checksum], start) = (head, self.end + HEAD_BYTES);
            if length > size - start {
                break;
            }
            bytes.resize(length as usize, 0);
            self.file.read_exact_at(&mut bytes, start)?;
            if xxh3_64_with_seed(&bytes, key) != checksum {
                break;
            }
            self.end = start + length;
            self.places.entry(Key(key)).or_insert(start..self.end);
        }
        Ok(())
    }

    fn write(&self, bytes: &[u8], at: u64) -> Result<()> {
        self.file.write_all_at(bytes, at).map_err(|cause| Error::writing(&self.path, cause))
    }

    pub fn has(&self, key: Key) -> bool {
        self.places.contains_key(&key)
    }

    /// Adds the records of every rank. A row that is there already stays as it is.
    pub fn add(&mut self, mine: Additions, ranks: &mut Ranks) -> Result<()> {
        self.write(&ranks.gather_bytes(&mine.0)?.concat(), self.end)?;
        Ok(self.index_new_records().map_err(disk::Error::reading(&self.path))?)
    }

    /// Waits until all is on disk, which it must be before a checkpoint that depends on it.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_all().map_err(|cause| Error::writing(&self.path, cause))
    }

    /// The values of a row that it has.
    pub fn read<T: Pod>(&self, key: Key) -> Result<Vec<T>> {
        let Range { start, end } = self.places[&key];
        let mut values = vec![T::zeroed(); (end - start) as usize / size_of::<T>()];
        let read = self.file.read_exact_at(bytemuck::cast_slice_mut(&mut values), start);
        read.map_err(disk::Error::reading(&self.path))?;
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_after_any_damage_are_missing_and_those_before_it_read_back() {
        let (folder, ranks) = (tempfile::tempdir().unwrap(), &mut Ranks::alone());
        let (path, keys) = (folder.path().join("scores"), [Key::new(false, 3), Key::new(true, 3)]);
        let mut additions = Additions::default();
        keys.into_iter()
            .zip([1.5, -2.5])
            .for_each(|(key, value)| additions.add(key, &[value, 0.25f64]));
        Scores::open(Some(&path), 7, ranks).unwrap().add(additions, ranks).unwrap();
        let whole = std::fs::read(&path).unwrap();
        let mut found = |bytes: &[u8], identity| {
            std::fs::write(&path, bytes).unwrap();
            let scores = Scores::open(Some(&path), identity, ranks)?;
            let kept = keys.into_iter().filter(|&key| scores.has(key));
            kept.map(|key| Ok(scores.read::<f64>(key)?[0])).collect::<Result<Vec<_>>>()
        };
        assert_eq!(found(&whole, 7).unwrap(), [1.5, -2.5]);
        assert!(found(&whole, 8).unwrap().is_empty());
        for at in 0..whole.len() {
            let (mut flipped, expected) = (whole.clone(), &[1.5][..usize::from(at >= 64)]);
            flipped[at] ^= 0x40;
            assert_eq!(found(&whole[..at], 7).unwrap(), expected, "cut at {at}");
            match found(&flipped, 7) {
                Ok(kept) => assert_eq!(kept, expected, "flipped at {at}"),
                Err(error) => assert!((12..16).contains(&at), "{error}"),
            }
        }
    }
}
