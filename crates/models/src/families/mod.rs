//! The families of models. Each file says how one differs from Llama, and none has backward code.

mod llama;
mod mistral;
mod qwen2;
mod qwen3;

use crate::fields::Fields;
use crate::{Error, Result};

const FAMILIES: [&Family; 4] = [&llama::FAMILY, &mistral::FAMILY, &qwen2::FAMILY, &qwen3::FAMILY];

/// One `model_type` of `transformers`.
#[derive(Debug)]
pub struct Family {
    /// Such as `llama`.
    model_type: &'static str,
    /// Its class in `transformers`.
    pub(crate) class: &'static str,
    /// Its architecture in llama.cpp.
    pub gguf: &'static str,
    /// The default of `max_position_embeddings`.
    pub(crate) context: usize,
    /// The default of `head_dim`, if that is not the width shared among the heads.
    pub(crate) head_size: Option<usize>,
    /// Reads the family's own options, for a model with this many layers.
    pub(crate) features: fn(Fields<'_>, usize) -> Result<Features>,
}

/// What a layer has beyond the plainest Llama's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features {
    /// Biases on the query, key and value projections.
    pub qkv_bias: bool,
    /// A bias on attention's output projection.
    pub output_bias: bool,
    /// Biases in the feed-forward block.
    pub ffn_bias: bool,
    /// An RMS norm on each query head and key head, before RoPE.
    pub head_norms: bool,
    /// How many tokens some layers look back. It has no effect on a sequence up to that long.
    pub sliding_window: Option<usize>,
}

impl Family {
    pub(crate) fn named(model_type: &str) -> Result<&'static Self> {
        FAMILIES.into_iter().find(|family| family.model_type == model_type).ok_or_else(|| {
            let known = FAMILIES.map(|family| family.model_type).join(", ");
            Error::Unsupported(format!(
                "`model_type` {model_type:?} is not supported; use a model of one of these: {known}"
            ))
        })
    }
}

/// An absent `sliding_window` means 4096, where `null` means none.
fn sliding_window(config: Fields<'_>) -> Result<Option<usize>> {
    if config.0.contains_key("sliding_window") {
        config.size("sliding_window", crate::config::MAX_CONTEXT)
    } else {
        Ok(Some(4096))
    }
}
