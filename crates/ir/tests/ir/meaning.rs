//! The interpreter against values that follow from each op's definition.

use std::f64::consts::SQRT_2;

use anetrain_ir::Type::{Activation, Matrix, Vector};
use anetrain_ir::interpret::run;
use anetrain_ir::{Expr, Function, Fused, Heads};

use crate::{build, rotation};

fn assert_gives(layer: &Function, inputs: &[&[f64]], positions: &[u32], expected: &[f64]) {
    let actual =
        run(layer, inputs.iter().map(|input| input.to_vec()).collect(), positions).remove(0);
    let close = actual.iter().zip(expected).all(|(a, e)| (a - e).abs() < 1e-12);
    assert!(close && actual.len() == expected.len(), "{actual:?} for {expected:?}");
}

#[test]
fn a_linear_weight_has_a_row_for_each_output() {
    let layer = build(&[Activation(2), Matrix(2, 2)], |v| v[0].linear(v[1]));
    assert_gives(&layer, &[&[1.0, 10.0], &[1.0, 2.0, 3.0, 4.0]], &[0], &[21.0, 43.0]);
}

#[test]
fn a_norm_runs_over_each_stretch_as_long_as_its_gain() {
    let layer = build(&[Activation(4), Vector(2)], |v| v[0].rms_norm(v[1], 3.0));
    let expected = [0.5, -1.0, 0.25, 2.5];
    assert_gives(&layer, &[&[1.0, -1.0, 1.0, 5.0], &[1.0, 2.0]], &[0], &expected);
}

#[test]
fn rope_pairs_each_channel_with_the_one_half_a_head_on() {
    let layer = build(&[Activation(4)], |v| v[0].rope(&rotation(&[0.5, 0.25])));
    let expected = [1f64.cos(), -0.5f64.sin(), 1f64.sin(), 0.5f64.cos()];
    assert_gives(&layer, &[&[1.0, 0.0, 0.0, 1.0]], &[2], &expected);
}

#[test]
fn swiglu_gates_with_its_first_operand() {
    let layer = build(&[Activation(1); 2], |v| v[0].swiglu(v[1]));
    assert_gives(&layer, &[&[3f64.ln()], &[4.0]], &[0], &[3.0 * 3f64.ln()]);
}

#[test]
fn gelu_is_the_tanh_form() {
    let layer = build(&[Activation(5)], |v| Expr::fused(Fused::Gelu, [v[0]]));
    let x = [-9.0, -1.5, 0.0, 0.7, 4.0];
    for (actual, x) in run(&layer, vec![x.into()], &[0])[0].iter().zip(x) {
        let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x * x * x);
        // The formula's constants are f32 numbers.
        assert!((actual - x / 2.0 * (1.0 + inner.tanh())).abs() < 1e-7, "{actual} at {x}");
    }
}

#[test]
fn attention_is_causal_scaled_and_confined_to_an_example() {
    let heads = Heads::new(1, 1, 2);
    let layer = build(&[Activation(2); 3], |v| v[0].attention(v[1], v[2], heads));
    // The second token scores the keys 0 and ln 3, so it weighs them 1 to 3.
    let q = [9.0, 9.0, SQRT_2, 0.0, 9.0, 9.0];
    let k = [0.0, 0.0, 3f64.ln(), 0.0, 5.0, 5.0];
    let v = [4.0, 0.0, 0.0, 4.0, 7.0, 8.0];
    assert_gives(&layer, &[&q, &k, &v], &[0, 1, 0], &[4.0, 0.0, 1.0, 3.0, 7.0, 8.0]);
}

#[test]
fn neighbouring_query_heads_share_a_key_head() {
    let heads = Heads::new(6, 2, 1);
    let types = [Activation(6), Activation(2), Activation(2)];
    let layer = build(&types, |v| v[0].attention(v[1], v[2], heads));
    assert_gives(
        &layer,
        &[&[0.0; 6], &[0.0; 2], &[1.0, 2.0]],
        &[0],
        &[1.0, 1.0, 1.0, 2.0, 2.0, 2.0],
    );
}
