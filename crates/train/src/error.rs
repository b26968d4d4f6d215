//! Why a run cannot start or go on.

use std::io;
use std::path::Path;

/// A failure, with a message that names its cause and a next step.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// The result of anything that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error that says `message`.
    pub fn new(message: impl ToString) -> Self {
        Self(message.to_string())
    }

    pub(crate) fn writing(path: &Path, cause: io::Error) -> Self {
        anetrain_disk::Error::writing(path)(cause).into()
    }
}

macro_rules! from_message {
    ($($source:ty),*) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::new(error)
            }
        }
    )*};
}

from_message!(
    anetrain_data::Error,
    anetrain_disk::Error,
    anetrain_formats::Error,
    anetrain_ir::Error,
    anetrain_models::Error,
    anetrain_text::Error
);
