//! Cuts a graph into small programs of the ops with the longest hardware record.

use super::levels::{fused, is_free};
use crate::graph::{Binary, Constant, Graph, Kind, Node};

/// A program ends at the first rescaling after this many products.
const PRODUCTS: usize = 4;

pub fn levels(graph: &Graph) -> Vec<usize> {
    let mut levels: Vec<usize> = Vec::new();
    let (mut current, mut products) = (0, 0);
    let long_row_levels = fused(graph);
    for (index, node) in graph.nodes.iter().enumerate() {
        if index > 0 && long_row_levels[index] > long_row_levels[index - 1] {
            (current, products) = (current + 2, 0);
        }
        let earliest = node.args.iter().map(|arg| levels[arg.0]).max().unwrap_or(0);
        // A program for a sum alone would only copy its operand once more.
        let is_sum_on_host = matches!(node.kind, Kind::Sum(_)) && earliest % 2 == 1;
        levels.push(if is_free(node) {
            earliest
        } else if needs_host(graph, node) || is_sum_on_host {
            earliest | 1
        } else {
            // The operand of a rescaling is known to be in range, so it can cross to the next program (R37).
            let ends_program = products >= PRODUCTS && is_rescaling(graph, node);
            let next = earliest.next_multiple_of(2).max(current + if ends_program { 2 } else { 0 });
            if next > current {
                (current, products) = (next, 0);
            }
            products += usize::from(matches!(node.kind, Kind::MatMul(_) | Kind::Conv));
            current
        });
    }
    levels
}

/// Whether the node multiplies by a row of the factors.
fn is_rescaling(graph: &Graph, node: &Node) -> bool {
    let is_row = |node: &Node| matches!((&node.kind, node.shape), (Kind::Slice(_), [1, 1, 1, _]));
    node.kind == Kind::Binary(Binary::Mul) && is_row(graph.node(node.args[1]))
}

/// Whether the op, or one that it is built from, has been seen to work on some chips only (R57).
fn needs_host(graph: &Graph, node: &Node) -> bool {
    match &node.kind {
        Kind::Abs | Kind::Max(_) | Kind::Requantize(_) | Kind::Outside => true,
        Kind::Exp | Kind::Clip(..) | Kind::OnePlusExp { .. } | Kind::ExpOfDifference => true,
        Kind::Binary(Binary::Maximum | Binary::Div) => true,
        Kind::Concat(axis) => *axis != 1,
        Kind::Binary(Binary::Pow) => {
            graph.node(node.args[1]).kind != Kind::Constant(Constant::Scalar(-0.5))
        }
        Kind::Sum(axes) => !matches!(axes[..], [1] | [3]),
        Kind::Binary(Binary::Add | Binary::Sub | Binary::Mul) | Kind::Softmax(_) => false,
        Kind::MatMul(_) | Kind::Conv => false,
        Kind::Input(_)
        | Kind::Constant(_)
        | Kind::Reshape
        | Kind::Transpose(_)
        | Kind::Slice(_) => false,
    }
}
