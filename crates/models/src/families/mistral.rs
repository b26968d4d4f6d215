//! Mistral: a Llama that never has biases, and may have a sliding window on every layer.

use super::{Family, Features, sliding_window};
use crate::Result;
use crate::fields::Fields;

pub(super) const FAMILY: Family = Family {
    model_type: "mistral",
    class: "MistralForCausalLM",
    gguf: "llama",
    context: 131_072,
    head_size: None,
    features,
};

fn features(config: Fields<'_>, _layers: usize) -> Result<Features> {
    Ok(Features { sliding_window: sliding_window(config)?, ..Features::default() })
}
