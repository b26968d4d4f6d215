//! The families of models. Each file says how one differs from Llama, and none has backward code.

mod gemma3;
mod gemma4;
mod granite;
mod granite4;
mod lfm2;
mod llama;
mod ministral;
mod ministral3;
mod mistral;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod smollm3;

use crate::config::MAX_CONTEXT;
use crate::fields::Fields;
use crate::spec::Names;
use crate::{Config, Error, Result};

const FAMILIES: [&Family; 14] = [
    &gemma3::FAMILY,
    &gemma4::FAMILY,
    &granite::FAMILY,
    &granite4::FAMILY,
    &lfm2::FAMILY,
    &llama::FAMILY,
    &ministral::FAMILY,
    &ministral3::FAMILY,
    &mistral::FAMILY,
    &phi3::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
    &qwen3_5::FAMILY,
    &smollm3::FAMILY,
];

/// One `model_type` of `transformers`.
#[derive(Debug)]
pub struct Family {
    /// Such as `llama`.
    pub model_type: &'static str,
    /// Its class in `transformers`.
    pub(crate) class: &'static str,
    /// Its architecture in llama.cpp.
    pub gguf: &'static str,
    /// Whether its published models are known to run in llama.cpp from f16 weights. That rounds each
    /// product's input to f16 too, which overflows in Gemma and Granite.
    pub fits_f16: bool,
    /// What `transformers` takes for keys that a config leaves out, as a JSON object.
    pub(crate) defaults: &'static str,
    /// Changes a config that has been read as a plain Llama's.
    pub(crate) describe: fn(Fields<'_>, &mut Config) -> Result<()>,
    /// The vision-language model that it is also published inside.
    pub(crate) outer: Option<Outer>,
    pub(crate) names: Names,
    /// The keys that it knows, among those that other families refuse.
    pub(crate) reads: &'static [&'static str],
    /// Whether sliding layers have a RoPE of their own.
    pub(crate) has_two_ropes: bool,
}

/// A model that holds a text model under `text_config`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outer {
    pub model_type: &'static str,
    /// Its own default of `tie_word_embeddings`.
    pub tied: bool,
}

impl Family {
    const LLAMA_LIKE: Self = Self {
        model_type: "",
        class: "",
        gguf: "",
        fits_f16: false,
        defaults: "{}",
        describe: llama::describe,
        outer: None,
        names: Names::LLAMA,
        reads: &[],
        has_two_ropes: false,
    };

    /// The family of this `model_type`, or the first that is published inside a model of that type.
    pub(crate) fn named(model_type: &str) -> Result<&'static Self> {
        let is_named = |family: &&Self| {
            family.model_type == model_type
                || family.outer.is_some_and(|it| it.model_type == model_type)
        };
        FAMILIES.into_iter().find(is_named).ok_or_else(|| {
            let known = FAMILIES.map(|family| family.model_type).join(", ");
            let experts = if model_type.contains("moe") { ", as it has experts" } else { "" };
            Error::Unsupported(format!(
                "`model_type` {model_type:?} is not supported{experts}; use a model of one of these: {known}"
            ))
        })
    }
}

fn attention_bias(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    let bias = fields.flag("attention_bias")?;
    (config.features.qkv_bias, config.features.output_bias) = (bias, bias);
    Ok(())
}

/// For each layer, whether `layer_types` gives it this type in place of full attention.
fn layers_of_type(
    other: &str,
    fields: Fields<'_>,
    config: &Config,
    if_unlisted: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let expected = format!("\"full_attention\" or {other:?}");
    let read = |kind: &serde_json::Value| {
        (kind == other || kind == "full_attention").then(|| kind == other)
    };
    let listed = fields.list("layer_types", config.layers, &expected, read)?;
    Ok(listed.unwrap_or_else(|| (0..config.layers).map(if_unlisted).collect()))
}

fn sliding_layers(
    fields: Fields<'_>,
    config: &Config,
    if_unlisted: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    layers_of_type("sliding_attention", fields, config, if_unlisted)
}

/// Gives the config's window, if it has one, to the layers that slide.
fn slide(fields: Fields<'_>, config: &mut Config, slides: impl Fn(usize) -> bool) -> Result<()> {
    for (_, attention) in config.attentions_mut().filter(|(layer, _)| slides(*layer)) {
        attention.heads.window = fields.size("sliding_window", MAX_CONTEXT)?;
    }
    Ok(())
}
