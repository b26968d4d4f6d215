//! JSON objects, one after another as in JSON Lines, or as the items of one array.

use std::io::{BufRead, BufReader};
use std::path::Path;

use anetrain_disk::BYTE_ORDER_MARK;
use anetrain_text::json::{self, Invalid, Strings};
use serde_json::Value;

use super::{MAX_ROW_BYTES, Place, Row, Rows, open_text, too_long, unreadable};
use crate::plain_text::NOT_UTF8;
use crate::{Error, Result};

const SHAPE: &str = "expected one JSON object a line, or one array of objects";

pub fn rows(path: &Path) -> Result<Rows<'_>> {
    let file = BufReader::with_capacity(1 << 16, open_text(path)?);
    let mut reader = Reader { path, file, line: 1, items: None };
    Ok(Box::new(std::iter::from_fn(move || reader.next_row().transpose())))
}

struct Reader<'a, R> {
    path: &'a Path,
    file: R,
    line: u64,
    /// Inside an array, how many of its items have been read.
    items: Option<u64>,
}

impl<R: BufRead> Reader<'_, R> {
    fn next_row(&mut self) -> Result<Option<Row>> {
        loop {
            match (self.peek()?, self.items) {
                (None, None) => return Ok(None),
                (None, Some(_)) => return Err(self.error("the file ends before its array does")),
                (Some(b'{'), _) => return self.object().map(Some),
                (Some(b'['), None) => self.items = Some(0),
                (Some(b']'), Some(_)) => self.items = None,
                (Some(b','), Some(_)) => {}
                // Files that were joined end to end may each have brought a byte-order mark.
                (Some(byte), None) if BYTE_ORDER_MARK.as_bytes().contains(&byte) => {}
                (Some(0 | 0x80..), _) => return Err(Error::line(self.path, self.line, NOT_UTF8)),
                (Some(byte), _) => {
                    return Err(self.error(&format!("a row starts with {:?}", char::from(byte))));
                }
            }
            self.file.consume(1);
        }
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            let buffer = self.file.fill_buf().map_err(|cause| unreadable(self.path, cause))?;
            let rest = buffer.trim_ascii_start();
            let (next, blank) = (rest.first().copied(), buffer.len() - rest.len());
            self.line += count_lines(&buffer[..blank]);
            self.file.consume(blank);
            if next.is_some() || blank == 0 {
                return Ok(next);
            }
        }
    }

    fn object(&mut self) -> Result<Row> {
        self.items = self.items.map(|items| items + 1);
        let place = Place { line: Some(self.line), row: self.items };
        let bytes = self.object_bytes(place)?;
        self.line += count_lines(&bytes);
        let text = str::from_utf8(&bytes).map_err(|_| Error::at(self.path, place, NOT_UTF8))?;
        match json::parse(text) {
            Ok(Value::Object(fields)) => Ok(Row { place, bytes: bytes.len(), fields }),
            Ok(_) => Err(Error::at(self.path, place, SHAPE)),
            Err(cause) => Err(Error::at(self.path, place, explain(&cause))),
        }
    }

    /// The bytes up to the brace that closes the object, or up to where it is plainly broken.
    fn object_bytes(&mut self, place: Place) -> Result<Vec<u8>> {
        let (mut bytes, mut strings, mut depth) = (Vec::new(), Strings::default(), 0_usize);
        loop {
            let buffer = self.file.fill_buf().map_err(|cause| unreadable(self.path, cause))?;
            let end = buffer.iter().position(|&byte| {
                if strings.holds(byte) {
                    return byte == b'\n';
                }
                depth = depth + usize::from(byte == b'{') - usize::from(byte == b'}');
                depth == 0
            });
            let taken = end.map_or(buffer.len(), |end| end + 1);
            bytes.extend_from_slice(&buffer[..taken]);
            self.file.consume(taken);
            if bytes.len() > MAX_ROW_BYTES {
                let cause = format!("{}; shorten it, or close its braces", too_long());
                return Err(Error::at(self.path, place, cause));
            }
            if end.is_some() || taken == 0 {
                bytes.truncate(bytes.trim_ascii_end().len());
                return Ok(bytes);
            }
        }
    }

    fn error(&self, cause: &str) -> Error {
        Error::line(self.path, self.line, format!("{cause}; {SHAPE}"))
    }
}

fn count_lines(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}

fn explain(invalid: &Invalid) -> String {
    match invalid {
        Invalid::TooDeep => invalid.to_string(),
        Invalid::Syntax(error) if error.is_eof() => {
            format!("the line ends before its JSON does; {SHAPE}")
        }
        Invalid::Syntax(error) => {
            // The parser saw one row, so its own numbers count from the row's start.
            let message = error.to_string();
            let cause = message.split(" at line ").next().unwrap_or_default();
            let place = match error.line() {
                1 => format!("column {}", error.column()),
                line => format!("line {line}"),
            };
            format!("invalid JSON at {place} of the row: {cause}; {SHAPE}")
        }
    }
}
