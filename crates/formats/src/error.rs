//! What can go wrong with a model's files.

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
        cause: std::io::Error,
    },
    /// A file's contents are damaged, or describe a model that is not supported.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong, and what to do about it.
        problem: String,
    },
    /// The request cannot be met for this model.
    #[error("{0}")]
    Refused(String),
    /// The model cannot be built.
    #[error(transparent)]
    Model(#[from] anetrain_models::Error),
    /// A device or another source of weights failed.
    #[error(transparent)]
    Ir(#[from] anetrain_ir::Error),
}

/// The result of anything that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

fn remedy(cause: &std::io::Error) -> &'static str {
    use std::io::ErrorKind::{FileTooLarge, QuotaExceeded, ResourceBusy, StorageFull};
    match cause.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => "free some disk space",
        ResourceBusy => "try again later",
        _ => "check the path and its permissions",
    }
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl ToString) -> Self {
        Self::File { path: path.into(), problem: problem.to_string() }
    }

    pub(crate) fn reading(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::Io { action: "read", path: path.into(), cause }
    }

    pub(crate) fn writing(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::Io { action: "write", path: path.into(), cause }
    }
}
