//! Qwen2 and Qwen2.5: biases on the query, key and value projections, which no key announces.

use serde_json::Value;

use super::{Family, Features, sliding_window};
use crate::fields::{Fields, brief};
use crate::{Error, Result};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen2",
    class: "Qwen2ForCausalLM",
    gguf: "qwen2",
    context: 32_768,
    head_size: None,
    features,
};

fn features(config: Fields<'_>, layers: usize) -> Result<Features> {
    Ok(Features { qkv_bias: true, sliding_window: window(config, layers)?, ..Features::default() })
}

/// Qwen configs name a window even when no layer uses it.
pub(super) fn window(config: Fields<'_>, layers: usize) -> Result<Option<usize>> {
    let some_layer_slides = match config.get("layer_types").and_then(Value::as_array) {
        Some(types) => {
            let known = |kind: &&Value| *kind == "full_attention" || *kind == "sliding_attention";
            if let Some(other) = types.iter().find(|kind| !known(kind)) {
                return Err(Error::Unsupported(format!(
                    "`layer_types` holds {}; use a model with only \"full_attention\"",
                    brief(other)
                )));
            }
            types.iter().any(|kind| kind == "sliding_attention")
        }
        None => {
            config.get("max_window_layers").and_then(Value::as_u64).unwrap_or(28) < layers as u64
        }
    };
    let is_used = some_layer_slides && config.flag("use_sliding_window")?;
    if is_used { sliding_window(config) } else { Ok(None) }
}
