//! Mistral: a Llama that never has biases, and may have a sliding window.

use super::Family;

pub(super) const FAMILY: Family = Family {
    model_type: "mistral",
    class: "MistralForCausalLM",
    gguf: "llama",
    fits_f16: true,
    defaults: r#"{"max_position_embeddings": 131072, "sliding_window": 4096}"#,
    // `transformers` reads a Mistral that has `layer_types` as a Ministral.
    describe: super::ministral::FAMILY.describe,
    outer: Some(super::ministral3::OUTER),
    ..Family::LLAMA_LIKE
};
