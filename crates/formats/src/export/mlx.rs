//! A model or an adapter as mlx-lm loads it.

use std::path::Path;

use anetrain_disk::{self as disk, Output};
use anetrain_ir::{Affine, Param, Program, Storage, Weights};
use anetrain_models::{Config, Lora};
use serde_json::{Map, Value, json};

use super::destination::export_mlx_folder;
use super::quantize::{TunedTensor, Tuning, quantize_affine};
use super::refuse_custom_layers;
use crate::hugging_face::{self, dtype_name};
use crate::layout::Joined;
use crate::peft_tables::transposed;
use crate::safetensors::{self, Entry};
use crate::tensors::without_part;
use crate::{BaseDtype, Error, Float, Result, StoredModel, mlx, peft};

/// The type of an exported model's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MlxType {
    /// That of a base which is quantised, and else bf16.
    AsTheBase,
    /// Floating-point numbers.
    Float(Float),
    /// As `--base-dtype` keeps them, which is `Int8` or `Int4`.
    Quantized(BaseDtype),
}

/// A tensor of the file, before it is quantised.
struct Planned {
    tensor: Joined,
    /// As mlx-lm has it.
    name: String,
    affine: Option<Affine>,
}

/// Writes a model, with any adapter merged. Returns what the user should know about it.
pub fn mlx(model: &StoredModel, out: &Path, ty: MlxType) -> Result<Vec<String>> {
    refuse_custom_layers(model, "MLX")?;
    let model = model.clone().merged();
    let (config, (program, declared)) = (model.config(), model.architecture().build()?);
    let storage_of = |param: &Param| match ty {
        MlxType::AsTheBase => model.kept_type(param),
        MlxType::Float(float) => Storage::Float(float),
        MlxType::Quantized(dtype) => {
            let (kept, wanted) =
                (model.kept_type(param), dtype.storage(param, Storage::F32, config.width));
            let bits = |storage: Storage| storage.affine().map(|it| it.bits);
            // A base that has those bits keeps its own groups, and so its values.
            let asked = [bits(wanted), Some(if dtype == BaseDtype::Int4 { 4 } else { 8 })];
            if bits(kept).is_some() && asked.contains(&bits(kept)) { kept } else { wanted }
        }
    };
    // MLX computes in the type of the scales, so every tensor has that one.
    let float = match ty {
        MlxType::Float(float) => float,
        _ => program
            .params
            .iter()
            .filter_map(|it| storage_of(it).affine())
            .next_back()
            .map_or(Float::Bf16, |it| it.float),
    };
    let plan = |tensor: Joined| {
        let affine = storage_of(program.param(tensor.first_param()))
            .affine()
            .map(|it| Affine { float, ..it });
        Planned { name: mlx::spell(&tensor.name, config), tensor, affine }
    };
    let planned: Vec<Planned> =
        Joined::with_some_apart(&declared, |name| mlx::own_name(name).is_some())
            .into_iter()
            .map(plan)
            .collect();
    let json = with_quantization(config.to_mlx_json(dtype_name(float))?, &planned);

    export_mlx_folder(&model, out, hugging_face::CONFIG, |folder| {
        model.files.write(folder)?;
        disk::write_json(&folder.join(hugging_face::CONFIG), &json)?;
        let entries: Vec<Entry> = planned.iter().flat_map(|it| it.entries(float)).collect();
        let mut output = safetensors::create(&folder.join(hugging_face::WEIGHTS), "mlx", &entries)?;
        let tuning = Tuning::of(&model)?;
        planned
            .iter()
            .try_for_each(|it| it.write(tuning.read(&it.tensor)?, config, float, &mut output))?;
        Ok(output.finish()?)
    })?;
    let is_left_out = |it: &&Planned| it.affine.is_none() && it.tensor.shape.len() == 2;
    let count = planned.iter().filter(is_left_out).count();
    let left_out = (matches!(ty, MlxType::Quantized(_)) && count > 0).then(|| {
        format!("{count} matrices are not quantised: MLX needs rows of a multiple of 32.")
    });
    let text_only = config
        .outer_type()
        .map(|_| "The folder holds the text model, which is all that mlx-lm runs.".into());
    Ok(left_out.into_iter().chain(text_only).chain(config.differences_in_mlx()).collect())
}

impl Planned {
    fn entries(&self, float: Float) -> Vec<Entry> {
        let mut shape = self.tensor.shape.clone();
        let (Some(Affine { bits, group, .. }), &[rows, columns]) = (self.affine, &shape[..]) else {
            if shape.len() == 3 {
                shape.swap(1, 2);
            }
            return vec![Entry::floats(self.name.clone(), float, shape)];
        };
        let grid = |part| {
            Entry::floats(format!("{}.{part}", self.module()), float, vec![rows, columns / group])
        };
        vec![
            Entry::words(self.name.clone(), vec![rows, columns * bits / 32]),
            grid("scales"),
            grid("biases"),
        ]
    }

    fn module(&self) -> &str {
        self.name.trim_end_matches(".weight")
    }

