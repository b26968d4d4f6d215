//! The names in a run's folder, and what their presence says of the run.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anetrain_events::{Event, FILE_NAME as EVENTS};

use super::record;
use crate::{Error, Result};

pub const MODEL: &str = "model";
pub const ADAPTER: &str = "adapter";
pub const BEST: &str = "best";
pub const CHECKPOINT: &str = "checkpoint";
pub const SCORES: &str = "scores";

/// The latest weights of the run in `folder`, or `None` if it is not a run's folder.
pub fn latest_weights(folder: &Path) -> Result<Option<PathBuf>> {
    if !folder.join(record::FILE_NAME).exists() && !folder.join(EVENTS).exists() {
        return Ok(None);
    }
    match [MODEL, ADAPTER].map(|name| folder.join(name)).into_iter().find(|path| path.is_dir()) {
        None if folder.join("config.json").exists() => Ok(None),
        None => Err(Error::run(format!(
            "the run in {} has saved no model yet; wait for its first save, or resume it",
            folder.display()
        ))),
        latest => Ok(latest),
    }
}

/// Whether `path` is among the weights that a run replaces when it trains on.
pub fn is_saved_by_a_run(path: &Path) -> bool {
    path.ancestors().any(|saved| {
        [MODEL, ADAPTER, BEST].iter().any(|name| saved.ends_with(name))
            && saved.with_file_name(record::FILE_NAME).exists()
    })
}

/// Whether the run in `folder` has completed a save, even if its checkpoint is now gone. Weights
/// alone do not say so: a kill may have come before the first checkpoint.
pub fn has_saved(folder: &Path) -> bool {
    let has = |name| folder.join(name).exists();
    let lines = File::open(folder.join(EVENTS)).map(|file| BufReader::new(file).split(b'\n'));
    let is_save = |line: Vec<u8>| matches!(serde_json::from_slice(&line), Ok(Event::Checkpoint(_)));
    has(CHECKPOINT)
        || (has(MODEL) || has(ADAPTER))
            && lines.map_or(true, |lines| lines.map_while(Result::ok).any(is_save))
}
