//! What can go wrong with data.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use crate::containers::Place;

/// A failure, with a message that names its cause and is fit to show to the user.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file or folder cannot be used.
    #[error(transparent)]
    File(#[from] anetrain_disk::Error),
    /// One line or row of a file cannot be used.
    #[error("{}, {place}: {cause}", path.display())]
    At {
        /// The file.
        path: PathBuf,
        /// Such as `line 3`.
        place: String,
        /// What is wrong with it.
        cause: String,
    },
    /// A setting is out of range, or names what is not there.
    #[error("{0}")]
    Setting(String),
    /// The hub did not give a data set.
    #[error("{0}")]
    Download(String),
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
        Self::at(path, Place::line(line), cause)
    }

    pub(crate) fn at(path: &Path, place: Place, cause: impl Display) -> Self {
        Self::At { path: path.to_owned(), place: place.to_string(), cause: cause.to_string() }
    }
}

/// The result of anything that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
