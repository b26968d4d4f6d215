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
            Kind::Binary(Binary::Div) => builder.real_div(args[0], args[1]),
            Kind::Binary(Binary::Pow) => builder.pow(args[0], args[1]),
            Kind::Binary(Binary::Maximum) => builder.maximum(args[0], args[1]),
            Kind::Abs => builder.abs(args[0]),
            Kind::Exp => builder.exp(args[0]),
            Kind::Clip(low, high) => clip(builder, args[0], [*low, *high]),
            Kind::OnePlusExp { negated } => one_plus_exp(builder, args[0], *negated),
            Kind::ExpOfDifference => {
                let difference = builder.sub(args[0], args[1]);
                builder.exp(difference)
            }
            Kind::Outside => outside(builder, [args[0], args[1], args[2]]),
            Kind::Softmax(axis) => builder.softmax(args[0], *axis),
            Kind::Sum(axes) => builder.reduce_sum(args[0], axes),
            Kind::Max(axes) => builder.reduce_max(args[0], axes),
            Kind::MatMul([left, right]) => builder.matmul(args[0], args[1], *left, *right),
            Kind::Conv => builder.conv(args[0], args[1]),
            Kind::Requantize(scale) => builder.through_int8(args[0], &[*scale]),
            Kind::Concat(axis) => builder.concat(&args, *axis),
            Kind::Reshape => builder.reshape(args[0], shape),
            Kind::Transpose(order) => builder.transpose(args[0], order),
            Kind::Slice(begin) => builder.slice_by_size(args[0], begin, shape),
        });
    }
    graph.outputs.iter().map(|output| values[output.0]).collect()
}

fn one_plus_exp(builder: &mut Builder, x: Value, negated: bool) -> Value {
    let (power, one) = (builder.exp(x), builder.scalar(if negated { -1.0 } else { 1.0 }));
    if negated { builder.sub(one, power) } else { builder.add(power, one) }
}

fn outside(builder: &mut Builder, [x, centre, radius]: [Value; 3]) -> Value {
    let offset = builder.sub(x, centre);
    let distance = builder.abs(offset);
    let excess = builder.sub(distance, radius);
    clip(builder, excess, [0.0, 1.0])
}

fn clip(builder: &mut Builder, x: Value, [low, high]: [f32; 2]) -> Value {
    let bounds = [("alpha", low), ("beta", high)].map(|(key, x)| (key, builder.scalar(x).into()));
    builder.op("clip", [("x", x.into())].into_iter().chain(bounds))
}
