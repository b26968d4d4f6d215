//! A Hugging Face folder: `config.json`, and safetensors in one file or in shards.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anetrain_disk as disk;
use anetrain_ir::Weights;
use anetrain_models::{Architecture, CLASSIFIER, Config, EMBEDDING};

use crate::float::CHUNK;
use crate::layout::{self, Joined};
use crate::outer_model::{Spelling, Surroundings};
use crate::tensors::{StoredTensor, Tensors, check_complete};
use crate::{Error, Float, Result, mlx, safetensors};

/// The file that describes the model.
pub const CONFIG: &str = "config.json";
/// The file of weights, unless they are in shards.
pub const WEIGHTS: &str = "model.safetensors";
/// The file that says which shard holds each tensor.
pub const INDEX: &str = "model.safetensors.index.json";

/// Reads a [`CONFIG`], and refuses a model that anetrain cannot run.
pub fn read_config(path: &Path) -> Result<Config> {
    Config::from_json(disk::read_json(path)?).map_err(|error| Error::file(path, error))
}

pub(crate) fn read(folder: &Path) -> Result<(Config, Tensors, Surroundings)> {
    let config = read_config(&folder.join(CONFIG))?;
    let mut tensors = if folder.join(WEIGHTS).exists() {
        safetensors::read(&folder.join(WEIGHTS))?
    } else if folder.join(INDEX).exists() {
        read_shards(folder)?
    } else {
        let problem = format!(
            "there is no {WEIGHTS} or {INDEX}. Convert other weights with `save_pretrained` in \
             transformers, or name the {CONFIG} itself to start from random weights"
        );
        return Err(Error::file(folder, problem));
    };
    // Old files hold RoPE's frequencies, which `transformers` also ignores.
    tensors.retain(|name, _| !name.ends_with(".rotary_emb.inv_freq"));
    let surroundings = Surroundings::take(&mut tensors, &config);
    let (_, declared) = Architecture::new(config.clone()).build()?;
    mlx::join_quantized(&mut tensors, &declared)?;
    mlx::undo_conversion(&mut tensors, &config);
    if config.tied {
        tie(&mut tensors)?;
    }
    layout::split(&mut tensors, &declared)?;
    let stored = declared.iter().filter(|it| it.place.is_some());
    check_complete(folder, &tensors, &stored.map(|it| &it.param).collect::<Vec<_>>())?;
    Ok((config, tensors, surroundings))
}

#[derive(serde::Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The files that an [`INDEX`] names.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let Index { weight_map } = disk::read_json(index)?;
    Ok(weight_map.into_values().collect())
}

fn read_shards(folder: &Path) -> Result<Tensors> {
    let index = folder.join(INDEX);
    let Index { weight_map } = disk::read_json(&index)?;
    let mut tensors = Tensors::new();
    for shard in weight_map.values().collect::<BTreeSet<_>>() {
        if Path::new(shard).file_name() != Some(shard.as_ref()) {
            let problem =
                format!("the shard {shard:?} is outside the folder; fetch the model again");
            return Err(Error::file(&index, problem));
        }
        let path = folder.join(shard);
        if !path.exists() {
            let problem =
                format!("this shard is missing, though {INDEX} lists it; download it again");
            return Err(Error::file(&path, problem));
        }
        let mut held = safetensors::read(&path)?;
        held.retain(|name, _| weight_map.get(name).is_none_or(|listed| listed == shard));
        tensors.extend(held);
    }
    let missing = weight_map.iter().find(|(name, _)| !tensors.contains_key(*name));
    let Some((name, shard)) = missing else { return Ok(tensors) };
    let cause = format!("the tensor {name:?} is missing, though {INDEX} lists it");
    Err(Error::file(&folder.join(shard), format!("{cause}; download it again")))
}

/// A tied model's file may hold its table under either name, or under both.
fn tie(tensors: &mut Tensors) -> Result<()> {
    let Some(classifier) = tensors.remove(CLASSIFIER) else { return Ok(()) };
    match tensors.get(EMBEDDING) {
        Some(embedding) if !equal(embedding, &classifier)? => Err(classifier.source.problem(format!(
            "{CLASSIFIER} differs from {EMBEDDING}, though `tie_word_embeddings` is true; set it \
             to false to use both"
        ))),
        Some(_) => Ok(()),
        None => {
            tensors.insert(EMBEDDING.into(), classifier);
            Ok(())
        }
    }
}

pub(crate) fn equal(embedding: &StoredTensor, classifier: &StoredTensor) -> Result<bool> {
    if embedding.shape != classifier.shape {
        return Ok(false);
    }
    let (mut ours, mut theirs) = (vec![0.0; CHUNK], vec![0.0; CHUNK]);
    for start in (0..embedding.elements()).step_by(CHUNK) {
        let count = CHUNK.min(embedding.elements() - start);
        embedding.read_run(EMBEDDING, start, &mut ours[..count])?;
        classifier.read_run(CLASSIFIER, start, &mut theirs[..count])?;
        if ours != theirs {
            return Ok(false);
        }
    }
    Ok(true)
}

/// As a config spells it.
pub(crate) fn dtype_name(float: Float) -> &'static str {
    match float {
        Float::F32 => "float32",
        Float::F16 => "float16",
        Float::Bf16 => "bfloat16",
    }
}

pub(crate) fn write(
    folder: &Path,
    architecture: &Architecture,
    surroundings: &Surroundings,
    weights: &dyn Weights,
    float: Float,
) -> Result<()> {
    disk::write_json(&folder.join(CONFIG), &architecture.config.to_json(dtype_name(float)))?;
    let spelling = surroundings.spelling.unwrap_or(Spelling::of(&architecture.config));
    let mut tensors = Joined::all(&architecture.build()?.1, |_| true);
    tensors.iter_mut().for_each(|tensor| tensor.name = spelling.spell(&tensor.name));
    safetensors::write(&folder.join(WEIGHTS), &tensors, weights, float, &surroundings.tensors)
}
