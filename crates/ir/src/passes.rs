//! The passes that rewrite one function. Each device chooses which to run.

use crate::{Function, Fused, Node, Op, Value};

/// Whether a device has a kernel for a fused op. Every device has one for each primitive.
pub type HasKernel<'a> = &'a dyn Fn(&Op) -> bool;

/// Replaces each fused op that the device has no kernel for with its decomposition.
pub fn decompose(function: &Function, has_kernel: HasKernel<'_>) -> Function {
    let mut result = Function::new(function.name(), &function.types_of(function.inputs()));
    let mut values = result.inputs().to_vec();
    for node in function.nodes() {
        let op = node.op.map_operands(|value| values[value.index()]);
        values.extend(match result.decomposition(&op).filter(|_| !has_kernel(&op)) {
            Some(parts) => result.inline(&decompose(&parts, has_kernel), &op.operands()),
            None => result.push(op).expect("the node was verified"),
        });
    }
    let outputs: Vec<Value> =
        function.outputs().iter().map(|value| values[value.index()]).collect();
    result.extract(function.name(), result.inputs(), &outputs)
}

/// Merges each scale and addition into the op beside it, where the device has a kernel for the
/// result. Each merge saves a pass over memory.
pub fn fuse(function: &Function, has_kernel: HasKernel<'_>) -> Function {
    let mut fused = function.clone();
    for rule in [merge_scale, merge_addition] {
        for index in 0..fused.nodes().len() {
            let changes = rule(&fused, index).unwrap_or_default();
            if changes.iter().all(|(_, op)| has_kernel(op)) {
                changes.into_iter().for_each(|(node, op)| fused.replace(node, op));
            }
        }
        // This drops the nodes that the changes left unread.
        fused = fused.extract(fused.name(), fused.inputs(), fused.outputs());
    }
    fused
}

/// New ops for some of a function's nodes, by index.
type Changes = Vec<(usize, Op)>;

/// Moves a scale into the product before it, or else into all the products after it.
fn merge_scale(function: &Function, index: usize) -> Option<Changes> {
    let node = &function.nodes()[index];
    let Op::Scale { x, factor } = node.op else { return None };
    if let Some(product) = sole_maker(function, x).and_then(|op| scaled_product(op, factor)) {
        return Some(vec![(index, product)]);
    }
    let scaled = node.results[0];
    let readers = function.nodes().iter().enumerate();
    let readers = readers.filter(|(_, reader)| reader.op.operands().contains(&scaled));
    let merge = |(index, reader): (usize, &Node)| {
        let unscaled = reader.op.map_operands(|value| if value == scaled { x } else { value });
        Some((index, scaled_product(&unscaled, factor)?))
    };
    let changes: Changes = readers.map(merge).collect::<Option<_>>()?;
    // Otherwise it is an output too, or both operands of one product.
    (changes.len() == function.use_count(scaled)).then_some(changes)
}

/// Lets the later maker of a sum's two terms add the other term as it writes its own.
fn merge_addition(function: &Function, index: usize) -> Option<Changes> {
    let Op::Add(a, b) = function.nodes()[index].op else { return None };
    let merge = |(term, addend): (Value, Value)| {
        let maker = sole_maker(function, term)?;
        let kind = match (maker, scaled_product(maker, 1.0)) {
            (_, Some(Op::Fused { kind, .. })) => kind,
            (&Op::RmsNormInputGrad { epsilon, .. }, _) => Fused::RmsNormInputGradPlus { epsilon },
            _ => return None,
        };
        Some(Op::Fused { kind, operands: [maker.operands(), vec![addend]].concat() })
    };
    let (earlier, later) = (a.min(b), a.max(b));
    Some(vec![(index, merge((later, earlier)).or_else(|| merge((earlier, later)))?)])
}

/// The op that makes a value which has only one use.
fn sole_maker(function: &Function, value: Value) -> Option<&Op> {
    function.maker(value).filter(|_| function.use_count(value) == 1)
}

/// `op` times `by`, if it is a product with no addend.
fn scaled_product(op: &Op, by: f32) -> Option<Op> {
    let (transpose_a, transpose_b, factor) = match *op {
        Op::MatMul { transpose_a, transpose_b, .. } => (transpose_a, transpose_b, by),
        Op::Fused { kind: Fused::Gemm { transpose_a, transpose_b, factor }, ref operands }
            if operands.len() == 2 =>
        {
            (transpose_a, transpose_b, factor * by)
        }
        _ => return None,
    };
    let kind = Fused::Gemm { transpose_a, transpose_b, factor };
    Some(Op::Fused { kind, operands: op.operands() })
}

/// Takes out all that a function computes from its constant inputs alone.
///
/// The result takes the other inputs, then the constant values that it reads. Those are returned
/// too, as values of `function`, for the device to work out once.
pub fn fold(function: &Function, is_constant: impl Fn(Value) -> bool) -> (Function, Vec<Value>) {
    let mut constant: Vec<bool> =
        function.inputs().iter().map(|&input| is_constant(input)).collect();
    let mut read = Vec::new();
    for node in function.nodes() {
        let operands = node.op.operands();
        let is_folded = operands.iter().all(|value| constant[value.index()]);
        constant.extend(node.results.iter().map(|_| is_folded));
        read.extend(operands.into_iter().filter(|value| !is_folded && constant[value.index()]));
    }
    read.sort();
    read.dedup();
    let varying = function.inputs().iter().filter(|input| !constant[input.index()]);
    let inputs: Vec<Value> = varying.chain(&read).copied().collect();
    (function.extract(function.name(), &inputs, function.outputs()), read)
}

/// Cuts a backward function in two, so that the next layer need not wait for weight gradients.
///
/// The first part gives the gradients of activations, then the values that the second needs. The
/// second takes the first's inputs and then those values, and gives the weight gradients.
pub fn split(backward: &Function, weight_grads_name: &str) -> [Function; 2] {
    let (activations, weights): (Vec<Value>, Vec<Value>) =
        backward.outputs().iter().partition(|&&output| backward.ty(output).is_activation());
    let first_nodes = backward.nodes_needed(&activations, |_| false);
    let is_in_first = |value: Value| {
        backward.ty(value).is_activation()
            && first_nodes.iter().any(|node| node.results.contains(&value))
    };
    let second_nodes = backward.nodes_needed(&weights, is_in_first);
    let read = second_nodes.into_iter().flat_map(|node| node.op.operands());
    let mut passed: Vec<Value> = read.filter(|&value| is_in_first(value)).collect();
    passed.sort();
    passed.dedup();
    [
        backward.extract(backward.name(), backward.inputs(), &[&activations[..], &passed].concat()),
        backward.extract(weight_grads_name, &[backward.inputs(), &passed].concat(), &weights),
    ]
}
