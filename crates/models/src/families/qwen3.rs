//! Qwen3: a norm on each query and key head, and a head size of its own.

use super::Family;
use crate::fields::Fields;
use crate::{Config, Result};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3",
    class: "Qwen3ForCausalLM",
    gguf: "qwen3",
    fits_f16: true,
    defaults: r#"{"max_position_embeddings": 32768, "head_dim": 128, "sliding_window": 4096}"#,
    describe,
    ..Family::LLAMA_LIKE
};

fn describe(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    config.features.head_norms = true;
    super::attention_bias(fields, config)?;
    super::qwen2::window(fields, config)
}
