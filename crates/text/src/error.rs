//! What can go wrong with a tokenizer or a template.

use std::fmt::Display;
use std::path::Path;

/// A failure, with a message that names its cause and is fit to show to the user.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file cannot be read, or does not hold what it should.
    #[error(transparent)]
    File(#[from] anetrain_disk::Error),
    /// The tokenizer cannot do this, or cannot do it to this text.
    #[error("{0}")]
    Tokenizer(String),
    /// The chat template is missing or broken, or refused the conversation.
    #[error("{0}")]
    Template(String),
}

impl Error {
    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        anetrain_disk::Error::unfit(path, cause).into()
    }
}

/// The result of anything that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
