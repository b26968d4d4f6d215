//! The forms that a lowered graph can run in. Each is a pass that cuts it into subgraphs.

mod packed;
mod plain;

use std::collections::BTreeSet;

use crate::graph::{Graph, Id, Kind};

pub use packed::Packing;

/// How a lowered function is presented to the Neural Engine. Each form asks less of it than the
/// one before, and costs more on the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Form {
    /// One program for the whole micro-batch.
    #[default]
    Fused,
    /// Smaller programs, of ops that have trained on every chip, for one sequence a call. The
    /// host finds the largest magnitudes and the sigmoids.
    Plain,
    /// Those programs, with all of their inputs packed along the width of one.
    Packed,
}

impl Form {
    /// This form and those after it.
    pub(crate) fn ladder(self) -> impl Iterator<Item = Form> {
        [Form::Fused, Form::Plain, Form::Packed].into_iter().filter(move |form| *form >= self)
    }

    /// `graph` must have been lowered for one sequence, unless the form is `Fused`.
    pub(crate) fn subgraphs(self, graph: &Graph) -> Vec<Subgraph> {
        match self {
            Form::Fused => vec![Subgraph::whole(graph, false)],
            Form::Plain => plain::subgraphs(graph),
            Form::Packed => plain::subgraphs(graph).into_iter().map(packed::pack).collect(),
        }
    }
}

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

    pub fn whole(graph: &Graph, on_host: bool) -> Self {
        Self { on_host, ..Self::cut(graph, &graph.outputs, |_| false, &mut BTreeSet::new()) }
    }

    /// The subgraph that computes `outputs` from the nodes for which `is_cut` holds. Those that it
    /// reads are added to `wanted`.
    fn cut(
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
