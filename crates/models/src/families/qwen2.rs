//! Qwen2 and Qwen2.5: biases on the query, key and value projections, which no key announces.

use serde_json::Value;

use super::{Family, slide, sliding_layers};
use crate::fields::Fields;
use crate::{Config, Result};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen2",
    class: "Qwen2ForCausalLM",
    gguf: "qwen2",
    fits_f16: true,
    defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096}"#,
    describe,
    ..Family::LLAMA_LIKE
};

fn describe(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    config.features.qkv_bias = true;
    window(fields, config)
}

/// Qwen configs name a window even when no layer uses it.
pub(super) fn window(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    let first = fields.get("max_window_layers").and_then(Value::as_u64).unwrap_or(28);
    let slides = sliding_layers(fields, config, |layer| layer as u64 >= first)?;
    let is_used = fields.flag("use_sliding_window")?;
    slide(fields, config, |layer| is_used && slides[layer])
}
