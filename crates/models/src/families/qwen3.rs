//! Qwen3: a norm on each query and key head, and a head size of its own.

use super::{Family, Features, qwen2};
use crate::Result;
use crate::fields::Fields;

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3",
    class: "Qwen3ForCausalLM",
    gguf: "qwen3",
    context: 32_768,
    head_size: Some(128),
    features,
};

fn features(config: Fields<'_>, layers: usize) -> Result<Features> {
    let attention_bias = config.flag("attention_bias")?;
    Ok(Features {
        qkv_bias: attention_bias,
        output_bias: attention_bias,
        head_norms: true,
        sliding_window: qwen2::window(config, layers)?,
        ..Features::default()
    })
}
