//! What `--data` names: a file, a folder or a data set on the hub, as the files of each split.

mod card;
mod files;
mod names;

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anetrain_disk as disk;

use crate::containers::Container;
use crate::{Error, ReadOptions, Result};
use card::Subset;
pub use files::{Kind, inner_extension, is_gzip};
use names::Splits;
pub use names::{TEST, TRAIN, VALID, canonical};

const KINDS: &str = ".txt, .md, .jsonl, .json, .csv, .tsv, .parquet, .bin or token file";

/// Picks the paths to download from those of a data set's files.
pub type Pick<'a> = &'a dyn Fn(&[String]) -> Result<Vec<String>, String>;
/// Downloads a data set's card and the files that are picked, and gives their folder.
pub type FetchDataset = fn(&str, Pick) -> Result<PathBuf, String>;

#[derive(Debug)]
pub struct DataFile {
    pub path: PathBuf,
    pub kind: Kind,
}

pub struct Source {
    /// As the user gave it.
    pub name: PathBuf,
    location: Location,
    /// Paths are relative to the location. No split is empty.
    splits: Splits,
    pub warnings: Vec<String>,
}

enum Location {
    File(Kind),
    Folder,
    Hub(FetchDataset),
}

impl Source {
    pub fn sample() -> Self {
        Self::file(Path::new("sample"), Kind::Sample)
    }

    fn file(path: &Path, kind: Kind) -> Self {
        let splits = [(TRAIN.into(), vec![path.into()])].into();
        Self { name: path.into(), location: Location::File(kind), splits, warnings: Vec::new() }
    }

    pub fn find(path: &Path, options: &ReadOptions) -> Result<Self> {
        if path == Path::new("sample") && !path.exists() {
            return Ok(Self::sample());
        }
        if let Some((id, fetch)) = hub_id(path).zip(options.fetch) {
            let listing = RefCell::new(Vec::new());
            let keep_listing = |paths: &[String]| {
                listing.replace(paths.iter().map(PathBuf::from).collect());
                Ok(Vec::new())
            };
            let root = fetch(id, &keep_listing).map_err(Error::Download)?;
            let mut listing = listing.into_inner();
            listing.retain(|file| !files::is_never_data(file));
            listing.sort();
            return Self::sorted(path, Location::Hub(fetch), &root, listing, options);
        }
        if path.metadata().map_err(disk::Error::reading(path))?.is_dir() {
            return Self::sorted(path, Location::Folder, path, files::list(path)?, options);
        }
        Ok(Self::file(path, Kind::of_named_file(path)?))
    }

    fn sorted(
        name: &Path,
        location: Location,
        root: &Path,
        listing: Vec<PathBuf>,
        options: &ReadOptions,
    ) -> Result<Self> {
        let is_local = matches!(location, Location::Folder);
        // `save_to_disk` of the `datasets` library writes Arrow files, beside JSON that is no data.
        let is_saved = listing.iter().any(|file| file.ends_with("state.json"));
        let arrow = listing.iter().find(|file| is_saved && inner_extension(file) == "arrow");
        if let Some(saved) = arrow {
            Kind::of_named_file(&name.join(saved))?;
        }
        let (data, mut others): (Vec<_>, Vec<_>) =
            listing.into_iter().partition(|file| Kind::of(&root.join(file)).is_some());
        let splits = match card::subset(root, &data, options.data.subset.as_deref())? {
            Subset::Sorted(splits) => {
                others.clear();
                splits
            }
            Subset::Unsorted(folder) => {
                let within = data.iter().filter_map(|file| file.strip_prefix(&folder).ok());
                let (mut splits, unnamed) = names::sort(within.map(PathBuf::from).collect());
                others.splice(..0, unnamed);
                let local_folder = is_local.then(|| root.join(&folder));
                for files in splits.values_mut() {
                    others.splice(..0, take_strays(local_folder.as_deref(), files));
                    files.iter_mut().for_each(|file| *file = folder.join(&file));
                }
                splits
            }
        };
        if splits.is_empty() {
            return Err(Error::file(name, format!("there is no {KINDS} here; give other --data")));
        }
        let left_out = others.first().map(|first| {
            let (name, count, first) = (name.display(), others.len(), first.display());
            format!(
                "{name}: left out {count} of the files, such as {first}, which belong to no split \
                 or are not of its kind"
            )
        });
        Ok(Self { name: name.into(), location, splits, warnings: left_out.into_iter().collect() })
    }

    pub fn is_file(&self) -> bool {
        matches!(self.location, Location::File(_))
    }

    pub fn has(&self, split: &str) -> bool {
        self.splits.contains_key(split)
    }

    /// The first of these splits that is there, or else the only one. Failing that, it is the
    /// first, which [`Source::files`] refuses with the names of the others.
    pub fn first_of(&self, preferred: &[&str]) -> String {
        let only = self.splits.keys().next().filter(|_| self.splits.len() == 1);
        let found = preferred.iter().copied().find(|split| self.has(split));
        found.or(only.map(String::as_str)).unwrap_or(preferred[0]).into()
    }

    /// The split that the user named, or else the one that is furthest from training.
    pub fn split_to_judge(&self, options: &ReadOptions) -> String {
        let named = options.data.split.as_deref().map(canonical);
        named.unwrap_or_else(|| self.first_of(&[TEST, VALID, TRAIN]))
    }

