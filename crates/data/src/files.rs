//! Which files a path stands for, and what kind each is.

use std::path::{Path, PathBuf};

use anetrain_disk as disk;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Text,
    JsonLines,
    BareTokens,
    TokenFile,
    /// The stories that are compiled in, so that a first run needs no file.
    Sample,
}

#[derive(Debug)]
pub struct DataFile {
    pub path: PathBuf,
    pub kind: Kind,
}

#[derive(Debug, Default)]
pub struct Files {
    /// Not empty.
    pub train: Vec<DataFile>,
    pub valid: Vec<DataFile>,
    pub warnings: Vec<String>,
}

pub fn sample() -> Files {
    let file = DataFile { path: "sample".into(), kind: Kind::Sample };
    Files { train: vec![file], ..Files::default() }
}

pub fn find(path: &Path) -> Result<Files> {
    if path == Path::new("sample") && !path.exists() {
        return Ok(sample());
    }
    if path.metadata().map_err(disk::Error::reading(path))?.is_dir() {
        return in_folder(path);
    }
    if matches!(&*extension(path), "gz" | "zip" | "zst" | "xz" | "bz2" | "parquet" | "arrow") {
        return Err(Error::file(path, "unpack or convert this file to text or JSON Lines first"));
    }
    let file = DataFile { path: path.to_owned(), kind: kind_of(path).unwrap_or(Kind::Text) };
    Ok(Files { train: vec![file], ..Files::default() })
}

/// Fails if a token file at `out` would be read as part of `data` from then on.
pub fn check_outside(data: &Path, out: &Path) -> Result<()> {
    let (Some(folder), Some(file)) = (resolve(data).filter(|_| data.is_dir()), resolve(out)) else {
        return Ok(());
    };
    // The file, and each folder above it up to the data's own entry.
    let inside: Vec<_> = file.ancestors().take_while(|path| *path != folder).collect();
    let Some(entry) = inside.last().filter(|_| file.starts_with(&folder)) else { return Ok(()) };
    let train = split_named("train", data, &visible_entries(data)?, &mut Vec::new())?;
    let is_read = is_split(entry, "train")
        || is_split(entry, "valid")
        || train.is_empty() && !is_split(entry, "test");
    if is_read && !inside.iter().any(|path| is_passed_over(path)) {
        let cause = format!(
            "this would be read as part of {} from now on; choose an --out outside that folder",
            data.display()
        );
        return Err(Error::file(out, cause));
    }
    Ok(())
}

/// The absolute path with links followed, though its end may not exist yet.
fn resolve(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let existing = path.ancestors().find(|above| above.exists())?;
    let missing = path.strip_prefix(existing).ok()?;
    Some(existing.canonicalize().ok()?.iter().chain(missing).collect())
}

fn in_folder(folder: &Path) -> Result<Files> {
    let (entries, mut others) = (visible_entries(folder)?, Vec::new());
    let valid = split_named("valid", folder, &entries, &mut others)?;
    let train = split_named("train", folder, &entries, &mut others)?;
    let mut files = Files { train, valid, warnings: Vec::new() };
    let is_misnamed = |path: &&PathBuf| ["val", "validation", "dev"].contains(&&*stem(path));
    let misnamed = entries.iter().find(is_misnamed);
    let advice = "name it valid.* or valid/ to hold it out";
    if files.train.is_empty() {
        let rest =
            entries.iter().filter(|path| !is_split(path, "valid") && !is_split(path, "test"));
        for entry in rest {
            walk(entry.clone(), 0, &mut files.train, &mut others)?;
        }
        let is_read = |path: &&PathBuf| files.train.iter().any(|file| file.path.starts_with(path));
        if let Some(path) = entries.iter().filter(is_misnamed).find(is_read) {
            files.warnings.push(format!("{} is read as training data; {advice}", path.display()));
        }
    } else if let Some(path) = misnamed.filter(|_| files.valid.is_empty()) {
        files.warnings.push(format!("{} is not used; {advice}", path.display()));
    }
    if files.train.is_empty() {
        let cause = "this folder has no .txt, .md, .jsonl, .bin or token file to train on; give \
                     --data a file, or another folder";
        return Err(Error::file(folder, cause));
    }
    if let Some(first) = others.first() {
        files.warnings.push(format!(
            "left out {} of the files, such as {}: only .txt, .md, .jsonl, .bin and token files \
             are read from a folder",
            others.len(),
            first.display(),
        ));
    }
    files.warnings.extend(subfolder_warnings(&entries, &files.train));
    Ok(files)
}

