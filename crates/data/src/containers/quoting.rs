//! Checks a table's quotes as its bytes go to the parser. The parser itself takes anything, so one
//! unclosed quote would silently swallow the rows after it.

use std::io::{self, Read};
use std::sync::mpsc::Sender;

use super::{MAX_ROW_BYTES, too_long};

const STRAY_QUOTE: &str = "a cell opens with a quote and does not end with one; put the whole cell \
                           in quotes, and double each quote inside it";

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Malformed {
    pub line: u64,
    pub cause: String,
}

/// Passes bytes on, and fails with [`Malformed`] at a stray quote or a row past the limit.
pub struct Strict<R> {
    bytes: R,
    separator: u8,
    /// Whether the spaces before a cell are dropped.
    is_spaced: bool,
    state: State,
    line: u64,
    /// The line on which the present row began, and its bytes so far.
    row_line: u64,
    row_bytes: usize,
    /// Gets that line for each row. The parser's own count is off after a CR or a blank line.
    row_lines: Sender<u64>,
    previous: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    CellStart,
    Unquoted,
    Quoted,
    /// After a quote within quotes, which either closes the cell or is the first of two.
    AfterQuote,
}

impl<R> Strict<R> {
    pub fn new(bytes: R, separator: u8, is_spaced: bool, row_lines: Sender<u64>) -> Self {
        Self {
            bytes,
            separator,
            is_spaced,
            state: State::CellStart,
            line: 1,
            row_line: 1,
            row_bytes: 0,
            row_lines,
            previous: 0,
        }
    }

    fn take_in(&mut self, byte: u8) -> io::Result<()> {
        let ends_row = matches!(byte, b'\n' | b'\r');
        if self.row_bytes == 0 && !ends_row {
            self.row_line = self.line;
            // The receiver lives as long as the parser that reads from here.
            let _ = self.row_lines.send(self.line);
        }
        self.line += u64::from(ends_row && [self.previous, byte] != *b"\r\n");
        self.previous = byte;
        self.row_bytes += 1;
        self.state = match (self.state, byte) {
            (State::Quoted, b'"') => State::AfterQuote,
            (State::Quoted, _) | (State::CellStart | State::AfterQuote, b'"') => State::Quoted,
            _ if ends_row => {
                self.row_bytes = 0;
                State::CellStart
            }
            _ if byte == self.separator => State::CellStart,
            (State::AfterQuote, b' ') => State::AfterQuote,
            (State::AfterQuote, _) => return Err(self.malformed(STRAY_QUOTE.into())),
            (State::CellStart | State::Unquoted, _) => State::Unquoted,
        };
        if self.row_bytes > MAX_ROW_BYTES {
            return Err(self.malformed(format!("{}; shorten it, or close its quotes", too_long())));
        }
        Ok(())
    }

    fn malformed(&self, cause: String) -> io::Error {
        io::Error::other(Malformed { line: self.row_line, cause })
    }
}

impl<R: Read> Read for Strict<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            let (count, mut kept) = (self.bytes.read(into)?, 0);
            if count == 0 && self.state == State::Quoted {
                return Err(self.malformed(STRAY_QUOTE.into()));
            }
            for at in 0..count {
                if !(self.is_spaced && self.state == State::CellStart && into[at] == b' ') {
                    self.take_in(into[at])?;
                    into[kept] = into[at];
                    kept += 1;
                }
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
