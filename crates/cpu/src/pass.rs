//! Runs the kernel of a step, on a batch of tokens or on a few single ones.

use anetrain_ir::{Batch, DeltaHeads, Dropout, Heads, Type};

use crate::model::LoadedModel;
use crate::ops::attention::Attention;
use crate::ops::delta_rule::{Channels, DeltaRule};
use crate::ops::elementwise::Elementwise;
use crate::ops::{conv, dropout, elementwise, embedding, norm, one_token, rope};
use crate::schedule::{Action, Home, Kernel, Orientation, Sizes, Step, Unrolled, ValueId, view};
use anetrain_kernels::matrix_vector::{self, MOST_TOGETHER, Target, Vectors, vector_stride};
use anetrain_kernels::memory::Memory;
use anetrain_kernels::product::{self, Product};
use anetrain_kernels::simd::Simd;
use anetrain_kernels::{Panels, Weight};

/// What kernels know about each token. The lists are padded to whole panels, so that every row of
/// an activation is computed alike and stays finite.
pub(crate) struct Tokens {
    /// Not padded.
    pub(crate) ids: Vec<u32>,
    pub(crate) positions: Vec<u32>,
    /// The first key that each token attends to.
    starts: Vec<f32>,
    pub(crate) dropout: Dropout,
}

impl Tokens {
    pub(crate) fn with_capacity(tokens: usize) -> Self {
        let (ids, positions) = (Vec::with_capacity(tokens), Vec::with_capacity(tokens));
        Self { ids, positions, starts: Vec::with_capacity(tokens), dropout: Dropout::default() }
    }

    /// Takes a checked batch. Each token of the padding sees only itself.
    pub(crate) fn take_batch(&mut self, batch: &Batch, lanes: usize) {
        self.ids.clone_from(&batch.tokens);
        self.positions.clone_from(&batch.positions);
        self.positions.resize(self.ids.len().next_multiple_of(lanes), 0);
        let start = |(token, position): (u32, &u32)| (token - position) as f32;
        self.starts.clear();
        self.starts.extend((0..).zip(&self.positions).map(start));
    }

    /// Takes the ids that follow `position` cached tokens, all of which they see.
    pub(crate) fn continue_example(&mut self, ids: &[u32], position: usize, lanes: usize) {
        ids.clone_into(&mut self.ids);
        self.positions.clear();
        self.positions.extend((position as u32..).take(ids.len().next_multiple_of(lanes)));
        self.starts.clear();
        self.starts.resize(self.positions.len(), 0.0);
    }

    /// Takes the next id of each of a few sequences, with its position there.
    pub(crate) fn take_singles(
        &mut self,
        placed: impl Iterator<Item = (u32, usize)>,
        lanes: usize,
    ) {
        self.ids.clear();
        self.positions.clear();
        for (id, position) in placed {
            self.ids.push(id);
            self.positions.push(position as u32);
        }
        self.positions.resize(self.ids.len().next_multiple_of(lanes), 0);
    }
}

/// A schedule, bound to memory and to tokens.
pub(crate) struct Pass<'a> {
    pub(crate) model: &'a LoadedModel,
    pub(crate) schedule: &'a Unrolled,
    /// Has the schedule's size.
    pub(crate) arena: &'a Memory,
    /// Those that the schedule was placed for.
    pub(crate) sizes: Sizes,
    /// No more than `sizes` allows.
    pub(crate) tokens: &'a Tokens,
}

