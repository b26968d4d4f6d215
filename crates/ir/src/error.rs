//! What can go wrong in building, loading or running a program.

/// A failure, with a message that names its cause and is fit to show to the user.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A function or program breaks a rule of the IR.
    #[error("invalid model: {0}")]
    Invalid(String),
    /// A batch, slot or buffer does not fit the program that it was given to.
    #[error("{0}")]
    Input(String),
    /// The device cannot do this kind of work.
    #[error("{0}")]
    Unsupported(String),
    /// Values left the range that the device can hold.
    #[error("{0}")]
    Numeric(String),
    /// The system has too little memory.
    #[error("{0}")]
    Memory(String),
    /// A source of weights failed.
    #[error("{0}")]
    Weights(String),
    /// The device or its driver failed.
    #[error("{0}")]
    Device(String),
    /// The device has stopped answering. Its trained weights and optimizer state can still be read.
    #[error("{0}")]
    Stalled(String),
}

/// The result of anything that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
