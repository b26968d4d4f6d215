//! Asks the hub about one repository, and keeps the answers in the cache.
//!
//! It asks for a file's commit and hash with `HEAD`, as `huggingface_hub` does, so a model needs
//! no more of a mirror than its files.

use anetrain_formats::is_plain_name;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::cache::Snapshot;
use super::download::Remote;
use super::failure::Failure;
use super::http::{Http, Response, header};
use super::repository::{Kind, Repository, is_safe_path};
use crate::Error;

const MAX_ANSWER_BYTES: u64 = 64 << 20;
/// The hub lists 1,000 entries a page, and advises repositories to stay under 100,000 files.
const MAX_PAGES: usize = 1000;

pub struct Client<'a> {
    repository: Repository<'a>,
    http: Http,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
}

impl<'a> Client<'a> {
    pub fn new(repository: Repository<'a>) -> Result<Self, Failure> {
        Ok(Self { repository, http: Http::new()? })
    }

    /// The commit that `revision` stands for now, found by a file that it has.
    pub fn commit_with(&self, revision: &str, path: &str) -> Result<String, Failure> {
        name_in(&self.http.head(&self.file_url(revision, path))?, &["x-repo-commit"])
    }

    /// The commit that the repository's revision stands for now, whatever files it has.
    pub fn commit(&self) -> Result<String, Failure> {
        let url = self.api_url(["revision", self.repository.revision]);
        let Revision { sha } = read_json(self.http.get(&url, 0)?)?;
        let unusable = || Failure::Connection("the answer has no usable commit".into());
        Some(sha).filter(|sha| is_plain_name(sha)).ok_or_else(unusable)
    }

    /// Puts a file into the snapshot, unless it is there.
    pub fn get(&self, snapshot: &Snapshot, path: &str) -> Result<(), Failure> {
        if snapshot.has(path) {
            return Ok(());
        }
        let url = self.file_url(&snapshot.commit, path);
        let response = self.http.head(&url)?;
        let hash = name_in(&response, &["x-linked-etag", "etag"])?;
        // A redirect's length is that of its own text.
        let length = header(&response, "content-length").filter(|_| response.status() == 200);
        let size = header(&response, "x-linked-size").or(length).and_then(|n| n.parse().ok());
        // Some mirrors say 0 for any `HEAD`. The hash still tells an empty file from another.
        let remote = Remote { path, url, hash, size: size.filter(|&size| size > 0) };

        let (blob, _lock) = snapshot.cache.lock_blob(&remote.hash)?;
        remote.save(&self.http, &blob)?;
        Ok(snapshot.link(path, &remote.hash)?)
    }

    /// Like [`Client::get`], for a file that the commit may lack. Says whether it has it.
    pub fn get_if_any(&self, snapshot: &Snapshot, path: &str) -> Result<bool, Failure> {
        if !snapshot.is_settled(path) {
            match self.get(snapshot, path) {
                Err(failure) if failure.is_absence() => snapshot.record_absence(path)?,
                result => result?,
            }
        }
        Ok(snapshot.has(path))
    }

    /// The sorted paths of all files in `folder` and below it. The root is `""`.
    pub fn list(&self, commit: &str, folder: &str) -> Result<Vec<String>, Failure> {
        let mut url =
            self.api_url(["tree", commit].into_iter().chain(folder.split_terminator('/')));
        url.set_query(Some("recursive=true&expand=false"));
        let mut paths = Vec::new();
        for _ in 0..MAX_PAGES {
            let response = self.http.get(&url, 0)?;
            let next = next_page(&response, &url)?;
            let entries: Vec<Entry> = read_json(response)?;
            paths.extend(entries.into_iter().filter(|e| e.kind == "file").map(|e| e.path));
            let Some(next) = next else {
                paths.sort();
                return self.check_paths(paths);
            };
            url = next;
        }
        Err(self.unfit(format!("its list of files has more than the limit of {MAX_PAGES} pages")))
    }

    fn check_paths(&self, paths: Vec<String>) -> Result<Vec<String>, Failure> {
        match paths.iter().find(|path| !is_safe_path(path)) {
            Some(path) => Err(self.unfit(format!("it has a file with the unsafe path {path:?}"))),
            None => Ok(paths),
        }
    }

    fn unfit(&self, problem: String) -> Failure {
        let repository = self.repository;
        let advice = "download the files that you need yourself, and give their path";
        Error::download(format!("{repository} cannot be downloaded, as {problem}; {advice}")).into()
    }

    fn file_url(&self, revision: &str, path: &str) -> Url {
        let Repository { kind, owner, name, .. } = self.repository;
        let prefix = (kind != Kind::Model).then_some(kind.plural());
        let parts = [owner, name, "resolve", revision].into_iter().chain(path.split('/'));
        self.http.url(prefix.into_iter().chain(parts))
    }

    fn api_url<'b>(&'b self, rest: impl IntoIterator<Item = &'b str>) -> Url {
        let Repository { kind, owner, name, .. } = self.repository;
        self.http.url(["api", kind.plural(), owner, name].into_iter().chain(rest))
    }
}

/// The first of these headers that the response has. It becomes a file's name, so it must be plain.
fn name_in(response: &Response, headers: &[&str]) -> Result<String, Failure> {
    let value = headers.iter().find_map(|name| header(response, name));
    let name = value.map(|value| value.trim_start_matches("W/").trim_matches('"'));
    name.filter(|name| is_plain_name(name)).map(String::from).ok_or_else(|| {
        let headers = headers.join(" or ");
        Failure::Connection(format!("the answer has no usable {headers}, so it may be a proxy's"))
    })
}

fn read_json<T: DeserializeOwned>(response: Response) -> Result<T, Failure> {
    let body = response.into_body().into_with_config().limit(MAX_ANSWER_BYTES).read_to_vec();
    let body = body.map_err(|cause| Failure::Connection(cause.to_string()))?;
    serde_json::from_slice(&body)
        .map_err(|cause| Failure::Connection(format!("the answer is not the hub's JSON ({cause})")))
}

/// The address in a header such as `Link: <https://...>; rel="next"`.
fn next_page(response: &Response, page: &Url) -> Result<Option<Url>, Failure> {
    let headers = response.headers().get_all("link").into_iter();
    let links = headers.filter_map(|value| value.to_str().ok()).flat_map(|value| value.split('<'));
    let mut links = links.filter_map(|link| link.split_once('>'));
    let next = links.find(|(_, parameters)| parameters.replace('"', "").contains("rel=next"));
    next.map(|(address, _)| page.join(address)).transpose().map_err(|cause| {
        Failure::Connection(format!("the list of files has a bad link to its next page ({cause})"))
    })
}
