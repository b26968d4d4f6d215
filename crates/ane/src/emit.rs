//! Turns a graph into a MIL syntax tree.

use anetrain_mil::{Builder, Module, Value, input_name, output_name};

use crate::graph::{Binary, Constant, Graph, Kind, Node};

/// The program for a graph whose inputs are all ports.
pub fn module(graph: &Graph) -> Module {
    let mut builder = Builder::new();
    let outputs =
        emit(graph, &mut builder, |builder, index, shape| builder.input(&input_name(index), shape));
    for (index, output) in outputs.into_iter().enumerate() {
        builder.output(&output_name(index), output);
    }
    builder.finish()
}

/// Adds the graph's nodes to `builder` and returns its outputs. `input` supplies each input.
pub fn emit(
    graph: &Graph,
    builder: &mut Builder,
    mut input: impl FnMut(&mut Builder, usize, &[usize]) -> Value,
) -> Vec<Value> {
    let mut values: Vec<Value> = Vec::new();
    for Node { kind, args, shape } in &graph.nodes {
        let args: Vec<Value> = args.iter().map(|arg| values[arg.0]).collect();
        values.push(match kind {
            Kind::Input(index) => input(builder, *index, shape),
            Kind::Constant(Constant::Scalar(value)) => builder.scalar(*value),
            Kind::Constant(Constant::Half(elements)) => builder.constant(shape, elements),
            Kind::Constant(Constant::Int8 { codes, scale }) => {
                builder.constexpr_affine_dequantize(shape, codes, &[*scale])
            }
            Kind::Binary(Binary::Add) => builder.add(args[0], args[1]),
            Kind::Binary(Binary::Sub) => builder.sub(args[0], args[1]),
            Kind::Binary(Binary::Mul) => builder.mul(args[0], args[1]),
            Kind::Binary(Binary::Pow) => builder.pow(args[0], args[1]),
            Kind::Binary(Binary::Maximum) => builder.maximum(args[0], args[1]),
            Kind::Abs => builder.abs(args[0]),
            Kind::Sigmoid => sigmoid(builder, args[0]),
            Kind::Softmax(axis) => builder.softmax(args[0], *axis),
            Kind::Sum(axes) => builder.reduce_sum(args[0], axes),
            Kind::Max(axes) => builder.reduce_max(args[0], axes),
            Kind::MatMul([left, right]) => builder.matmul(args[0], args[1], *left, *right),
            Kind::Conv => builder.conv(args[0], args[1]),
            Kind::Requantize(scale) => builder.through_int8(args[0], &[*scale]),
            Kind::Concat => builder.concat(&args, 1),
            Kind::Reshape => builder.reshape(args[0], shape),
            Kind::Transpose(order) => builder.transpose(args[0], order),
            Kind::Slice(begin) => builder.slice_by_size(args[0], begin, shape),
        });
    }
    graph.outputs.iter().map(|output| values[output.0]).collect()
}

/// `exp(min(x, 0)) / (exp(min(x, 0)) + exp(min(-x, 0)))`, in which no `exp` can overflow (R41).
fn sigmoid(builder: &mut Builder, x: Value) -> Value {
    let zero = builder.scalar(0.0);
    let below = builder.minimum(x, zero);
    let above = builder.sub(below, x);
    let (on, off) = (builder.exp(below), builder.exp(above));
    let total = builder.add(on, off);
    builder.real_div(on, total)
}
