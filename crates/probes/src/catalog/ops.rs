//! Probes of the ops and shapes that our programs use.

use anetrain_mil::Builder;

use super::patterns::{
    ACTIVATION, TABLE_TOLERANCE, causal_attention, causal_mask, constant_convolution,
    expect_product, int8_convolution, last_axis_slice, random_product, softmax, unary,
};
use super::{Probe, probe};
use crate::tensor::{Index, sum};
use crate::trial::Draft;

pub const RELIED_ON: &[Probe] = &[
    probe("R11", "a width of 16,384", |d| random_product(d, 2, 32, 16_384)),
    probe("R12", "a contraction over 16,384", |d| random_product(d, 2, 16_384, 32)),
    probe("R13", "a convolution of 16,384 channels", |d| constant_convolution(d, 2, 16_384)),
    probe("R15", "a convolution of 96 channels to 160", |d| constant_convolution(d, 160, 96)),
    probe("", "matmul with each operand transposed", transposed_products),
    probe("", "matmul batched over a leading axis of 3", |d| {
        let (x, y) = (d.noise([3, 2, 32, 64]), d.noise([3, 2, 64, 32]));
        expect_product(d, x, y);
    }),
    probe("R32", "a run-time [1,1,1,T] broadcast", |d| broadcast(d, [1, 1, 1, 32])),
    probe("R32", "a run-time [1,C,1,1] broadcast", |d| broadcast(d, [1, 64, 1, 1])),
    probe("R32", "a run-time [1,1,1,1] broadcast", |d| broadcast(d, [1, 1, 1, 1])),
    probe("R28", "a program with no product: maximum", |d| {
        let at_least_half = |mil: &mut Builder, x| {
            let half = mil.scalar(0.5);
            mil.maximum(x, half)
        };
        unary(d, [-1.0, 1.0], at_least_half, |x| x.max(0.5));
    }),
    probe("R32", "real_div", |d| {
        let ((a, top), (b, bottom)) = (d.noise(ACTIVATION), d.between(ACTIVATION, 1.0, 50.0));
        let y = d.mil.real_div(a, b);
        d.expect(y, |at| top.at(at) / bottom.at(at));
        d.tolerance = TABLE_TOLERANCE;
    }),
    probe("R24", "exp", |d| {
        unary(d, [-4.0, 4.0], Builder::exp, f32::exp);
        d.tolerance = TABLE_TOLERANCE;
    }),
    probe("", "abs, then reduce_max over axes 0, 1 and 2", |d| {
        let (x, xs) = d.noise([2, 3, 4, 32]);
        let size = d.mil.abs(x);
        let y = d.mil.reduce_max(size, &[0, 1, 2]);
        d.expect(y, |[.., w]| {
            xs.data.iter().skip(w).step_by(32).fold(0.0, |top, x| x.abs().max(top))
        });
    }),
    probe("R20", "reduce_sum over channels, and to a width of 1", |d| {
        let (x, xs) = d.between(ACTIVATION, 0.0, 1.0);
        let (by_token, by_channel) = (d.mil.reduce_sum(x, &[1]), d.mil.reduce_sum(x, &[3]));
        d.expect(by_token, |[.., t]| sum(64, |c| xs.at([0, c, 0, t])));
        d.expect(by_channel, |[_, c, ..]| sum(32, |t| xs.at([0, c, 0, t])));
    }),
    probe("", "softmax over the channel axis", |d| softmax(d, ACTIVATION, 1)),
    probe("R29", "softmax over 96 values", |d| softmax(d, [1, 2, 8, 96], 3)),
    probe("R19", "attention with its mask added explicitly", |d| {
        causal_attention(d, |d, [q, k, v]| {
            let (mask, _) = d.input([1, 1, 32, 32], causal_mask);
            let (scores, scale) = (d.mil.matmul(q, k, false, true), d.mil.scalar(32f32.powf(-0.5)));
            let scaled = d.mil.mul(scores, scale);
            let masked = d.mil.add(scaled, mask);
            let weights = d.mil.softmax(masked, 3);
            d.mil.matmul(weights, v, false, false)
        });
    }),
    probe("", "transpose [2,0,3,1], and back by [1,3,0,2]", |d| {
        let (x, xs) = d.noise([3, 32, 2, 64]);
        let by_token = d.mil.transpose(x, &[2, 0, 3, 1]);
        let doubled = d.mil.add(by_token, by_token);
        let back = d.mil.transpose(doubled, &[1, 3, 0, 2]);
        d.expect(by_token, |[row, head, t, c]| xs.at([head, c, row, t]));
        d.expect(back, |at| 2.0 * xs.at(at));
    }),
    probe("", "a row minus a column, then clip, as in the mask", |d| {
        let (keys, _) = d.input([2, 1, 1, 64], |[.., key]| key as f32);
        let (queries, _) = d.input([2, 1, 32, 1], |[row, _, query, _]| (row + query) as f32);
        let ahead = d.mil.sub(keys, queries);
        let bounds = [("alpha", 0.0), ("beta", 1.0)].map(|(key, x)| (key, d.mil.scalar(x).into()));
        let y = d.mil.op("clip", [("x", ahead.into())].into_iter().chain(bounds));
        d.expect(y, |[row, _, query, key]| f32::from(u8::from(key > row + query)));
    }),
    probe("", "a multiply that broadcasts both operands, as in RoPE", |d| {
        let ((x, xs), (y, ys)) = (d.noise([3, 1, 8, 32]), d.noise([1, 2, 8, 32]));
        let product = d.mil.mul(x, y);
        d.expect(product, |[head, half, c, t]| xs.at([head, 0, c, t]) * ys.at([0, half, c, t]));
    }),
    probe("R17", "slice and concat on the channel axis", |d| swapped_halves(d, 1)),
    probe("R21", "slice and concat on axis 2, as in RoPE", |d| swapped_halves(d, 2)),
    probe("R37", "a last-axis slice from 32, of small values", |d| {
        last_axis_slice(d, 32, [0.001, 0.01]);
    }),
    probe("R31", "a chain of 300 ops", |d| {
        let (start, starts) = d.input(ACTIVATION, |[_, c, _, t]| (c + t) as f32);
        let (step, steps) = d.input(ACTIVATION, |[_, c, ..]| (c % 3) as f32);
        let y = (0..300).fold(start, |total, _| d.mil.add(total, step));
        d.expect(y, |at| starts.at(at) + 300.0 * steps.at(at));
    }),
    probe("R33", "int8 weights with one scale", |d| int8_convolution(d, &[1.0 / 128.0])),
    probe("", "quantize and dequantize", |d| {
        // Each value lies a quarter of a step from the grid, and the outer ones are clamped.
        let (x, xs) = d.input(ACTIVATION, |[_, c, _, t]| (c * 5 + t) as f32 / 8.0 - 22.03125);
        let y = d.mil.through_int8(x, &[0.125]);
        d.expect(y, |at| (xs.at(at) * 8.0).round().clamp(-128.0, 127.0) / 8.0);
        d.tolerance = 0.0;
    }),
];

