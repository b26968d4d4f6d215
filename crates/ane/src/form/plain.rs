//! Cuts a graph into small programs of the ops with the longest hardware record.
//!
//! Each node gets a level. Even levels are programs for the engine, and odd ones are the host's.

use std::collections::BTreeSet;

use super::subgraph::Subgraph;
use crate::graph::{Binary, Constant, Graph, Id, Kind, Node};

/// A program ends at the first rescaling after this many products.
const PRODUCTS: usize = 4;

pub fn subgraphs(graph: &Graph) -> Vec<Subgraph> {
    let levels = levels(graph);
    // A view or a constant is repeated in each subgraph that reads it, and never passed between them.
    let is_passed = |id: Id| !is_free(graph.node(id)) || graph.outputs.contains(&id);
    let mut wanted: BTreeSet<Id> = graph.outputs.iter().copied().collect();
    let mut subgraphs = Vec::new();
    for level in (0..=levels.iter().copied().max().unwrap_or(0)).rev() {
        let outputs: Vec<Id> =
            wanted.iter().copied().filter(|&id| levels[id.0] == level && is_passed(id)).collect();
        if !outputs.is_empty() {
            let is_earlier = |id: Id| levels[id.0] < level && is_passed(id);
            let subgraph = Subgraph::cut(graph, &outputs, is_earlier, &mut wanted);
            subgraphs.push(Subgraph { on_host: level % 2 == 1, ..subgraph });
        }
    }
    subgraphs.reverse();
    subgraphs
}

fn levels(graph: &Graph) -> Vec<usize> {
    let mut levels: Vec<usize> = Vec::new();
    let (mut current, mut products) = (0, 0);
    for node in &graph.nodes {
        let earliest = node.args.iter().map(|arg| levels[arg.0]).max().unwrap_or(0);
        levels.push(if is_free(node) {
            earliest
        } else if needs_host(graph, node) {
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

/// The only slices in a lowered graph are rows of the factors.
fn is_rescaling(graph: &Graph, node: &Node) -> bool {
    matches!(node.args[..], [_, factor] if matches!(graph.node(factor).kind, Kind::Slice(_)))
}

fn is_free(node: &Node) -> bool {
    use Kind::{Constant, Input, Reshape, Slice, Transpose};
    matches!(node.kind, Input(_) | Constant(_) | Reshape | Transpose(_) | Slice(_))
}

/// Whether the op, or one that it is built from, has been seen to work on some chips only (R57).
fn needs_host(graph: &Graph, node: &Node) -> bool {
    match &node.kind {
        Kind::Abs | Kind::Sigmoid | Kind::Max(_) | Kind::Requantize(_) => true,
        Kind::Binary(Binary::Maximum) => true,
        Kind::Binary(Binary::Pow) => {
            graph.node(node.args[1]).kind != Kind::Constant(Constant::Scalar(-0.5))
        }
        Kind::Sum(axes) => !matches!(axes[..], [1] | [3]),
        Kind::Binary(Binary::Add | Binary::Sub | Binary::Mul) | Kind::Softmax(_) => false,
        Kind::MatMul(_) | Kind::Conv | Kind::Concat => false,
        Kind::Input(_)
        | Kind::Constant(_)
        | Kind::Reshape
        | Kind::Transpose(_)
        | Kind::Slice(_) => false,
    }
}
