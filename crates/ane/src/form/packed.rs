//! Gives a program one input and one output, as the trainers with the longest record have (R57).

use std::collections::BTreeSet;

use super::subgraph::{Endpoint, Packing, Subgraph};
use crate::buffer::rows_of;
use crate::graph::{Graph, Id, Kind, MOST_ROWS, padded};

/// The most channels of a tensor on any chip (R11).
const MOST_CHANNELS: usize = 65536;

/// Only outputs of one width can be joined, so each width gets a program of its own.
pub fn subgraphs(plain: Subgraph) -> Vec<Subgraph> {
    if plain.on_host {
        return vec![plain];
    }
    let shape = |id: Id| plain.graph.shape(id);
    let mut groups: Vec<Vec<Id>> = Vec::new();
    for &output in &plain.graph.outputs {
        let has_room = |group: &&mut Vec<Id>| {
            let rows: usize = group.iter().chain([&output]).map(|&id| rows_of(shape(id))).sum();
            shape(group[0])[3] == shape(output)[3] && rows <= MOST_CHANNELS
        };
        match groups.iter_mut().find(has_room) {
            Some(group) => group.push(output),
            None => groups.push(vec![output]),
        }
    }
    groups.iter().map(|outputs| stack_outputs(pack_inputs(part(&plain, outputs)))).collect()
}

/// The subgraph that computes only these of the outputs of `whole`.
fn part(whole: &Subgraph, outputs: &[Id]) -> Subgraph {
    let mut part = Subgraph::cut(&whole.graph, outputs, |_| false, &mut BTreeSet::new());
    for endpoint in part.inputs.iter_mut().chain(&mut part.outputs) {
        *endpoint = match *endpoint {
            Endpoint::Input(index) => whole.inputs[index],
            Endpoint::Output(index) => whole.outputs[index],
            Endpoint::Inner(_) => unreachable!("the part is cut nowhere"),
        };
    }
    part
}

fn stack_outputs(mut subgraph: Subgraph) -> Subgraph {
    let graph = &mut subgraph.graph;
    if let [first, _, ..] = graph.output_shapes()[..] {
        let mut parts = Vec::new();
        for output in graph.outputs.clone() {
            let height = rows_of(graph.shape(output));
            parts.push(graph.reshape(output, [1, height, 1, first[3]]));
        }
        graph.outputs = vec![graph.concat(&parts, 1)];
    }
    subgraph
}

/// Puts all inputs side by side in one, and slices them apart inside.
fn pack_inputs(subgraph: Subgraph) -> Subgraph {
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
