//! What a config says of the types in its model's files, and the quantised formats that are refused.

use std::collections::BTreeMap;

use anetrain_ir::{Affine, Float, Storage};
use serde_json::{Map, Value};

use crate::fields::{Fields, brief};
use crate::{Error, Result};

/// MLX's key, and the one that every other format has. MLX repeats its settings there.
const KEYS: [&str; 2] = ["quantization", "quantization_config"];

const WAY_FORWARD: &str = "use the model that it was quantised from, with `--base-dtype int4` if \
                           memory is short, or its affine conversion for MLX";

/// The files themselves have the last word. This is for a plan, which does not wait for them.
#[derive(Clone, Debug)]
pub struct FileTypes {
    /// The type of whatever is not quantised.
    pub float: Float,
    /// That of a matrix, unless its module is listed.
    matrices: Storage,
    modules: BTreeMap<String, Storage>,
}

impl FileTypes {
    /// Takes any quantisation out of a config, which then describes the same model in floats.
    pub(crate) fn take(json: &mut Map<String, Value>) -> Result<Self> {
        let mut settings = KEYS.map(|key| json.shift_remove(key));
        let text = json.get_mut("text_config").and_then(Value::as_object_mut);
        if let Some(inner) = text.map(|text| KEYS.map(|key| text.shift_remove(key))) {
            settings
                .iter_mut()
                .zip(inner)
                .for_each(|(outer, inner)| *outer = outer.take().or(inner));
        }
        let places = [Some(&*json), json.get("text_config").and_then(Value::as_object)];
        let named =
            places.into_iter().flatten().flat_map(|it| [it.get("dtype"), it.get("torch_dtype")]);
        let float = match named.flatten().find_map(Value::as_str) {
            Some("bfloat16") => Float::Bf16,
            Some("float16") => Float::F16,
            _ => Float::F32,
        };
        let mut types = Self { float, matrices: Storage::Float(float), modules: BTreeMap::new() };
        let Some((key, settings)) = KEYS
            .into_iter()
            .zip(settings)
            .find_map(|(key, it)| Some((key, it.filter(|it| !it.is_null())?)))
        else {
            return Ok(types);
        };
        types.matrices = affine(key, &settings, None, float)?;
        for (module, own) in settings
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, _)| name.contains('.') || *name == "lm_head")
        {
            let storage = match own {
                Value::Bool(true) => types.matrices,
                Value::Bool(false) => Storage::Float(float),
                own => affine(key, own, types.matrices.affine(), float)?,
            };
            types.modules.insert(module.trim_start_matches("language_model.").into(), storage);
        }
        Ok(types)
    }

    /// The type of the matrix with this name, if its shape allows.
    pub fn of_matrix(&self, name: &str) -> Storage {
        let module = name.split_once(".weight").map_or(name, |(module, _)| module);
        self.modules.get(module).copied().unwrap_or(self.matrices)
    }
}

/// What `settings` leave out is as in `general`.
fn affine(key: &str, settings: &Value, general: Option<Affine>, float: Float) -> Result<Storage> {
    let refuse = |format: String| {
        Error::Unsupported(format!(
            "its `{key}` is {format}, which anetrain does not read; {WAY_FORWARD}"
        ))
    };
    let fields = Fields(settings.as_object().ok_or_else(|| refuse(brief(settings)))?);
    if let Some(method) =
        fields.get("quant_method").or(fields.get("mode").filter(|mode| *mode != "affine"))
    {
        return Err(refuse(format!("of the kind {}", brief(method))));
    }
    if fields.get("load_in_4bit").or(fields.get("load_in_8bit")).is_some() {
        return Err(refuse("of the kind \"bitsandbytes\"".into()));
    }
    let bits = fields.size("bits", 32)?.or(general.map(|it| it.bits));
    let group = fields.size("group_size", 1 << 16)?.or(general.map(|it| it.group));
    match bits.zip(group).map(|(bits, group)| Affine { bits, group, float }) {
        Some(affine) if affine.is_known() => Ok(Storage::Affine(affine)),
        Some(Affine { bits, group, .. }) => {
            Err(refuse(format!("{bits} bits in groups of {group}")))
        }
        None => Err(refuse(brief(settings))),
    }
}
