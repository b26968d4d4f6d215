//! CSV and TSV as spreadsheets save them: any of three separators, and perhaps a title on top.

use std::cmp::Reverse;
use std::io::{Cursor, Read};
use std::path::Path;

use csv::{ByteRecord, ReaderBuilder};
use serde_json::Value;

use super::quoting::{Malformed, Strict};
use super::{Fields, KnownNames, Place, Row, Rows, open_text, unreadable};
use crate::plain_text::NOT_UTF8;
use crate::source::inner_extension;
use crate::{Error, Result};

/// The header is looked for in this many bytes, and in this many rows of them.
const HEAD_BYTES: u64 = 1 << 20;
const HEAD_ROWS: usize = 20;

pub fn rows<'a>(path: &'a Path, known: KnownNames, warnings: &mut Vec<String>) -> Result<Rows<'a>> {
    let (mut file, mut head) = (open_text(path)?, Vec::new());
    let read = file.by_ref().take(HEAD_BYTES).read_to_end(&mut head);
    read.map_err(|cause| unreadable(path, cause))?;
    if head.contains(&0) {
        let cause = "a NUL byte shows that this is binary or UTF-16; save the file as CSV UTF-8";
        return Err(Error::file(path, cause));
    }
    let Some(Header { separator, row, names, is_spaced }) = find_header(path, &head, known)? else {
        return Ok(Box::new(std::iter::empty()));
    };
    if let Some(name) = names.iter().find(|name| is_repeated(name, &names)) {
        return Err(Error::file(path, format!("two columns are named {name:?}; rename one")));
    }
    if row > 0 {
        let warning = format!("the header is row {}, and no row above it is read", row + 1);
        warnings.push(format!("{}: {warning}", path.display()));
    }
    let (sender, row_lines) = std::sync::mpsc::channel();
    let bytes = Strict::new(Cursor::new(head).chain(file), separator, is_spaced, sender);
    let records = reader(separator).from_reader(bytes).into_byte_records().enumerate();
    Ok(Box::new(records.filter_map(move |(index, record)| {
        let place = Place::line(row_lines.try_recv().unwrap_or_default());
        match record {
            Ok(_) if index <= row => None,
            Ok(record) => to_row(path, place, &names, &record).transpose(),
            Err(error) => Some(Err(failure(path, error))),
        }
    })))
}

fn reader(separator: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true);
    builder
}

fn is_repeated(name: &str, names: &[String]) -> bool {
    !name.is_empty() && names.iter().filter(|other| *other == name).count() > 1
}

/// A row as it would be if it were the header.
#[derive(Clone)]
struct Header {
    separator: u8,
    /// How many rows stand above it.
    row: usize,
    names: Vec<String>,
    /// Whether a space follows each separator, as in a table that was typed.
    is_spaced: bool,
}

impl Header {
    fn new(separator: u8, row: usize, record: &ByteRecord) -> Self {
        let is_spaced = record.len() > 1 && record.iter().skip(1).all(|c| c.starts_with(b" "));
        let name = |cell| {
            let name = String::from_utf8_lossy(cell);
            name.trim().trim_matches(|c| is_spaced && c == '"').to_owned()
        };
        Self { separator, row, names: record.iter().map(name).collect(), is_spaced }
    }

    fn width(&self) -> usize {
        self.names.iter().filter(|name| !name.is_empty()).count()
    }
}

/// The first row with names that a layout knows. A row with only one such name counts only if it is
/// no lower than where the table seems to start, since a cell of data may say `text` too. If no row
/// has any, the header is the table's first row, so that the layout's error can list its names.
fn find_header(path: &Path, head: &[u8], known: KnownNames) -> Result<Option<Header>> {
    let mut rows = Vec::new();
    for separator in separators(path) {
        let records = reader(separator).from_reader(head).into_byte_records();
        let records = records.take(HEAD_ROWS).map_while(Result::ok).enumerate();
        rows.extend(records.map(|(row, record)| Header::new(separator, row, &record)));
    }
    // A table starts with a row of several names, over one of as many cells.
    let starts_table = |header: &&Header| {
        let is_next =
            |other: &&Header| (other.separator, other.row) == (header.separator, header.row + 1);
        let next = rows.iter().find(is_next);
        header.width() > 1 && next.is_none_or(|next| next.names.len() == header.names.len())
    };
    let mut order: Vec<&Header> = rows.iter().filter(|header| header.width() > 0).collect();
    order.sort_by_key(|header| (header.row, Reverse(header.width())));
    let starts: Vec<_> = order.iter().copied().filter(starts_table).collect();
    let start_row = starts.first().map_or(0, |start| start.row);
    let is_known = |header: &&Header| match known(&header.names) {
        0 => false,
        1 => header.row <= start_row,
        _ => true,
    };
    let chosen = match (order.iter().copied().find(is_known), &starts[..]) {
        (Some(header), _) => Some(header),
        (None, [one, other, ..]) if (one.row, one.width()) == (other.row, other.width()) => {
            let [one, other] = [one, other].map(|header| char::from(header.separator));
            let cause = format!(
                "either {one:?} or {other:?} could separate the columns of the header; take the \
                 other one out of its names"
            );
            return Err(Error::file(path, cause));
        }
        (None, _) => starts.first().or(order.first()).copied(),
    };
    Ok(chosen.cloned())
}

/// The one that the file's name implies comes first, which decides for a single column.
fn separators(path: &Path) -> [u8; 3] {
    if inner_extension(path) == "tsv" { *b"\t,;" } else { *b",;\t" }
}

/// `None` for a blank row, and for the header of a table that was appended.
fn to_row(path: &Path, place: Place, names: &[String], record: &ByteRecord) -> Result<Option<Row>> {
    let cells: Result<Vec<_>, _> = record.iter().map(str::from_utf8).collect();
    let not_text = |_| Error::at(path, place, format!("{NOT_UTF8}, which Excel calls CSV UTF-8"));
    let cells = cells.map_err(not_text)?;
    let is_blank = |cell: &&str| cell.trim().is_empty();
    if cells.iter().all(is_blank) || cells.iter().map(|cell| cell.trim()).eq(names) {
        return Ok(None);
    }
    // A spreadsheet pads the header to the widest row, and an index column may have no name.
    let named = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    if !cells.iter().skip(named).all(is_blank) {
        let cause = format!(
            "the row has {} cells, and the header names {named}; name every column, and put \
             quotes around a cell that holds the separator",
            cells.len()
        );
        return Err(Error::at(path, place, cause));
    }
    let mut fields = Fields::new();
    for (index, name) in names.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
        let cell = cells.get(index).filter(|cell| !is_blank(cell));
        let text = cell.map(|cell| cell.replace("\r\n", "\n").replace('\r', "\n"));
        fields.insert(name.clone(), text.map_or(Value::Null, Value::from));
    }
    Ok(Some(Row { place, bytes: record.as_slice().len(), fields }))
}

fn failure(path: &Path, error: csv::Error) -> Error {
    let csv::ErrorKind::Io(cause) = error.into_kind() else {
        return Error::file(path, "this is not a table; save it as CSV");
    };
    match cause.downcast::<Malformed>() {
        Ok(Malformed { line, cause }) => Error::line(path, line, cause),
        Err(cause) => unreadable(path, cause),
    }
}
