//! RoPE's frequencies, from either layout of the config.

use std::f32::consts::TAU;

use anetrain_ir::Rotation;
use serde_json::{Map, Value, json};

use crate::config::MAX_CONTEXT;
use crate::fields::{Fields, required};
use crate::{Error, Result};

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
const SHARE: &str = "partial_rotary_factor";

/// The rotary position embedding of a layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Pair `i` of `n` turns by `base^(-i/n)` radians a position, before scaling.
    pub base: f32,
    /// The share of a head's channels that are paired. They are its first.
    pub share: f64,
    /// How the frequencies are stretched for a longer context.
    pub scaling: RopeScaling,
    /// Multiplies the channels that are paired.
    pub gain: f32,
    /// The [`Rotation::far_gain`] of the queries.
    pub far_queries: Option<(f32, u32)>,
}

/// A way to stretch RoPE. `context` is the one before stretching.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant's comment describes its fields")]
pub enum RopeScaling {
    /// The frequencies as they are.
    None,
    /// Divides every frequency by this factor.
    Linear(f32),
    /// Divides by `factor` for pairs that make under `low` turns over the context, keeps those that
    /// make over `high`, and blends those between by their turns.
    Llama3 { factor: f32, low: f32, high: f32, context: usize },
    /// Likewise, but blends by the pair's index. If `rounds`, the blend starts and ends at whole pairs.
    Yarn { factor: f32, low: f32, high: f32, context: usize, rounds: bool },
    /// A divisor for each pair: `short` for sequences within the context, and else `long`.
    Long { short: Vec<f32>, long: Vec<f32>, context: usize },
    /// Only the first `share` of the pairs turn, with their frequencies divided by `factor`.
    Proportional { share: f64, factor: f32 },
}

impl Rope {
    pub(crate) fn from_config(config: Fields<'_>) -> Result<Self> {
        Self::new(config, settings(config)?.unwrap_or(Fields(&Map::new())), "rope_theta")
    }

    /// Those of the layers with full attention, and of those that slide.
    pub(crate) fn by_layer_type(config: Fields<'_>) -> Result<[Self; 2]> {
        let nested = config.object("rope_parameters")?;
        let of = |kind| -> Result<Map<String, Value>> {
            let own = nested.map(|nested| nested.object(kind)).transpose()?.flatten();
            Ok(own.map_or_else(Map::new, |own| own.0.clone()))
        };
        let (mut global, local) = (of("full_attention")?, of("sliding_attention")?);
        global.extend(config.object("rope_scaling")?.into_iter().flat_map(|old| old.0.clone()));
        Ok([
            Self::new(config, Fields(&global), "rope_theta")?,
            Self::new(config, Fields(&local), "rope_local_base_freq")?,
        ])
    }

    /// `outer_base` is the config's own key for the base.
    fn new(config: Fields<'_>, rope: Fields<'_>, outer_base: &str) -> Result<Self> {
        let number = |key| required(key, rope.positive(key)?);
        let share = rope.get(SHARE).or(config.get(SHARE)).map_or(Some(1.0), Value::as_f64);
        let share = share.filter(|&share| share > 0.0 && share <= 1.0);
        let mut share = share
            .ok_or_else(|| Error::Invalid(format!("`{SHARE}` must be above 0 and at most 1")))?;
        let longest = required(
            "max_position_embeddings",
            config.size("max_position_embeddings", MAX_CONTEXT)?,
        )?;
        let context = config
            .size(ORIGINAL_CONTEXT, MAX_CONTEXT)?
            .or(rope.size(ORIGINAL_CONTEXT, MAX_CONTEXT)?);
        let context = context.unwrap_or(longest);
        let stretch =
            || Ok::<_, Error>(rope.positive("factor")?.unwrap_or(longest as f32 / context as f32));
        let kind = rope.text("rope_type")?.or(rope.text("type")?).unwrap_or("default");
        let (scaling, gain) = match kind {
            "default" => (RopeScaling::None, None),
            "linear" => (RopeScaling::Linear(number("factor")?), None),
            "llama3" => {
                let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                if high < low {
                    let rule = "RoPE's `high_freq_factor` must be at least its `low_freq_factor`";
                    return Err(Error::Invalid(rule.into()));
                }
                (RopeScaling::Llama3 { factor: number("factor")?, low, high, context }, None)
            }
            // Early configs of Phi-3 have LongRoPE's factors under the other two names.
            "longrope" | "su" | "yarn" if kind != "yarn" || rope.get("long_factor").is_some() => {
                let [short, long] =
                    ["short_factor", "long_factor"].map(|key| required(key, rope.positives(key)?));
                let gain =
                    (1.0 + stretch()?.max(1.0).ln() / (context as f32).ln().max(1e-6)).sqrt();
                (RopeScaling::Long { short: short?, long: long?, context }, Some(gain))
            }
            "yarn" => {
                let (factor, rounds) = (stretch()?, rope.get("truncate") != Some(&json!(false)));
                let (low, high) = (
                    rope.positive("beta_slow")?.unwrap_or(1.0),
                    rope.positive("beta_fast")?.unwrap_or(32.0),
                );
                let gain = |slope: f32| 1.0 + 0.1 * slope * factor.max(1.0).ln();
                let slopes = rope
                    .number("mscale")?
                    .zip(rope.number("mscale_all_dim")?)
                    .filter(|(a, b)| a * b > 0.0);
                let gain = slopes.map_or(gain(1.0), |(over, under)| gain(over) / gain(under));
                (RopeScaling::Yarn { factor, low, high, context, rounds }, Some(gain))
            }
            "proportional" => {
                let (share, factor) =
                    (std::mem::replace(&mut share, 1.0), rope.positive("factor")?.unwrap_or(1.0));
                (RopeScaling::Proportional { share, factor }, None)
            }
            other => {
                return Err(Error::Unsupported(format!(
                    "RoPE scaling of type {other:?} (in `rope_scaling` or `rope_parameters`) is not \
                     supported; use a model with `default`, `linear`, `llama3`, `yarn`, `longrope` \
                     or `proportional`"
                )));
            }
        };
        let gain =
            gain.map(|own| Ok::<_, Error>(rope.positive("attention_factor")?.unwrap_or(own)));
        let base =
            rope.positive("rope_theta")?.or(config.positive(outer_base)?).unwrap_or(10_000.0);
        Ok(Self { base, share, scaling, gain: gain.transpose()?.unwrap_or(1.0), far_queries: None })
    }

