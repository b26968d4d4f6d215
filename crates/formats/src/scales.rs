//! The file that carries a model's int8 scales beside its weights.

use std::collections::BTreeMap;
use std::path::Path;

use anetrain_disk as disk;
use anetrain_models::{Config, Scales};
use serde_json::{Value, json};

use crate::{Error, Result};

const FILE: &str = "int8_scales.json";
const VERSION: u64 = 1;

pub(crate) fn read(folder: &Path, config: &Config) -> Result<Option<Scales>> {
    let path = folder.join(FILE);
    if !path.exists() {
        return Ok(None);
    }
    let mut file: BTreeMap<String, Value> = disk::read_json(&path)?;
    let version = file.remove("version").unwrap_or_default();
    if version != VERSION {
        let problem =
            format!("has version {version}, and this anetrain reads {VERSION}; upgrade it");
        return Err(Error::file(&path, problem));
    }
    let damaged =
        |cause: String| Error::file(&path, format!("{cause}; delete the file to calibrate anew"));
    let scales = serde_json::from_value(file.remove("scales").unwrap_or_default());
    let scales = Scales(scales.map_err(|error| damaged(error.to_string()))?);
    scales.check(config).map_err(|error| damaged(error.to_string()))?;
    Ok(Some(scales))
}

pub(crate) fn write(folder: &Path, scales: &Scales) -> Result<()> {
    let file = json!({ "version": VERSION, "scales": scales.0 });
    Ok(disk::write_json(&folder.join(FILE), &file)?)
}
