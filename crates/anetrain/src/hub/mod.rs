//! Models from the Hugging Face hub, through the cache that its other clients use.
//!
//! A model that is whole in the cache is used as it is, with no request.

mod client;

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};

use anetrain_formats::hugging_face::{self, CONFIG, INDEX, WEIGHTS};
use anetrain_formats::is_plain_name;

use crate::{Error, Result};
use client::{Client, Failure};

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
    let model = cache.join(format!("models--{}", id.replace('/', "--")));
    let revision = std::fs::read_to_string(model.join("refs/main")).ok();
    let cached = revision.map(|revision| model.join("snapshots").join(revision.trim()));
    let usable =
        cached.filter(|folder| folder.join(CONFIG).exists() && (!weights || has_weights(folder)));
    match usable {
        Some(folder) if folder.join(TOKENIZER).exists() || is_offline() => Ok(folder),
        // Another client may have fetched the weights alone. They serve if the hub is out of reach.
        Some(folder) => download(id, model, weights).or(Ok(folder)),
        None if is_offline() => Err(Error::new(format!(
            "there is no path {id}, and no such model in {}; check the name, or unset \
             HF_HUB_OFFLINE to download it",
            cache.display()
        ))),
        // `runs/typo` is far more likely a slip in a local path than a model of the user `runs`.
        None if Path::new(id).parent().is_some_and(Path::is_dir) => Err(Error::new(format!(
            "there is no model at {id}; check the path, or if it is a hub id, work in a folder \
             where its first part is not a local name"
        ))),
        None => download(id, model, weights),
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

fn cache() -> Result<PathBuf> {
    let folder = setting("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")));
    folder.ok_or_else(|| Error::new("there is no home folder; set HF_HOME"))
}

fn token() -> Result<Option<String>> {
    let saved = || std::fs::read_to_string(home()?.join("token")).ok();
    let token = setting("HF_TOKEN").or_else(saved).map(|token| token.trim().to_owned());
    // The client's own complaint about such a header would print the token.
    if token.as_ref().is_some_and(|token| !token.chars().all(|c| c.is_ascii_graphic())) {
        return Err(Error::new(
            "the hub token has characters that no token has; set HF_TOKEN anew",
        ));
    }
    Ok(token.filter(|token| !token.is_empty()))
}

fn has_weights(folder: &Path) -> bool {
    let all_there = |shards: BTreeSet<String>| shards.iter().all(|name| folder.join(name).exists());
    folder.join(WEIGHTS).exists() || shards(&folder.join(INDEX)).is_some_and(all_there)
}

/// The files that an index names, if it is readable and each is safe to ask for.
fn shards(index: &Path) -> Option<BTreeSet<String>> {
    let names = hugging_face::shard_names(index).ok()?;
    names.iter().all(|name| is_plain_name(name)).then_some(names)
}

fn download(id: &str, folder: PathBuf, weights: bool) -> Result<PathBuf> {
    let failed = |failure| explain(id, &folder, &failure);
    let client = Client::new(id, folder.clone(), token()?, CONFIG).map_err(failed)?;
    let is_present = |name| match client.get(name) {
        Err(Failure::Status(404)) => Ok(false),
        result => result.map(|()| true).map_err(failed),
    };
    client.get(CONFIG).map_err(failed)?;
    for name in OPTIONAL {
        is_present(name)?;
    }
    if weights && !is_present(WEIGHTS)? {
        is_present(INDEX)?;
        let names = shards(&client.snapshot().join(INDEX)).ok_or_else(|| {
            Error::new(format!(
                "{id} has no {WEIGHTS} and no readable {INDEX}; choose a model with safetensors \
                 weights, or convert it with transformers' save_pretrained"
            ))
        })?;
        names.iter().try_for_each(|name| client.get(name)).map_err(failed)?;
    }
    client.make_current().map_err(|cause| failed(cause.into()))?;
    Ok(client.snapshot())
}

fn explain(id: &str, folder: &Path, failure: &Failure) -> Error {
    Error::new(match failure {
        Failure::Status(status @ (401 | 403 | 404)) => format!(
            "there is no path {id}, and the hub offers no such model (status {status}); check the \
             name, and for a gated or private model set HF_TOKEN"
        ),
        Failure::Cache(cause) => format!(
            "cannot write {}: {cause}; set HF_HUB_CACHE to a folder that you can write to and \
             that has room",
            folder.display()
        ),
        _ => format!(
            "there is no path {id}, and downloading it from the hub failed: {failure}; check the \
             name and the connection, or give a local folder"
        ),
    })
}
