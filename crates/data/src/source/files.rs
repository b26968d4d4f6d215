//! Which files under a folder may be data, and what kind each is.

use std::path::{Path, PathBuf};

use anetrain_disk as disk;

use crate::containers::Container;
use crate::{Error, Result, token_file};

/// Stops a walk that follows a circle of links.
const MAX_DEPTH: usize = 16;
/// What a run writes into its folder. The first two mark a folder as a run's.
const RUN_FILES: [&str; 8] = [
    "run.json",
    "events.jsonl",
    "checkpoint",
    "model",
    "adapter",
    "best",
    "refused",
    "tensorboard",
];
/// Any of these marks a folder as a model, a tokenizer or an export.
const MODEL_FILES: [&str; 7] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "adapter_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    ".anetrain-export.json",
];
/// Files that describe data or belong to a model, in lower case.
const NOT_DATA: [&str; 21] = [
    "readme.md",
    "readme.txt",
    "license.md",
    "license.txt",
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "training_args.bin",
    "tokenizer.json",
    "tokenizer.bin",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "vocab.json",
    "merges.txt",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Text,
    Rows(Container),
    BareTokens,
    TokenFile,
    /// The stories that are compiled in, so that a first run needs no file.
    Sample,
}

impl Kind {
    /// The kind that a name implies.
    pub fn named(path: &Path) -> Option<Self> {
        match &*inner_extension(path) {
            "bin" if !is_gzip(path) => Some(Self::BareTokens),
            "parquet" if !is_gzip(path) => Some(Self::Rows(Container::Parquet)),
            "jsonl" | "ndjson" | "json" => Some(Self::Rows(Container::Json)),
            "csv" | "tsv" => Some(Self::Rows(Container::Table)),
            "txt" | "text" | "md" => Some(Self::Text),
            _ => None,
        }
    }

    /// The kind of a file that is there. A token file may have any name.
    pub fn of(path: &Path) -> Option<Self> {
        if token_file::is_ours(path) { Some(Self::TokenFile) } else { Self::named(path) }
    }

    /// The kind of a file that the user named alone, which is text unless it shows otherwise.
    pub fn of_named_file(path: &Path) -> Result<Self> {
        let remedy = match &*inner_extension(path) {
            _ if token_file::is_ours(path) => return Ok(Self::TokenFile),
            "xlsx" | "xls" | "ods" | "numbers" => "save this spreadsheet as CSV UTF-8 first",
            "arrow" => "save this data set as Parquet or JSON Lines first",
            "zip" | "tar" | "tgz" | "zst" | "xz" | "bz2" | "7z" => "unpack this file first",
            "bin" | "parquet" if is_gzip(path) => "unpack this file first",
            _ => return Ok(Self::named(path).unwrap_or(Self::Text)),
        };
        Err(Error::file(path, remedy))
    }
}

pub fn is_gzip(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"))
}

/// The extension in lower case, or for gzip the one before it.
pub fn inner_extension(path: &Path) -> String {
    let inner = if is_gzip(path) { &path.with_extension("") } else { path };
    inner.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The files under `folder`, relative to it and in order of name, without what a run or an export
/// wrote.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    walk(folder, Path::new(""), &mut found).map(|()| found)
}

fn walk(root: &Path, relative: &Path, found: &mut Vec<PathBuf>) -> Result<()> {
    let folder = root.join(relative);
    if relative.components().count() > MAX_DEPTH {
        let cause =
            format!("folders nest more than {MAX_DEPTH} deep here; look for a circle of links");
        return Err(Error::file(&folder, cause));
    }
    let entries = folder.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let entries = entries.map_err(disk::Error::reading(&folder))?;
    let mut names: Vec<_> = entries.iter().map(|entry| entry.file_name()).collect();
    names.sort();
    for name in names {
        match folder.join(&name) {
            path if is_passed_over(&path) => {}
            path if path.is_dir() => walk(root, &relative.join(name), found)?,
            _ => found.push(relative.join(name)),
        }
    }
    Ok(())
}

/// Hidden files such as `._notes.txt`, models, and what a run writes, which would change its own
/// data.
pub fn is_passed_over(path: &Path) -> bool {
    let is_run = |folder: &Path| RUN_FILES[..2].iter().all(|name| folder.join(name).is_file());
    let is_model = || MODEL_FILES.iter().any(|name| path.join(name).exists());
    let name = path.file_name().unwrap_or_default();
    is_never_data(Path::new(name))
        || path.is_dir() && (is_run(path) || is_model())
        || RUN_FILES.iter().any(|own| name == *own) && path.parent().is_some_and(is_run)
        || Kind::named(path) == Some(Kind::BareTokens) && is_llama2c_model(path)
}

/// Whether a relative path shows by its name alone that it is no data.
pub fn is_never_data(path: &Path) -> bool {
    path.iter().map(|name| name.to_string_lossy().to_lowercase()).any(|name| {
        name.starts_with('.')
            || ["__macosx", "__pycache__"].contains(&&*name)
            || name.ends_with(".mlpackage")
            || NOT_DATA.contains(&&*name)
    })
}

/// Such a model starts with five sizes as i32. As u16 ids, every other token would be 0.
fn is_llama2c_model(path: &Path) -> bool {
    let Some(header) = token_file::first_bytes::<20>(path) else { return false };
    let sizes = bytemuck::cast::<_, [u32; 5]>(header).map(u32::from_le);
    let [width, _hidden, _layers, heads, key_heads] = sizes;
    sizes.iter().all(|size| (1..1 << 16).contains(size))
        && width.is_multiple_of(heads)
        && heads.is_multiple_of(key_heads)
}
