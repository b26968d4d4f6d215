//! Writes files in place, as into a folder that is yet to be published.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// Writes a whole file.
pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    std::fs::write(path, bytes).map_err(Error::writing(path))
}

/// Writes a JSON file, indented for people to read.
pub fn write_json(path: &Path, value: &serde_json::Value) -> Result<()> {
    write(path, format!("{value:#}\n"))
}

/// A file that is written a piece at a time.
#[derive(Debug)]
pub struct Output {
    file: BufWriter<File>,
    destination: PathBuf,
}

impl Output {
    /// Creates the file `path`. Errors name `destination`, where the user expects it to end up.
    pub fn create(path: &Path, destination: &Path) -> Result<Self> {
        let file = File::create(path).map_err(Error::writing(destination))?;
        Ok(Self { file: BufWriter::new(file), destination: destination.into() })
    }

    /// Appends `bytes`.
    pub fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(Error::writing(&self.destination))
    }

    /// Writes what is buffered. Dropping the file instead would lose an error.
    pub fn finish(mut self) -> Result<()> {
        self.file.flush().map_err(Error::writing(&self.destination))
    }
}
