//! The name of a repository on the hub: `owner/name`, or `owner/name@revision`.

use std::fmt::{self, Display};
use std::path::Path;

use anetrain_formats::is_plain_name;

use super::environment;
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Model,
    Dataset,
}

impl Kind {
    /// The word for it in the hub's API and in the cache.
    pub fn plural(self) -> &'static str {
        match self {
            Self::Model => "models",
            Self::Dataset => "datasets",
        }
    }

    /// The word for it in a message.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Dataset => "data set",
        }
    }
}

/// Each part is safe to use in a path.
#[derive(Clone, Copy)]
pub struct Repository<'a> {
    pub kind: Kind,
    pub owner: &'a str,
    pub name: &'a str,
    /// A branch, a tag or a commit.
    pub revision: &'a str,
    id: &'a str,
}

impl<'a> Repository<'a> {
    pub fn parse(kind: Kind, id: &'a str) -> Result<Self> {
        let (path, revision) = id.split_once('@').unwrap_or((id, "main"));
        let (owner, name) = path.split_once('/').unwrap_or_default();
        if !(is_plain_name(owner) && is_plain_name(name) && is_safe_path(revision)) {
            return Err(Error::download(format!(
                "there is no path {id:?}, and it is not a hub id; give a path that exists, \
                 owner/name, or owner/name@revision"
            )));
        }
        Ok(Self { kind, owner, name, revision, id })
    }

    /// Whether the revision is a whole commit hash, which needs no looking up.
    pub fn names_commit(&self) -> bool {
        self.revision.len() == 40 && self.revision.chars().all(|c| c.is_ascii_hexdigit())
    }

    /// Refuses to ask the hub for a repository that the cache does not have, if it should not.
    pub fn check_may_download(&self) -> Result<()> {
        let noun = self.kind.noun();
        if environment::is_offline() {
            return Err(Error::download(format!(
                "there is no path {self}, and no whole copy of such a {noun} in {}; check the \
                 name, or unset HF_HUB_OFFLINE to download it",
                environment::cache()?.display()
            )));
        }
        // `runs/typo` is far more likely a slip in a local path than a model of the user `runs`.
        if Path::new(self.owner).is_dir() {
            return Err(Error::download(format!(
                "there is no {noun} at {self}; check the path, or if it is a hub id, work in a \
                 folder where its first part is not a local name"
            )));
        }
        Ok(())
    }
}

impl Display for Repository<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.id)
    }
}

/// Whether a path from the hub stays inside the folder that it is joined to, and is safe to print.
pub fn is_safe_path(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part))
        && !path.contains(|c: char| c.is_control() || c == '\\')
}
