//! What can go wrong with data.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// A failure, with a message that names its cause and is fit to show to the user.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file or folder cannot be used.
    #[error(transparent)]
    File(#[from] anetrain_disk::Error),
    /// One line of a file cannot be used.
    #[error("{}, line {line}: {cause}", path.display())]
    Line {
        /// The file.
        path: PathBuf,
        /// Counts from 1.
        line: u64,
        /// What is wrong with it.
        cause: String,
    },
    /// A setting is out of range.
    #[error("{0}")]
    Setting(String),
    /// Tokens that are too many for memory cannot be written to a temporary file.
    #[error("cannot keep the tokens in a temporary file: {0}; set TMPDIR to a folder with room")]
    Spill(io::Error),
    /// Tokens that were left on disk cannot be read back.
    #[error("cannot read the data any more: {0}; a token file must not change during a run")]
    Reread(io::Error),
}

impl Error {
    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        anetrain_disk::Error::unfit(path, cause).into()
    }

    pub(crate) fn line(path: &Path, line: u64, cause: impl Display) -> Self {
        Self::Line { path: path.to_owned(), line, cause: cause.to_string() }
    }
}

/// The result of anything that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