    /// Says what a held-out split holds, if a word in a name may have put it there by accident.
    pub fn describe_if_surprising(&self, split: &str) -> Option<String> {
        let is_plain = |file: &&PathBuf| {
            let name = file.file_prefix().unwrap_or_default().to_string_lossy();
            // A shard's name goes on with its numbers, as in `test-00000-of-00001`.
            let before_numbers = name.split(|c: char| c.is_ascii_digit()).next();
            canonical(before_numbers.unwrap_or_default().trim_end_matches('-')) == split
        };
        let files = self.splits.get(split)?;
        let example = files.iter().find(|file| !is_plain(file))?.display();
        let (name, count) = (self.name.display(), files.len());
        Some(format!(
            "{name}: {count} of the files, such as {example}, are the {split} split, and do not train"
        ))
    }

    /// The files of a split, downloaded if need be.
    pub fn files(&self, split: &str) -> Result<Vec<DataFile>> {
        let Some(relative) = self.splits.get(split) else {
            let names = self.splits.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            let cause = match self.location {
                Location::File(_) => format!("one file has no {split} split; leave out --split"),
                _ => format!("there is no {split} split; choose one with --split: {names}"),
            };
            return Err(Error::file(&self.name, cause));
        };
        let root = match self.location {
            Location::File(kind) => return Ok(vec![DataFile { path: self.name.clone(), kind }]),
            Location::Folder => self.name.clone(),
            Location::Hub(fetch) => {
                let paths = relative.iter().map(|file| file.to_string_lossy().into_owned());
                let paths: Vec<_> = paths.collect();
                let root = fetch(&self.name.to_string_lossy(), &|_| Ok(paths.clone()));
                root.map_err(Error::Download)?
            }
        };
        let file = |path: PathBuf| Some(DataFile { kind: Kind::of(&path)?, path });
        let files: Vec<_> = relative.iter().filter_map(|path| file(root.join(path))).collect();
        check_one_format(&self.name, split, &files).map(|()| files)
    }
}

/// `owner/name` with any `@revision`, unless `owner` exists here or `name` is like a data file's.
fn hub_id(path: &Path) -> Option<&str> {
    let id = path.to_str()?;
    let (owner, name) = id.split_once('@').map_or(id, |(id, _revision)| id).split_once('/')?;
    let is_local = Path::new(owner).exists() || Kind::named(path).is_some();
    Some(id).filter(|_| disk::is_plain_name(owner) && disk::is_plain_name(name) && !is_local)
}

/// Notes beside tables, and a stray `.json` or `.csv` among notes, are no data. Takes out of
/// `files` the kind of which there are fewer bytes in `folder`, or on the hub fewer files.
fn take_strays(folder: Option<&Path>, files: &mut Vec<PathBuf>) -> Vec<PathBuf> {
    let is_prose = |file: &PathBuf| Kind::named(file) == Some(Kind::Text);
    let is_table = |file: &PathBuf| match Kind::named(file) {
        Some(Kind::Rows(Container::Json)) => files::inner_extension(file) == "json",
        kind => matches!(kind, Some(Kind::Rows(_))),
    };
    let bytes = |file: &PathBuf| Some(folder?.join(file).metadata().ok()?.len());
    let size = |file: &PathBuf| bytes(file).unwrap_or(1);
    let count = |is_kind: &dyn Fn(&PathBuf) -> bool| {
        files.iter().filter(|f| is_kind(f)).map(size).sum::<u64>()
    };
    let is_stray: &dyn Fn(&PathBuf) -> bool =
        if count(&is_prose) > count(&is_table) { &is_table } else { &is_prose };
    files.extract_if(.., |file| is_stray(file)).collect()
}

/// `train.csv` beside `train.jsonl` is most likely the same data twice.
fn check_one_format(name: &Path, split: &str, files: &[DataFile]) -> Result<()> {
    let stem =
        |file: &DataFile| file.path.with_file_name(file.path.file_prefix().unwrap_or_default());
    let is_named = |file: &&DataFile| {
        file.path.file_prefix().is_some_and(|stem| canonical(&stem.to_string_lossy()) == split)
    };
    let named: Vec<_> = files.iter().filter(is_named).collect();
    let clash = named.windows(2).find(|p| stem(p[0]) == stem(p[1]) && p[0].kind != p[1].kind);
    let Some(pair) = clash else { return Ok(()) };
    let (one, other) = (pair[0].path.display(), pair[1].path.display());
    let cause = format!("both {one} and {other} could be the {split} split; keep one of them");
    Err(Error::file(name, cause))
}

/// Fails if a token file at `out` would be read as part of `data` from then on.
pub fn check_outside(data: &Path, out: &Path) -> Result<()> {
    let (Some(folder), Some(file)) = (resolve(data).filter(|_| data.is_dir()), resolve(out)) else {
        return Ok(());
    };
    let Ok(relative) = file.strip_prefix(&folder) else { return Ok(()) };
    let mut listing = files::list(data)?;
    listing.retain(|file| Kind::of(&data.join(file)).is_some());
    listing.push(relative.into());
    let is_read = names::sort(listing).0.values().flatten().any(|file| file == relative);
    if is_read && !file.ancestors().take_while(|path| *path != folder).any(files::is_passed_over) {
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
