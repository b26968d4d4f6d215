//! Pieces of a transformer, in the forms that the published programs use.
//!
//! An activation is `[1, channels, 1, tokens]`, and a tensor of heads `[1, heads, tokens, size]`.

use anetrain_mil::{Builder, Value};

use crate::constant;

pub fn times(mil: &mut Builder, x: Value, factor: f32) -> Value {
    let factor = mil.scalar(factor);
    mil.mul(x, factor)
}

pub fn swap_last_axes(mil: &mut Builder, x: Value) -> Value {
    mil.transpose(x, &[0, 1, 3, 2])
}

/// Cuts a tensor along one axis into consecutive parts.
pub fn split<const N: usize>(
    mil: &mut Builder,
    x: Value,
    axis: usize,
    lengths: [usize; N],
) -> [Value; N] {
    let (mut begin, mut size) = ([0; 4], mil.shape(x).to_vec());
    lengths.map(|length| {
        size[axis] = length;
        let part = mil.slice_by_size(x, &begin, &size);
        begin[axis] += length;
        part
    })
}

/// The parts of one input that holds activations and weights side by side.
pub fn packed_input<const N: usize>(
    mil: &mut Builder,
    channels: usize,
    widths: [usize; N],
) -> [Value; N] {
    let packed = mil.input("packed", &[1, channels, 1, widths.iter().sum()]);
    split(mil, packed, 3, widths)
}

/// The activations that one input holds, one above the other.
pub fn stacked_input<const N: usize>(
    mil: &mut Builder,
    channels: [usize; N],
    tokens: usize,
) -> [Value; N] {
    let stacked = mil.input("stacked", &[1, channels.iter().sum(), 1, tokens]);
    split(mil, stacked, 1, channels)
}

/// Divides the channels into `heads` matrices.
pub fn matrices(mil: &mut Builder, x: Value, heads: usize) -> Value {
    let (channels, width) = (mil.shape(x)[1], mil.shape(x)[3]);
    mil.reshape(x, &[1, heads, channels / heads, width])
}

pub fn to_heads(mil: &mut Builder, x: Value, heads: usize) -> Value {
    let x = matrices(mil, x, heads);
    swap_last_axes(mil, x)
}

/// Joins the rows of all matrices as channels.
pub fn flatten(mil: &mut Builder, x: Value) -> Value {
    let shape = mil.shape(x).to_vec();
    mil.reshape(x, &[1, shape[1] * shape[2], 1, shape[3]])
}

pub fn from_heads(mil: &mut Builder, x: Value) -> Value {
    let x = swap_last_axes(mil, x);
    flatten(mil, x)
}

/// A linear layer as a convolution with constant weights.
pub fn constant_linear(mil: &mut Builder, x: Value, outputs: usize) -> Value {
    let weight = constant(mil, [outputs, mil.shape(x)[1], 1, 1]);
    mil.conv(x, weight)
}

/// Linear layers with run-time weights, which share one transpose of their input.
pub fn run_time_linears<const N: usize>(
    mil: &mut Builder,
    x: Value,
    weights: [Value; N],
) -> [Value; N] {
    let rows = to_heads(mil, x, 1);
    weights.map(|weight| {
        let weight = matrices(mil, weight, 1);
        let product = mil.matmul(rows, weight, false, false);
        from_heads(mil, product)
    })
}

pub fn rms_norm(mil: &mut Builder, x: Value) -> Value {
    let channels = mil.shape(x)[1];
    let [epsilon, inverse_root] = [1e-5, -0.5].map(|value| mil.scalar(value));
    let squares = mil.mul(x, x);
    let total = mil.reduce_sum(squares, &[1]);
    let mean = times(mil, total, 1.0 / channels as f32);
    let mean = mil.add(mean, epsilon);
    let factor = mil.pow(mean, inverse_root);
    let unit = mil.mul(x, factor);
    let gain = constant(mil, [1, channels, 1, 1]);
    mil.mul(unit, gain)
}

/// RoPE on neighbouring pairs of each head.
pub fn rope(mil: &mut Builder, x: Value) -> Value {
    let shape = mil.shape(x).to_vec();
    let pairs = mil.reshape(x, &[1, shape[1], shape[2] * shape[3] / 2, 2]);
    let [even, odd] = split(mil, pairs, 3, [1, 1]);
    let negated = times(mil, odd, -1.0);
    let turned = mil.concat(&[negated, even], 3);
    let turned = mil.reshape(turned, &shape);
    let [with_cosine, with_sine] = [x, turned].map(|term| {
        let table = constant(mil, [1, 1, shape[2], shape[3]]);
        mil.mul(term, table)
    });
    mil.add(with_cosine, with_sine)
}

/// The softmax of the scaled and masked scores.
pub fn attention_weights(mil: &mut Builder, q: Value, k: Value) -> Value {
    let (tokens, head_size) = (mil.shape(q)[2], mil.shape(q)[3]);
    let scores = mil.matmul(q, k, false, true);
    let scaled = times(mil, scores, (head_size as f32).powf(-0.5));
    let mask = constant(mil, [1, 1, tokens, tokens]);
    let masked = mil.add(scaled, mask);
    mil.softmax(masked, 3)
}

pub fn attention(mil: &mut Builder, [q, k, v]: [Value; 3]) -> Value {
    let weights = attention_weights(mil, q, k);
    let mixed = mil.matmul(weights, v, false, false);
    from_heads(mil, mixed)
}

pub fn swiglu(mil: &mut Builder, gate: Value, up: Value) -> Value {
    let sigmoid = mil.sigmoid(gate);
    let silu = mil.mul(gate, sigmoid);
    mil.mul(silu, up)
}
