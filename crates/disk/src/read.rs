//! Opens files, and reads those that are small enough to hold whole.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// The largest published `tokenizer.json` has about 35 MB.
const MAX_BYTES: u64 = 256 << 20;

/// What some editors put before UTF-8 text.
pub const BYTE_ORDER_MARK: &str = "\u{FEFF}";

/// Whether a name from or for the hub is safe as one part of a path and of a URL.
pub fn is_plain_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// A file to read at any offset, and its length.
pub fn open_regular(path: &Path) -> Result<(File, u64)> {
    // Opening a pipe could wait for ever.
    if !path.metadata().map_err(Error::reading(path))?.is_file() {
        return Err(Error::unfit(path, "not a regular file; name the file itself"));
    }
    let file = File::open(path).map_err(Error::reading(path))?;
    let length = file.metadata().map_err(Error::reading(path))?.len();
    Ok((file, length))
}

/// All of a regular file of up to 256 MiB.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    read_all(path, open_regular(path)?.0)
}

/// Like [`read`], for a path that the user typed and that may be a pipe.
pub fn read_file_or_pipe(path: &Path) -> Result<Vec<u8>> {
    read_all(path, File::open(path).map_err(Error::reading(path))?)
}

fn read_all(path: &Path, file: File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(Error::reading(path))?;
    if bytes.len() as u64 > MAX_BYTES {
        let limit = MAX_BYTES >> 20;
        let problem = format!("larger than the limit of {limit} MiB; is it the right file?");
        return Err(Error::unfit(path, problem));
    }
    Ok(bytes)
}

/// The text of a file, without a byte-order mark and with LF in place of CRLF.
pub fn read_text(path: &Path) -> Result<String> {
    into_text(path, read(path)?)
}

/// Like [`read_text`], for `bytes` that were read from `path`.
pub fn into_text(path: &Path, bytes: Vec<u8>) -> Result<String> {
    // ASCII that was saved as UTF-16 is valid UTF-8, with a NUL beside each letter.
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Error::unfit(path, "not UTF-8 text; save it as UTF-8"))?;
    Ok(text.trim_start_matches(BYTE_ORDER_MARK).replace("\r\n", "\n"))
}

/// The value in a JSON file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(path, &read_text(path)?)
}

/// Like [`read_json`], for `text` that was read from `path`.
pub fn parse_json<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        Error::unfit(path, format!("not the expected JSON ({error}); correct it or fetch it again"))
    })
}
