//! Gemma 3: four norms a layer, GELU, and sliding layers with a RoPE of their own.

use super::{Family, Outer, slide, sliding_layers};
use crate::config::MAX_LAYERS;
use crate::fields::{Fields, required};
use crate::spec::Names;
use crate::{Config, Features, Result, Rope};

pub(super) const NAMES: Names = Names { ffn_norm: "pre_feedforward_layernorm", ..Names::LLAMA };

pub(super) const FAMILY: Family = Family {
    model_type: "gemma3_text",
    class: "Gemma3ForCausalLM",
    gguf: "gemma3",
    fits_f16: false,
    defaults: r#"{
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": true,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
        "rope_theta": 1e6, "rope_local_base_freq": 1e4
    }"#,
    describe,
    outer: Some(Outer { model_type: "gemma3", tied: true }),
    names: NAMES,
    reads: &["final_logit_softcapping", "hidden_act"],
    has_two_ropes: true,
};

fn describe(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    fields.refuse_unless("use_bidirectional_attention", &false.into())?;
    let pattern = fields.required_size("sliding_window_pattern", MAX_LAYERS)?;
    let slides = sliding_layers(fields, config, |layer| !(layer + 1).is_multiple_of(pattern))?;
    describe_any_gemma(fields, config, &slides)?;
    let scalar = required("query_pre_attn_scalar", fields.positive("query_pre_attn_scalar")?)?;
    config.features.score_scale = Some(scalar.sqrt().recip());
    config.features.gains_from_one = true;
    Ok(())
}

/// What Gemma 4 has too.
pub(super) fn describe_any_gemma(
    fields: Fields<'_>,
    config: &mut Config,
    slides: &[bool],
) -> Result<()> {
    fields.refuse_unless("hidden_activation", &"gelu_pytorch_tanh".into())?;
    config.features = Features {
        head_norms: true,
        output_norms: true,
        gelu: true,
        embedding_scale: Some((config.width as f32).sqrt()),
        logit_cap: fields.positive("final_logit_softcapping")?,
        ..Features::default()
    };
    let [global, local] = Rope::by_layer_type(fields)?;
    for (layer, attention) in config.attentions_mut() {
        attention.rope = Some(if slides[layer] { &local } else { &global }.clone());
    }
    config.rope = global;
    super::attention_bias(fields, config)?;
    slide(fields, config, |layer| slides[layer])
}
