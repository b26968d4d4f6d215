//! What can go wrong with a file or folder.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// A failure, with a message that names its cause and is fit to show to the user.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system refused to read or write.
    #[error("cannot {action} {}: {cause}; {}", path.display(), remedy(cause))]
    Io {
        /// `read` or `write`.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The system's reason.
        cause: io::Error,
    },
    /// A file or folder does not hold what it should.
    #[error("{}: {problem}", path.display())]
    Unfit {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong, and what to do about it.
        problem: String,
    },
}

/// The result of anything that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An [`Error::Unfit`].
    pub fn unfit(path: &Path, problem: impl Display) -> Self {
        Self::Unfit { path: path.into(), problem: problem.to_string() }
    }

    /// Makes the error of a failed read of `path`, for `map_err`.
    pub fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { action: "read", path: path.into(), cause }
    }

    /// Makes the error of a failed write to `path`, for `map_err`.
    pub fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { action: "write", path: path.into(), cause }
    }
}

fn remedy(cause: &io::Error) -> &'static str {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, ResourceBusy, StorageFull};
    match cause.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => "free some disk space",
        ResourceBusy => "try again later",
        _ => "check the path and its permissions",
    }
}
