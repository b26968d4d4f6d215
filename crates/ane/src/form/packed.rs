//! Packs all inputs of a program side by side in one, and slices them apart inside.

use super::Subgraph;
use crate::buffer::rows_of;
use crate::graph::{Graph, Kind, MOST_ROWS, Shape, padded};

/// Where each input lies in the one that holds them all.
#[derive(Clone, Debug)]
pub struct Packing {
    pub shape: Shape,
    /// Row and column. Columns are multiples of 32, where a slice is safest (R37).
    pub corners: Vec<[usize; 2]>,
}

pub fn pack(subgraph: Subgraph) -> Subgraph {
    if subgraph.on_host {
        return subgraph;
    }
    let (mut shape, mut corners, mut next) = ([1, 0, 1, 0], Vec::new(), [0, 0]);
    for input in subgraph.graph.input_shapes() {
        if next[1] + padded(input[3]) > MOST_ROWS {
            // The width is used up, so start again below all that is packed so far.
            next = [shape[1], 0];
        }
        corners.push(next);
        next[1] += padded(input[3]);
        shape = [1, shape[1].max(next[0] + rows_of(input)), 1, shape[3].max(next[1])];
    }
    let mut unpacked = corners.iter();
    let unpack = |graph: &mut Graph, id| {
        let &[row, column] = unpacked.next().expect("a corner for each input");
        let (wanted, all) = (subgraph.graph.shape(id), graph.push(Kind::Input(0), &[], shape));
        let part = graph.slice(all, [0, row, 0, column], [1, rows_of(wanted), 1, wanted[3]]);
        graph.reshape(part, wanted)
    };
    let graph = subgraph.graph.copy(&subgraph.graph.outputs, |_| false, unpack);
    Subgraph { graph, packing: Some(Packing { shape, corners }), ..subgraph }
}
