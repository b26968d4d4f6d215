//! What one kernel computes, before it is lowered.

use anetrain_ir::{Function, Heads, Result};

use crate::buffer::Buffer;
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
    /// The forward pass of a residual block, with one more operand and one more result, the last:
    /// what rounding to fp16 has taken from the hidden state. See [`lower::residual_block`].
    ResidualBlock(Function),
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
            Work::ResidualBlock(ref function) => {
                lower::residual_block(&lower::rewrite(&lower::decompose(function), &[]).0, geometry)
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
        let (function, constants) = match &self.work {
            Work::Function(function, constants) => (function, &constants[..]),
            Work::ResidualBlock(function) => (function, &[][..]),
            _ => return Vec::new(),
        };
        let decomposed = lower::decompose(function);
        let (rewritten, _) = lower::rewrite(&decomposed, constants);
        vec![("1-decomposed", decomposed.to_string()), ("2-rewritten", rewritten.to_string())]
    }

    pub fn has_remainder(&self) -> bool {
        matches!(self.work, Work::ResidualBlock(_))
    }

    /// The stored values of a call's results, to compare with another unit's. Each unit rounds in
    /// its own way, so a remainder is added to the result that it belongs to.
    pub fn comparable<'a>(
        &self,
        results: impl IntoIterator<Item = &'a Buffer>,
    ) -> Result<Vec<Vec<f32>>> {
        let mut values = results.into_iter().map(Buffer::to_vec).collect::<Result<Vec<_>>>()?;
        if let Some(remainder) = values.pop_if(|_| self.has_remainder()) {
            values[0].iter_mut().zip(remainder).for_each(|(sum, x)| *sum += x);
        }
        if let Work::ClassifierForward { .. } = self.work {
            // A logit's error counts by itself, not beside the logit. A row of ones sees to that.
            for logits in [0, 2] {
                values[logits].extend(vec![1.0; self.geometry.tokens()]);
            }
        }
        Ok(values)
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
