//! The `configs` at the top of a data set's `README.md`, which say what files each split has.

use std::path::{Path, PathBuf};

use anetrain_disk as disk;
use glob::{MatchOptions, Pattern};
use serde_json::Value;

use super::names::{Splits, TRAIN, canonical};
use crate::{Error, Result};

/// The files of one configuration.
pub enum Subset {
    /// The card sorts them into splits.
    Sorted(Splits),
    /// Their names do, from this folder on.
    Unsorted(PathBuf),
}

/// What the card in `root` says of `files`, for the configuration `wanted` or the default one.
pub fn subset(root: &Path, files: &[PathBuf], wanted: Option<&str>) -> Result<Subset> {
    let path = root.join("README.md");
    let configs = configs(&path)?;
    let name = |config: &Value| config["config_name"].as_str().unwrap_or("default").to_owned();
    let is_chosen = |config: &&Value| match wanted {
        Some(wanted) => name(config) == wanted,
        None => configs.len() == 1 || config["default"] == true || name(config) == "default",
    };
    let Some(config) = configs.iter().find(is_chosen) else {
        let names = configs.iter().take(50).map(name).collect::<Vec<_>>().join(", ");
        let cause = match (wanted, configs.is_empty()) {
            (None, true) => return Ok(Subset::Unsorted(PathBuf::new())),
            (Some(_), true) => "the data has no subsets; leave out --subset".into(),
            (_, false) => format!("choose one of the data's subsets with --subset: {names}"),
        };
        return Err(Error::Setting(cause));
    };
    let folder = Path::new(config["data_dir"].as_str().unwrap_or_default());
    let mut splits = Splits::new();
    for entry in one_or_more(&config["data_files"]) {
        let split = canonical(entry["split"].as_str().unwrap_or(TRAIN));
        for pattern in one_or_more(entry.get("path").unwrap_or(entry)) {
            let full = pattern.as_str().map(|text| folder.join(text.trim_start_matches("./")));
            let Some(Ok(glob)) = full.map(|full| Pattern::new(&full.to_string_lossy())) else {
                let cause = format!("{pattern} is no pattern of files; name the files themselves");
                return Err(Error::file(&path, cause));
            };
            let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
            let matching = files.iter().filter(|file| glob.matches_path_with(file, options));
            splits.entry(split.clone()).or_default().extend(matching.cloned());
        }
    }
    splits.retain(|_, files| !files.is_empty());
    Ok(if splits.is_empty() { Subset::Unsorted(folder.into()) } else { Subset::Sorted(splits) })
}

fn configs(path: &Path) -> Result<Vec<Value>> {
    let bytes = if path.is_file() { disk::read(path)? } else { Vec::new() };
    let text = String::from_utf8_lossy(&bytes);
    let front = text.trim_start_matches(disk::BYTE_ORDER_MARK).strip_prefix("---");
    let front = front.and_then(|text| text.split_once("\n---")).map(|(front, _)| front);
    let Some(front) = front.filter(|front| front.contains("\nconfigs:")) else {
        return Ok(Vec::new());
    };
    let card: Value = serde_saphyr::from_str(front).map_err(|cause| {
        Error::file(path, format!("its YAML is invalid; correct it, or name a file: {cause}"))
    })?;
    Ok(one_or_more(&card["configs"]).iter().filter(|config| config.is_object()).cloned().collect())
}

fn one_or_more(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(several) => several,
        one => std::slice::from_ref(one),
    }
}
