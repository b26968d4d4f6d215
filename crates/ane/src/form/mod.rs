//! The rungs of the ladder, as passes that cut one lowered graph into stages.

mod packed;
mod plain;

use std::collections::BTreeSet;
use std::fmt;

use crate::graph::{Graph, Id, Kind};

pub use packed::Packing;

/// How a lowered function is presented to the Neural Engine. Each form asks less of it than the
/// one before, and costs more on the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    /// One program for the whole micro-batch.
    #[default]
    Auto,
    /// Smaller programs, of ops that have trained on every chip, for one sequence a call. The
    /// host finds the largest magnitudes and the sigmoids.
    Plain,
    /// Those programs, with all of their inputs packed along the width of one.
    Packed,
}

impl Form {
    /// This form and those after it.
    pub(crate) fn ladder(self) -> impl Iterator<Item = Form> {
        [Form::Auto, Form::Plain, Form::Packed].into_iter().filter(move |form| *form >= self)
    }

    /// `graph` must have been lowered for one sequence, unless the form is `Auto`.
    pub(crate) fn stages(self, graph: &Graph) -> Vec<Stage> {
        match self {
            Form::Auto => vec![Stage::whole(graph, false)],
            Form::Plain => plain::stages(graph),
            Form::Packed => plain::stages(graph).into_iter().map(packed::pack).collect(),
        }
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Form::Auto => "fused",
            Form::Plain => "plain",
            Form::Packed => "packed",
        })
    }
}

/// One program of a form.
pub struct Stage {
    /// Its inputs are numbered in order.
    pub graph: Graph,
    pub on_host: bool,
    pub inputs: Vec<Wire>,
    pub outputs: Vec<Wire>,
    /// If present, the graph has one input, into which the host copies all of `inputs`.
    pub packing: Option<Packing>,
}

/// What a stage's port is joined to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Wire {
    /// An input of the whole graph.
    Input(usize),
    /// An output of the whole graph.
    Output(usize),
    /// A node that one stage computes for others.
    Inner(Id),
}

impl Stage {
    pub fn whole(graph: &Graph, on_host: bool) -> Self {
        let mut stage = Self::cut(graph, &graph.outputs, |_| false, &mut BTreeSet::new());
        stage.on_host = on_host;
        stage
    }

    /// The stage that computes `outputs` from the nodes for which `is_cut` holds. Those that it
    /// reads are added to `wanted`.
    fn cut(
        whole: &Graph,
        outputs: &[Id],
        is_cut: impl Fn(Id) -> bool,
        wanted: &mut BTreeSet<Id>,
    ) -> Self {
        let wire = |id: Id| {
            if let Kind::Input(index) = whole.node(id).kind {
                return Wire::Input(index);
            }
            let output = whole.outputs.iter().position(|&output| output == id);
            output.map_or(Wire::Inner(id), Wire::Output)
        };
        let mut inputs = Vec::new();
        let graph = whole.copy(outputs, is_cut, |graph, id| {
            wanted.insert(id);
            inputs.push(wire(id));
            graph.push(Kind::Input(inputs.len() - 1), &[], whole.shape(id))
        });
        Self {
            graph,
            on_host: false,
            inputs,
            outputs: outputs.iter().map(|&id| wire(id)).collect(),
            packing: None,
        }
    }
}