fn transposed_products(d: &mut Draft) {
    let ((x, xs), (y, ys)) = (d.noise([1, 1, 64, 32]), d.noise([1, 1, 64, 32]));
    let (over_rows, over_columns) =
        (d.mil.matmul(x, y, true, false), d.mil.matmul(x, y, false, true));
    d.expect(over_rows, |[.., i, j]| sum(64, |k| xs.at([0, 0, k, i]) * ys.at([0, 0, k, j])));
    d.expect(over_columns, |[.., i, j]| sum(32, |k| xs.at([0, 0, i, k]) * ys.at([0, 0, j, k])));
}

fn broadcast(d: &mut Draft, shape: Index) {
    let ((x, xs), (factor, factors)) = (d.noise(ACTIVATION), d.between(shape, 0.5, 2.0));
    let (product, total) = (d.mil.mul(x, factor), d.mil.add(x, factor));
    d.expect(product, |at| xs.at(at) * factors.at(at));
    d.expect(total, |at| xs.at(at) + factors.at(at));
}

fn swapped_halves(d: &mut Draft, axis: usize) {
    let (x, xs) = d.noise([1, 8, 8, 32]);
    let (mut middle, mut half) = ([0; 4], xs.shape);
    (middle[axis], half[axis]) = (4, 4);
    let halves = [middle, [0; 4]].map(|begin| d.mil.slice_by_size(x, &begin, &half));
    let y = d.mil.concat(&halves, axis);
    d.expect(y, |mut at| {
        at[axis] = (at[axis] + 4) % 8;
        xs.at(at)
    });
}
