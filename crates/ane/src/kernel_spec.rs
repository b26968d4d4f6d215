//! What one kernel computes, before it is lowered.

use anetrain_ir::{Function, Heads, Result};

use crate::buffer::Buffer;
use crate::constants::ConstantWeight;
use crate::form::Form;
use crate::graph::Shape;
use crate::lower::{self, FunctionWork, Geometry, Lowered, Rewrites, Shard};

#[derive(Clone)]
pub struct KernelSpec {
    /// Unique among the kernels of a program.
    pub name: String,
    pub work: Work,
    pub geometry: Geometry,
    pub rewrites: Rewrites,
    /// How often it runs in a micro-batch whose tokens all have a target.
    pub calls: usize,
    /// Useful multiplies and adds over all of those calls.
    pub flops: u64,
}

#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "most work is a function, and there are few kernels")]
pub enum Work {
    Function(FunctionWork),
    ClassifierForward { shard: Shard, words: usize, training: bool },
    ClassifierBackward { shard: Shard, trained: bool },
    CachedAttention { heads: Heads, length: usize },
}

impl Work {
    /// A function, with the values of those of its inputs that are compiled in.
    pub fn function(function: Function, constants: Vec<Option<ConstantWeight>>) -> Self {
        Self::Function(FunctionWork::new(function, constants))
    }
}

impl KernelSpec {
    /// A kernel that is not part of a micro-batch.
    pub fn alone(name: impl Into<String>, work: Work, geometry: Geometry) -> Self {
        Self {
            name: name.into(),
            work,
            geometry,
            rewrites: Rewrites::default(),
            calls: 1,
            flops: 0,
        }
    }

    /// The same work, with only those rewrites that a form takes.
    pub fn in_form(&self, form: Form) -> Self {
        let rewrites = if form == Form::Fused { self.rewrites } else { self.rewrites.on_record() };
        Self { rewrites, ..self.clone() }
    }

    pub fn lower(&self) -> Lowered {
        self.lower_for(self.geometry)
    }

    pub fn lower_for(&self, geometry: Geometry) -> Lowered {
        match self.work {
            Work::Function(ref work) => work.lower(geometry, self.rewrites),
            Work::ClassifierForward { shard, words, training } => {
                lower::classifier_forward(shard, words, training, geometry)
            }
            Work::ClassifierBackward { shard, trained } => {
                lower::classifier_backward(shard, trained, geometry)
            }
            Work::CachedAttention { heads, length } => {
                lower::cached_attention(heads, length, geometry)
            }
        }
    }

    pub fn function_work(&self) -> Option<&FunctionWork> {
        if let Work::Function(work) = &self.work { Some(work) } else { None }
    }

    /// The text of each stage before the scales. Work that is no IR function starts with its scales.
    pub fn unscaled_stages(&self) -> Vec<(&'static str, String)> {
        let Some(work) = self.function_work() else { return Vec::new() };
        let mut rewritten =
            format!("{}\nrewrites:{}\n", work.folded().0, work.tiled(self.rewrites));
        for (verb, list) in [("is given", &work.given), ("saves", &work.saves)] {
            for saved in list {
                rewritten += &format!("{verb} {:?} of ports {:?}\n", saved.kind, saved.of);
            }
        }
        let decomposed = lower::decompose(&work.function).to_string();
        vec![("1-decomposed", decomposed), ("2-rewritten", rewritten)]
    }

    pub fn has_remainder(&self) -> bool {
        self.function_work().is_some_and(|work| work.has_remainder)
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
            // A logit's error counts by itself, not beside the logit. As many ones see to that.
            for logits in [0, 2] {
                let length = values[logits].len();
                values[logits].resize(2 * length, 1.0);
            }
        }
        Ok(values)
    }

    pub fn result_shapes(&self) -> Vec<Shape> {
        match self.function_work() {
            Some(work) => work.result_shapes(self.geometry),
            None => self.lower().result_shapes(),
        }
    }
}
