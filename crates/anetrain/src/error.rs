//! The library's one error type.

use std::fmt::Display;
use std::io;
use std::path::Path;

use anetrain_data::Error as DataError;
use anetrain_disk::Error as DiskError;
use anetrain_formats::Error as FormatError;
use anetrain_ir::Error as IrError;

/// A failure. Its message names the cause and a next step, and is fit to show to a user.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Declares each kind, with the function that makes an error of it.
macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident: $make:ident,)*) => {
        /// What is at fault, for a program that handles some failures itself.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])* $kind,)*
        }

        impl Error {
            $(pub(crate) fn $make(message: impl Display) -> Self {
                Self { kind: ErrorKind::$kind, message: message.to_string() }
            })*
        }
    };
}

kinds! {
    /// An option is out of range, or does not go with another.
    Options: options,
    /// The data, a prompt or a batch cannot be used.
    Data: data,
    /// The model, its tokenizer or a MIL program is missing, damaged or not supported.
    Model: model,
    /// A run's folder is taken or damaged, the run has changed since it started, or its ranks differ.
    Run: run,
    /// The system refused to read or write.
    Io: io,
    /// The hub did not give a model or a data set.
    Download: download,
    /// The work needs more memory than there is.
    Memory: memory,
    /// The device is missing, failed, or cannot do this work.
    Device: device,
    /// The Neural Engine has stopped answering. Trying again can delay its recovery.
    Stalled: stalled,
    /// Values overflowed, as they do when training diverges.
    Numeric: numeric,
}

impl Error {
    /// Where a message suggests options, this stands for the command that they should be added to.
    pub const SAME_COMMAND: &str = anetrain_data::SAME_COMMAND;

    /// What is at fault.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The same kind of error, in other words.
    pub(crate) fn reworded(self, reword: impl FnOnce(String) -> String) -> Self {
        Self { message: reword(self.message), ..self }
    }

    /// The same, with `place` before its message: a step, a row or an option, for example.
    pub(crate) fn at(self, place: impl Display) -> Self {
        self.reworded(|cause| format!("{place}: {cause}"))
    }

    pub(crate) fn writing(path: &Path, cause: io::Error) -> Self {
        DiskError::writing(path)(cause).into()
    }
}

/// Takes an internal crate's errors, each as the kind that its pattern gives.
macro_rules! from {
    ($source:ty { $($pattern:pat => $make:ident),* $(,)? }) => {
        #[doc(hidden)]
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                match error {
                    $($pattern => Self::$make(error),)*
                }
            }
        }
    };
}

from!(DiskError { _ => io });
from!(anetrain_models::Error { _ => model });
from!(anetrain_mpi::Error { _ => run });
from!(anetrain_text::Error { anetrain_text::Error::File(DiskError::Io { .. }) => io, _ => model });
from!(DataError {
    DataError::File(DiskError::Io { .. }) | DataError::Spill(_) | DataError::Reread(_) => io,
    DataError::File(DiskError::Unfit { .. }) | DataError::At { .. } => data,
    DataError::Setting(_) => options,
    DataError::Download(_) => download,
});
from!(FormatError {
    FormatError::File(DiskError::Io { .. }) => io,
    FormatError::File(DiskError::Unfit { .. }) | FormatError::Refused(_) | FormatError::Model(_) => model,
    FormatError::Download(_) => download,
    FormatError::Ir(IrError::Device(_)) => device,
    FormatError::Ir(_) => model,
});
from!(IrError {
    IrError::Invalid(_) | IrError::Weights(_) => model,
    IrError::Input(_) => data,
    IrError::Unsupported(_) | IrError::Device(_) => device,
    IrError::Stalled(_) => stalled,
    IrError::Numeric(_) => numeric,
    IrError::Memory(_) => memory,
});
