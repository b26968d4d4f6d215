//! One program that a graph is cut into, and what its ports are joined to.

use std::collections::BTreeSet;

use crate::graph::{Graph, Id, Kind, Shape};

/// One program of a form.
pub struct Subgraph {
    /// Its inputs are numbered in order.
    pub graph: Graph,
    pub on_host: bool,
    pub inputs: Vec<Endpoint>,
    pub outputs: Vec<Endpoint>,
    /// If present, the graph has one input, into which the host copies all of `inputs`.
    pub packing: Option<Packing>,
}

/// Where each input lies in the one that holds them all.
#[derive(Clone, Debug)]
pub struct Packing {
    pub shape: Shape,
    /// Row and column. Columns are multiples of 32, where a slice is safest (R37).
    pub corners: Vec<[usize; 2]>,
}

/// What a subgraph's port is joined to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Endpoint {
    /// An input of the whole graph.
    Input(usize),
    /// An output of the whole graph.
    Output(usize),
    /// A node that one subgraph computes for others.
    Inner(Id),
}

impl Subgraph {
    pub fn unit(&self) -> &'static str {
        if self.on_host { "cpu" } else { "ane" }
    }

    /// The shape of the graph's one output, if that holds several `outputs`, one below another.
    pub fn stacked_shape(&self) -> Option<Shape> {
        (self.outputs.len() > self.graph.outputs.len()).then(|| self.graph.output_shapes()[0])
    }

    pub fn whole(graph: &Graph, on_host: bool) -> Self {
        Self { on_host, ..Self::cut(graph, &graph.outputs, |_| false, &mut BTreeSet::new()) }
    }

    /// The subgraph that computes `outputs` from the nodes for which `is_cut` holds. Those that it
    /// reads are added to `wanted`.
    pub(super) fn cut(
        whole: &Graph,
        outputs: &[Id],
        is_cut: impl Fn(Id) -> bool,
        wanted: &mut BTreeSet<Id>,
    ) -> Self {
        let endpoint = |id: Id| {
            if let Kind::Input(index) = whole.node(id).kind {
                return Endpoint::Input(index);
            }
            let output = whole.outputs.iter().position(|&output| output == id);
            output.map_or(Endpoint::Inner(id), Endpoint::Output)
        };
        let mut inputs = Vec::new();
        let graph = whole.copy(outputs, is_cut, |graph, id| {
            wanted.insert(id);
            inputs.push(endpoint(id));
            graph.push(Kind::Input(inputs.len() - 1), &[], whole.shape(id))
        });
        let outputs = outputs.iter().map(|&id| endpoint(id)).collect();
        Self { graph, on_host: false, inputs, outputs, packing: None }
    }
}
