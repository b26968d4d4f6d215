//! The models that `--model` knows by name. Each is a shape only, and starts from random weights.

use serde_json::{Value, json};

use crate::{Config, Result};

/// The name of every preset.
pub const PRESETS: [&str; 6] =
    ["tiny", "stories15m", "stories42m", "stories110m", "smollm2-135m", "qwen3-0.6b"];

/// The preset with this name.
pub fn preset(name: &str) -> Option<Config> {
    let json = match name {
        "tiny" => with(
            llama2c([128, 384, 4, 4, 2, 256, 512], true),
            json!({ "bos_token_id": null, "eos_token_id": null, "initializer_range": 0.04 }),
        ),
        "stories15m" => llama2c([288, 768, 6, 6, 6, 32_000, 256], true),
        "stories42m" => llama2c([512, 1376, 8, 8, 8, 32_000, 1024], true),
        "stories110m" => llama2c([768, 2048, 12, 12, 12, 32_000, 1024], true),
        "smollm2-135m" => with(
            llama2c([576, 1536, 30, 9, 3, 49_152, 8192], true),
            json!({ "rope_theta": 100_000.0, "bos_token_id": 0, "eos_token_id": 0 }),
        ),
        "qwen3-0.6b" => with(
            llama2c([1024, 3072, 28, 16, 8, 151_936, 40_960], true),
            json!({
                "model_type": "qwen3",
                "head_dim": 128,
                "rms_norm_eps": 1e-6,
                "rope_theta": 1_000_000.0,
                "bos_token_id": 151_643,
                "eos_token_id": 151_645,
            }),
        ),
        _ => return None,
    };
    Some(Config::from_json(json).expect("every preset is a valid config"))
}

impl Config {
    /// The model that llama2.c computes. `sizes` are in the order of its header: width, hidden
    /// size, layers, heads, key/value heads, vocabulary and context.
    pub fn llama2c(sizes: [i64; 7], head_size: Option<i64>, tied: bool) -> Result<Self> {
        Self::from_json(with(llama2c(sizes, tied), json!({ "head_dim": head_size })))
    }
}

fn llama2c(sizes: [i64; 7], tied: bool) -> Value {
    let [width, hidden, layers, heads, key_value_heads, vocabulary, context] = sizes;
    json!({
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_value_heads,
        "max_position_embeddings": context,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": tied,
        "bos_token_id": 1,
        "eos_token_id": 2,
    })
}

fn with(mut config: Value, changes: Value) -> Value {
    for (key, value) in changes.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    config
}
