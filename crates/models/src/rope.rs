//! RoPE's frequencies, from either layout of the config.

use std::f32::consts::TAU;

use anetrain_ir::Rotation;
use serde_json::{Map, Value, json};

use crate::config::MAX_CONTEXT;
use crate::fields::{Fields, required};
use crate::{Error, Result};

/// The rotary position embedding of a model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// Pair `i` of `n` turns by `base^(-i/n)` radians a position, before scaling.
    pub base: f32,
    /// How the frequencies are stretched for a longer context.
    pub scaling: RopeScaling,
}

/// A way to stretch RoPE that does not depend on the length of the sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    /// The frequencies as they are.
    None,
    /// Divides every frequency by this factor.
    Linear(f32),
    /// Divides the slow frequencies, keeps the fast ones, and blends those between.
    Llama3 {
        /// The divisor of the slow ones.
        factor: f32,
        /// A pair that makes fewer turns than this over `context` is slow.
        low: f32,
        /// One that makes more than this is fast.
        high: f32,
        /// The context before stretching.
        context: usize,
    },
}

impl Rope {
    pub(crate) fn from_config(config: Fields<'_>) -> Result<Self> {
        let empty = Map::new();
        let rope = settings(config)?.unwrap_or(Fields(&empty));
        rope.refuse_unless("partial_rotary_factor", &json!(1))?;
        let number = |key| required(key, rope.positive(key)?);
        let scaling = match rope.text("rope_type")?.or(rope.text("type")?).unwrap_or("default") {
            "default" => RopeScaling::None,
            "linear" => RopeScaling::Linear(number("factor")?),
            "llama3" => {
                let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                if high < low {
                    let rule = "RoPE's `high_freq_factor` must be at least its `low_freq_factor`";
                    return Err(Error::Invalid(rule.into()));
                }
                let key = "original_max_position_embeddings";
                let context = rope.size(key, MAX_CONTEXT)?;
                let context = context.or(config.size("max_position_embeddings", MAX_CONTEXT)?);
                let (factor, context) = (number("factor")?, required(key, context)?);
                RopeScaling::Llama3 { factor, low, high, context }
            }
            other => {
                return Err(Error::Unsupported(format!(
                    "RoPE scaling of type {other:?} (in `rope_scaling` or `rope_parameters`) is \
                     not supported; use a model with `default`, `linear` or `llama3`"
                )));
            }
        };
        let base = rope.positive("rope_theta")?.or(config.positive("rope_theta")?);
        Ok(Self { base: base.unwrap_or(10_000.0), scaling })
    }

    /// The keys for both layouts, given the `config` that this came from. A program that finds only
    /// the other version's layout takes a base of 10,000 and no scaling, without a word.
    pub(crate) fn to_json(self, config: Fields<'_>) -> [(&'static str, Value); 3] {
        // The config's own numbers are kept, as they have more digits than an f32.
        let mut scaling =
            settings(config).ok().flatten().map_or_else(Map::new, |rope| rope.0.clone());
        let base = scaling.shift_remove("rope_theta").filter(|base| !base.is_null());
        let base = base.as_ref().or(config.get("rope_theta")).and_then(Value::as_f64);
        let base = json!(base.unwrap_or(self.base.into()));
        let kind = match self.scaling {
            RopeScaling::None => "default",
            RopeScaling::Linear(_) => "linear",
            RopeScaling::Llama3 { context, .. } => {
                scaling.insert("original_max_position_embeddings".into(), context.into());
                "llama3"
            }
        };
        scaling.insert("rope_type".into(), kind.into());
        // Readers from before `rope_type` know linear scaling by this key.
        if kind == "linear" || scaling.contains_key("type") {
            scaling.insert("type".into(), kind.into());
        }
        let mut parameters = scaling.clone();
        parameters.insert("rope_theta".into(), base.clone());
        let scaling = if kind == "default" { Value::Null } else { scaling.into() };
        [("rope_theta", base), ("rope_scaling", scaling), ("rope_parameters", parameters.into())]
    }

    /// The frequencies of a head, in f32 as `transformers` computes them.
    pub fn rotation(&self, head_size: usize) -> Rotation {
        let scaled = self.unscaled(head_size).map(|frequency| frequency / self.divisor(frequency));
        Rotation { frequencies: scaled.collect() }
    }

    /// What scaling divides each pair's frequency by.
    pub fn divisors(&self, head_size: usize) -> Vec<f32> {
        self.unscaled(head_size).map(|frequency| self.divisor(frequency)).collect()
    }

    fn unscaled(&self, head_size: usize) -> impl Iterator<Item = f32> {
        (0..head_size / 2)
            .map(move |pair| self.base.powf((2 * pair) as f32 / head_size as f32).recip())
    }

    fn divisor(&self, frequency: f32) -> f32 {
        match self.scaling {
            RopeScaling::None => 1.0,
            RopeScaling::Linear(factor) => factor,
            RopeScaling::Llama3 { factor, low, high, context } => {
                let turns = context as f32 * frequency / TAU;
                if turns <= low {
                    factor
                } else if turns >= high {
                    1.0
                } else {
                    let kept = (turns - low) / (high - low);
                    ((1.0 - kept) / factor + kept).recip()
                }
            }
        }
    }
}

/// Version 4 of `transformers` writes `rope_theta` and `rope_scaling`. Version 5 puts both under
/// `rope_parameters`, and prefers `rope_scaling` if a config has the two.
fn settings(config: Fields<'_>) -> Result<Option<Fields<'_>>> {
    let old = config.object("rope_scaling")?.filter(|fields| !fields.0.is_empty());
    Ok(old.or(config.object("rope_parameters")?))
}
