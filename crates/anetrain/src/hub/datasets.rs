//! The files of a data set.

use std::path::PathBuf;

use super::cache::{Cache, Snapshot};
use super::client::Client;
use super::failure::Failure;
use super::repository::{Kind, Repository};
use crate::{Error, Result};

/// Its header may say which files make up each split.
const CARD: &str = "README.md";
const ROOT: &str = "";

/// Picks the paths to download from those of all files, or says why none will do.
pub type Wanted<'a> = &'a dyn Fn(&[String]) -> Result<Vec<String>, String>;

/// A folder that holds the `README.md` of data set `id`, if it has one, and every file that
/// `wanted` picks. Other files of the data set may be there too, from earlier downloads.
/// `id` is `owner/name`, or `owner/name@revision`.
pub fn fetch_dataset(id: &str, wanted: Wanted<'_>) -> Result<PathBuf> {
    let repository = Repository::parse(Kind::Dataset, id)?;
    let cache = Cache::of(repository)?;
    // Without the list of its files, a snapshot cannot be told from a part of one.
    let mut chosen = None;
    if let Some(snapshot) = cache.current(repository)
        && let Some(listing) = snapshot.listing(ROOT)
    {
        let paths = choose(repository, &listing, wanted)?;
        if paths.iter().all(|path| snapshot.has(path)) {
            return Ok(snapshot.folder());
        }
        chosen = Some((paths, snapshot));
    }
    repository.check_may_download()?;
    download(repository, &cache, chosen, wanted)
        .map_err(|failure| failure.explain(repository, &cache))
}

/// Completes the snapshot whose paths were already `chosen`, or else fetches the newest.
fn download(
    repository: Repository,
    cache: &Cache,
    chosen: Option<(Vec<String>, Snapshot)>,
    wanted: Wanted<'_>,
) -> Result<PathBuf, Failure> {
    let client = Client::new(repository)?;
    let (paths, snapshot) = match chosen {
        Some(chosen) => chosen,
        None => {
            let snapshot = cache.snapshot(&client.commit()?);
            let listing = client.list(&snapshot.commit, ROOT)?;
            snapshot.record_listing(ROOT, &listing)?;
            (choose(repository, &listing, wanted)?, snapshot)
        }
    };
    paths.iter().try_for_each(|path| client.get(&snapshot, path))?;
    snapshot.make_current(repository)?;
    Ok(snapshot.folder())
}

/// The paths that `wanted` picks from the sorted `listing`, after the card.
fn choose(repository: Repository, listing: &[String], wanted: Wanted<'_>) -> Result<Vec<String>> {
    let mut paths = wanted(listing).map_err(Error::download)?;
    if let Some(path) = paths.iter().find(|path| listing.binary_search(path).is_err()) {
        return Err(Error::download(format!("the data set {repository} has no file {path:?}")));
    }
    if listing.iter().any(|path| path == CARD) {
        paths.insert(0, CARD.into());
    }
    Ok(paths)
}
