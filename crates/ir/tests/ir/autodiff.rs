//! Each gradient rule against central differences.

use anetrain_ir::Type::{Activation, Matrix, Vector};
use anetrain_ir::interpret::run;
use anetrain_ir::{Derivative, Function, Heads, Op, Operand, Repeats, Type, differentiate};

use crate::{build, noise, rotation};

/// Two examples in one row.
const POSITIONS: [u32; 5] = [0, 1, 2, 0, 1];
const X: Type = Activation(4);
const SQUARE: Type = Matrix(4, 4);

fn inputs_of(layer: &Function) -> Vec<Vec<f64>> {
    let draw = |&input: &anetrain_ir::Value| {
        noise(layer.ty(input).elements(POSITIONS.len()), 1 + input.index())
    };
    layer.inputs().iter().map(draw).collect()
}

fn backward(derivative: &Derivative, inputs: &[Vec<f64>], dy: &[f64]) -> Vec<Vec<f64>> {
    let outputs = run(&derivative.forward, inputs.to_vec(), &POSITIONS);
    let fetch = |operand: &Operand| match *operand {
        Operand::Gradient(_) => dy.to_vec(),
        Operand::Input(index) => inputs[index].clone(),
        Operand::Saved(index) => outputs[index].clone(),
    };
    run(&derivative.backward, derivative.operands.iter().map(fetch).collect(), &POSITIONS)
}

/// The slope of `dy · layer(inputs)` along each element of one input.
fn differences(layer: &Function, inputs: &[Vec<f64>], input: usize, dy: &[f64]) -> Vec<f64> {
    const STEP: f64 = 1e-5;
    let nudged = |element: usize, by: f64| -> f64 {
        let mut inputs = inputs.to_vec();
        inputs[input][element] += by;
        run(layer, inputs, &POSITIONS)[0].iter().zip(dy).map(|(y, dy)| y * dy).sum()
    };
    (0..inputs[input].len()).map(|i| (nudged(i, STEP) - nudged(i, -STEP)) / (2.0 * STEP)).collect()
}

/// Checks every choice of frozen parameters, with and without recomputation.
fn assert_gradients(layer: &Function) {
    let (inputs, dy) = (inputs_of(layer), noise(X.elements(POSITIONS.len()), 0));
    let expected: Vec<_> = (0..inputs.len()).map(|i| differences(layer, &inputs, i, &dy)).collect();
    for choice in 0..1usize << inputs.len() {
        let trained: Vec<usize> = (1..inputs.len()).filter(|i| choice >> i & 1 == 1).collect();
        let flags: Vec<bool> = (0..inputs.len()).map(|i| i == 0 || trained.contains(&i)).collect();
        let derivative = differentiate(layer, &flags, Repeats::all_if(choice & 1 == 1));
        assert_eq!(derivative.gradient_of[1..], trained);
        for (input, actual) in [0].iter().chain(&trained).zip(backward(&derivative, &inputs, &dy)) {
            assert_eq!(actual.len(), expected[*input].len());
            // A central difference is off by about the square of its step.
            let close = actual.iter().zip(&expected[*input]).all(|(a, e)| (a - e).abs() < 1e-7);
            assert!(close, "the gradient of input {input} is wrong in\n{}", derivative.backward);
        }
    }
}

#[test]
fn elementwise_ops_match_differences() {
    assert_gradients(&build(&[X, SQUARE], |v| v[0] + v[0].linear(v[1])));
    assert_gradients(&build(&[X, SQUARE], |v| v[0] * v[0].linear(v[1])));
    assert_gradients(&build(&[X], |v| (v[0] * v[0] + (v[0] + v[0])).scale(-1.5)));
    assert_gradients(&build(&[X, Vector(4)], |v| v[0].add_bias(v[1])));
    assert_gradients(&build(&[X, SQUARE], |v| v[0].linear(v[1]).swiglu(v[0])));
    assert_gradients(&build(&[X], |v| v[0].swiglu(v[0])));
    assert_gradients(&build(&[X, SQUARE], |v| v[0].glu(v[0].linear(v[1]))));
}

