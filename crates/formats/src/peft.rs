//! A LoRA adapter in PEFT's layout.

use std::path::Path;

use anetrain_disk as disk;
use anetrain_models::{Architecture, Config, Declared, Lora};
use serde_json::{Map, Value, json};

use crate::outer_model::respell_adapter;
use crate::peft_tables::{MERGE, Tables};
use crate::tensors::{Tensors, check_complete, without_part};
use crate::{Error, Result, layout, mlx, safetensors};

pub(crate) const CONFIG: &str = "adapter_config.json";
pub(crate) const WEIGHTS: &str = "adapter_model.safetensors";
/// The folder inside an adapter for a base that exists nowhere else, such as a preset.
pub(crate) const BASE: &str = "base";

/// Options that change what an adapter computes, unless they are false or empty.
const UNSUPPORTED: [&str; 12] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
    "loftq_config",
];

/// `adapter_config.json`.
#[derive(serde::Deserialize)]
pub(crate) struct Settings {
    pub base_model_name_or_path: Option<String>,
    /// A branch, tag or commit of a base on the hub.
    pub revision: Option<String>,
    /// The key that names the base, if this is another format's config.
    #[serde(skip)]
    base_key: Option<&'static str>,
    #[serde(flatten)]
    options: Map<String, Value>,
}

#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    pub lora: Lora,
    /// A layer that the adapter leaves out has neither factor here.
    pub tensors: Tensors,
    pub tables: Tables,
}

impl Settings {
    /// `options` is an object of PEFT's.
    pub fn of_another_format(base: Option<String>, base_key: &'static str, options: Value) -> Self {
        let options = options.as_object().cloned().unwrap_or_default();
        Self { base_model_name_or_path: base, revision: None, base_key: Some(base_key), options }
    }

    pub fn base_key(&self) -> &'static str {
        self.base_key.unwrap_or("base_model_name_or_path")
    }

    pub fn read(folder: &Path) -> Result<Self> {
        if mlx::adapter::is_in(folder) {
            return mlx::adapter::settings(folder);
        }
        let path = folder.join(CONFIG);
        let settings: Self = disk::read_json(&path)?;
        // Other starts, such as PiSSA, also change the base's weights.
        let keeps_base = |init: &str| matches!(init, "gaussian" | "eva" | "orthogonal");
        let text = |key| settings.option(key).as_str();
        let unsupported = [
            ("peft_type", text("peft_type") != Some("LORA")),
            ("bias", text("bias").is_some_and(|bias| bias != "none")),
            ("init_lora_weights", text("init_lora_weights").is_some_and(|init| !keeps_base(init))),
        ];
        let flags = UNSUPPORTED.map(|key| (key, settings.is_set(key)));
        let refused = unsupported.into_iter().chain(flags).find(|(_, refused)| *refused);
        let Some((key, _)) = refused else { return Ok(settings) };
        let value = settings.option(key);
        let problem = format!("`{key}` is {value}, and anetrain supports plain LoRA only; {MERGE}");
        Err(Error::file(&path, problem))
    }

    /// Null if it is missing.
    pub fn option(&self, key: &str) -> &Value {
        self.options.get(key).unwrap_or(&Value::Null)
    }

    pub fn is_set(&self, key: &str) -> bool {
        ![Value::Null, json!(false), json!([]), json!({})].contains(self.option(key))
    }

    fn lora(&self, targets: &[String], config: &Config) -> Result<Lora, String> {
        let number = |key| self.option(key).as_f64();
        let (Some(rank), Some(alpha)) = (number("r"), number("lora_alpha")) else {
            return Err("`r` and `lora_alpha` must both be numbers; correct them".into());
        };
        // Rank-stabilised LoRA divides by the root of the rank, which another alpha does as well.
        let alpha = if self.is_set("use_rslora") { alpha * rank.sqrt() } else { alpha };
        Lora::new(rank as usize, Some(alpha as f32), targets, config)
            .map_err(|error| error.to_string())
    }

    /// The linears that every layer must have factors for. A pattern or a list of layers may pick
    /// any subset, and then the file alone says which.
    fn promised(&self, linear: &str) -> bool {
        let listed = self.option("target_modules").as_array();
        listed.is_some_and(|names| names.iter().any(|name| name == linear))
            && self.option("layers_to_transform").is_null()
            && !self.is_set("exclude_modules")
    }
}

