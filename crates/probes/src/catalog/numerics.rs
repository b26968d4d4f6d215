//! Probes of rounding and range: the safe side of each reported trap, then the trap itself.

use anetrain_mil::Builder;

use super::patterns::{
    ACTIVATION, TABLE_TOLERANCE, expect_product, last_axis_slice, unary, uniform_product,
};
use super::{Probe, probe};
use crate::tensor::{ProbeValues, round, sum};
use crate::trial::Draft;

pub const RELIED_ON: &[Probe] = &[
    // An fp16 accumulator would stop at 2,048.
    probe("R34", "a sum of 4,096 ones in matmul", |d| uniform_product(d, 4096, 1.0, 1.0)),
    probe("R35", "a product of 30,720", |d| uniform_product(d, 32, 32.0, 30.0)),
    probe("R35", "elementwise results up to 60,000", |d| {
        unary(d, [20_000.0, 30_000.0], |mil, x| mil.add(x, x), |x| 2.0 * x);
    }),
    probe("R36", "terms of 2^-12 in matmul", |d| uniform_product(d, 64, 1.0 / 64.0, 1.0 / 64.0)),
    probe("R36", "a subnormal factor in mul", |d| {
        let (x, xs) = d.between(ACTIVATION, 1000.0, 30_000.0);
        let (factor, factors) = d.input([1, 1, 1, 32], |[.., t]| 0.5f32.powi(15 + t as i32 % 10));
        let y = d.mil.mul(x, factor);
        d.expect(y, |at| xs.at(at) * factors.at(at));
    }),
    probe("R40", "SiLU from an exp that overflows", silu_from_exp),
    probe("R41", "an RMS norm of values whose squares overflow", rescaled_norm),
];

pub const TRAPS: &[Probe] = &[
    probe("R35", "a product of 40,960", |d| uniform_product(d, 32, 32.0, 40.0)),
    probe("R35", "a partial sum of 40,960 that cancels", |d| {
        let x = d.input([1, 1, 32, 64], |[.., k]| if k < 32 { 32.0 } else { -30.0 });
        let y = d.input([1, 1, 64, 32], |_| 40.0);
        expect_product(d, x, y);
    }),
    probe("R36", "a subnormal operand of matmul", |d| uniform_product(d, 32, 3e-5, 1024.0)),
    // A step is 2⁻¹⁶. The rule gives these sums 0, 0, 1, 2 and 2 steps for each term.
    probe("R52", "512 terms of 1e-6", |d| uniform_product(d, 512, 1e-3, 1e-3)),
    probe("R52", "terms of 1.53 steps, with exponents of -17 in all", |d| steps(d, 0.875, 1.75)),
    probe("R52", "terms of 1.25 steps", |d| steps(d, 1.25, 1.0)),
    probe("R52", "terms of 1.56 steps", |d| steps(d, 1.25, 1.25)),
    probe("R52", "terms of 2.5 steps, a tie", |d| steps(d, 1.25, 2.0)),
    probe("R52", "4,096 small terms, with constant weights", |d| small_terms(d, true)),
    probe("R52", "4,096 small terms, with run-time weights", |d| small_terms(d, false)),
    probe("R37", "a last-axis slice from 1, of large values", |d| last_axis_slice(d, 1, LARGE)),
    probe("R37", "a last-axis slice from 32, of large values", |d| last_axis_slice(d, 32, LARGE)),
    probe("R37", "a last-axis slice from 1, of small values", |d| {
        last_axis_slice(d, 1, [0.001, 0.01]);
    }),
    probe("R38", "ties that round to even", |d| {
        let ((a, _), (b, _)) = (d.input(ACTIVATION, |_| 2048.0), d.input(ACTIVATION, |_| 1.0));
        let y = d.mil.add(a, b);
        d.expect(y, |_| 2048.0);
        d.tolerance = 0.0;
    }),
    probe("R39", "an overflow times zero stays visible", |d| {
        let ((x, _), (zero, _)) = (d.input(ACTIVATION, |_| 300.0), d.input(ACTIVATION, |_| 0.0));
        let overflow = d.mil.mul(x, x);
        let y = d.mil.mul(overflow, zero);
        d.expect(y, |_| f32::NAN);
    }),
    probe("R40", "sigmoid between -8 and -2", |d| {
        unary(d, [-8.0, -2.0], Builder::sigmoid, sigmoid)
    }),
    probe("R43", "a small constant factor after a convolution", folded_factor),
    probe("R44", "a transpose into an unaligned product near 17,000", |d| {
        let (x, _) = d.input([1, 1, 5, 3], |_| 58.0);
        let turned = d.mil.transpose(x, &[0, 1, 3, 2]);
        let y = d.input([1, 1, 5, 7], |_| 59.0);
        expect_product(d, (turned, ProbeValues::from_fn([1, 1, 3, 5], |_| 58.0)), y);
    }),
];

