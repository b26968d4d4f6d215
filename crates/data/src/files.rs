//! Which files a path stands for, and what kind each is.

use std::path::{Path, PathBuf};

use crate::{Error, Result, token_file};

/// Stops a walk that follows a circle of links.
const MAX_DEPTH: usize = 16;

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

pub fn find(path: &Path) -> Result<Files> {
    if path == Path::new("sample") && !path.exists() {
        let file = DataFile { path: path.to_owned(), kind: Kind::Sample };
        return Ok(Files { train: vec![file], ..Files::default() });
    }
    if path.metadata().map_err(|cause| Error::file(path, cause))?.is_dir() {
        return in_folder(path);
    }
    if matches!(&*extension(path), "gz" | "zip" | "zst" | "xz" | "bz2" | "parquet" | "arrow") {
        return Err(Error::file(path, "unpack or convert this file to text or JSON Lines first"));
    }
    let file = DataFile { path: path.to_owned(), kind: kind_of(path).unwrap_or(Kind::Text) };
    Ok(Files { train: vec![file], ..Files::default() })
}

fn in_folder(folder: &Path) -> Result<Files> {
    let entries = visible_entries(folder)?;
    let valid = split_named("valid", folder, &entries)?;
    let mut files = Files { valid, ..Files::default() };
    files.train = split_named("train", folder, &entries)?;
    if !files.train.is_empty() {
        let is_misnamed = |path: &&PathBuf| ["val", "validation", "dev"].contains(&&*stem(path));
        if let Some(path) = entries.iter().find(is_misnamed).filter(|_| files.valid.is_empty()) {
            let path = path.display();
            files.warnings.push(format!("{path} is not used; name it valid.* to hold it out"));
        }
        return Ok(files);
    }

    let mut others = Vec::new();
    let is_split = |path: &PathBuf| path.is_file() && ["valid", "test"].contains(&&*stem(path));
    for entry in entries.into_iter().filter(|path| !is_split(path)) {
        walk(entry, 0, &mut files.train, &mut others)?;
    }
    if files.train.is_empty() {
        let cause = "this folder has no .txt, .md, .jsonl, .bin or token file to train on";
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
    Ok(files)
}

/// The file `name.*`, or its shards such as `name.00.txt`.
fn split_named(name: &str, folder: &Path, entries: &[PathBuf]) -> Result<Vec<DataFile>> {
    let named = entries.iter().filter(|path| stem(path) == name && !path.is_dir());
    let known = |path: &PathBuf| Some(DataFile { path: path.clone(), kind: kind_of(path)? });
    let files: Vec<_> = named.clone().filter_map(known).collect();
    if let Some(path) = named.clone().next().filter(|_| files.is_empty()) {
        return Err(Error::file(path, "a split must be a .txt, .md, .jsonl, .bin or token file"));
    }
    if let Some(other) = files.iter().find(|file| file.kind != files[0].kind) {
        let (one, other) = (files[0].path.display(), other.path.display());
        let cause = format!("both {one} and {other} could be the {name} split; keep one of them");
        return Err(Error::file(folder, cause));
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
        return Err(Error::file(&path, format!("folders nest more than {MAX_DEPTH} deep here")));
    }
    visible_entries(&path)?.into_iter().try_for_each(|entry| walk(entry, depth + 1, found, others))
}

/// Sorted, and without hidden files such as `.DS_Store` and `._notes.txt`.
fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let mut paths: Vec<_> = entries
        .map_err(|cause| Error::file(folder, cause))?
        .iter()
        .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    Ok(paths)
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