/// The adapter, and the config of its base with the adapter's tables.
pub(crate) fn read(folder: &Path, settings: &Settings, base: &Config) -> Result<(Adapter, Config)> {
    let is_from_mlx = mlx::adapter::is_in(folder);
    let path = folder.join(if is_from_mlx { mlx::adapter::WEIGHTS } else { WEIGHTS });
    if !path.exists() {
        let problem = format!("there is no {WEIGHTS}; save the adapter again with PEFT");
        return Err(Error::file(folder, problem));
    }
    let tensors =
        if is_from_mlx { mlx::adapter::tensors(folder, base) } else { safetensors::read(&path) };
    let mut tensors = respell_adapter(tensors?);
    let (tables, config) = Tables::take(folder, settings, &mut tensors, base)?;
    let lora_on = |targets: &[String]| {
        settings
            .lora(targets, &config)
            .map_err(|problem| Error::file(&folder.join(CONFIG), problem))
    };
    let fully_adapted =
        Architecture { lora: Some(lora_on(&[])?), ..Architecture::new(config.clone()) };
    let (mut expected, mut targets): (Vec<Declared>, _) = (Vec::new(), Vec::new());
    for factor in fully_adapted.build()?.1 {
        let Some(module) = Lora::module_of(without_part(&factor.param.name).0) else { continue };
        let linear = module.rsplit('.').next().unwrap_or(module);
        if settings.promised(linear)
            || Lora::factors_of(module).iter().any(|it| tensors.contains_key(it))
        {
            targets.push(linear.to_owned());
            expected.push(factor);
        }
    }
    if targets.is_empty() && !tables.have_factors() {
        let problem = "holds no LoRA factors for this model's linears; check the adapter's base";
        return Err(Error::file(&path, problem));
    }
    let lora = lora_on(&targets)?;
    layout::split(&mut tensors, &expected)?;
    check_complete(&path, &tensors, &expected.iter().map(|it| &it.param).collect::<Vec<_>>())?;
    tables.check_shapes(&config, lora.rank)?;
    Ok((Adapter { lora: lora.with_tokens(&tables.token_ids()), tensors, tables }, config))
}

/// The names of A and B for a weight of the base, or for a part of one.
fn factors_for(weight: &str) -> Option<[String; 2]> {
    let (tensor, part) = without_part(weight);
    let [a, b] = Lora::factors_of(tensor.strip_suffix(".weight")?);
    Some([a, b + part])
}

impl Adapter {
    pub fn has_factors_for(&self, weight: &str) -> bool {
        factors_for(weight).is_some_and(|[a, _]| self.tensors.contains_key(&a))
    }

    /// Adds `scaling · B · A` to the base's tensor `name`, if the adapter has factors for it.
    pub fn merge_into(&self, name: &str, weight: &mut [f32]) -> Result<()> {
        let Some([a, b]) = factors_for(name) else { return Ok(()) };
        let read = |name: &str| self.tensors.get(name).map(|stored| stored.values(name));
        if let (Some(a), Some(b)) = (read(&a).transpose()?, read(&b).transpose()?) {
            add_product(&self.lora, &a, &b, weight);
        }
        Ok(())
    }
}

/// Adds `scaling · B · A` to a weight `[out, in]`, for `a` of `[rank, in]` and `b` of `[out, rank]`.
pub(crate) fn add_product(lora: &Lora, a: &[f32], b: &[f32], weight: &mut [f32]) {
    let (width, scaling) = (a.len() / lora.rank, lora.scaling());
    for (row, b_row) in weight.chunks_mut(width).zip(b.chunks(lora.rank)) {
        for (a_row, b) in a.chunks(width).zip(b_row) {
            let factor = scaling * b;
            row.iter_mut().zip(a_row).for_each(|(value, a)| *value += factor * a);
        }
    }
}