const LARGE: [f32; 2] = [5000.0, 20_000.0];

/// 512 terms of `a · b` steps of 2⁻¹⁶.
fn steps(d: &mut Draft, a: f32, b: f32) {
    uniform_product(d, 512, a / 256.0, b / 256.0);
}

/// A random product whose operands have a variance of one over its depth, as in the reports.
fn small_terms(d: &mut Draft, is_constant: bool) {
    const DEPTH: usize = 4096;
    let size = (3.0 / DEPTH as f32).sqrt();
    let noise = ProbeValues::noise([1, 1, 32, DEPTH], 7);
    let weights = ProbeValues::from_fn(noise.shape, |at| round(size * noise.at(at)));
    let left = match is_constant {
        true => (d.mil.constant(&weights.shape, &weights.halves()), weights),
        false => d.given(weights),
    };
    let right = d.between([1, 1, DEPTH, 32], -size, size);
    expect_product(d, left, right);
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// `x / (1 + exp(-x))`. Below -11.09 the `exp` is infinite on purpose, and the quotient zero.
fn silu_from_exp(d: &mut Draft) {
    let silu = |mil: &mut Builder, x| {
        let [minus_one, one] = [-1.0, 1.0].map(|value| mil.scalar(value));
        let negated = mil.mul(x, minus_one);
        let power = mil.exp(negated);
        let denominator = mil.add(power, one);
        mil.real_div(x, denominator)
    };
    // Large results would hide the errors of small ones, so the bend has an output of its own.
    // So has the far tail, where even fp32 overflows and nothing but zero is right.
    for range in [[-1000.0, 1000.0], [-14.0, 2.0], [-1000.0, -100.0]] {
        unary(d, range, silu, |x| x * sigmoid(x));
    }
    d.tolerance = TABLE_TOLERANCE;
}

/// Divides each token by its largest magnitude before squaring.
fn rescaled_norm(d: &mut Draft) {
    let (x, xs) = d.between(ACTIVATION, -20_000.0, 20_000.0);
    let mil = &mut d.mil;
    let [share, inverse_root] = [1.0 / 64.0, -0.5].map(|value| mil.scalar(value));
    let size = mil.abs(x);
    let peak = mil.reduce_max(size, &[1]);
    let unit = mil.real_div(x, peak);
    let squares = mil.mul(unit, unit);
    let total = mil.reduce_sum(squares, &[1]);
    let mean = mil.mul(total, share);
    let factor = mil.pow(mean, inverse_root);
    let y = mil.mul(unit, factor);
    d.expect(y, |at| xs.at(at) / (sum(64, |c| xs.at([0, c, 0, at[3]]).powi(2)) / 64.0).sqrt());
    d.tolerance = TABLE_TOLERANCE;
}

/// Folded into the weights, the factor would take them under the smallest fp16 number.
fn folded_factor(d: &mut Draft) {
    let (small, factor) = (round(0.0002), round(0.0001));
    let weights = ProbeValues::from_fn([32, 64, 1, 1], |_| small);
    let (weight, scale) = (d.mil.constant(&weights.shape, &weights.halves()), d.mil.scalar(factor));
    let (x, _) = d.input(ACTIVATION, |_| 4096.0);
    let product = d.mil.conv(x, weight);
    let y = d.mil.mul(product, scale);
    d.expect(y, |_| 64.0 * 4096.0 * small * factor);
}
