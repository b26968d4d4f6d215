//! What a function refuses, through the builder and node by node.

use anetrain_ir::Type::{Activation, Matrix, Vector};
use anetrain_ir::{Builder, Expr, Function, Heads, Op, Type};

use crate::{build, rotation};

const X: Type = Activation(6);

fn refusal(inputs: &[Type], body: impl for<'b> FnOnce(&[Expr<'b>]) -> Expr<'b>) -> String {
    let builder = Builder::new("layer");
    let inputs: Vec<_> = inputs.iter().map(|&ty| builder.input(ty)).collect();
    builder.finish(body(&inputs)).unwrap_err().to_string()
}

#[test]
fn each_op_refuses_operands_that_do_not_fit_and_names_itself() {
    let heads = |query, key_value, size| Heads::new(query, key_value, size);
    let refusals = [
        ("add", refusal(&[X, Activation(5)], |v| v[0] + v[1])),
        ("mul", refusal(&[X, Vector(6)], |v| v[0] * v[1])),
        ("scale", refusal(&[X], |v| v[0].scale(f32::NAN))),
        ("add_bias", refusal(&[X, Vector(3)], |v| v[0].add_bias(v[1]))),
        ("linear", refusal(&[X, Matrix(6, 5)], |v| v[0].linear(v[1]))),
        ("linear", refusal(&[X; 2], |v| v[0].linear(v[1]))),
        ("matmul", refusal(&[Matrix(2, 3); 2], |v| v[0].matmul(v[1]))),
        ("matmul", refusal(&[Matrix(6, 6), X], |v| v[0].matmul(v[1]))),
        ("glu", refusal(&[X, Activation(5)], |v| v[0].glu(v[1]))),
        ("rms_norm", refusal(&[X, Vector(4)], |v| v[0].rms_norm(v[1], 1e-5))),
        ("rms_norm", refusal(&[X, Vector(6)], |v| v[0].rms_norm(v[1], 0.0))),
        ("rope", refusal(&[X], |v| v[0].rope(&rotation(&[1.0, 0.1])))),
        ("rope", refusal(&[X], |v| v[0].rope(&rotation(&[])))),
        ("attention", refusal(&[X], |v| v[0].attention(v[0], v[0], heads(2, 1, 3)))),
        ("attention", refusal(&[X, Activation(4)], |v| v[0].attention(v[1], v[1], heads(3, 2, 2)))),
        ("attention", refusal(&[X, Activation(0)], |v| v[0].attention(v[1], v[1], heads(3, 0, 2)))),
        ("swiglu", refusal(&[Matrix(2, 2)], |v| v[0].swiglu(v[0]))),
        ("fake_quant", refusal(&[X, Vector(6)], |v| v[0].fake_quant(v[1]))),
        ("fake_quant", refusal(&[Vector(1)], |v| v[0].fake_quant(v[0]))),
    ];
    for (op, message) in refusals {
        assert!(message.contains(&format!("in layer, `{op} %0")), "{message}");
    }
}

#[test]
fn the_builder_reports_its_first_error_with_the_shapes() {
    let message = refusal(&[X, Matrix(6, 5)], |v| v[0].linear(v[1]).add_bias(v[1]));
    assert_eq!(
        message,
        "invalid model: in layer, `linear %0, %1` cannot take [tokens, 6] and [6, 5]"
    );
}

#[test]
fn a_tensor_of_another_builder_is_refused() {
    let (own, other) = (Builder::new("own"), Builder::new("other"));
    let (x, stranger) = (own.input(X), other.input(X));
    for output in [x + stranger, stranger] {
        let message = own.finish(output).unwrap_err().to_string();
        assert!(message.contains("own uses a tensor of other"), "{message}");
    }
}

#[test]
fn an_undefined_value_is_refused() {
    let stranger = Function::new("other", &[X, X]).inputs()[1];
    let error = Function::new("own", &[X]).push(Op::SumTokens(stranger)).unwrap_err();
    assert!(error.to_string().contains("reads %1, which is not defined"), "{error}");
}

#[test]
fn unused_nodes_are_dropped_and_unused_inputs_kept() {
    let layer = build(&[X, Vector(6)], |v| {
        v[0].add_bias(v[1]);
        v[0].scale(2.0)
    });
    assert_eq!((layer.inputs().len(), layer.nodes().len()), (2, 1));
}