#[test]
fn linears_match_differences() {
    assert_gradients(&build(&[X, Matrix(3, 4), Matrix(4, 3)], |v| v[0].linear(v[1]).linear(v[2])));
    assert_gradients(&build(&[X, SQUARE], |v| v[0].linear(v[1]).linear(v[1])));
}

#[test]
fn arithmetic_on_weights_matches_differences() {
    assert_gradients(&build(&[X, SQUARE, SQUARE], |v| v[0].linear(v[1] * v[2] + v[1].scale(2.0))));
    assert_gradients(&build(&[X, Vector(4), Vector(4)], |v| v[0].add_bias(v[1] * v[2] + v[1])));
}

#[test]
fn products_match_differences_under_every_transposition() {
    for (transpose_a, transpose_b) in [(false, false), (false, true), (true, false), (true, true)] {
        let shape = |wide: bool| if wide { Matrix(3, 4) } else { Matrix(4, 3) };
        let mut layer = Function::new("layer", &[X, shape(transpose_a), shape(!transpose_b)]);
        let inputs @ [x, a, b] = [0, 1, 2].map(|index| layer.inputs()[index]);
        let w = layer.push(Op::MatMul { a, b, transpose_a, transpose_b }).unwrap()[0];
        let y = layer.push(Op::linear(x, w)).unwrap();
        assert_gradients(&layer.extract("layer", &inputs, &y));
    }
}

#[test]
fn norms_match_differences() {
    assert_gradients(&build(&[X, Vector(4)], |v| v[0].rms_norm(v[1], 1e-5)));
    assert_gradients(&build(&[X, Vector(2)], |v| v[0].rms_norm(v[1], 0.3)));
}

#[test]
fn rope_matches_differences() {
    assert_gradients(&build(&[X], |v| v[0].rope(&rotation(&[1.0, 0.3]))));
    assert_gradients(&build(&[X], |v| v[0].rope(&rotation(&[0.7]))));
}

#[test]
fn attention_matches_differences() {
    let grouped = Heads::new(6, 2, 3);
    let types = [X, Matrix(18, 4), Matrix(6, 4), Matrix(6, 4), Matrix(4, 18)];
    assert_gradients(&build(&types, |v| {
        let [q, keys, values] = [1, 2, 3].map(|index| v[0].linear(v[index]));
        q.attention(keys, values, grouped).linear(v[4])
    }));
    let plain = Heads::new(2, 2, 2);
    assert_gradients(&build(&[X], |v| v[0].attention(v[0], v[0], plain)));
}

#[test]
fn quantization_passes_its_gradient_straight_through_and_none_to_its_scale() {
    let layer = build(&[X, Vector(1)], |v| v[0].fake_quant(v[1]));
    let (mut inputs, dy) = (inputs_of(&layer), noise(20, 0));
    // Fine enough that most values are clamped.
    inputs[1] = vec![1.0 / 512.0];
    assert_eq!(backward(&differentiate(&layer, &[true; 2], Repeats::CheapOps), &inputs, &dy), [dy]);
}

#[test]
fn only_costly_results_are_saved_and_none_under_recomputation() {
    let layer = build(&[X, Vector(4), SQUARE, SQUARE, SQUARE], |v| {
        let normed = v[0].rms_norm(v[1], 1e-5);
        v[0] + normed.linear(v[2]).swiglu(normed.linear(v[3])).linear(v[4])
    });
    assert_gradients(&layer);
    let saved = |recompute| {
        differentiate(&layer, &[true; 5], Repeats::all_if(recompute)).forward.outputs().len() - 1
    };
    assert_eq!([saved(false), saved(true)], [2, 0]);
}

#[test]
fn a_frozen_weight_costs_no_product_for_its_gradient() {
    let layer = build(&[X, SQUARE], |v| v[0].linear(v[1]));
    let flops = |trainable| {
        differentiate(&layer, &[true, trainable], Repeats::CheapOps).backward.flops(5, 5)
    };
    assert_eq!([flops(true), flops(false)], [2 * 160, 160]);
}
