//! What can go wrong with a model's files.

use std::fmt::Display;
use std::path::Path;

/// A failure, with a message that names its cause and is fit to show to the user.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file cannot be read or written, is damaged, or describes a model that is not supported.
    #[error(transparent)]
    File(#[from] anetrain_disk::Error),
    /// The request cannot be met for this model.
    #[error("{0}")]
    Refused(String),
    /// The hub did not give a model.
    #[error("{0}")]
    Download(String),
    /// The model cannot be built.
    #[error(transparent)]
    Model(#[from] anetrain_models::Error),
    /// A device or another source of weights failed.
    #[error(transparent)]
    Ir(#[from] anetrain_ir::Error),
}

/// The result of anything that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        anetrain_disk::Error::unfit(path, problem).into()
    }
}
