//! What a family can change in a plain Llama model: for all layers, and for each one.

use anetrain_ir::{DeltaHeads, Heads};

use crate::Rope;

/// What all layers have beyond the plainest Llama's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Features {
    /// Biases on the query, key and value projections.
    pub qkv_bias: bool,
    /// A bias on attention's output projection.
    pub output_bias: bool,
    /// Biases in the feed-forward block.
    pub ffn_bias: bool,
    /// An RMS norm on each query head and key head, before RoPE.
    pub head_norms: bool,
    /// A norm with no gain on each value head.
    pub value_norm: bool,
    /// A norm on what each block adds to the residual stream.
    pub output_norms: bool,
    /// Each gain is one plus its stored weight.
    pub gains_from_one: bool,
    /// GELU in place of SiLU.
    pub gelu: bool,
    /// The query, key and value projections are one tensor.
    pub fused_qkv: bool,
    /// Each head of the query projection is followed by a sigmoid gate for that head's result.
    pub output_gate: bool,
    /// Multiplies the embedded tokens.
    pub embedding_scale: Option<f32>,
    /// Multiplies attention's scores, in place of one over the root of the head size.
    pub score_scale: Option<f32>,
    /// Multiplies what each block adds to the residual stream.
    pub residual_scale: Option<f32>,
    /// Divides the logits.
    pub logit_divisor: Option<f32>,
    /// Each logit becomes `cap · tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
    /// The width of an embedding that each layer has of its own.
    pub layer_embedding: Option<usize>,
    /// Each layer ends by multiplying the residual stream by a stored number.
    pub layer_scalars: bool,
}

/// One decoder layer.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerSpec {
    /// Its first half, in which tokens meet.
    pub mixer: Mixer,
    /// The channels inside its feed-forward block.
    pub hidden: usize,
}

/// How a layer's tokens meet.
#[derive(Clone, Debug, PartialEq)]
pub enum Mixer {
    /// Softmax attention.
    Attention(Attention),
    /// A causal convolution between two gates.
    ShortConv {
        /// The tokens that it spans.
        taps: usize,
        /// Whether it and its linears have biases.
        bias: bool,
    },
    /// A causal convolution, and then the gated delta rule.
    DeltaNet {
        /// The rule's heads.
        heads: DeltaHeads,
        /// The tokens that the convolution spans.
        taps: usize,
    },
}

/// One layer's attention.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// Its heads, and any sliding window.
    pub heads: Heads,
    /// `None` if it has no position embedding.
    pub rope: Option<Rope>,
    /// The earlier layer whose keys and values it reads, if it has none of its own.
    pub shares_with: Option<usize>,
}

impl LayerSpec {
    /// Its attention, if that is its mixer.
    pub fn attention(&self) -> Option<&Attention> {
        if let Mixer::Attention(attention) = &self.mixer { Some(attention) } else { None }
    }
}

/// The names of those modules that families name differently.
#[derive(Debug)]
pub(crate) struct Names {
    pub mixer_norm: &'static str,
    pub head_norms: [&'static str; 2],
    pub attention_output: &'static str,
    pub ffn_norm: &'static str,
    pub ffn: &'static str,
    /// The gate, up and down projections. If the first two have one name, they are one tensor.
    pub ffn_linears: [&'static str; 3],
    pub final_norm: &'static str,
}

impl Names {
    pub const LLAMA: Self = Self {
        mixer_norm: "input_layernorm",
        head_norms: ["q_norm", "k_norm"],
        attention_output: "o_proj",
        ffn_norm: "post_attention_layernorm",
        ffn: "mlp",
        ffn_linears: ["gate_proj", "up_proj", "down_proj"],
        final_norm: crate::FINAL_NORM,
    };
}
