//! The forms that a lowered graph can run in. Each is a pass that cuts it into subgraphs.

mod levels;
mod packed;
mod plain;
mod subgraph;

use crate::graph::Graph;

pub use subgraph::{Endpoint, Subgraph};

/// How a lowered function is presented to the Neural Engine. Each form asks less of it than the
/// one before, and costs more on the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Form {
    /// One program for all rows of a call, or a few if a row is very long.
    #[default]
    Fused,
    /// Smaller programs, of ops that have trained on every chip, for one sequence a call. The
    /// host finds the largest magnitudes, the exponentials and the masks.
    Plain,
    /// Those programs, with all of their inputs packed along the width of one, and their outputs
    /// joined along the channels of one.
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
            Form::Fused => levels::subgraphs(graph, &levels::fused(graph)),
            Form::Plain => levels::subgraphs(graph, &plain::levels(graph)),
            Form::Packed => {
                Form::Plain.subgraphs(graph).into_iter().flat_map(packed::subgraphs).collect()
            }
        }
    }
}
