//! How a command fails, and the exit status that scripts see.

use std::ffi::OsString;
use std::sync::OnceLock;

use super::output;

/// The words after the program's name.
static COMMAND: OnceLock<Vec<String>> = OnceLock::new();

/// The result of a command.
pub type Outcome<T = ()> = Result<T, Failure>;

/// Why a command did not succeed. `?` makes any error a [`Failure::Error`].
#[derive(Debug)]
pub enum Failure {
    /// Bad input. The message names the cause and a next step. Status 1.
    Error(String),
    /// A failed check whose findings are already printed. Status 1.
    Reported,
    /// Options that cannot go together. Status 2.
    Usage(String),
    /// The same, and already explained. Status 2.
    Misused,
    /// The user asked to stop. Status 130.
    Interrupted,
}

impl Failure {
    /// Bad input.
    pub fn new(message: impl Into<String>) -> Self {
        Self::Error(message.into())
    }

    /// Prints what there is to say, and gives the exit status.
    pub fn report(self) -> u8 {
        if let Self::Error(message) | Self::Usage(message) = &self {
            print_error(message);
        }
        match self {
            Self::Error(_) | Self::Reported => 1,
            Self::Usage(_) | Self::Misused => 2,
            Self::Interrupted => 130,
        }
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Error(error.to_string())
    }
}

pub fn remember_command(line: &[OsString]) {
    COMMAND.get_or_init(|| {
        line.iter().skip(1).map(|word| word.to_string_lossy().into_owned()).collect()
    });
}

/// Prints an error, with the command that was run wherever the message refers to it.
pub fn print_error(message: &str) {
    let message = message.replace(anetrain::Error::SAME_COMMAND, &command_without_fields());
    output::note(format_args!("error: {message}"));
}

/// The command that was run, without the options that name fields, for an error to add others to.
fn command_without_fields() -> String {
    const FIELDS: [&str; 3] = ["--prompt-field", "--completion-field", "--text-field"];
    let mut words = COMMAND.get().into_iter().flatten();
    let mut command = String::from("anetrain");
    while let Some(word) = words.next() {
        if FIELDS.contains(&&**word) {
            words.next();
        } else if !word.split_once('=').is_some_and(|(name, _)| FIELDS.contains(&name)) {
            command = format!("{command} {}", shlex::try_quote(word).unwrap_or_default());
        }
    }
    command
}
