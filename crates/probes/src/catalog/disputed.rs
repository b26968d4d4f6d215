//! Probes of forms that we avoid, because some reports have them work and others do not.

use anetrain_mil::{Builder, DType, Literal, Type, input_name};

use super::patterns::{
    ACTIVATION, TABLE_TOLERANCE, causal_attention, causal_mask, expect_convolution, expect_product,
    int8_convolution, random_product, unary,
};
use super::{Probe, probe};
use crate::tensor::{ProbeValues, sum};

pub const AVOIDED: &[Probe] = &[
    probe("R14", "contractions over 8 and 48", |d| {
        random_product(d, 32, 8, 32);
        random_product(d, 32, 48, 32);
    }),
    probe("R14", "a contraction over 1", |d| random_product(d, 32, 1, 32)),
    probe("R18", "rsqrt with its epsilon", |d| {
        let rsqrt = |mil: &mut Builder, x: anetrain_mil::Value| {
            mil.op("rsqrt", [("x", x.into()), ("epsilon", Literal::fp16(0.001).into())])
        };
        unary(d, [0.5, 8.0], rsqrt, |x| (x + 0.001).powf(-0.5));
        d.tolerance = TABLE_TOLERANCE;
    }),
    probe("R19", "fused attention with a constant mask", |d| {
        causal_attention(d, |d, [q, k, v]| {
            let mask = ProbeValues::from_fn([1, 1, 32, 32], causal_mask);
            let mask = d.mil.constant(&mask.shape, &mask.halves());
            let operands = [("query", q), ("key", k), ("value", v), ("attn_mask", mask)];
            d.mil.op("scaled_dot_product_attention", operands.map(|(key, it)| (key, it.into())))
        });
    }),
    probe("R20", "reduce_mean", |d| {
        let (x, xs) = d.between(ACTIVATION, 0.0, 1.0);
        let y = d.mil.reduce("reduce_mean", x, &[1]);
        d.expect(y, |[.., t]| sum(64, |c| xs.at([0, c, 0, t])) / 64.0);
    }),
    probe("R22", "a convolution of one row with run-time weights", |d| {
        let (weight, weights) = d.noise([32, 64, 1, 1]);
        expect_convolution(d, weight, &weights);
    }),
    probe("R23", "fp32 ports", |d| {
        let port = d.mil.typed_input(&input_name(0), Type::new(DType::Fp32, ACTIVATION));
        let xs = ProbeValues::noise(ACTIVATION, 0);
        let cast = |mil: &mut Builder, x: anetrain_mil::Value, to| {
            mil.op("cast", [("x", x.into()), ("dtype", Literal::string(to).into())])
        };
        let x = cast(&mut d.mil, port, "fp16");
        let doubled = d.mil.add(x, x);
        let y = cast(&mut d.mil, doubled, "fp32");
        d.expect(y, |at| 2.0 * xs.at(at));
        d.inputs = vec![xs];
    }),
    probe("R26", "one tensor as both operands of matmul", |d| {
        let x = d.noise([1, 1, 32, 32]);
        expect_product(d, x.clone(), x);
    }),
    probe("R33", "int8 weights with a scale for each channel", |d| {
        let scales: Vec<f32> = (1..=32).map(|channel| channel as f32 / 1024.0).collect();
        int8_convolution(d, &scales);
    }),
    probe("R11", "a width of 20,480", |d| random_product(d, 2, 32, 20_480)),
];
