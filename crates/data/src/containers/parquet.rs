//! Parquet, as `datasets` and pandas write it.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anetrain_disk as disk;
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row as Record};
use serde_json::{Value, json};

use super::{Fields, MAX_ROW_BYTES, Place, Row, Rows, too_long};
use crate::{Error, Result};

/// Rows that are decoded at a time. Each keeps its page of the file in memory.
const BATCH_ROWS: usize = 16;

pub fn rows(path: &Path) -> Result<Rows<'_>> {
    let (file, _) = disk::open_regular(path)?;
    let reader = guarded(path, || SerializedFileReader::new(file))?;
    reader.metadata().row_groups().iter().try_for_each(|group| check_group(path, group))?;
    let mut records = RowIter::from_file_into(Box::new(reader)).with_batch_size(BATCH_ROWS);
    let mut count = 0;
    let mut next_row = move || {
        let Some(record) = guarded(path, || records.next().transpose())? else { return Ok(None) };
        count += 1;
        let (place, mut bytes) = (Place { line: None, row: Some(count) }, 0);
        let fields = to_fields(&record, &mut bytes);
        if bytes > MAX_ROW_BYTES {
            return Err(Error::at(path, place, format!("{}; shorten it", too_long())));
        }
        Ok(Some(Row { place, bytes, fields }))
    };
    Ok(Box::new(std::iter::from_fn(move || next_row().transpose())))
}

/// Refuses what the footer already shows to be unreadable, before anything is decompressed.
fn check_group(path: &Path, group: &RowGroupMetaData) -> Result<()> {
    for column in group.columns() {
        if column.uncompressed_size() / group.num_rows().max(1) > MAX_ROW_BYTES as i64 {
            let name = column.column_path();
            return Err(Error::file(path, format!("in {name}, {}; shorten it", too_long())));
        }
        let codec = match column.compression() {
            Compression::ZSTD(_) if !cfg!(feature = "zstd") => "zstd (see the feature `zstd`)",
            Compression::BROTLI(_) => "Brotli",
            Compression::LZO => "LZO",
            _ => continue,
        };
        let cause = format!("this build cannot decompress {codec}; save the file with snappy");
        return Err(Error::file(path, cause));
    }
    Ok(())
}

/// The library panics on some damaged files.
fn guarded<T>(path: &Path, read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    let damaged = |cause: &dyn Display| {
        Error::file(path, format!("cannot read this as Parquet ({cause}); fetch or save it again"))
    };
    let result = catch_unwind(AssertUnwindSafe(read));
    result.map_err(|_| damaged(&"its parts do not fit together"))?.map_err(|cause| damaged(&cause))
}

fn to_fields(record: &Record, bytes: &mut usize) -> Fields {
    record.get_column_iter().map(|(name, field)| (name.clone(), to_value(field, bytes))).collect()
}

/// Adds the value's size to `bytes`.
fn to_value(field: &Field, bytes: &mut usize) -> Value {
    let mut text = |text: &str| {
        *bytes += text.len();
        Value::from(text)
    };
    match field {
        Field::Null => Value::Null,
        Field::Bool(flag) => Value::from(*flag),
        Field::Str(string) => text(string),
        // Some writers do not mark their strings as such.
        Field::Bytes(data) => data.as_utf8().map_or_else(|_| json!({ "binary": true }), text),
        Field::Group(group) => {
            // A column has one type, so each object has a null for the keys of all the others.
            let mut fields = to_fields(group, bytes);
            fields.retain(|_, value| !value.is_null());
            fields.into()
        }
        Field::ListInternal(list) => {
            list.elements().iter().map(|item| to_value(item, bytes)).collect()
        }
        Field::MapInternal(map) => {
            let entry = |(key, value): &(Field, Field)| match key {
                Field::Str(key) => (key.clone(), to_value(value, bytes)),
                key => (key.to_string(), to_value(value, bytes)),
            };
            map.entries().iter().map(entry).collect::<Fields>().into()
        }
        Field::Double(number) => Value::from(*number),
        // Other numbers, dates and times.
        other => {
            let spelt = other.to_string();
            spelt.parse().map_or_else(|_| text(&spelt), Value::Number)
        }
    }
}
