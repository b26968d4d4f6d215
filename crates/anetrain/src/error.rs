//! The library's one error type.

use std::fmt::Display;

/// A failure. Its message names the cause and a next step, and is fit to show to a user.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
}

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Takes a message or an internal crate's error. `From` would make those types public.
    pub(crate) fn new(cause: impl Display) -> Self {
        Self { message: cause.to_string() }
    }
}
