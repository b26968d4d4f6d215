//! Runs the kernel of a step, on a batch of tokens.

use anetrain_ir::{Heads, Type};

use crate::kernels::attention::Attention;
use crate::kernels::tile::Product;
use crate::kernels::{Panels, elementwise, embedding, norm, product, rope};
use crate::memory::Memory;
use crate::model::Model;
use crate::schedule::{Home, Id, Kernel, Orientation, Schedule, Sizes, Step, view};
use crate::simd::Simd;

/// What kernels know about each token. The lists are padded to whole panels with tokens that see
/// only themselves, so that every row of an activation is computed alike and stays finite.
#[derive(Default)]
pub(crate) struct Tokens {
    /// Not padded.
    pub(crate) ids: Vec<u32>,
    pub(crate) positions: Vec<u32>,
    /// The first key that each token attends to.
    pub(crate) starts: Vec<f32>,
}

impl Tokens {
    pub(crate) fn with_capacity(tokens: usize) -> Self {
        let (ids, positions) = (Vec::with_capacity(tokens), Vec::with_capacity(tokens));
        Self { ids, positions, starts: Vec::with_capacity(tokens) }
    }
}

/// A schedule, bound to memory and to tokens.
pub(crate) struct Pass<'a> {
    pub(crate) model: &'a Model,
    pub(crate) schedule: &'a Schedule,
    /// Has the schedule's size.
    pub(crate) arena: &'a Memory,
    /// Those that the schedule was placed for.
    pub(crate) sizes: Sizes,
    /// No more than `sizes` allows.
    pub(crate) tokens: &'a Tokens,
}

impl Pass<'_> {
    pub(crate) fn tensor(&self, id: Id) -> Panels {
        let tensor = self.schedule.tensors[id];
        match tensor.home {
            Home::Weight(param) => self.model.weight(param),
            Home::Arena(offset) => view(
                self.arena.at(offset),
                tensor.ty,
                self.tokens.positions.len(),
                self.sizes.lanes,
            ),
        }
    }

    pub(crate) fn tensors<const N: usize>(&self, ids: &[Id]) -> [Panels; N] {
        std::array::from_fn(|index| self.tensor(ids[index]))
    }

    /// The step's workspace, as a vector of no length.
    pub(crate) fn workspace(&self, step: &Step) -> Panels {
        view(self.arena.at(step.workspace), Type::Vector(0), 0, self.sizes.lanes)
    }

    pub(crate) fn product(&self, step: &Step, orientation: Orientation, out: Panels) -> Product {
        let (Orientation { transpose_a, transpose_b, factor }, [a, b]) =
            (orientation, self.tensors(&step.operands));
        let addend = step.operands.get(2).map(|&id| self.tensor(id));
        Product { a, transpose_a, b, transpose_b, factor, addend, out, measure: false }
    }

    pub(crate) fn attention(&self, heads: Heads, [q, k, v]: [Panels; 3]) -> Attention<'_> {
        let (starts, blocking) = (&self.tokens.starts[..], self.sizes.blocking(heads));
        Attention { q, k, v, heads, starts, offset: 0, blocking }
    }

    /// # Safety
    /// `S` is the model's instruction set, and `kernel` is that of `step`, a step of the schedule.
    pub(crate) unsafe fn compute<S: Simd>(&self, kernel: &Kernel, step: &Step) {
        let (pool, operands) = (&self.model.pool, &step.operands[..]);
        let operand = |index: usize| self.tensor(operands[index]);
        let (out, workspace) = (self.tensor(step.results[0]), self.workspace(step));
        match *kernel {
            Kernel::Embed => embedding::gather::<S>(pool, operand(0), &self.tokens.ids, out),
            Kernel::Angles(ref rotation) => {
                rope::angles::<S>(pool, rotation, &self.tokens.positions, out)
            }
            Kernel::Map(map) => {
                elementwise::map::<S>(pool, map, operand(0), operand(operands.len() - 1), out)
            }
            Kernel::Product(orientation) => {
                _ = product::parallel::<S>(pool, &self.product(step, orientation, out))
            }
            Kernel::Norm { epsilon } => {
                norm::rms_norm::<S>(pool, operand(0), operand(1), epsilon, out)
            }
            Kernel::NormInputGrad { epsilon } => {
                let addend = operands.get(3).map(|&id| self.tensor(id));
                norm::input_grad::<S>(pool, self.tensors(operands), addend, epsilon, out);
            }
            Kernel::NormGainGrad { epsilon } => {
                norm::sum_tokens::<S>(
                    pool,
                    operand(0),
                    Some((operand(1), epsilon)),
                    workspace.data,
                    out,
                );
            }
            Kernel::SumTokens => norm::sum_tokens::<S>(pool, operand(0), None, workspace.data, out),
            Kernel::Rope { inverse } => {
                rope::rotate::<S>(pool, operand(0), operand(1), inverse, out)
            }
            Kernel::Attention(heads) => {
                self.attention(heads, self.tensors(operands)).forward::<S>(pool, workspace, out)
            }
            Kernel::AttentionGrad(heads) => {
                let [dy, q, k, v, y] = self.tensors(operands);
                let results = self.tensors(&step.results);
                self.attention(heads, [q, k, v]).backward::<S>(pool, [dy, y], workspace, results);
            }
            Kernel::SwiGluGrad => elementwise::swiglu_grad::<S>(
                pool,
                self.tensors(operands),
                self.tensors(&step.results),
            ),
        }
    }
}
