//! Each pass changes a function's form and not its results.

use anetrain_ir::Type::{Activation, Matrix, Vector};
use anetrain_ir::interpret::run;
use anetrain_ir::{Function, Repeats, Value, differentiate, passes};

use crate::{build, noise};

const POSITIONS: [u32; 3] = [0, 1, 2];

/// A gated block whose first weight has an adapter.
fn layer() -> Function {
    let types = [Activation(4), Vector(4), Matrix(4, 4), Matrix(2, 4), Matrix(4, 2), Matrix(4, 4)];
    build(&types, |v| {
        let normed = v[0].rms_norm(v[1], 1e-5);
        let gate = normed.linear(v[2]) + normed.linear(v[3]).linear(v[4]).scale(0.5);
        v[0] + gate.swiglu(normed).linear(v[5].scale(2.0))
    })
}

fn backward() -> Function {
    differentiate(&layer(), &[true; 6], Repeats::CheapOps).backward
}

fn inputs_of(function: &Function) -> Vec<Vec<f64>> {
    let draw = |&input: &Value| noise(function.ty(input).elements(3), input.index());
    function.inputs().iter().map(draw).collect()
}

fn names(function: &Function) -> Vec<String> {
    function.nodes().iter().map(|node| node.op.name()).collect()
}

fn assert_same_results(function: &Function, actual: &[Vec<f64>]) {
    let (actual, expected) =
        (actual.concat(), run(function, inputs_of(function), &POSITIONS).concat());
    assert_eq!(actual.len(), expected.len());
    assert!(actual.iter().zip(expected).all(|(a, e)| (a - e).abs() < 1e-9), "{function}");
}

#[test]
fn fusing_leaves_no_scale_or_addition_and_decomposing_no_fused_op() {
    let fused = passes::fuse(&layer(), &|_| true);
    assert_eq!(names(&fused), ["rms_norm", "linear", "linear", "gemm", "swiglu", "gemm"]);
    assert_eq!(passes::fuse(&layer(), &|_| false), layer());
    for function in [layer(), backward()] {
        let fused = passes::fuse(&function, &|_| true);
        let decomposed = passes::decompose(&fused, &|_| false);
        assert!(decomposed.nodes().iter().all(|node| decomposed.decomposition(&node.op).is_none()));
        for rewritten in [fused, decomposed] {
            assert_same_results(&function, &run(&rewritten, inputs_of(&function), &POSITIONS));
        }
    }
}

#[test]
fn folding_takes_out_arithmetic_on_constants() {
    let layer = layer();
    let (folded, constants) = passes::fold(&layer, |input| input.index() > 0);
    assert_eq!(folded.nodes().len(), layer.nodes().len() - 1);
    let (is_input, mut inputs) = (|value: &Value| value.index() < 6, inputs_of(&layer));
    let computed: Vec<Value> = constants.iter().copied().filter(|it| !is_input(it)).collect();
    let maker = layer.extract("constants", layer.inputs(), &computed);
    inputs[5] = run(&maker, inputs.clone(), &POSITIONS).remove(0);
    assert_same_results(&layer, &run(&folded, inputs, &POSITIONS));
}

#[test]
fn the_two_parts_of_a_split_give_all_gradients() {
    let backward = backward();
    let [first, second] = passes::split(&backward, "weights");
    let mut results = run(&first, inputs_of(&backward), &POSITIONS);
    let inputs = [inputs_of(&backward), results.split_off(1)].concat();
    results.extend(run(&second, inputs, &POSITIONS));
    assert_same_results(&backward, &results);
    assert_eq!(first.flops(3, 3) + second.flops(3, 3), backward.flops(3, 3));
}
