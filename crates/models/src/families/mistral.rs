//! Mistral: a Llama that never has biases, and may have a sliding window on every layer.

use super::{Family, slide};
use crate::fields::Fields;
use crate::{Config, Result};

pub(super) const FAMILY: Family = Family {
    model_type: "mistral",
    class: "MistralForCausalLM",
    gguf: "llama",
    defaults: r#"{"max_position_embeddings": 131072, "sliding_window": 4096}"#,
    describe,
    outer: Some(super::ministral3::OUTER),
    ..Family::LLAMA_LIKE
};

fn describe(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    slide(fields, config, |_| true)
}
