//! Reads an adapter of mlx-lm, by putting its settings and its tensors into PEFT's terms.

use std::path::Path;

use anetrain_disk as disk;
use anetrain_models::Lora;
use serde_json::json;

use crate::peft::{CONFIG, Settings};
use crate::tensors::Tensors;
use crate::{Error, Result, safetensors};

pub(crate) const WEIGHTS: &str = "adapters.safetensors";

const FUSE: &str = "merge it with `mlx_lm.fuse`, and use the result";

/// Its `adapter_config.json`, which has every option of the run that made it.
#[derive(serde::Deserialize)]
struct Config {
    model: Option<String>,
    fine_tune_type: Option<String>,
    lora_parameters: Option<LoraParameters>,
}

#[derive(serde::Deserialize)]
struct LoraParameters {
    rank: usize,
    scale: f64,
}

/// Whether an adapter's folder is in this format.
pub(crate) fn is_in(folder: &Path) -> bool {
    folder.join(WEIGHTS).exists() && !folder.join(crate::peft::WEIGHTS).exists()
}

pub(crate) fn settings(folder: &Path) -> Result<Settings> {
    let path = folder.join(CONFIG);
    let Config { model, fine_tune_type, lora_parameters } = disk::read_json(&path)?;
    if let Some(kind) = fine_tune_type.filter(|kind| kind != "lora") {
        let problem =
            format!("`fine_tune_type` is {kind:?}, and anetrain supports plain LoRA only; {FUSE}");
        return Err(Error::file(&path, problem));
    }
    let LoraParameters { rank, scale } = lora_parameters.ok_or_else(|| {
        Error::file(&path, "`lora_parameters` is missing; give its `rank` and `scale`")
    })?;
    // Factors on a tied embedding also apply where it is the classifier.
    let options =
        json!({ "r": rank, "lora_alpha": scale * rank as f64, "ensure_weight_tying": true });
    Ok(Settings::of_another_format(model, "model", options))
}

pub(crate) fn tensors(folder: &Path, base: &anetrain_models::Config) -> Result<Tensors> {
    let mut tensors = Tensors::new();
    for (name, mut stored) in safetensors::read(&folder.join(WEIGHTS))? {
        let (module, factor) = match (name.rsplit_once('.'), &stored.shape[..]) {
            (Some((module, "lora_a")), [_, _]) => (module, 0),
            (Some((module, "lora_b")), [_, _]) => (module, 1),
            _ => {
                return Err(stored
                    .source
                    .problem(format!("{name:?} is not a factor of LoRA; {FUSE}")));
            }
        };
        // There the gate and up projections have an A each, where ours share one.
        if base.family.model_type == "granitemoehybrid" && module.contains(".mlp.") {
            return Err(stored.source.problem(format!(
                "it adapts Granite 4's MLP, which mlx-lm cuts in its own way; {FUSE}"
            )));
        }
        let name = match module.ends_with("embed_tokens") {
            true => format!("base_model.model.{module}.lora_embedding_{}", ["A", "B"][factor]),
            false => Lora::factors_of(module)[factor].clone(),
        };
        stored.transposed_rows = Some(stored.shape[0]);
        stored.shape.reverse();
        tensors.insert(name, stored);
    }
    Ok(tensors)
}
