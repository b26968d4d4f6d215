//! The files of a model, or of its tokenizer alone.

use std::collections::BTreeSet;
use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
use std::path::{Path, PathBuf};

use anetrain_formats::hugging_face::{self, CONFIG, INDEX, WEIGHTS};
use anetrain_formats::{PROCESSOR_FILES, is_plain_name};

use super::cache::{Cache, Snapshot};
use super::client::Client;
use super::environment::is_offline;
use super::failure::{Failure, Refusal};
use super::repository::{Kind, Repository};
use crate::{Error, Result};

const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
/// The folder of further templates, each saved as `NAME.jinja`.
const NAMED_TEMPLATES: &str = "additional_chat_templates";

/// All that is read besides the weights and the named templates. A repository may lack any.
const SMALL_FILES: [&str; 6] = [
    CONFIG,
    "generation_config.json",
    "special_tokens_map.json",
    TEMPLATE,
    TOKENIZER_CONFIG,
    TOKENIZER,
];

/// What the caller will open. The tokenizer's files come with each.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Tokenizer,
    Config,
    Weights,
}

impl Part {
    /// A repository is of no use without one of these.
    fn key_files(self) -> &'static [&'static str] {
        match self {
            Self::Tokenizer => &[TOKENIZER, TOKENIZER_CONFIG],
            Self::Config | Self::Weights => &[CONFIG],
        }
    }

    /// Whether it would open, though perhaps without a file that the hub has for it.
    fn opens_from(self, snapshot: &Snapshot) -> bool {
        self.key_files().iter().any(|name| snapshot.has(name))
            && (self != Self::Weights || has_weights(snapshot))
    }
}

/// The folder that holds model `id`, downloaded if need be; its weights too if `weights` is set.
/// `id` is `owner/name`, or `owner/name@revision` with a branch, a tag or a commit.
pub fn fetch(id: &str, weights: bool) -> Result<PathBuf> {
    fetch_part(id, if weights { Part::Weights } else { Part::Config })
}

/// Like [`fetch`], for the tokenizer and chat templates of any kind of model, or of none.
pub fn fetch_tokenizer(id: &str) -> Result<PathBuf> {
    fetch_part(id, Part::Tokenizer)
}

/// What to tell the user of a `folder` that was taken from the cache with no chat template, when
/// the hub could not be asked whether the model has one.
pub fn cache_notice(folder: &Path) -> Option<String> {
    let snapshot = Snapshot::at(folder)?;
    let config = anetrain_disk::read_json::<serde_json::Value>(&folder.join(TOKENIZER_CONFIG));
    let has_template = config.is_ok_and(|config| !config["chat_template"].is_null());
    (!has_template && !snapshot.is_settled(TEMPLATE)).then(|| {
        "The cache has no chat template for this model, and the hub could not be asked for one. \
         If the model has one, run again online."
            .into()
    })
}

fn fetch_part(id: &str, part: Part) -> Result<PathBuf> {
    let repository = Repository::parse(Kind::Model, id)?;
    let cache = Cache::of(repository)?;
    let cached = cache.current(repository);
    let usable = cached.as_ref().filter(|snapshot| part.opens_from(snapshot));
    match usable {
        Some(snapshot) if is_whole(snapshot) || is_offline() => return Ok(snapshot.folder()),
        Some(_) => {}
        None => repository.check_may_download()?,
    }
    // Runs depend on the weights that the cache has, so those are completed and never updated.
    let kept = cached.as_ref().filter(|snapshot| usable.is_some() || has_weights(snapshot));
    let revision = kept.map_or(repository.revision, |snapshot| &snapshot.commit);
    match (download(repository, &cache, revision, part), usable) {
        (Ok(snapshot), _) => Ok(snapshot.folder()),
        // The cache serves while the hub is out of reach, as it does offline.
        (Err(Failure::Connection(_) | Failure::Refused(_)), Some(cached)) => Ok(cached.folder()),
        // So does a read-only cache, which nothing could complete.
        (Err(Failure::Cache(cause)), Some(cached))
            if matches!(cause.kind(), PermissionDenied | ReadOnlyFilesystem) =>
        {
            Ok(cached.folder())
        }
        (Err(failure), _) => Err(failure.explain(repository, &cache)),
    }
}

