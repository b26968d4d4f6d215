//! Gemma 4 E2B and E4B: wider global heads, late layers that read the keys and values of earlier
//! ones, and an embedding for each layer.

use super::{Family, Outer, gemma3, sliding_layers};
use crate::config::{MAX_HEAD_SIZE, MAX_WIDTH};
use crate::fields::Fields;
use crate::{Config, Error, Result};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma4_text",
    class: "Gemma4ForCausalLM",
    gguf: "gemma4",
    fits_f16: false,
    defaults: r#"{
        "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 131072,
        "tie_word_embeddings": true, "sliding_window": 512, "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {
                "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6
            }
        }
    }"#,
    describe,
    outer: Some(Outer { model_type: "gemma4", tied: true }),
    names: gemma3::NAMES,
    reads: &["final_logit_softcapping", "hidden_act"],
    has_two_ropes: true,
};

fn describe(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    ["enable_moe_block", "attention_k_eq_v"]
        .iter()
        .try_for_each(|key| fields.refuse_unless(key, &false.into()))?;
    fields.refuse_unless("use_bidirectional_attention", &"vision".into())?;
    let mut slides = sliding_layers(fields, config, |layer| !(layer + 1).is_multiple_of(6))?;
    slides[config.layers - 1] = false;
    gemma3::describe_any_gemma(fields, config, &slides)?;
    let features = &mut config.features;
    (features.value_norm, features.layer_scalars, features.score_scale) = (true, true, Some(1.0));
    features.layer_embedding =
        Some(fields.count("hidden_size_per_layer_input", MAX_WIDTH)?).filter(|&size| size > 0);
    if features.layer_embedding.is_some() {
        fields.refuse_unless("vocab_size_per_layer_input", &config.vocabulary.into())?;
    }

    let first_sharing = config.layers - fields.count("num_kv_shared_layers", config.layers)?;
    for (layer, attention) in config.attentions_mut() {
        attention.heads.size =
            head_size(fields, layer, slides[layer])?.unwrap_or(attention.heads.size);
        if layer >= first_sharing {
            let source = slides[..first_sharing].iter().rposition(|&other| other == slides[layer]);
            let rule = "`num_kv_shared_layers` leaves a kind of layer with no keys to read";
            attention.shares_with = Some(source.ok_or_else(|| Error::Invalid(rule.into()))?);
        }
    }
    if fields.flag("use_double_wide_mlp")? {
        config.specs[first_sharing..].iter_mut().for_each(|spec| spec.hidden *= 2);
    }
    Ok(())
}

/// Newer configs list the layers that have a head size of their own.
fn head_size(fields: Fields<'_>, layer: usize, slides: bool) -> Result<Option<usize>> {
    let Some(by_layer) = fields.object("per_layer_config")? else {
        return if slides { Ok(None) } else { fields.size("global_head_dim", MAX_HEAD_SIZE) };
    };
    let Some(key) = by_layer.0.keys().find(|key| key.parse() == Ok(layer)) else { return Ok(None) };
    let Some(own) = by_layer.object(key)? else { return Ok(None) };
    match own.0.keys().find(|key| *key != "head_dim") {
        Some(other) => Err(Error::Unsupported(format!(
            "`per_layer_config` sets {other:?}, and anetrain reads only `head_dim` there"
        ))),
        None => own.size("head_dim", MAX_HEAD_SIZE),
    }
}
