//! One repository's folder in the cache, laid out as `huggingface_hub` does.
//!
//! | Path | Holds |
//! | --- | --- |
//! | `refs/REVISION` | The commit that a branch or tag stood for |
//! | `blobs/HASH` | A file's bytes |
//! | `snapshots/COMMIT/PATH` | A link to the blob |
//! | `.no_exist/COMMIT/PATH` | Nothing. It records that the commit has no such file |
//! | `trees/COMMIT.json` | All of the commit's files. Only `huggingface_hub` writes it |
//! | `anetrain/COMMIT/FOLDER/files.json` | The paths of the files in a folder. Only we write it |

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anetrain_disk::read_json;
use anetrain_formats::is_plain_name;
use serde::de::IgnoredAny;

use super::environment;
use super::repository::{Repository, is_safe_path};
use crate::Result;

/// A repository's folder, which may not exist yet.
#[derive(Clone)]
pub struct Cache {
    pub folder: PathBuf,
}

impl Cache {
    pub fn of(repository: Repository) -> Result<Self> {
        let Repository { kind, owner, name, .. } = repository;
        let folder = environment::cache()?.join(format!("{}--{owner}--{name}", kind.plural()));
        Ok(Self { folder })
    }

    /// The snapshot that the repository's revision last stood for.
    pub fn current(&self, repository: Repository) -> Option<Snapshot> {
        if repository.names_commit() {
            return Some(self.snapshot(repository.revision));
        }
        let commit = fs::read_to_string(self.folder.join("refs").join(repository.revision)).ok()?;
        is_plain_name(commit.trim()).then(|| self.snapshot(commit.trim()))
    }

    pub fn snapshot(&self, commit: &str) -> Snapshot {
        Snapshot { cache: self.clone(), commit: commit.into() }
    }

    /// Where the bytes with this hash belong, and a lock to hold while they are written. Several
    /// ranks on one machine, or a Python client, thus wait for one download.
    pub fn lock_blob(&self, hash: &str) -> io::Result<(PathBuf, File)> {
        let name = self.folder.file_name().unwrap_or_default();
        let lock = self.folder.with_file_name(".locks").join(name).join(format!("{hash}.lock"));
        let blob = self.folder.join("blobs").join(hash);
        create_parent(&blob)?;
        create_parent(&lock)?;
        let lock = File::create(lock)?;
        lock.lock()?;
        Ok((blob, lock))
    }
}

/// A file in `trees`.
#[derive(serde::Deserialize)]
struct Tree {
    format_version: u32,
    files: BTreeMap<String, IgnoredAny>,
}

/// What the cache knows of one commit. Any client may have fetched only some of its files.
#[derive(Clone)]
pub struct Snapshot {
    pub cache: Cache,
    pub commit: String,
}

impl Snapshot {
    /// The snapshot whose [`Snapshot::folder`] this is, if it is one.
    pub fn at(folder: &Path) -> Option<Self> {
        let snapshots = folder.parent().filter(|parent| parent.ends_with("snapshots"))?;
        let cache = Cache { folder: snapshots.parent()?.into() };
        let is_cached = cache.folder.parent()? == environment::cache().ok()?;
        is_cached.then_some(cache.snapshot(folder.file_name()?.to_str()?))
    }

    /// The folder of links to its files.
    pub fn folder(&self) -> PathBuf {
        self.under("snapshots")
    }

    pub fn has(&self, path: &str) -> bool {
        self.folder().join(path).is_file()
    }

    /// Whether the file is here, or else known not to be on the hub.
    pub fn is_settled(&self, path: &str) -> bool {
        let is_unlisted = |listing: Vec<String>| !listing.iter().any(|listed| listed == path);
        self.has(path)
            || self.under(".no_exist").join(path).is_file()
            || self.listing("").is_some_and(is_unlisted)
    }

    pub fn record_absence(&self, path: &str) -> io::Result<()> {
        write(&self.under(".no_exist").join(path), b"")
    }

    /// The sorted paths of the commit's files in `folder`, if any client has asked the hub for
    /// them. The root is `""`.
    pub fn listing(&self, folder: &str) -> Option<Vec<String>> {
        let from_tree = || {
            let tree: Tree = read_json(&self.under("trees").with_added_extension("json")).ok()?;
            let paths = tree.files.into_keys().filter(|path| Path::new(path).starts_with(folder));
            (tree.format_version == 1).then(|| paths.collect())
        };
        let paths: Vec<String> = read_json(&self.listing_file(folder)).ok().or_else(from_tree)?;
        paths.iter().all(|path| is_safe_path(path)).then_some(paths)
    }

    pub fn record_listing(&self, folder: &str, paths: &[String]) -> io::Result<()> {
        write(&self.listing_file(folder), &serde_json::to_vec(paths)?)
    }

    /// Makes `path` a link to a blob. The caller holds the blob's lock.
    pub fn link(&self, path: &str, hash: &str) -> io::Result<()> {
        let link = self.folder().join(path);
        if link.is_file() {
            return Ok(());
        }
        create_parent(&link)?;
        // A link whose blob was deleted may be in the way.
        let _ = fs::remove_file(&link);
        let up = "../".repeat(path.split('/').count() + 1);
        std::os::unix::fs::symlink(format!("{up}blobs/{hash}"), link)
    }

    /// Makes this the snapshot that the cache gives for the repository's revision.
    pub fn make_current(&self, repository: Repository) -> io::Result<()> {
        if self.cache.current(repository).is_some_and(|current| current.commit == self.commit) {
            return Ok(());
        }
        write(&self.cache.folder.join("refs").join(repository.revision), self.commit.as_bytes())
    }

    fn listing_file(&self, folder: &str) -> PathBuf {
        self.under("anetrain").join(folder).join("files.json")
    }

    fn under(&self, part: &str) -> PathBuf {
        self.cache.folder.join(part).join(&self.commit)
    }
}

/// A reader that comes too early finds an empty or cut file, takes it for none, and asks the hub.
fn write(file: &Path, bytes: &[u8]) -> io::Result<()> {
    create_parent(file)?;
    fs::write(file, bytes)
}

fn create_parent(file: &Path) -> io::Result<()> {
    file.parent().map_or(Ok(()), fs::create_dir_all)
}
