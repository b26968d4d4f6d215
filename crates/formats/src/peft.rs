//! A LoRA adapter in PEFT's layout.

use std::collections::HashSet;
use std::path::Path;

use anetrain_disk as disk;
use anetrain_ir::{Param, ParamId, Weights};
use anetrain_models::{Architecture, Config, Linear, Lora};
use serde_json::{Map, Value, json};

use crate::tensors::{Tensors, check_complete};
use crate::{Error, Float, Result, safetensors};

pub(crate) const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// The folder inside an adapter for a base that exists nowhere else, such as a preset.
pub(crate) const BASE: &str = "base";

/// Options that change what an adapter computes, unless they are false or empty.
const UNSUPPORTED: [&str; 14] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "loftq_config",
];

/// `adapter_config.json`.
#[derive(serde::Deserialize)]
pub(crate) struct Settings {
    pub base_model_name_or_path: Option<String>,
    #[serde(flatten)]
    options: Map<String, Value>,
}

#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    pub lora: Lora,
    /// A layer that the adapter leaves out has neither factor here.
    pub tensors: Tensors,
}

impl Settings {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG);
        let settings: Self = disk::read_json(&path)?;
        // Other starts, such as PiSSA, also change the base's weights.
        let keeps_base = |init: &str| matches!(init, "gaussian" | "eva" | "orthogonal");
        let text = |key| settings.options.get(key).and_then(Value::as_str);
        let unsupported = [
            ("peft_type", text("peft_type") != Some("LORA")),
            ("bias", text("bias").is_some_and(|bias| bias != "none")),
            ("init_lora_weights", text("init_lora_weights").is_some_and(|init| !keeps_base(init))),
        ];
        let mut all =
            unsupported.into_iter().chain(UNSUPPORTED.map(|key| (key, settings.is_set(key))));
        match all.find(|(_, refused)| *refused) {
            Some((key, _)) => Err(Error::file(
                &path,
                format!(
                    "`{key}` is {}, and anetrain supports plain LoRA only; merge the adapter with \
                     PEFT's `merge_and_unload` and use the result",
                    settings.options.get(key).unwrap_or(&Value::Null)
                ),
            )),
            None => Ok(settings),
        }
    }

    fn is_set(&self, key: &str) -> bool {
        let off = [Value::Null, json!(false), json!([]), json!({})];
        self.options.get(key).is_some_and(|value| !off.contains(value))
    }

    fn lora(&self, targets: &[String]) -> Result<Lora, String> {
        let number = |key| self.options.get(key).and_then(Value::as_f64);
        let (Some(rank), Some(alpha)) = (number("r"), number("lora_alpha")) else {
            return Err("`r` and `lora_alpha` must both be numbers; correct them".into());
        };
        // Rank-stabilised LoRA divides by the root of the rank, which another alpha does as well.
        let alpha = if self.is_set("use_rslora") { alpha * rank.sqrt() } else { alpha };
        Lora::new(rank as usize, Some(alpha as f32), targets).map_err(|error| error.to_string())
    }

    /// The linears that every layer must have factors for. A pattern or a list of layers may pick
    /// any subset, and then the file alone says which.
    fn promised(&self, linear: Linear) -> bool {
        let listed = self.options.get("target_modules").and_then(Value::as_array);
        listed.is_some_and(|names| names.iter().any(|name| name == linear.name()))
            && self.options.get("layers_to_transform").is_none_or(Value::is_null)
            && !self.is_set("exclude_modules")
    }
}

pub(crate) fn read(folder: &Path, settings: &Settings, config: &Config) -> Result<Adapter> {
    let path = folder.join(WEIGHTS);
    if !path.exists() {
        let problem = format!("there is no {WEIGHTS}; save the adapter again with PEFT");
        return Err(Error::file(folder, problem));
    }
    let tensors = safetensors::read(&path)?;
    let mut expected = HashSet::new();
    let mut targets = Vec::new();
    for linear in Linear::ALL {
        for factors in (0..config.layers).map(|layer| Lora::factors(linear, layer)) {
            if settings.promised(linear) || factors.iter().any(|name| tensors.contains_key(name)) {
                expected.extend(factors);
                targets.push(linear.name().to_owned());
            }
        }
    }
    if targets.is_empty() {
        let problem = "holds no LoRA factors for this model's linears; check the adapter's base";
        return Err(Error::file(&path, problem));
    }
    let lora =
        settings.lora(&targets).map_err(|problem| Error::file(&folder.join(CONFIG), problem))?;
    let adapted = Architecture { lora: Some(lora.clone()), ..Architecture::new(config.clone()) };
    let (program, _) = adapted.build()?;
    let params = program.params.iter().filter(|param| expected.contains(&param.name));
    check_complete(&path, &tensors, &params.collect::<Vec<_>>())?;
    Ok(Adapter { lora, tensors })
}

impl Adapter {
    /// Adds `scaling · B · A` to the base's tensor `name`, if the adapter has factors for it.
    pub fn merge_into(&self, name: &str, weight: &mut [f32]) -> Result<()> {
        let Some(module) = name.strip_suffix(".weight") else { return Ok(()) };
        let [a, b] = Lora::factors_of(module);
        let (Some(a), Some(b)) = (self.factor(&a)?, self.factor(&b)?) else { return Ok(()) };
        let (rank, scaling) = (self.lora.rank, self.lora.scaling());
        let width = a.len() / rank;
        for (row, b_row) in weight.chunks_mut(width).zip(b.chunks(rank)) {
            for (a_row, b) in a.chunks(width).zip(b_row) {
                let factor = scaling * b;
                row.iter_mut().zip(a_row).for_each(|(value, a)| *value += factor * a);
            }
        }
        Ok(())
    }

    fn factor(&self, name: &str) -> Result<Option<Vec<f32>>> {
        let Some(stored) = self.tensors.get(name) else { return Ok(None) };
        let mut values = vec![0.0; stored.elements()];
        stored.read(name, &mut values)?;
        Ok(Some(values))
    }
}

pub(crate) fn write(
    folder: &Path,
    lora: &Lora,
    base: &str,
    params: &[(ParamId, &Param)],
    weights: &dyn Weights,
    float: Float,
) -> Result<()> {
    let alpha =
        if lora.alpha.fract() == 0.0 { json!(lora.alpha as u64) } else { json!(lora.alpha) };
    let settings = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": alpha,
        "target_modules": lora.target_names(),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": true,
    });
    disk::write_json(&folder.join(CONFIG), &settings)?;
    safetensors::write(&folder.join(WEIGHTS), params, weights, float)
}
