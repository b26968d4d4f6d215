//! SmolLM3: a Llama with no RoPE in every fourth layer.

use super::{Family, slide, sliding_layers};
use crate::config::MAX_LAYERS;
use crate::fields::Fields;
use crate::{Config, Result};

pub(super) const FAMILY: Family = Family {
    model_type: "smollm3",
    class: "SmolLM3ForCausalLM",
    gguf: "smollm3",
    defaults: r#"{
        "max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6,
        "tie_word_embeddings": true, "no_rope_layer_interval": 4
    }"#,
    describe,
    reads: &["no_rope_layers"],
    ..Family::LLAMA_LIKE
};

fn describe(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    super::llama::describe(fields, config)?;
    // In spite of its name, the list has a 1 for each layer that has RoPE.
    let listed = fields
        .list("no_rope_layers", config.layers, "0 or 1", |it| it.as_u64().filter(|&it| it < 2))?;
    let interval = fields.required_size("no_rope_layer_interval", MAX_LAYERS)?;
    let has_rope = |layer: usize| {
        listed.as_ref().map_or(!(layer + 1).is_multiple_of(interval), |it| it[layer] == 1)
    };
    config
        .attentions_mut()
        .for_each(|(layer, attention)| _ = attention.rope.take_if(|_| !has_rope(layer)));
    let is_used = fields.flag("use_sliding_window")?;
    let slides = sliding_layers(fields, config, |layer| is_used && !has_rope(layer))?;
    slide(fields, config, |layer| slides[layer])
}
