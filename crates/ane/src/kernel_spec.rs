//! What one kernel computes, before it is lowered.

use anetrain_ir::{Function, Heads};

use crate::constants::ConstantWeight;
use crate::graph::Shape;
use crate::lower::{self, Geometry, Lowered};

#[derive(Clone)]
pub struct KernelSpec {
    /// Unique among the kernels of a program.
    pub name: String,
    pub work: Work,
    pub geometry: Geometry,
    /// How often it runs in a micro-batch.
    pub calls: usize,
    /// Useful multiplies and adds over all of those calls.
    pub flops: u64,
}

/// A function comes with the values of those of its inputs that are compiled in.
#[derive(Clone)]
pub enum Work {
    Function(Function, Vec<Option<ConstantWeight>>),
    ClassifierForward { rows: usize, width: usize, training: bool },
    ClassifierBackward { rows: usize, width: usize, trained: bool },
    CachedAttention { heads: Heads, length: usize },
}

impl KernelSpec {
    pub fn lower(&self) -> Lowered {
        self.lower_for(self.geometry)
    }

    pub fn lower_for(&self, geometry: Geometry) -> Lowered {
        match self.work {
            Work::Function(ref function, ref constants) => {
                let (rewritten, constants) = lower::rewrite(&lower::decompose(function), constants);
                lower::insert_scales(&rewritten, &constants, geometry)
            }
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

    /// The text of each stage before the scales. Work that is no IR function starts with its scales.
    pub fn unscaled_stages(&self) -> Vec<(&'static str, String)> {
        let Work::Function(function, constants) = &self.work else { return Vec::new() };
        let decomposed = lower::decompose(function);
        let (rewritten, _) = lower::rewrite(&decomposed, constants);
        vec![("1-decomposed", decomposed.to_string()), ("2-rewritten", rewritten.to_string())]
    }

    /// A function is not lowered for this, as its compiled-in weights may be gone.
    pub fn result_shapes(&self) -> Vec<Shape> {
        if let Work::Function(function, _) = &self.work {
            let types = function.types_of(function.outputs()).into_iter();
            return types.map(|ty| lower::port_shape(ty, self.geometry)).collect();
        }
        self.lower().result_shapes()
    }
}
