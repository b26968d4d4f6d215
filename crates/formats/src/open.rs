//! Finds out what a model's name stands for. Only a preset or a bare config gets random weights.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anetrain_disk::{self as disk, is_plain_name};
use anetrain_models::{PRESETS, preset};

use crate::base::Base;
use crate::outer_model::Surroundings;
use crate::source::Source;
use crate::{
    BaseDtype, Error, Kind, Result, SideFiles, StoredModel, hugging_face, llama2c, maderix, peft,
    scales,
};

/// Turns a hub id, which may end in `@revision`, into a folder that holds the model, or into the
/// reason why it cannot.
pub type Resolver<'a> = &'a dyn Fn(&str) -> Result<PathBuf, String>;

impl StoredModel {
    /// Opens a Hugging Face folder, an adapter, a llama2.c model, a maderix/ANE checkpoint, a bare
    /// config, a preset or a hub id. `seed` decides the parameters that no file holds.
    pub fn open(name: &Path, seed: u64, resolve: Resolver<'_>) -> Result<Self> {
        let is_model = |path: &Path| is_adapter(path) || path.join(hugging_face::CONFIG).exists();
        if let Some(config) = name.to_str().and_then(preset).filter(|_| !is_model(name)) {
            let mut model = Self::random(config, seed);
            model.kind = Kind::Preset;
            model.byte_tokens = name == Path::new("tiny");
            return Ok(model);
        }
        let (path, reference) = locate(name, None, resolve)?;
        let is_json = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
        let mut model = if is_adapter(&path) {
            open_adapter(&path, seed, resolve)?
        } else if path.is_file() && is_json {
            let mut model = Self::random(hugging_face::read_config(&path)?, seed);
            let absolute = std::path::absolute(&path).map_err(disk::Error::reading(&path))?;
            model.take_side_files(absolute.parent().unwrap_or(&absolute))?;
            model
        } else {
            open_weights(&path, Some(reference), None, seed)?
        };
        model.source = path.canonicalize().ok();
        Ok(model)
    }

    fn take_side_files(&mut self, folder: &Path) -> Result<()> {
        let files = SideFiles::read(folder)?;
        if self.folder.is_none() || files.has_tokenizer() {
            self.folder = Some(folder.into());
        }
        self.files.overlay(files);
        Ok(())
    }
}

fn is_adapter(path: &Path) -> bool {
    path.join(peft::CONFIG).exists()
}

/// What finds a model again from any working directory.
struct Reference {
    name: String,
    revision: Option<String>,
}

/// The file or folder, and the way back to it. As in PEFT, `revision` matters only on the hub.
fn locate(
    name: &Path,
    revision: Option<&str>,
    resolve: Resolver<'_>,
) -> Result<(PathBuf, Reference)> {
    if name.try_exists().map_err(disk::Error::reading(name))? {
        let absolute = name.canonicalize().map_err(disk::Error::reading(name))?;
        let reference = Reference { name: absolute.to_string_lossy().into(), revision: None };
        return Ok((name.into(), reference));
    }
    let parts = name.to_str().map(|name| match name.split_once('@') {
        Some((id, named)) => (id, Some(named)),
        None => (name, revision),
    });
    match parts.filter(|(id, _)| is_hub_id(id)) {
        Some((id, asked)) => {
            let spelt = asked.map_or(id.into(), |asked| format!("{id}@{asked}"));
            let folder = resolve(&spelt).map_err(Error::Download)?;
            // An adapter keeps the revision that it names. Otherwise the commit pins the base.
            let revision = revision.or(commit_of(&folder)).or(asked).map(String::from);
            Ok((folder, Reference { name: id.into(), revision }))
        }
        None => Err(Error::Refused(format!(
            "there is no model at {}; name a folder or file that exists, a hub id such as \
             HuggingFaceTB/SmolLM2-135M, or a preset: {}",
            name.display(),
            PRESETS.join(", ")
        ))),
    }
}

/// The hub's cache names a snapshot's folder after its commit.
fn commit_of(snapshot: &Path) -> Option<&str> {
    let name = snapshot.file_name()?.to_str()?;
    (name.len() == 40 && name.chars().all(|c| c.is_ascii_hexdigit())).then_some(name)
}

/// Whether a name has the form `owner/name` or `owner/name@revision`, and is not that of a file.
pub fn is_hub_id(name: &str) -> bool {
    let name = name.split_once('@').map_or(name, |(id, _revision)| id);
    let is_file = [".bin", ".json", ".safetensors"].iter().any(|ending| name.ends_with(ending));
    name.split_once('/').is_some_and(|(owner, model)| is_plain_name(owner) && is_plain_name(model))
        && !is_file
}

