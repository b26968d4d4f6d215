//! A text model inside a vision-language model. Its tensors have longer names there, and the other
//! tensors go from the base's files to each saved model as they are.

use anetrain_models::{CUSTOM_PREFIX, Config, EMBEDDING, Lora};
use serde_json::{Value, json};

use crate::tensors::Tensors;

/// What stands for the `model.` and the `lm_head.` of a text model's names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Spelling([&'static str; 2]);

const ADAPTED: &str = "base_model.model.";
const PLAIN: Spelling = Spelling::PLAIN;
const OLDER: Spelling = Spelling::OLDER;
/// The modules of a loaded model in `transformers`, after which PEFT names its tensors.
const LOADED: Spelling = Spelling(["model.language_model.", "lm_head."]);

impl Spelling {
    pub const PLAIN: Self = Self(["model.", "lm_head."]);
    /// The published files of Gemma 3 and Mistral 3, and mlx-lm's.
    pub const OLDER: Self = Self(["language_model.model.", "language_model.lm_head."]);

    /// That of a loaded model with this config.
    pub fn of(config: &Config) -> Self {
        if config.outer_type().is_some() { LOADED } else { PLAIN }
    }

    fn translate(self, name: &str, to: Self) -> Option<String> {
        self.0
            .iter()
            .zip(to.0)
            .find_map(|(from, to)| Some(format!("{to}{}", name.strip_prefix(from)?)))
    }

    /// A file's name for a tensor of the text model, or of its adapter.
    pub fn spell(self, name: &str) -> String {
        let (start, rest) = name.strip_prefix(ADAPTED).map_or(("", name), |rest| (ADAPTED, rest));
        PLAIN.translate(rest, self).map_or(name.into(), |rest| format!("{start}{rest}"))
    }
}

/// What a base's files hold beside the text model.
#[derive(Debug, Default)]
pub(crate) struct Surroundings {
    pub spelling: Option<Spelling>,
    pub tensors: Tensors,
}

impl Surroundings {
    /// Leaves only the text model in `tensors`, under its own names.
    pub fn take(tensors: &mut Tensors, config: &Config) -> Self {
        let spells_it = |spelling: &Spelling| tensors.contains_key(&spelling.spell(EMBEDDING));
        let spelling = [LOADED, OLDER].into_iter().find(spells_it).unwrap_or(PLAIN);
        let is_from_mlx = tensors.values().any(|tensor| tensor.is_from_mlx);
        let mut others = Tensors::new();
        for (name, stored) in std::mem::take(tensors) {
            // Qwen3.5 has a head that predicts further tokens, which `transformers` does not load either.
            let is_foreign =
                spelling != PLAIN && !name.starts_with(CUSTOM_PREFIX) || name.starts_with("mtp.");
            match spelling.translate(&name, PLAIN) {
                Some(own) if !is_unread_key(&own, config) => tensors.insert(own, stored),
                None if !is_foreign => tensors.insert(name, stored),
                _ => others.insert(name, stored),
            };
        }
        // MLX names, orders and quantises the rest in ways that `transformers` does not read.
        if is_from_mlx {
            Self::default()
        } else {
            Self { spelling: Some(spelling), tensors: others }
        }
    }
}

/// Gemma 4's files have key and value projections for the layers that share another's.
fn is_unread_key(name: &str, config: &Config) -> bool {
    let of_layer =
        name.strip_prefix("model.layers.").and_then(|rest| rest.split_once(".self_attn."));
    of_layer.is_some_and(|(layer, module)| {
        let attention =
            layer.parse().ok().and_then(|layer: usize| config.specs.get(layer)?.attention());
        attention.is_some_and(|it| it.shares_with.is_some())
            && (module.starts_with("k_") || module.starts_with("v_"))
    })
}

/// Gives an adapter's tensors the names that they have on the text model alone.
pub(crate) fn respell_adapter(tensors: Tensors) -> Tensors {
    let respell = |name: &str| {
        let rest = name.strip_prefix(ADAPTED)?;
        Some(format!(
            "{ADAPTED}{}",
            [LOADED, OLDER].iter().find_map(|it| it.translate(rest, PLAIN))?
        ))
    };
    tensors.into_iter().map(|(name, stored)| (respell(&name).unwrap_or(name), stored)).collect()
}

/// PEFT's `target_modules`. Bare names would match a vision tower's linears too.
pub(crate) fn target_modules(lora: &Lora, config: &Config) -> Value {
    match config.outer_type() {
        Some(_) => json!(format!(r".*language_model\..*\.({})", lora.targets.join("|"))),
        None => json!(lora.targets),
    }
}