    fn write(
        &self,
        mut tuned: TunedTensor,
        config: &Config,
        float: Float,
        output: &mut Output,
    ) -> Result<()> {
        let Some(affine) = self.affine else {
            if mlx::has_one_added(&self.tensor.name, config) {
                tuned.values.iter_mut().for_each(|gain| *gain += 1.0);
            }
            return crate::float::write(float, &self.tensor.name, &tuned.values, output);
        };
        let words = quantize_affine(&self.tensor.name, &tuned, affine)?;
        let (header, size) = (4 * affine.header_words(), float.bytes());
        for part in [header..4 * affine.group_words(), 0..size, size..header] {
            let groups = bytemuck::cast_slice::<u32, u8>(&words).chunks(4 * affine.group_words());
            output.put(
                &groups.flat_map(|group| &group[part.clone()]).copied().collect::<Vec<u8>>(),
            )?;
        }
        Ok(())
    }
}

/// The config, with the settings of whatever is quantised.
fn with_quantization(mut json: Value, planned: &[Planned]) -> Value {
    let settings = |Affine { bits, group, .. }| json!({ "group_size": group, "bits": bits });
    let quantized = || planned.iter().filter_map(|it| Some((it.module(), it.affine?)));
    let Some((_, general)) =
        quantized().find(|(module, _)| module.contains("layers.")).or(quantized().next())
    else {
        return json;
    };
    let mut all: Map<String, Value> = settings(general).as_object().cloned().unwrap_or_default();
    all.insert("mode".into(), "affine".into());
    all.extend(
        quantized()
            .filter(|(_, own)| *own != general)
            .map(|(module, own)| (module.into(), settings(own))),
    );
    json["quantization"] = all.clone().into();
    json["quantization_config"] = all.into();
    json
}

/// Writes the model's adapter alone. Returns what the user should know about it.
pub fn mlx_adapter(model: &StoredModel, out: &Path, float: Float) -> Result<Vec<String>> {
    refuse_custom_layers(model, "MLX")?;
    let Some(lora) = model.lora() else {
        let problem =
            "the model has no LoRA adapter; leave --adapter out, or train one with --lora-rank";
        return Err(Error::Refused(problem.into()));
    };
    if !lora.tokens.is_empty() || model.adapter.as_ref().is_some_and(|it| it.tables.are_whole()) {
        let problem = "the adapter also changes the embedding, and one of mlx-lm has no place for that; \
                       leave --adapter out, to merge it";
        return Err(Error::Refused(problem.into()));
    }
    let (program, factors) = (model.program()?, factors(model)?);
    export_mlx_folder(model, out, mlx::adapter::WEIGHTS, |folder| {
        model.files.write(folder)?;
        let base = model.refer_to_base(folder, out)?;
        disk::write_json(&folder.join(peft::CONFIG), &adapter_json(model, lora, &base, &factors))?;
        write_factors(
            &folder.join(mlx::adapter::WEIGHTS),
            &factors,
            &model.weights(&program),
            float,
        )
    })?;
    Ok(base_notice(model, &program).into_iter().collect())
}

/// The factors under mlx-lm's names, and still in PEFT's shapes.
fn factors(model: &StoredModel) -> Result<Vec<Joined>> {
    let declared = model.architecture().build()?.1;
    let is_apart = |name: &str| name.contains("shared_mlp.input_linear.lora_B");
    let mut factors = Vec::new();
    for factor in Joined::with_some_apart(&declared, is_apart) {
        let (tensor, part) = without_part(&factor.name);
        let Some(module) = Lora::module_of(tensor) else { continue };
        let end = if tensor.ends_with("lora_A.weight") { "lora_a" } else { "lora_b" };
        // The halves of a fused linear share their A here, and each has a copy there.
        let is_shared = end == "lora_a" && module.ends_with("shared_mlp.input_linear");
        for part in if is_shared { vec![":gate", ":up"] } else { vec![part] } {
            let weight = mlx::spell(&format!("{module}.weight{part}"), model.config());
            factors.push(factor.renamed(format!("{}.{end}", weight.trim_end_matches(".weight"))));
        }
    }
    Ok(factors)
}

fn adapter_json(model: &StoredModel, lora: &Lora, base: &str, factors: &[Joined]) -> Value {
    let within_a_layer = |factor: &Joined| {
        let (_, layer) = factor.name.strip_suffix(".lora_a")?.split_once("layers.")?;
        Some(layer.split_once('.')?.1.to_owned())
    };
    let keys: std::collections::BTreeSet<String> =
        factors.iter().filter_map(within_a_layer).collect();
    json!({
        "model": base,
        "fine_tune_type": "lora",
        "num_layers": model.config().layers,
        "lora_parameters": { "rank": lora.rank, "scale": lora.scaling(), "dropout": 0.0, "keys": keys },
    })
}

fn write_factors(
    path: &Path,
    factors: &[Joined],
    weights: &dyn Weights,
    float: Float,
) -> Result<()> {
    let entry = |it: &Joined| Entry::floats(it.name.clone(), float, vec![it.shape[1], it.shape[0]]);
    let mut output =
        safetensors::create(path, "mlx", &factors.iter().map(entry).collect::<Vec<_>>())?;
    for factor in factors {
        let values = transposed(&factor.values(weights)?, factor.shape[1]);
        crate::float::write(float, &factor.name, &values, &mut output)?;
    }
    Ok(output.finish()?)
}

/// mlx-lm does not quantise a base as it loads it.
fn base_notice(model: &StoredModel, program: &Program) -> Option<String> {
    let dtype = model.base_dtype();
    (dtype.rounds() && program.is_quantized()).then(|| {
        format!(
            "The adapter is for its base in {dtype}. For those very weights, export the base \
             with `--format mlx --base-dtype {dtype}`, and give that to mlx-lm as --model."
        )
    })
}
