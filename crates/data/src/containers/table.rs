//! CSV and TSV as spreadsheets save them: any of three separators, and perhaps a title on top.

use std::io::{Cursor, Read};
use std::path::Path;

use csv::{ByteRecord, ReaderBuilder};
use serde_json::Value;

use super::quoting::{Malformed, Strict};
use super::{Fields, Place, Row, Rows, open_text, unreadable};
use crate::plain_text::NOT_UTF8;
use crate::{Error, Result};

const SEPARATORS: [u8; 3] = *b",;\t";
/// The header is looked for in this many bytes, and in this many rows of them.
const HEAD_BYTES: u64 = 1 << 20;
const HEAD_ROWS: usize = 20;

pub fn rows<'a>(
    path: &'a Path,
    is_header: &dyn Fn(&[String]) -> bool,
    warnings: &mut Vec<String>,
) -> Result<Rows<'a>> {
    let (mut file, mut head) = (open_text(path)?, Vec::new());
    let read = file.by_ref().take(HEAD_BYTES).read_to_end(&mut head);
    read.map_err(|cause| unreadable(path, cause))?;
    if head.contains(&0) {
        let cause = "a NUL byte shows that this is binary or UTF-16; save the file as CSV UTF-8";
        return Err(Error::file(path, cause));
    }
    let Some(Header { separator, row, names, is_spaced }) = find_header(path, &head, is_header)?
    else {
        return Ok(Box::new(std::iter::empty()));
    };
    if let Some(name) = names.iter().find(|name| is_repeated(name, &names)) {
        return Err(Error::file(path, format!("two columns are named {name:?}; rename one")));
    }
    if row > 0 {
        let path = path.display();
        warnings
            .push(format!("{path}: the header is row {}, and no row above it is read", row + 1));
    }
    let bytes = Strict::new(Cursor::new(head).chain(file), separator, is_spaced);
    let records = reader(separator).from_reader(bytes).into_byte_records().enumerate();
    Ok(Box::new(records.filter_map(move |(index, record)| match record {
        Ok(_) if index <= row => None,
        Ok(record) => to_row(path, &names, &record).transpose(),
        Err(error) => Some(Err(failure(path, error))),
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

struct Header {
    separator: u8,
    /// How many rows stand above it.
    row: usize,
    names: Vec<String>,
    /// Whether a space follows each separator, as in a table that was typed.
    is_spaced: bool,
}

/// The first row whose names can be placed. If there is none, it is the first row of several
/// cells, so that the layout's error can list them.
fn find_header(
    path: &Path,
    head: &[u8],
    is_header: &dyn Fn(&[String]) -> bool,
) -> Result<Option<Header>> {
    let mut candidates = Vec::new();
    for separator in SEPARATORS {
        let records = reader(separator).from_reader(head).into_byte_records();
        for (row, record) in records.take(HEAD_ROWS).map_while(Result::ok).enumerate() {
            let name = |cell| String::from_utf8_lossy(cell).trim().to_owned();
            let is_spaced = record.len() > 1 && record.iter().skip(1).all(|c| c.starts_with(b" "));
            let unquoted =
                |name: String| if is_spaced { name.trim_matches('"').into() } else { name };
            let names = record.iter().map(name).map(unquoted).collect();
            candidates.push(Header { separator, row, names, is_spaced });
        }
    }
    let width = |header: &Header| header.names.iter().filter(|name| !name.is_empty()).count();
    candidates.retain(|header| width(header) > 0);
    // A cell such as `text` below a row of several is data, whatever it says.
    let first_wide = candidates.iter().filter(|header| width(header) > 1).map(|header| header.row);
    let first_wide = first_wide.min().unwrap_or(usize::MAX);
    candidates.retain(|header| width(header) > 1 || header.row < first_wide);
    let rank = |header: &Header| {
        let is_tabbed = header.separator == b'\t';
        let as_named = is_tabbed == path.to_string_lossy().to_lowercase().contains(".tsv");
        let width = width(header);
        (!is_header(&header.names), width == 1, header.row, usize::MAX - width, !as_named)
    };
    candidates.sort_by_cached_key(rank);
    if let [first, second, ..] = &candidates[..]
        && width(first) > 1
        && (first.row, width(first)) == (second.row, width(second))
        && is_header(&first.names) == is_header(&second.names)
    {
        let [one, other] = [first, second].map(|header| char::from(header.separator));
        let cause = format!(
            "either {one:?} or {other:?} could separate the columns of the header; take the other \
             one out of its names"
        );
        return Err(Error::file(path, cause));
    }
    Ok(candidates.into_iter().next())
}

/// `None` for a blank row, and for the header of a table that was appended.
fn to_row(path: &Path, names: &[String], record: &ByteRecord) -> Result<Option<Row>> {
    let place = Place::line(record.position().map_or(0, csv::Position::line));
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
            "the row has {} cells, and the header names {named}; put quotes around a cell that \
             holds the separator",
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
