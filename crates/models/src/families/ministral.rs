//! Ministral 8B: a Mistral in which only some layers may slide.

use super::{Family, slide, sliding_layers};
use crate::fields::Fields;
use crate::{Config, Result};

pub(super) const FAMILY: Family = Family {
    model_type: "ministral",
    class: "MinistralForCausalLM",
    gguf: "llama",
    defaults: r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}"#,
    describe,
    ..Family::LLAMA_LIKE
};

fn describe(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    let slides = sliding_layers(fields, config, |_| true)?;
    slide(fields, config, |layer| slides[layer])
}