/// A subfolder's name is easily an accident, so what it leaves out is told.
fn subfolder_warnings(entries: &[PathBuf], train: &[DataFile]) -> Vec<String> {
    let subfolder = |name| entries.iter().find(|path| path.is_dir() && is_split(path, name));
    let test = subfolder("test")
        .map(|path| format!("{} is the test split, so it is not read", path.display()));
    let is_beside = |path: &&PathBuf| {
        !["train", "valid", "test"].iter().any(|name| is_split(path, name))
            && (path.is_dir() || kind_of(path).is_some())
    };
    let used = subfolder("train").filter(|path| train[0].path.starts_with(path));
    let beside = used.zip(entries.iter().find(is_beside)).map(|(train, other)| {
        let (train, other) = (train.display(), other.display());
        format!("{train} is the train split, so what is beside it, such as {other}, is not read")
    });
    test.into_iter().chain(beside).collect()
}

/// Whether `path` is the file `name.*` or the folder `name`.
fn is_split(path: &Path, name: &str) -> bool {
    stem(path) == name && !(path.is_dir() && path.extension().is_some())
}

/// The file `name.*`, or its shards such as `name.00.txt`, or else all under `name/`.
fn split_named(
    name: &str,
    folder: &Path,
    entries: &[PathBuf],
    others: &mut Vec<PathBuf>,
) -> Result<Vec<DataFile>> {
    let named = entries.iter().filter(|path| stem(path) == name && !path.is_dir());
    let known = |path: &PathBuf| Some(DataFile { path: path.clone(), kind: kind_of(path)? });
    let mut files: Vec<_> = named.clone().filter_map(known).collect();
    if let Some(path) = named.clone().next().filter(|_| files.is_empty()) {
        return Err(Error::file(path, "a split must be a .txt, .md, .jsonl, .bin or token file"));
    }
    if let Some(other) = files.iter().find(|file| file.kind != files[0].kind) {
        let (one, other) = (files[0].path.display(), other.path.display());
        let cause = format!("both {one} and {other} could be the {name} split; keep one of them");
        return Err(Error::file(folder, cause));
    }
    if let Some(subfolder) = entries.iter().find(|path| files.is_empty() && is_split(path, name)) {
        walk(subfolder.clone(), 0, &mut files, others)?;
    }
    Ok(files)
}

fn walk(
    path: PathBuf,
    depth: usize,
    found: &mut Vec<DataFile>,
    others: &mut Vec<PathBuf>,
) -> Result<()> {
    if !path.is_dir() {
        match kind_of(&path).filter(|_| extension(&path) != "json") {
            Some(kind) => found.push(DataFile { path, kind }),
            None => others.push(path),
        }
        return Ok(());
    }
    if depth == MAX_DEPTH {
        let cause =
            format!("folders nest more than {MAX_DEPTH} deep here; look for a circle of links");
        return Err(Error::file(&path, cause));
    }
    visible_entries(&path)?.into_iter().try_for_each(|entry| walk(entry, depth + 1, found, others))
}

/// Sorted, and without what [`is_passed_over`].
fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let mut paths: Vec<_> = entries
        .map_err(disk::Error::reading(folder))?
        .iter()
        .map(|entry| entry.path())
        .filter(|path| !is_passed_over(path))
        .collect();
    paths.sort();
    Ok(paths)
}

/// Hidden files such as `._notes.txt`, and what a run writes, which would change its own data.
fn is_passed_over(path: &Path) -> bool {
    let is_run = |folder: &Path| RUN_FILES[..2].iter().all(|name| folder.join(name).is_file());
    let name = path.file_name().unwrap_or_default();
    name.as_encoded_bytes().starts_with(b".")
        || is_run(path)
        || RUN_FILES.iter().any(|own| name == *own) && path.parent().is_some_and(is_run)
}

fn kind_of(path: &Path) -> Option<Kind> {
    match &*extension(path) {
        _ if token_file::is_ours(path) => Some(Kind::TokenFile),
        "bin" => Some(Kind::BareTokens),
        "jsonl" | "ndjson" | "json" => Some(Kind::JsonLines),
        "txt" | "text" | "md" => Some(Kind::Text),
        _ => None,
    }
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The name up to its first dot.
fn stem(path: &Path) -> String {
    path.file_prefix().unwrap_or_default().to_string_lossy().to_lowercase()
}