    /// Checks that it fits heads of this size.
    pub(crate) fn check(&self, head_size: usize) -> Result<()> {
        let channels = self.channels(head_size);
        if channels == 0 || !channels.is_multiple_of(2) {
            return Err(Error::Invalid(format!(
                "RoPE would turn {channels} of a head's {head_size} channels, and needs an even number; \
                 check `head_dim` and `{SHARE}`"
            )));
        }
        match &self.scaling {
            RopeScaling::Long { short, long, .. }
                if [short.len(), long.len()] != [channels / 2; 2] =>
            {
                Err(Error::Invalid(format!(
                    "`short_factor` and `long_factor` must each have {} numbers",
                    channels / 2
                )))
            }
            _ => Ok(()),
        }
    }

    /// The keys for both layouts, given the `config` that this came from. A program that finds only
    /// the other version's layout takes a base of 10,000 and no scaling, without a word.
    pub(crate) fn to_json(&self, config: Fields<'_>) -> [(&'static str, Value); 3] {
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
                scaling.insert(ORIGINAL_CONTEXT.into(), context.into());
                "llama3"
            }
            RopeScaling::Yarn { .. } => "yarn",
            RopeScaling::Long { .. } => "longrope",
            RopeScaling::Proportional { .. } => "proportional",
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

    /// How many channels of a head are paired.
    pub fn channels(&self, head_size: usize) -> usize {
        (head_size as f64 * self.share) as usize
    }

    /// The frequencies of a head in sequences of up to `longest` tokens, in f32 as `transformers`
    /// computes them.
    pub fn rotation(&self, head_size: usize, longest: usize) -> Rotation {
        let scaled = self.unscaled(head_size).zip(self.divisors(head_size, longest));
        let frequencies = scaled.map(|(frequency, divisor)| frequency / divisor).collect();
        Rotation { frequencies, head_size, gain: self.gain, far_gain: None }
    }

    /// What scaling divides each pair's frequency by.
    pub fn divisors(&self, head_size: usize, longest: usize) -> Vec<f32> {
        let channels = self.channels(head_size);
        let blend = |factor: f32, kept: f32| ((1.0 - kept) / factor + kept).recip();
        let divisor = |(pair, frequency): (usize, f32)| match self.scaling {
            RopeScaling::None => 1.0,
            RopeScaling::Linear(factor) => factor,
            RopeScaling::Llama3 { factor, low, high, context } => {
                match context as f32 * frequency / TAU {
                    turns if turns <= low => factor,
                    turns if turns >= high => 1.0,
                    turns => blend(factor, (turns - low) / (high - low)),
                }
            }
            RopeScaling::Yarn { factor, low, high, context, rounds } => {
                let pair_of = |turns: f32| {
                    channels as f32 * (context as f32 / (turns * TAU)).ln() / (2.0 * self.base.ln())
                };
                let (first, last) = (pair_of(high), pair_of(low));
                let (first, last) =
                    if rounds { (first.floor(), last.ceil()) } else { (first, last) };
                let (first, last) = (first.max(0.0), last.min(channels as f32 - 1.0));
                let span = if last == first { 0.001 } else { last - first };
                blend(factor, 1.0 - ((pair as f32 - first) / span).clamp(0.0, 1.0))
            }
            RopeScaling::Long { ref short, ref long, context } => {
                (if longest > context { long } else { short })[pair]
            }
            RopeScaling::Proportional { share, factor } => {
                if pair < (share * channels as f64 / 2.0) as usize { factor } else { f32::INFINITY }
            }
        };
        self.unscaled(head_size).enumerate().map(divisor).collect()
    }

    fn unscaled(&self, head_size: usize) -> impl Iterator<Item = f32> {
        let channels = self.channels(head_size);
        (0..channels / 2)
            .map(move |pair| self.base.powf((2 * pair) as f32 / channels as f32).recip())
    }
}

/// Version 4 of `transformers` writes `rope_theta` and `rope_scaling`. Version 5 puts both under
/// `rope_parameters`, and prefers `rope_scaling` if a config has the two.
pub(crate) fn settings(config: Fields<'_>) -> Result<Option<Fields<'_>>> {
    let old = config.object("rope_scaling")?.filter(|fields| !fields.0.is_empty());
    Ok(old.or(config.object("rope_parameters")?))
}