/// Opens a model whose weights all lie at `path`. They must be those that `adapter` was trained on.
fn open_weights(
    path: &Path,
    reference: Option<Reference>,
    adapter: Option<&Path>,
    seed: u64,
) -> Result<StoredModel> {
    let (mut notices, mut surroundings) = (Vec::new(), Surroundings::default());
    let (kind, (config, tensors)) = if path.is_dir() {
        if !path.join(hugging_face::CONFIG).exists() {
            let problem = "this folder has no config.json; name a Hugging Face model, an adapter \
                           or a run that has saved";
            return Err(Error::file(path, problem));
        }
        let (config, tensors);
        (config, tensors, surroundings) = hugging_face::read(path)?;
        notices.extend(config.outer_type().map(|outer| {
            if surroundings.spelling.is_none() {
                return format!("This is the text model of a {outer} checkpoint for MLX. Exports lack its other parts, such as the one for images.");
            }
            format!(
                "This is the text model of a {outer} checkpoint. Its other parts, such as the one for \
                 images, do not train, and Hugging Face exports hold them unchanged."
            )
        }));
        (Kind::HuggingFace, (config, tensors))
    } else {
        let source = Source::open(path)?;
        refuse_known_strangers(&source)?;
        if source.header()? == [maderix::MAGIC] {
            let (config, tensors, notice) = maderix::read(&source)?;
            notices.push(notice);
            (Kind::Maderix, (config, tensors))
        } else {
            (Kind::Llama2c, llama2c::read(&source)?)
        }
    };
    let mut base = Base::new(config.clone(), tensors, surroundings);
    if let Some(adapter) = adapter {
        base.expect_fingerprint(adapter)?;
    }
    let mut model = StoredModel::random(config, seed);
    (model.kind, model.notices, model.base) = (kind, notices, Some(Arc::new(base)));
    if let Some(Reference { name, revision }) = reference {
        (model.reference, model.revision) = (Some(name), revision);
    }
    if kind == Kind::HuggingFace {
        model.take_side_files(path)?;
        model.scales = scales::read(path, model.config())?;
    }
    Ok(model)
}

/// Files that people take for a model that anetrain reads.
fn refuse_known_strangers(source: &Source) -> Result<()> {
    let problem = match source.bytes(0, 4)?.as_slice() {
        b"GGUF" => {
            "a GGUF file, which anetrain writes but does not read; name the model's Hugging Face folder"
        }
        b"PK\x03\x04" => "a PyTorch archive; convert it with `save_pretrained` in transformers",
        b"vers" => "a Git LFS pointer, not the weights; run `git lfs pull`",
        _ if source.path.extension().is_some_and(|extension| extension == "safetensors") => {
            "weights with no config; name the folder that holds them and config.json"
        }
        _ => return Ok(()),
    };
    Err(source.problem(problem))
}

fn open_adapter(folder: &Path, seed: u64, resolve: Resolver<'_>) -> Result<StoredModel> {
    let settings = peft::Settings::read(folder)?;
    let config = folder.join(peft::CONFIG);
    let mut model = if folder.join(peft::BASE).join(hugging_face::CONFIG).exists() {
        open_weights(&folder.join(peft::BASE), None, None, seed)?
    } else {
        let name = settings.base_model_name_or_path.as_deref().filter(|name| !name.is_empty());
        let key = settings.base_key();
        let name = name.ok_or_else(|| {
            Error::file(&config, format!("`{key}` is missing; set it to the base model"))
        })?;
        // A relative name may start at the adapter, here, or where mlx-lm ran: above the adapter.
        let places = [folder.join(name), name.into(), folder.join("..").join(name)];
        let place = places.iter().find(|place| place.exists()).unwrap_or(&places[1]);
        let revision = settings.revision.as_deref().filter(|revision| !revision.is_empty());
        let located = locate(place, revision, resolve);
        let (path, reference) = located.map_err(|error| {
            let advice = format!("if the base has moved, correct `{key}`");
            Error::file(&config, format!("cannot open the adapter's base ({advice}): {error}"))
        })?;
        open_weights(&path, Some(reference), Some(folder), seed)?
    };
    let (adapter, config) = peft::read(folder, &settings, model.config())?;
    model.architecture.config = config;
    model.architecture.lora = Some(adapter.lora.clone());
    model.adapter = Some(Arc::new(adapter));
    model.base_dtype = BaseDtype::read(folder)?;
    model.take_side_files(folder)?;
    // The base's scales were for other weights.
    model.scales = scales::read(folder, model.config())?;
    Ok(model)
}
