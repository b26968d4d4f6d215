//! A layer in f32 on the host, for attention whose scores fp16 cannot resolve.

mod attention;

use anetrain_ir::{Activation, Function, Node, Op, Value, interpret};
use anetrain_kernels::{Matrix, sum_of_squares};

use crate::lower::SavedKind;

pub use attention::attend;

/// Runs `function` on row-major inputs, with a row for each of the tokens at these `positions`.
pub fn run(function: &Function, inputs: Vec<Vec<f32>>, positions: &[u32]) -> Vec<Vec<f32>> {
    let mut values = inputs;
    for node in function.nodes() {
        let results = evaluate(function, node, &values, positions);
        values.extend(results);
    }
    function.outputs().iter().map(|output| values[output.index()].clone()).collect()
}

/// The value of a saved tensor that [`SavedKind::is_activation`], from the values that it follows from.
pub fn saved(kind: SavedKind, of: &[&[f32]]) -> Option<Vec<f32>> {
    match kind {
        SavedKind::Unit { size, epsilon } => {
            let unit = |run: &[f32]| {
                let length = (sum_of_squares(run) + size as f64 * f64::from(epsilon)).sqrt();
                run.iter().map(|&x| (f64::from(x) / length) as f32).collect::<Vec<_>>()
            };
            Some(of[0].chunks(size).flat_map(unit).collect())
        }
        SavedKind::Gated(activation) => {
            let [linear, cubic] =
                if activation == Activation::Gelu { Activation::GELU_TERMS } else { [1.0, 0.0] };
            let gated = |(at, &x): (usize, &f32)| {
                x / (1.0 + (-x * (linear + cubic * x * x)).exp())
                    * of.get(1).map_or(1.0, |up| up[at])
            };
            Some(of[0].iter().enumerate().map(gated).collect())
        }
        _ => None,
    }
}

/// Only products need to be fast. The interpreter takes the other ops.
fn evaluate(
    function: &Function,
    node: &Node,
    values: &[Vec<f32>],
    positions: &[u32],
) -> Vec<Vec<f32>> {
    let of = |value: Value| &values[value.index()][..];
    match node.op {
        Op::MatMul { a, b, transpose_a, transpose_b } => {
            let matrix = |value: Value, is_transposed: bool| {
                let (rows, columns) = function.ty(value).dims(positions.len());
                let stored = Matrix::new(of(value), rows, columns);
                if is_transposed { stored.transposed() } else { stored }
            };
            vec![attention::product(matrix(a, transpose_a), matrix(b, transpose_b))]
        }
        Op::Attention { q, k, v, heads } => {
            by_example([q, k, v].map(of), positions, |qkv| vec![attend(qkv, heads)])
        }
        Op::AttentionGrad { dy, q, k, v, heads, .. } => {
            let gradients =
                |[dy, q, k, v]: [&[f32]; 4]| attention::gradients(dy, [q, k, v], heads).into();
            by_example([dy, q, k, v].map(of), positions, gradients)
        }
        _ => {
            let operands = node.op.operands();
            let widen = |&value: &Value| of(value).iter().map(|&x| f64::from(x)).collect();
            let alone = function.extract(function.name(), &operands, &node.results);
            let results = interpret::run(&alone, operands.iter().map(widen).collect(), positions);
            results.into_iter().map(|all| all.into_iter().map(|x| x as f32).collect()).collect()
        }
    }
}

/// Gives `compute` the rows of each example in turn, and joins its results.
fn by_example<const N: usize>(
    operands: [&[f32]; N],
    positions: &[u32],
    compute: impl Fn([&[f32]; N]) -> Vec<Vec<f32>>,
) -> Vec<Vec<f32>> {
    let (mut joined, mut start) = (Vec::new(), 0);
    for example in positions.chunk_by(|_, &next| next > 0) {
        let end = start + example.len();
        let results = compute(operands.map(|all| {
            let width = all.len() / positions.len();
            &all[start * width..end * width]
        }));
        joined.resize(results.len(), Vec::new());
        joined.iter_mut().zip(results).for_each(|(all, rows)| all.extend(rows));
        start = end;
    }
    joined
}
