//! Llama 2, Llama 3 and SmolLM.

use super::Family;
use crate::fields::Fields;
use crate::{Config, Result};

pub(super) const FAMILY: Family = Family {
    model_type: "llama",
    class: "LlamaForCausalLM",
    gguf: "llama",
    fits_f16: true,
    defaults: r#"{"max_position_embeddings": 2048}"#,
    describe,
    ..Family::LLAMA_LIKE
};

pub(super) fn describe(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    config.features.ffn_bias = fields.flag("mlp_bias")?;
    super::attention_bias(fields, config)
}
