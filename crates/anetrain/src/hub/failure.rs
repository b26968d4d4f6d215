//! Why something did not arrive from the hub, and what to tell the user.

use std::io;

use super::cache::Cache;
use super::repository::Repository;
use crate::Error;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The server answered with an error.
    #[error("{0}")]
    Refused(Refusal),
    /// There was no answer, or not one that a hub gives.
    #[error("{0}")]
    Connection(String),
    /// The hub has the file at this path, and it did not arrive whole.
    #[error("{0}: {1}")]
    Transfer(String, Box<Failure>),
    /// The cache cannot be written.
    #[error(transparent)]
    Cache(#[from] io::Error),
    /// An error that already says all that the user needs.
    #[error(transparent)]
    Explained(#[from] Error),
}

/// An answer with an error's status.
#[derive(Debug, thiserror::Error)]
#[error("status {status}{}", message.as_ref().map(|text| format!(": {text:?}")).unwrap_or_default())]
pub struct Refusal {
    pub status: u16,
    /// The hub's name for the cause, such as `GatedRepo`. Mirrors may give none.
    pub code: Option<String>,
    /// The hub's own words.
    pub message: Option<String>,
    /// The host that answered, if a redirect led away from the hub.
    pub other_host: Option<String>,
}

impl Failure {
    /// Whether it means only that there is no such file or folder.
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Refused(Refusal { status: 404, code, .. })
            if code.as_deref().is_none_or(|code| code == "EntryNotFound"))
    }

    pub fn explain(self, repository: Repository, cache: &Cache) -> Error {
        match self {
            Self::Explained(error) => error,
            Self::Cache(cause) => Error::download(format!(
                "cannot write {}: {cause}; set HF_HUB_CACHE to a folder that you can write to and \
                 that has room",
                cache.folder.display()
            )),
            Self::Refused(refusal) => Error::download(refusal.explain(repository)),
            Self::Transfer(..) => Error::download(format!(
                "downloading {repository} from the hub failed at {self}; check the connection and \
                 any proxy, and try again"
            )),
            Self::Connection(cause) => Error::download(format!(
                "there is no path {repository}, and downloading it from the hub failed: {cause}; \
                 check the name and the connection, or give a local path"
            )),
        }
    }
}

impl Refusal {
    fn explain(&self, repository: Repository) -> String {
        let Repository { kind, revision, .. } = repository;
        let noun = kind.noun();
        match (self.status, self.code.as_deref(), &self.other_host) {
            (401 | 403, _, Some(host)) => format!(
                "the hub sent the request for {repository} on to {host}, which refused it \
                 ({self}); your token goes only to the hub, so if you trust that host, make it \
                 HF_ENDPOINT"
            ),
            (_, Some("GatedRepo"), _) => format!(
                "{repository} is a gated {noun} ({self}); ask for access on its page on the hub, \
                 and set HF_TOKEN to a token of the account that was given it"
            ),
            (_, Some("RevisionNotFound"), _) => format!(
                "the hub has no revision {revision:?} of {repository} ({self}); name a branch, tag \
                 or commit that it has"
            ),
            (401 | 403 | 404, ..) => format!(
                "there is no path {repository}, and the hub does not give you such a {noun} \
                 ({self}); check the name, and for a gated or private {noun} set HF_TOKEN"
            ),
            (429, ..) => format!(
                "the hub is limiting your requests for {repository} ({self}); try again later, or \
                 set HF_TOKEN, which has a higher limit"
            ),
            _ => format!(
                "there is no path {repository}, and the hub failed to give it ({self}); try again \
                 later, or give a local path"
            ),
        }
    }
}
