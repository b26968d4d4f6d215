//! Llama 2, Llama 3 and SmolLM.

use super::{Family, Features};
use crate::Result;
use crate::fields::Fields;

pub(super) const FAMILY: Family = Family {
    model_type: "llama",
    class: "LlamaForCausalLM",
    gguf: "llama",
    context: 2048,
    head_size: None,
    features,
};

fn features(config: Fields<'_>, _layers: usize) -> Result<Features> {
    let attention_bias = config.flag("attention_bias")?;
    Ok(Features {
        qkv_bias: attention_bias,
        output_bias: attention_bias,
        ffn_bias: config.flag("mlp_bias")?,
        ..Features::default()
    })
}