impl Pass<'_> {
    pub(crate) fn tensor(&self, id: ValueId) -> Panels {
        let tensor = self.schedule.values[id];
        let (tokens, layout) = (self.tokens.positions.len(), self.sizes.layout);
        match tensor.home {
            Home::Weight(param) => self.model.floats(param),
            Home::Arena(offset) => view(self.arena.at(offset), tensor.ty, tokens, layout),
        }
    }

    /// The right operand of a product, or a table.
    pub(crate) fn weight(&self, id: ValueId) -> Weight {
        match self.schedule.values[id].home {
            Home::Weight(param) => self.model.weight(param),
            Home::Arena(_) => Weight::Floats(self.tensor(id)),
        }
    }

    /// One token's tensor in a pass over single tokens, where an activation is a plain vector for each.
    pub(crate) fn vector(&self, id: ValueId, token: usize) -> Panels {
        let tensor = self.tensor(id);
        if self.schedule.values[id].ty.is_activation() {
            Panels::new(tensor.data, tensor.columns, 1, self.sizes.layout)
                .shifted(token * vector_stride(tensor.columns))
        } else {
            tensor
        }
    }

    pub(crate) fn tensors<const N: usize>(&self, ids: &[ValueId]) -> [Panels; N] {
        std::array::from_fn(|index| self.tensor(ids[index]))
    }

    /// The step's workspace, as a vector of no length.
    pub(crate) fn workspace(&self, step: &Step) -> Panels {
        view(self.arena.at(step.workspace), Type::Vector(0), 0, self.sizes.layout)
    }

    pub(crate) fn product(
        &self,
        step: &Step,
        orientation: Orientation,
        out: Panels,
    ) -> Product<Weight> {
        let Orientation { transpose_a, transpose_b, factor } = orientation;
        let (a, b) = (self.tensor(step.operands[0]), self.weight(step.operands[1]));
        let addend = step.operands.get(2).map(|&id| self.tensor(id));
        Product { a, transpose_a, b, transpose_b, factor, addend, out, measure: false }
    }

    pub(crate) fn attention(&self, heads: Heads, [q, k, v]: [Panels; 3]) -> Attention<'_> {
        let (starts, blocking) = (&self.tokens.starts[..], self.sizes.blocking(heads));
        Attention { q, k, v, heads, starts, offset: 0, blocking }
    }

    /// The rule on the last six operands of a step.
    fn delta_rule(&self, heads: DeltaHeads, step: &Step) -> DeltaRule<'_> {
        let operands =
            self.tensors(&step.operands[step.operands.len() - 6..]).map(Channels::matrix);
        DeltaRule {
            heads,
            operands,
            positions: &self.tokens.positions,
            workspace: self.workspace(step),
        }
    }

    /// # Safety
    /// `S` is the model's instruction set, and `kernel` is that of `step`, a step of the schedule.
    pub(crate) unsafe fn compute<S: Simd>(&self, kernel: &Kernel, step: &Step) {
        let (pool, operands) = (&self.model.pool, &step.operands[..]);
        let operand = |index: usize| self.tensor(operands[index]);
        let (out, workspace) = (self.tensor(step.results[0]), self.workspace(step));
        match *kernel {
            Kernel::Embed => {
                embedding::gather::<S>(pool, self.weight(operands[0]), &self.tokens.ids, out)
            }
            Kernel::Mask(number) => dropout::mask::<S>(pool, self.tokens.dropout, number, out),
            Kernel::Angles(ref rotation) => {
                rope::angles::<S>(pool, rotation, &self.tokens.positions, out)
            }
            Kernel::Map(map) => {
                elementwise::map::<S>(pool, map, operand(0), operand(operands.len() - 1), out)
            }
            Kernel::Product(orientation) => {
                _ = product::parallel::<S>(
                    pool,
                    &self.product(step, orientation, out),
                    self.model.precision,
                )
            }
            Kernel::Norm { epsilon } => {
                norm::rms_norm::<S>(pool, operand(0), operand(1), epsilon, out)
            }
            Kernel::NormInputGrad { epsilon } => {
                let addend = operands.get(3).map(|&id| self.tensor(id));
                norm::input_grad::<S>(pool, self.tensors(operands), addend, epsilon, out);
            }
            Kernel::NormGainGrad { epsilon } => {
                let normed = Some((operand(1), epsilon));
                norm::sum_tokens::<S>(pool, operand(0), normed, workspace.data, out);
            }
            Kernel::SumTokens => norm::sum_tokens::<S>(pool, operand(0), None, workspace.data, out),
            Kernel::Rope { head_size, inverse } => {
                rope::rotate::<S>(pool, operand(0), operand(1), (head_size, inverse), out)
            }
            Kernel::Attention(heads) => {
                self.attention(heads, self.tensors(operands)).forward::<S>(pool, workspace, out)
            }
            Kernel::AttentionGrad(heads) => {
                let [dy, q, k, v, y] = self.tensors(operands);
                let results = self.tensors(&step.results);
                self.attention(heads, [q, k, v]).backward::<S>(pool, [dy, y], workspace, results);
            }
            Kernel::ActivationGrad(activation) => {
                let up = step.results.get(1).map(|&d_up| [operand(2), self.tensor(d_up)]);
                elementwise::activation_grad::<S>(
                    pool,
                    activation,
                    [operand(0), operand(1), out],
                    up,
                );
            }
            Kernel::Conv { reversed } => conv::convolve::<S>(
                pool,
                self.tensors(operands),
                reversed,
                &self.tokens.positions,
                out,
            ),
            Kernel::ConvWeightGrad => {
                conv::weight_grad::<S>(pool, self.tensors(operands), &self.tokens.positions, out)
            }
            Kernel::DeltaRule(heads) => {
                self.delta_rule(heads, step).forward::<S>(pool, None, Channels::matrix(out))
            }
            Kernel::DeltaRuleGrad(heads) => self.delta_rule(heads, step).backward::<S>(
                pool,
                operand(0),
                self.tensors(&step.results),
            ),
        }
    }

    /// Runs products of single tokens as one job.
    ///
    /// # Safety
    /// `S` is the model's instruction set, and `steps` is a run of [`Step::can_multiply_with`].
    pub(crate) unsafe fn multiply_vectors<S: Simd>(&self, steps: &[Step]) {
        let first = self.vector(steps[0].operands[0], 0);
        let x = Vectors::new(first.data, first.rows, self.tokens.ids.len());
        for steps in steps.chunks(MOST_TOGETHER) {
            let products: [_; MOST_TOGETHER] = std::array::from_fn(|index| {
                let Step { action, operands, results, .. } = &steps[index.min(steps.len() - 1)];
                let Action::Compute(Kernel::Product(Orientation { factor, .. })) = *action else {
                    unreachable!("the steps are products")
                };
                let addend = operands.get(2).map(|&id| self.vector(id, 0));
                let target = Target::new(self.vector(results[0], 0));
                (self.weight(operands[1]), target.scaled_and_added(factor, addend))
            });
            matrix_vector::parallel::<S>(&self.model.pool, &products[..steps.len()], x);
        }
    }

    /// [`Pass::compute`] for one token of a pass over single ones. Products and steps with a state are the caller's.
    ///
    /// # Safety
    /// As for [`Pass::compute`].
    pub(crate) unsafe fn compute_vector<S: Simd>(
        &self,
        kernel: &Kernel,
        step: &Step,
        token: usize,
    ) {
        let (pool, out) = (&self.model.pool, self.vector(step.results[0], token));
        let operand = |index: usize| self.vector(step.operands[index], token);
        match *kernel {
            Kernel::Embed => self.weight(step.operands[0]).copy_row::<S>(
                self.tokens.ids[token] as usize,
                out.data,
                1,
            ),
            Kernel::Mask(_) => out.as_slice().fill(1.0),
            Kernel::Angles(ref rotation) => {
                one_token::angles(rotation, self.tokens.positions[token], out.as_slice())
            }
            Kernel::Map(map) => {
                let map = if map == Elementwise::AddBias { Elementwise::Add } else { map };
                elementwise::map::<S>(pool, map, operand(0), operand(step.operands.len() - 1), out);
            }
            Kernel::Norm { epsilon } => one_token::rms_norm(operand(0), operand(1), epsilon, out),
            Kernel::Rope { head_size, inverse } => {
                one_token::rotate(operand(0), operand(1), (head_size, inverse), out)
            }
            Kernel::Product(_)
            | Kernel::Attention(_)
            | Kernel::AttentionGrad(_)
            | Kernel::NormInputGrad { .. }
            | Kernel::NormGainGrad { .. }
            | Kernel::SumTokens
            | Kernel::Conv { .. }
            | Kernel::ConvWeightGrad
            | Kernel::DeltaRule(_)
            | Kernel::DeltaRuleGrad(_)
            | Kernel::ActivationGrad(_) => {
                unreachable!("{kernel:?} is run elsewhere, or only in training")
            }
        }
    }
}
