//! LFM2 and LFM2.5: gated convolutions in place of most attention.

use serde_json::Value;

use super::{Family, layers_of_type};
use crate::config::{MAX_HIDDEN, MAX_TAPS};
use crate::fields::{Fields, required};
use crate::spec::Names;
use crate::{Config, Error, Mixer, Result};

const NAMES: Names = Names {
    mixer_norm: "operator_norm",
    head_norms: ["q_layernorm", "k_layernorm"],
    attention_output: "out_proj",
    ffn_norm: "ffn_norm",
    ffn: "feed_forward",
    ffn_linears: ["w1", "w3", "w2"],
    final_norm: "model.embedding_norm.weight",
};

pub(super) const FAMILY: Family = Family {
    model_type: "lfm2",
    class: "Lfm2ForCausalLM",
    gguf: "lfm2",
    defaults: r#"{
        "intermediate_size": 12288, "num_key_value_heads": 8, "max_position_embeddings": 128000,
        "rope_theta": 1e6, "tie_word_embeddings": true, "norm_eps": 1e-5, "conv_L_cache": 3,
        "block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": true
    }"#,
    describe,
    names: NAMES,
    ..Family::LLAMA_LIKE
};

fn describe(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    config.features.head_norms = true;
    config.epsilon = required("norm_eps", fields.positive("norm_eps")?)?;
    config.hidden = hidden(fields, config.hidden)?;
    if fields.get("tie_embedding").is_some() {
        config.tied = fields.flag("tie_embedding")?;
    }
    let attending = fields.get("full_attn_idxs").and_then(Value::as_array);
    let is_unlisted = |layer: usize| attending.is_some_and(|all| !all.contains(&layer.into()));
    let convolves = layers_of_type("conv", fields, config, is_unlisted)?;
    let (taps, bias) = (fields.required_size("conv_L_cache", MAX_TAPS)?, fields.flag("conv_bias")?);
    for (spec, convolves) in config.specs.iter_mut().zip(convolves) {
        spec.hidden = config.hidden;
        if convolves {
            spec.mixer = Mixer::ShortConv { taps, bias };
        }
    }
    Ok(())
}

/// The config may give the size of a block with no gate, of which this one has about two thirds.
fn hidden(fields: Fields<'_>, stated: usize) -> Result<usize> {
    let mut hidden = fields.size("block_ff_dim", MAX_HIDDEN)?.unwrap_or(stated);
    if fields.flag("block_auto_adjust_ff_dim")? {
        hidden = 2 * hidden / 3;
        if let Some(multiplier) = fields.get("block_ffn_dim_multiplier").and_then(Value::as_f64) {
            let multiplied = ((multiplier * hidden as f64) as usize).min(2 * MAX_HIDDEN);
            hidden =
                multiplied.next_multiple_of(fields.required_size("block_multiple_of", MAX_HIDDEN)?);
        }
    }
    let rule = || {
        format!(
            "the `block_` keys give {hidden} hidden channels; it must be from 1 to {MAX_HIDDEN}"
        )
    };
    (1..=MAX_HIDDEN).contains(&hidden).then_some(hidden).ok_or_else(|| Error::Invalid(rule()))
}
