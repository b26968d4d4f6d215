//! An export replaces nothing but an earlier export, so each one leaves a mark that says what it is.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anetrain_disk as disk;
use serde_json::json;

use crate::{Error, Result, StoredModel};

/// Lists the entries of an exported folder.
const MANIFEST: &str = ".anetrain-export.json";
const VERSION: u32 = 1;
/// The model card, which users add to.
pub const CARD: &str = "README.md";

#[derive(serde::Deserialize)]
struct Manifest {
    version: u32,
    entries: BTreeSet<String>,
    /// MLX's folders have the key files of Hugging Face's and PEFT's.
    #[serde(default)]
    mlx: bool,
    /// The hash of the card as it was written.
    #[serde(default)]
    card: Option<String>,
}

/// Atomically makes `out` the folder that `fill` fills with an export of `model`. `key_file` is
/// the file that every export in this format has.
pub fn export_folder<E: From<Error> + From<disk::Error>>(
    model: &StoredModel,
    out: &Path,
    key_file: &str,
    fill: impl FnOnce(&Path) -> Result<(), E>,
) -> Result<(), E> {
    replace_folder(model, out, key_file, false, fill)
}

/// The same for a model or an adapter of mlx-lm.
pub(super) fn export_mlx_folder(
    model: &StoredModel,
    out: &Path,
    key_file: &str,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    replace_folder(model, out, key_file, true, fill)
}

fn replace_folder<E: From<Error> + From<disk::Error>>(
    model: &StoredModel,
    out: &Path,
    key_file: &str,
    mlx: bool,
    fill: impl FnOnce(&Path) -> Result<(), E>,
) -> Result<(), E> {
    refuse_sources(model, out)?;
    if out.exists() {
        check_folder(out, key_file, mlx)?;
    }
    disk::replace_folder(out, |new| {
        fill(new)?;
        let manifest = json!({ "version": VERSION, "entries": entries(new)?, "mlx": mlx, "card": card_hash(new) });
        Ok(disk::write_json(&new.join(MANIFEST), &manifest)?)
    })
}

/// Atomically makes `out` the file that `write` writes. `is_marked` knows an earlier export.
pub(super) fn export_file(
    model: &StoredModel,
    out: &Path,
    is_marked: impl FnOnce(&Path) -> bool,
    write: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    refuse_sources(model, out)?;
    let not_a_file = "this is a folder, and the format is a single file; give --out a file's name";
    match out.metadata() {
        Ok(found) if found.is_dir() => Err(Error::file(out, not_a_file)),
        Ok(found) if !found.is_file() || found.len() > 0 && !is_marked(out) => Err(occupied(out)),
        _ => disk::replace(out, write),
    }
}

fn refuse_sources(model: &StoredModel, out: &Path) -> Result<()> {
    let replaces = |path: &Path| out.canonicalize().is_ok_and(|out| path.starts_with(out));
    let base = model.reference.as_deref().filter(|_| model.adapter.is_some()).map(Path::new);
    if base.is_some_and(replaces) {
        return Err(Error::file(out, "the adapter needs this as its base; choose another --out"));
    }
    if model.source.as_deref().is_some_and(replaces) {
        return Err(Error::file(out, "the model is read from here; choose another --out"));
    }
    Ok(())
}

fn check_folder(out: &Path, key_file: &str, mlx: bool) -> Result<()> {
    if !out.is_dir() {
        return Err(occupied(out));
    }
    let present = entries(out)?;
    if present.is_empty() {
        return Ok(());
    }
    let manifest: Manifest = disk::read_json(&out.join(MANIFEST)).map_err(|_| occupied(out))?;
    let problem = if manifest.version > VERSION {
        format!("an export of version {}, from a newer anetrain", manifest.version)
    } else if !manifest.entries.contains(key_file) || manifest.mlx != mlx {
        "an export in another format".into()
    } else if let Some(added) = present.difference(&manifest.entries).next() {
        format!("holds {added:?}, which the earlier export did not write")
    } else if card_hash(out).is_some_and(|hash| Some(hash) != manifest.card) {
        format!("its {CARD} has been edited since the earlier export")
    } else {
        return Ok(());
    };
    Err(Error::file(out, format!("{problem}; remove it, or choose another --out")))
}

fn card_hash(folder: &Path) -> Option<String> {
    Some(format!("{:016x}", xxhash_rust::xxh3::xxh3_64(&disk::read(&folder.join(CARD)).ok()?)))
}

fn entries(folder: &Path) -> Result<BTreeSet<String>> {
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    let listed =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| entry.map(name)).collect());
    let mut names: BTreeSet<String> = listed.map_err(disk::Error::reading(folder))?;
    // The Finder leaves its file in any folder that it has shown.
    names.retain(|name| name != MANIFEST && name != ".DS_Store");
    Ok(names)
}

fn occupied(out: &Path) -> Error {
    let problem = "this exists and is not an earlier export in this format; remove it, or choose \
                   another --out";
    Error::file(out, problem)
}
