//! Files that hold rows. A container gives each row as named fields and knows nothing of what
//! they mean, which is a [`crate::layout`]'s job. Each reads a row at a time.

mod json;
mod parquet;
mod quoting;
mod table;

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anetrain_disk as disk;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use serde_json::{Map, Value};

use crate::Result;
use crate::source::is_gzip;

/// The most bytes in a row, once it is decompressed.
const MAX_ROW_BYTES: usize = 16 << 20;

pub type Fields = Map<String, Value>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    /// JSON Lines, or a JSON array.
    Json,
    /// CSV or TSV.
    Table,
    Parquet,
}

pub struct Row {
    pub place: Place,
    /// About how much memory it takes.
    pub bytes: usize,
    pub fields: Fields,
}

/// Where a row starts in its file. Both numbers count from 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub line: Option<u64>,
    pub row: Option<u64>,
}

impl Place {
    pub fn line(line: u64) -> Self {
        Self { line: Some(line), row: None }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [("line", self.line), ("row", self.row)];
        let parts = parts.map(|(unit, number)| number.map(|number| format!("{unit} {number}")));
        formatter.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

/// Counts the cells of a table's row that are names of fields which a layout reads.
pub type KnownNames<'a> = &'a dyn Fn(&[String]) -> usize;

pub type Rows<'a> = Box<dyn Iterator<Item = Result<Row>> + 'a>;

impl Container {
    /// The rows of a file.
    pub fn rows<'a>(
        self,
        path: &'a Path,
        known: KnownNames,
        warnings: &mut Vec<String>,
    ) -> Result<Rows<'a>> {
        match self {
            Self::Json => json::rows(path),
            Self::Table => table::rows(path, known, warnings),
            Self::Parquet => parquet::rows(path),
        }
    }
}

/// The text of a file as UTF-8, decompressed and without a byte-order mark.
pub fn open_text(path: &Path) -> Result<impl Read + use<>> {
    let file = File::open(path).map_err(disk::Error::reading(path))?;
    let bytes: Box<dyn Read> =
        if is_gzip(path) { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    Ok(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes))
}

/// The error of a failed read of [`open_text`]'s stream.
pub fn unreadable(path: &Path, cause: std::io::Error) -> crate::Error {
    if is_gzip(path) && cause.raw_os_error().is_none() {
        let problem =
            format!("this is not a whole gzip file ({cause}); fetch or compress it again");
        return crate::Error::file(path, problem);
    }
    disk::Error::reading(path)(cause).into()
}

fn too_long() -> String {
    format!("the row is longer than the limit of {} MiB", MAX_ROW_BYTES >> 20)
}
