//! The environment variables that `huggingface_hub` reads, with the same meanings.

use std::env;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use url::Url;

use crate::options::positive;
use crate::{Error, Result};

/// A variable's value. An empty one counts as unset.
pub fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn is_offline() -> bool {
    setting("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "true", "on", "yes"].contains(&&*value.to_lowercase()))
}

/// The address of the hub, or of its mirror.
pub fn endpoint() -> Result<Url> {
    let endpoint = setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let url = Url::parse(&endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let rule = "HF_ENDPOINT is not an address that starts with https:// or http://; correct it";
    url.ok_or_else(|| Error::download(rule))
}

/// How long to wait for a silent server.
pub fn patience() -> Result<Duration> {
    let Some(seconds) = setting("HF_HUB_DOWNLOAD_TIMEOUT") else {
        return Ok(Duration::from_secs(60));
    };
    let rule = "HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds above 0";
    let seconds: u32 = positive(seconds.trim()).map_err(|_| Error::download(rule))?;
    Ok(Duration::from_secs(seconds.into()))
}

/// The folder that holds every cached repository.
pub fn cache() -> Result<PathBuf> {
    let folder = path("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")));
    folder.ok_or_else(|| Error::download("there is no home folder; set HF_HOME"))
}

pub fn token() -> Result<Option<String>> {
    let token = setting("HF_TOKEN").map_or_else(saved_token, Ok)?;
    let token = token.trim();
    // The client's own complaint about such a header could print the token.
    if !token.chars().all(|c| c.is_ascii_graphic()) {
        let cause = "the hub token has characters that no token has; set HF_TOKEN anew";
        return Err(Error::download(cause));
    }
    Ok((!token.is_empty()).then(|| token.into()))
}

/// The token that `hf auth login` saved. It is empty for someone who has not logged in.
fn saved_token() -> Result<String> {
    let Some(file) = path("HF_TOKEN_PATH") else {
        let usual = home().and_then(|home| std::fs::read_to_string(home.join("token")).ok());
        return Ok(usual.unwrap_or_default());
    };
    match std::fs::read_to_string(&file) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(String::new()),
        read => read.map_err(|cause| {
            let cause = format!("cannot read the hub token {}: {cause}", file.display());
            Error::download(format!("{cause}; correct HF_TOKEN_PATH"))
        }),
    }
}

fn home() -> Option<PathBuf> {
    let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches?.join("huggingface")))
}

/// A variable that holds a path, in which `~` is the user's home folder.
fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(setting(name)?);
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}
