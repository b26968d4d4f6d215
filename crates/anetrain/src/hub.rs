//! Models from the Hugging Face hub, through the cache that its other clients use.
//!
//! A model that is whole in the cache is used as it is, with no request.

use std::collections::BTreeSet;
use std::env;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use hf_hub::Cache;
use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};

use crate::{Error, Result};

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const TOKENIZER: &str = "tokenizer.json";

/// Files that a model may lack. The tokenizer comes last, so that having it implies the rest.
const OPTIONAL: [&str; 5] = [
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer_config.json",
    TOKENIZER,
];

/// The folder that holds model `id`, downloaded if need be; its weights too if `weights` is set.
pub fn fetch(id: &str, weights: bool) -> Result<PathBuf> {
    let cache = cache()?;
    let config = cache.model(id.into()).get(CONFIG);
    let cached = config.as_deref().and_then(Path::parent).map(Path::to_owned);
    let usable = cached.filter(|folder| !weights || has_weights(folder));
    match usable {
        Some(folder) if folder.join(TOKENIZER).exists() || is_offline() => Ok(folder),
        Some(folder) => download(id, cache, weights).or(Ok(folder)),
        None if is_offline() => Err(Error::new(format!(
            "there is no path {id}, and no such model in {}; check the name, or unset \
             HF_HUB_OFFLINE to download it",
            cache.path().display()
        ))),
        // `runs/typo` is far more likely a slip in a local path than a model of the user `runs`.
        None if Path::new(id).parent().is_some_and(Path::is_dir) => Err(Error::new(format!(
            "there is no model at {id}; check the path, or if it is a hub id, work in a folder \
             where its first part is not a local name"
        ))),
        None => download(id, cache, weights),
    }
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_offline() -> bool {
    setting("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "true", "on", "yes"].contains(&&*value.to_lowercase()))
}

fn home() -> Option<PathBuf> {
    let caches = setting("XDG_CACHE_HOME").map(PathBuf::from);
    let caches = caches.or_else(|| Some(env::home_dir()?.join(".cache")));
    setting("HF_HOME").map(PathBuf::from).or_else(|| Some(caches?.join("huggingface")))
}

fn cache() -> Result<Cache> {
    let folder = setting("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")));
    // The client's links need an absolute path.
    let folder = folder.and_then(|folder| std::path::absolute(folder).ok());
    folder.map(Cache::new).ok_or_else(|| Error::new("there is no home folder; set HF_HOME"))
}

fn has_weights(folder: &Path) -> bool {
    let all_there = |shards: BTreeSet<String>| shards.iter().all(|name| folder.join(name).exists());
    folder.join(WEIGHTS).exists() || shards(&folder.join(INDEX)).is_some_and(all_there)
}

/// The files that an index names. Each must be a plain name, as it is written into the cache.
fn shards(index: &Path) -> Option<BTreeSet<String>> {
    let index: serde_json::Value = serde_json::from_slice(&std::fs::read(index).ok()?).ok()?;
    let is_plain =
        |name: &&str| name.is_ascii() && Path::new(name).file_name() == Some(name.as_ref());
    let names = index["weight_map"].as_object()?.values();
    names.map(|name| name.as_str().filter(is_plain).map(String::from)).collect()
}

fn download(id: &str, cache: Cache, weights: bool) -> Result<PathBuf> {
    let failed = |error| explain(id, &error);
    let token = setting("HF_TOKEN").or_else(|| Cache::new(home()?.join("hub")).token());
    let mut client = ApiBuilder::from_cache(cache)
        .with_token(token)
        .with_retries(3)
        .with_progress(std::io::stderr().is_terminal());
    if let Some(endpoint) = setting("HF_ENDPOINT") {
        client = client.with_endpoint(endpoint.trim_end_matches('/').into());
    }
    let repo = client.build().map_err(failed)?.model(id.into());
    // Not `get`: this moves the cache to the newest revision, so that all files are of one.
    let mut folder = repo.download(CONFIG).map_err(failed)?;
    folder.pop();
    for name in OPTIONAL {
        get_if_present(&repo, name).map_err(failed)?;
    }
    if weights && get_if_present(&repo, WEIGHTS).map_err(failed)?.is_none() {
        let index = get_if_present(&repo, INDEX).map_err(failed)?;
        let names = index.as_deref().and_then(shards).ok_or_else(|| {
            Error::new(format!(
                "{id} has no {WEIGHTS} and no readable {INDEX}; choose a model with safetensors \
                 weights, or convert it with transformers' save_pretrained"
            ))
        })?;
        for name in names {
            repo.get(&name).map_err(failed)?;
        }
    }
    Ok(folder)
}

fn get_if_present(repo: &ApiRepo, name: &str) -> Result<Option<PathBuf>, ApiError> {
    match repo.get(name) {
        Err(error) if status(&error) == Some(404) => Ok(None),
        result => result.map(Some),
    }
}

fn status(error: &ApiError) -> Option<u16> {
    match error {
        ApiError::RequestError(error) => match **error {
            ureq::Error::Status(status, _) => Some(status),
            ureq::Error::Transport(_) => None,
        },
        _ => None,
    }
}

fn explain(id: &str, error: &ApiError) -> Error {
    Error::new(match status(error) {
        Some(status @ (401 | 403 | 404)) => format!(
            "there is no path {id}, and the hub offers no such model (status {status}); check the \
             name, and for a gated or private model set HF_TOKEN"
        ),
        _ => format!(
            "there is no path {id}, and downloading it from the hub failed: {error}; check the \
             name and the connection, or give a local folder"
        ),
    })
}