/// Whether the hub has no further small file for this snapshot.
fn is_whole(snapshot: &Snapshot) -> bool {
    let has_templates = |paths: Vec<String>| templates_among(&paths).all(|path| snapshot.has(path));
    SMALL_FILES.iter().all(|name| snapshot.is_settled(name))
        && snapshot.listing(NAMED_TEMPLATES).is_some_and(has_templates)
}

fn templates_among(paths: &[String]) -> impl Iterator<Item = &String> {
    paths.iter().filter(|path| {
        path.ends_with(".jinja") && Path::new(path).parent() == Some(NAMED_TEMPLATES.as_ref())
    })
}

fn has_weights(snapshot: &Snapshot) -> bool {
    let has_all = |shards: BTreeSet<String>| shards.iter().all(|name| snapshot.has(name));
    snapshot.has(WEIGHTS) || shards(snapshot).is_some_and(has_all)
}

/// The files that the index names, if it is readable and each is safe to ask for.
fn shards(snapshot: &Snapshot) -> Option<BTreeSet<String>> {
    let names = hugging_face::shard_names(&snapshot.folder().join(INDEX)).ok()?;
    names.iter().all(|name| is_plain_name(name)).then_some(names)
}

fn download(
    repository: Repository,
    cache: &Cache,
    revision: &str,
    part: Part,
) -> Result<Snapshot, Failure> {
    let client = Client::new(repository)?;
    // A branch may move during the download, so every file is asked for by commit.
    let snapshot = cache.snapshot(&find_commit(&client, repository, revision, part)?);
    if part != Part::Tokenizer {
        // A model that we cannot run is refused before anything large is downloaded.
        client.get(&snapshot, CONFIG)?;
        let config =
            hugging_face::read_config(&snapshot.folder().join(CONFIG)).map_err(Error::download)?;
        for name in PROCESSOR_FILES.into_iter().filter(|_| config.outer_type().is_some()) {
            client.get_if_any(&snapshot, name)?;
        }
    }
    for name in SMALL_FILES {
        client.get_if_any(&snapshot, name)?;
    }
    download_named_templates(&client, &snapshot)?;
    if part == Part::Weights && !has_weights(&snapshot) && !client.get_if_any(&snapshot, WEIGHTS)? {
        client.get_if_any(&snapshot, INDEX)?;
        let names = shards(&snapshot).ok_or_else(|| {
            Error::download(format!(
                "{repository} has no {WEIGHTS} and no readable {INDEX}; choose a model with \
                 safetensors weights, or convert it with transformers' save_pretrained"
            ))
        })?;
        names.iter().try_for_each(|name| client.get(&snapshot, name))?;
    }
    snapshot.make_current(repository)?;
    Ok(snapshot)
}

fn find_commit(
    client: &Client,
    repository: Repository,
    revision: &str,
    part: Part,
) -> Result<String, Failure> {
    let names = part.key_files();
    let mut answer = client.commit_with(revision, names[0]);
    for name in &names[1..] {
        if answer.as_ref().is_err_and(Failure::is_absence) {
            answer = client.commit_with(revision, name);
        }
    }
    match answer {
        // Only the hub's code tells a missing file from a missing repository.
        Err(Failure::Refused(Refusal { code: Some(code), .. })) if code == "EntryNotFound" => {
            let missing = format!("{repository} is on the hub, but has no {}", names[0]);
            let advice = "name a repository that transformers' save_pretrained wrote";
            Err(Error::download(format!("{missing}; {advice}")).into())
        }
        answer => answer,
    }
}

fn download_named_templates(client: &Client, snapshot: &Snapshot) -> Result<(), Failure> {
    let paths = match client.list(&snapshot.commit, NAMED_TEMPLATES) {
        // Most models have no such folder, and some mirrors list no folders at all.
        Err(Failure::Refused(Refusal { status: 400..=405 | 501, .. })) => Vec::new(),
        listed => listed?,
    };
    templates_among(&paths).try_for_each(|path| client.get(snapshot, path))?;
    Ok(snapshot.record_listing(NAMED_TEMPLATES, &paths)?)
}
