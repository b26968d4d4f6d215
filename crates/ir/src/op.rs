//! Every op of the IR. Ops know nothing about devices or memory layout.
//!
//! The ops in which tokens meet, and RoPE, also read each token's position in its example (see [`crate::Batch`]).

use crate::{DeltaHeads, Fused, Heads, Rotation, Value};

/// What a node computes. Below, `T` is the number of tokens.
///
/// All but `Fused` and `FusedGrad` are primitives, which every device implements. The ops from
/// `SumTokens` on are made only by autodiff, and have no gradient themselves.
#[derive(Clone, Debug, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
#[expect(missing_docs, reason = "each op's comment describes its fields")]
pub enum Op {
    /// Elementwise, on equal types.
    Add(Value, Value),
    /// Elementwise, on equal types.
    Mul(Value, Value),
    /// `x · factor`.
    Scale { x: Value, factor: f32 },
    /// Activations times a frozen vector of one element, which gets no gradient.
    ScaleBy { x: Value, factor: Value },
    /// `[T, n] + [n]`.
    AddBias { x: Value, bias: Value },
    /// `x · sigmoid(gate)`, on activations. Unlike a bare sigmoid, it keeps a device's padding zero.
    Glu { x: Value, gate: Value },
    /// `a · b`, each transposed first if its flag is set. The operands are activations and a
    /// matrix, two matrices, or two activations whose product sums over the tokens.
    #[strum(serialize = "matmul")]
    MatMul { a: Value, b: Value, transpose_a: bool, transpose_b: bool },
    /// `x / sqrt(mean(x²) + epsilon) · gain`, over each run of channels as long as `gain`.
    RmsNorm { x: Value, gain: Value, epsilon: f32 },
    /// Turns every head of `x` by its token's position; backwards if `inverse`.
    Rope { x: Value, rotation: Rotation, inverse: bool },
    /// Causal `softmax(q · kᵀ / sqrt(size)) · v` within each example.
    Attention { q: Value, k: Value, v: Value, heads: Heads },
    /// A causal convolution of each channel within each example. `weight` is `[channels, taps]`, and
    /// its last tap is on the token itself. If `reversed` it is the transpose, which looks ahead.
    Conv { x: Value, weight: Value, reversed: bool },
    /// The gated delta rule, on queries, keys, values and three numbers for each value head: a step,
    /// the logarithm of a rate, and a strength. No head of the queries or keys may have a root mean
    /// square over 1. With `q` divided by the key size and `k` by its root, each head's state starts
    /// an example at zero and follows
    ///
    /// `S ← exp(-rate · softplus(step)) · S`, then `S ← S + sigmoid(strength) · k · (v - Sᵀk)ᵀ`.
    ///
    /// The result is `Sᵀq`.
    DeltaRule { operands: [Value; 6], heads: DeltaHeads },
    /// Rounds activations or a matrix to the int8 grid, by [`crate::int8::fake_quantize`].
    /// `scale` is a vector of one element. The gradient passes straight through to `x`.
    FakeQuant { x: Value, scale: Value },
    /// An op that is defined by its decomposition into other ops.
    Fused { kind: Fused, operands: Vec<Value> },

    /// Sums `[T, n]` over its tokens.
    SumTokens(Value),
    /// The gradient of `RmsNorm` for `x`.
    RmsNormInputGrad { dy: Value, x: Value, gain: Value, epsilon: f32 },
    /// The gradient of `RmsNorm` for a gain of `size` elements.
    RmsNormGainGrad { dy: Value, x: Value, size: usize, epsilon: f32 },
    /// The gradients of `y = Attention` for `q`, `k` and `v`: three results.
    AttentionGrad { dy: Value, q: Value, k: Value, v: Value, y: Value, heads: Heads },
    /// The gradient of `Conv` for its weight.
    ConvWeightGrad { dy: Value, x: Value, taps: usize },
    /// The gradients of `DeltaRule`: a result for each of its operands.
    DeltaRuleGrad { dy: Value, operands: [Value; 6], heads: DeltaHeads },
    /// The gradients of a fused op: a result for each of its operands.
    FusedGrad { kind: Fused, dy: Value, operands: Vec<Value> },
}

impl Op {
    /// `a · b`, each transposed first if its flag is set.
    pub fn matmul(a: Value, b: Value, [transpose_a, transpose_b]: [bool; 2]) -> Self {
        Op::MatMul { a, b, transpose_a, transpose_b }
    }

    /// A linear layer `x · wᵀ`, taking `[T, in]` and `[out, in]` to `[T, out]`.
    pub fn linear(x: Value, w: Value) -> Self {
        Op::MatMul { a: x, b: w, transpose_a: false, transpose_b: true }
    }

    /// The operands of an op that [`Op::linear`] could have made.
    pub fn as_linear(&self) -> Option<(Value, Value)> {
        let Op::MatMul { a, b, transpose_a: false, transpose_b: true } = *self else { return None };
        Some((a, b))
    }

    /// The op's name in the text form.
    pub fn name(&self) -> String {
        match self {
            Op::Fused { kind, .. } => <&str>::from(kind).into(),
            Op::FusedGrad { kind, .. } => format!("{}_grad", <&str>::from(kind)),
            _ if self.as_linear().is_some() => "linear".into(),
            _ => <&str>::from(self).into(),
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
            Op::ScaleBy { x, factor } => vec![x, factor],
            Op::Conv { x, weight, .. } => vec![x, weight],
            Op::DeltaRule { operands, .. } => operands.iter_mut().collect(),
            Op::DeltaRuleGrad { dy, operands, .. } => [dy].into_iter().chain(operands).collect(),
            Op::Glu { x, gate } => vec![x, gate],
            Op::RmsNorm { x, gain, .. } => vec![x, gain],
            Op::Attention { q, k, v, .. } => vec![q, k, v],
            Op::FakeQuant { x, scale } => vec![x, scale],
            Op::Fused { operands, .. } => operands.iter_mut().collect(),
            Op::RmsNormGainGrad { dy, x, .. } | Op::ConvWeightGrad { dy, x, .. } => vec![dy, x],
            Op::RmsNormInputGrad { dy, x, gain, .. } => vec![dy, x, gain],
            Op::AttentionGrad { dy, q, k, v, y, .. } => vec![dy, q, k, v, y],
            Op::FusedGrad { dy, operands, .. } => [dy].into_iter().chain(operands).collect(),
        };
        for operand in operands {
            *operand = map(*operand);
        }
        op
    }
}
