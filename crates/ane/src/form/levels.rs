//! Cuts a graph into programs by a level for each node. Even levels are programs for the engine,
//! and odd ones are the host's.

use std::collections::BTreeSet;

use super::subgraph::Subgraph;
use crate::graph::{Graph, Id, Kind, Node};

/// A program ends at the next tile of attention once it has this many nodes (R31).
const MOST_NODES: usize = 1000;
/// If none comes within this many more, as in a scan over chunks, it ends anywhere.
const GRACE: usize = 200;

/// The fused form is one program, unless a long row has too many tiles or chunks for that.
pub fn fused(graph: &Graph) -> Vec<usize> {
    let (mut levels, mut start, mut current) = (Vec::new(), 0, 0);
    for (index, node) in graph.nodes.iter().enumerate() {
        // A tile begins with its mask, and at that point no scores are in use.
        if index - start >= MOST_NODES + if node.kind == Kind::Outside { 0 } else { GRACE } {
            (start, current) = (index, current + 2);
        }
        levels.push(current);
    }
    levels
}

pub fn subgraphs(graph: &Graph, levels: &[usize]) -> Vec<Subgraph> {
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

pub fn is_free(node: &Node) -> bool {
    use Kind::{Constant, Input, Reshape, Slice, Transpose};
    matches!(node.kind, Input(_) | Constant(_) | Reshape | Transpose(_) | Slice(_))
}
