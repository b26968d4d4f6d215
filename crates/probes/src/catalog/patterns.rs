//! Pieces of program that several probes share, each with the numbers that it should give.

use anetrain_mil::{Builder, Value};

use crate::tensor::{Index, ProbeValues, sum};
use crate::trial::Draft;

/// 64 channels of 32 tokens.
pub const ACTIVATION: Index = [1, 64, 1, 32];

/// Expects the product of two operands over their last two axes.
pub fn expect_product(d: &mut Draft, (x, xs): (Value, ProbeValues), (y, ys): (Value, ProbeValues)) {
    let product = d.mil.matmul(x, y, false, false);
    d.expect(product, |[n, c, h, w]| {
        sum(xs.shape[3], |k| xs.at([n, c, h, k]) * ys.at([n, c, k, w]))
    });
}

/// A random `[rows, depth]` matrix times a `[depth, columns]` one.
pub fn random_product(d: &mut Draft, rows: usize, depth: usize, columns: usize) {
    let (x, y) = (d.noise([1, 1, rows, depth]), d.noise([1, 1, depth, columns]));
    expect_product(d, x, y);
}

/// Expects a 1×1 convolution of random activations.
pub fn expect_convolution(d: &mut Draft, weight: Value, weights: &ProbeValues) {
    let inputs = weights.shape[1];
    let (x, xs) = d.noise([1, inputs, 1, 32]);
    let y = d.mil.conv(x, weight);
    d.expect(y, |[_, o, _, t]| sum(inputs, |i| weights.at([o, i, 0, 0]) * xs.at([0, i, 0, t])));
}

/// Expects a 1×1 convolution whose random weights are in the weight file.
pub fn constant_convolution(d: &mut Draft, outputs: usize, inputs: usize) {
    // Inputs are seeded by their index, so this differs from theirs and from one call to the next.
    let weights = ProbeValues::noise([outputs, inputs, 1, 1], 100 + d.inputs.len());
    let weight = d.mil.constant(&weights.shape, &weights.halves());
    expect_convolution(d, weight, &weights);
}

/// Int8 weights with one scale, or with one for each output channel.
pub fn int8_convolution(d: &mut Draft, scales: &[f32]) {
    let noise = ProbeValues::noise([32, 64, 1, 1], 99);
    let code = |at| (noise.at(at) * 127.0).round();
    let codes: Vec<i8> =
        ProbeValues::from_fn(noise.shape, code).data.iter().map(|&it| it as i8).collect();
    let weight = d.mil.constexpr_affine_dequantize(&noise.shape, &codes, scales);
    let weights = ProbeValues::from_fn(noise.shape, |at| code(at) * scales[at[0] % scales.len()]);
    expect_convolution(d, weight, &weights);
}

/// Expects an elementwise op of a tensor between `low` and `high`.
pub fn unary(
    d: &mut Draft,
    [low, high]: [f32; 2],
    op: impl FnOnce(&mut Builder, Value) -> Value,
    exact: impl Fn(f32) -> f32,
) {
    let (x, xs) = d.between(ACTIVATION, low, high);
    let y = op(&mut d.mil, x);
    d.expect(y, |at| exact(xs.at(at)));
}

/// Expects a softmax along one axis.
pub fn softmax(d: &mut Draft, shape: Index, axis: usize) {
    let (x, xs) = d.between(shape, -4.0, 4.0);
    let y = d.mil.softmax(x, axis);
    let along = |mut at: Index, place| {
        at[axis] = place;
        xs.at(at).exp()
    };
    d.expect(y, |at| xs.at(at).exp() / sum(shape[axis], |place| along(at, place)));
    d.tolerance = TABLE_TOLERANCE;
}

/// For ops that the engine may look up in a table or build from several steps.
pub const TABLE_TOLERANCE: f64 = 0.01;

const HEADS: Index = [1, 2, 32, 32];

/// 0 where a token may look, and the finite stand-in for minus infinity elsewhere (R39).
pub fn causal_mask([.., query, key]: Index) -> f32 {
    if key <= query { 0.0 } else { -65_504.0 }
}

/// Expects causal attention over [`HEADS`], however `attend` builds it from `q`, `k` and `v`.
pub fn causal_attention(d: &mut Draft, attend: impl FnOnce(&mut Draft, [Value; 3]) -> Value) {
    let [(q, qs), (k, ks), (v, vs)] = [(); 3].map(|()| d.noise(HEADS));
    let y = attend(d, [q, k, v]);
    let weights = ProbeValues::from_fn(HEADS, |[_, h, query, key]| {
        (sum(32, |i| qs.at([0, h, query, i]) * ks.at([0, h, key, i])) / 32f32.sqrt()).exp()
    });
    d.expect(y, |[_, h, query, i]| {
        let weight = |key| weights.at([0, h, query, key]);
        sum(query + 1, |key| weight(key) * vs.at([0, h, key, i])) / sum(query + 1, weight)
    });
    d.tolerance = TABLE_TOLERANCE;
}

/// Expects the 32 elements from `start` of the last axis, of numbers between `low` and `high`.
pub fn last_axis_slice(d: &mut Draft, start: usize, [low, high]: [f32; 2]) {
    let (x, xs) = d.between([1, 32, 1, 96], low, high);
    let y = d.mil.slice_by_size(x, &[0, 0, 0, start], &[1, 32, 1, 32]);
    d.expect(y, |[n, c, h, w]| xs.at([n, c, h, w + start]));
}

/// A product of `depth` equal terms `a · b`.
pub fn uniform_product(d: &mut Draft, depth: usize, a: f32, b: f32) {
    let (x, y) = (d.input([1, 1, 32, depth], |_| a), d.input([1, 1, depth, 32], |_| b));
    expect_product(d, x, y);
}
