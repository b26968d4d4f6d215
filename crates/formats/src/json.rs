//! The small files beside the weights.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::tensors::Source;
use crate::{Error, Result};

/// The largest published `tokenizer.json` has about 35 MiB.
const MAX_BYTES: u64 = 256 << 20;

pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let source = Source::open(path)?;
    if source.length > MAX_BYTES {
        let limit = MAX_BYTES >> 20;
        return Err(Error::file(
            path,
            format!("larger than the limit of {limit} MiB; is it the right file?"),
        ));
    }
    source.bytes(0, source.length as usize)
}

pub(crate) fn parse<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Error::file(path, "not UTF-8 text; save it as UTF-8"))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
        Error::file(path, format!("not the expected JSON ({error}); correct it or fetch it again"))
    })
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse(path, &read_bytes(path)?)
}

pub(crate) fn write(path: &Path, value: &Value) -> Result<()> {
    std::fs::write(path, format!("{value:#}\n")).map_err(Error::writing(path))
}
