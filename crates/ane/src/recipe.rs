//! A unit of work that becomes one kernel.

use anetrain_ir::{Function, Heads};

use crate::graph::Shape;
use crate::lower::{self, Geometry, Known, Lowered};

#[derive(Clone)]
pub struct Recipe {
    /// Unique among the recipes of a program.
    pub name: String,
    pub work: Work,
    pub geometry: Geometry,
    /// How often it runs in a micro-batch.
    pub calls: usize,
    /// Useful multiplies and adds over all of those calls.
    pub flops: u64,
}

#[derive(Clone)]
pub enum Work {
    /// A function, and the values of those of its inputs that are compiled in.
    Function(Function, Vec<Option<Known>>),
    ClassifierForward {
        rows: usize,
        width: usize,
        training: bool,
    },
    ClassifierBackward {
        rows: usize,
        width: usize,
        trained: bool,
    },
    CachedAttention {
        heads: Heads,
        length: usize,
    },
}

impl Recipe {
    pub fn lower(&self) -> Lowered {
        self.lower_for(self.geometry)
    }

    pub fn lower_for(&self, geometry: Geometry) -> Lowered {
        match self.work {
            Work::Function(ref function, ref known) => lower::lower(function, geometry, known),
            Work::ClassifierForward { rows, width, training } => {
                lower::classifier_forward(rows, width, training, geometry)
            }
            Work::ClassifierBackward { rows, width, trained } => {
                lower::classifier_backward(rows, width, trained, geometry)
            }
            Work::CachedAttention { heads, length } => {
                lower::cached_attention(heads, length, geometry)
            }
        }
    }

    /// A function is not lowered for this, as its compiled-in weights may be gone.
    pub fn result_shapes(&self) -> Vec<Shape> {
        if let Work::Function(function, _) = &self.work {
            return function
                .outputs()
                .iter()
                .map(|&output| lower::port_shape(function.ty(output), self.geometry))
                .collect();
        }
        self.lower().result_shapes()
    }
}
