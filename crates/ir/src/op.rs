//! Every op of the IR. Ops know nothing about devices or memory layout.
//!
//! Attention and RoPE also read each token's position in its example (see [`crate::Batch`]).

use std::sync::Arc;

use crate::Value;

/// How attention splits its operands. Query head `h` reads key/value head `h / group()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// The number of query heads.
    pub query: usize,
    /// The number of key/value heads, a divisor of `query`.
    pub key_value: usize,
    /// The channels in one head.
    pub size: usize,
}

impl Heads {
    /// The number of query heads that share one key/value head.
    pub fn group(self) -> usize {
        self.query / self.key_value
    }
}

/// Rotary position embedding, in Hugging Face's pairing: with `n` frequencies a head has `2n`
/// channels, and channels `i` and `i + n` turn together.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotation {
    /// Radians per position, for each pair.
    pub frequencies: Arc<[f32]>,
}

impl Rotation {
    /// The channels in one head.
    pub fn head_size(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// The sine and cosine of a pair's angle. The angle is rounded to f32, as in `transformers`.
    pub fn sin_cos(&self, position: u32, pair: usize) -> (f64, f64) {
        f64::from(position as f32 * self.frequencies[pair]).sin_cos()
    }
}

/// What a node computes. Below, `T` is the number of tokens.
///
/// The ops from `LinearInputGrad` on are made only by autodiff, and have no gradient themselves.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each op's comment describes its fields")]
pub enum Op {
    /// Elementwise, on equal types.
    Add(Value, Value),
    /// Elementwise, on equal types.
    Mul(Value, Value),
    /// `x · factor`.
    Scale { x: Value, factor: f32 },
    /// `[T, n] + [n]`.
    AddBias { x: Value, bias: Value },
    /// `x · wᵀ`, taking `[T, in]` and `[out, in]` to `[T, out]`.
    Linear { x: Value, w: Value },
    /// The product of two weight matrices, each transposed first if its flag is set.
    /// It merges a low-rank adapter into the weight that is then quantised.
    MatMul { a: Value, b: Value, transpose_a: bool, transpose_b: bool },
    /// `x / sqrt(mean(x²) + epsilon) · gain`, over each run of channels as long as `gain`.
    RmsNorm { x: Value, gain: Value, epsilon: f32 },
    /// Turns every head of `x` by its token's position; backwards if `inverse`.
    Rope { x: Value, rotation: Rotation, inverse: bool },
    /// Causal `softmax(q · kᵀ / sqrt(size)) · v` within each example.
    Attention { q: Value, k: Value, v: Value, heads: Heads },
    /// `silu(gate) · up`.
    SwiGlu { gate: Value, up: Value },
    /// Rounds activations or a matrix to the int8 grid, by [`crate::int8::fake_quantize`].
    /// `scale` is a vector of one element. The gradient passes straight through to `x`.
    FakeQuant { x: Value, scale: Value },

    /// `dy · w`, taking `[T, out]` and `[out, in]` to `[T, in]`.
    LinearInputGrad { dy: Value, w: Value },
    /// `dyᵀ · x`, taking `[T, out]` and `[T, in]` to `[out, in]`.
    LinearWeightGrad { dy: Value, x: Value },
    /// Sums `[T, n]` over its tokens.
    SumTokens(Value),
    /// The gradient of `RmsNorm` for `x`.
    RmsNormInputGrad { dy: Value, x: Value, gain: Value, epsilon: f32 },
    /// The gradient of `RmsNorm` for a gain of `size` elements.
    RmsNormGainGrad { dy: Value, x: Value, size: usize, epsilon: f32 },
    /// The gradients of `y = Attention` for `q`, `k` and `v`: three results.
    AttentionGrad { dy: Value, q: Value, k: Value, v: Value, y: Value, heads: Heads },
    /// The gradients of `SwiGlu` for `gate` and `up`: two results.
    SwiGluGrad { dy: Value, gate: Value, up: Value },
}

impl Op {
    /// The op's name in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Op::Add(..) => "add",
            Op::Mul(..) => "mul",
            Op::Scale { .. } => "scale",
            Op::AddBias { .. } => "add_bias",
            Op::Linear { .. } => "linear",
            Op::MatMul { .. } => "matmul",
            Op::RmsNorm { .. } => "rms_norm",
            Op::Rope { .. } => "rope",
            Op::Attention { .. } => "attention",
            Op::SwiGlu { .. } => "swiglu",
            Op::FakeQuant { .. } => "fake_quant",
            Op::LinearInputGrad { .. } => "linear_input_grad",
            Op::LinearWeightGrad { .. } => "linear_weight_grad",
            Op::SumTokens(..) => "sum_tokens",
            Op::RmsNormInputGrad { .. } => "rms_norm_input_grad",
            Op::RmsNormGainGrad { .. } => "rms_norm_gain_grad",
            Op::AttentionGrad { .. } => "attention_grad",
            Op::SwiGluGrad { .. } => "swiglu_grad",
        }
    }

    /// The values that the op reads, in the order of its fields.
    pub fn operands(&self) -> Vec<Value> {
        let mut operands = Vec::new();
        self.map_operands(|value| {
            operands.push(value);
            value
        });
        operands
    }

    /// The same op on other operands. `map` sees them in the order of the fields.
    pub fn map_operands(&self, mut map: impl FnMut(Value) -> Value) -> Op {
        let mut op = self.clone();
        let operands = match &mut op {
            Op::Scale { x, .. } | Op::Rope { x, .. } | Op::SumTokens(x) => vec![x],
            Op::Add(a, b) | Op::Mul(a, b) | Op::MatMul { a, b, .. } => vec![a, b],
            Op::AddBias { x, bias } => vec![x, bias],
            Op::Linear { x, w } => vec![x, w],
            Op::RmsNorm { x, gain, .. } => vec![x, gain],
            Op::Attention { q, k, v, .. } => vec![q, k, v],
            Op::SwiGlu { gate, up } => vec![gate, up],
            Op::FakeQuant { x, scale } => vec![x, scale],
            Op::LinearInputGrad { dy, w } => vec![dy, w],
            Op::LinearWeightGrad { dy, x } | Op::RmsNormGainGrad { dy, x, .. } => vec![dy, x],
            Op::RmsNormInputGrad { dy, x, gain, .. } => vec![dy, x, gain],
            Op::AttentionGrad { dy, q, k, v, y, .. } => vec![dy, q, k, v, y],
            Op::SwiGluGrad { dy, gate, up } => vec![dy, gate, up],
        };
        for operand in operands {
            *operand = map(*operand);
        }
        op
    }
}
