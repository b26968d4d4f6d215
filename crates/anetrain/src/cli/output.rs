//! How commands write to stdout and stderr.
//!
//! A reader that goes away, as `head` does, is no failure: the command finishes without it. Any
//! other failure to write is kept for [`finish`].

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::sync::OnceLock;

pub use anetrain_events::printable as sanitize;

use super::{Failure, Outcome};

static STDOUT_ERROR: OnceLock<io::Error> = OnceLock::new();

/// Writes to stdout as is, at once. For text whose escape codes are our own.
pub fn raw(text: &str) {
    let mut stdout = io::stdout().lock();
    if !is_closed()
        && let Err(error) = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())
    {
        STDOUT_ERROR.get_or_init(|| error);
    }
}

/// Writes to stdout with no newline. A terminal gets it sanitised, and a file or pipe exactly.
pub fn text(text: &str) {
    if io::stdout().is_terminal() { raw(&sanitize(text)) } else { raw(text) }
}

/// Writes one line of a result to stdout.
pub fn line(line: impl Display) {
    text(&format!("{line}\n"));
}

/// Writes one JSON object to stdout, on one line.
pub fn json(value: &impl serde::Serialize) {
    line(anetrain_events::printable_json(value));
}

/// Writes one line to stderr.
pub fn note(message: impl Display) {
    // With stderr gone there is nowhere left to report to.
    let _ = writeln!(io::stderr().lock(), "{}", sanitize(&message.to_string()));
}

/// Writes something that the user should know to stderr, in the form that a run's notices have.
pub fn notice(message: impl Display) {
    note(format_args!("note: {message}"));
}

/// Writes a warning to stderr.
pub fn warn(message: impl Display) {
    note(format_args!("warning: {message}"));
}

/// Whether stdout takes no more, so that a command which only prints can stop early.
pub fn is_closed() -> bool {
    STDOUT_ERROR.get().is_some()
}

/// Fails if a result was lost, as on a full disk.
pub fn finish() -> Outcome {
    match STDOUT_ERROR.get() {
        Some(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::new(format!("cannot write to stdout: {error}; send it somewhere else")))
        }
        _ => Ok(()),
    }
}

/// A path as one word of a shell command that the user may paste.
pub fn shell_word(path: &Path) -> String {
    let path = path.to_string_lossy();
    let dot = if path.starts_with('-') { "./" } else { "" };
    let word = format!("{dot}{path}");
    shlex::try_quote(&word).map_or(word.clone(), Into::into)
}
