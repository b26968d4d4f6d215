//! A whole pass over a program as one list of steps, with a place in memory for every value.
//!
//! `lower` unrolls the layers, `fuse` folds cheap steps into their neighbours, and `place` gives
//! values that never live at once the same memory.

mod fuse;
mod lower;
mod place;

use anetrain_ir::{Heads, ParamId, Program, Rotation, Type};

use crate::kernels::Panels;
use crate::kernels::attention::Blocking;
use crate::kernels::elementwise::Map;

/// An index into [`Schedule::tensors`].
pub(crate) type Id = usize;

/// A step that only computes its results from its operands.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kernel {
    /// Looks the tokens up in a table.
    Embed,
    /// The cosines and sines of the tokens' positions.
    Angles(Rotation),
    Map(Map),
    /// A third operand is added to the result.
    Product(Orientation),
    Norm {
        epsilon: f32,
    },
    /// A fourth operand is added to the result.
    NormInputGrad {
        epsilon: f32,
    },
    NormGainGrad {
        epsilon: f32,
    },
    SumTokens,
    /// The second operand is the angles.
    Rope {
        inverse: bool,
    },
    Attention(Heads),
    AttentionGrad(Heads),
    SwiGluGrad,
}

/// The settings of `factor · op(a) · op(b)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Orientation {
    pub(crate) transpose_a: bool,
    pub(crate) transpose_b: bool,
    pub(crate) factor: f32,
}

/// What a step does.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    Compute(Kernel),
    /// Takes the hidden state to the loss. In training its result is that state's gradient. The
    /// second operand is the classifier, and a third is its token rows.
    Classify,
    /// Adds the operand to a parameter's gradient.
    Accumulate(ParamId),
    /// Adds a product to a parameter's gradient.
    AccumulateProduct(ParamId, Orientation),
    /// Adds each token's row of the operand to its row of the gradient of a table or of token rows.
    AccumulateRows(ParamId),
    /// Nothing more will be added to this gradient.
    Finished(ParamId),
    /// A phase begins.
    Phase(&'static str),
}

#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub(crate) action: Action,
    pub(crate) operands: Vec<Id>,
    pub(crate) results: Vec<Id>,
    /// The offset in the arena of memory that only this step uses.
    pub(crate) workspace: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Home {
    Weight(ParamId),
    /// An offset in floats.
    Arena(usize),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tensor {
    pub(crate) ty: Type,
    pub(crate) home: Home,
}

/// All that the layout of a pass depends on, besides the program.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    /// The rows of an activation, a multiple of `lanes`.
    pub(crate) tokens: usize,
    /// The most tokens that one attends to.
    pub(crate) span: usize,
    pub(crate) threads: usize,
    pub(crate) lanes: usize,
}

impl Sizes {
    pub(crate) fn blocking(self, heads: Heads) -> Blocking {
        Blocking::new(heads, self.span, self.threads, self.lanes)
    }

    /// What one thread needs to attend for a single token.
    pub(crate) fn one_token_room(self, heads: Heads) -> usize {
        self.span.next_multiple_of(self.lanes) + heads.size * self.lanes
    }
}

/// A value of this type at `data`, for `tokens` tokens.
pub(crate) fn view(data: *mut f32, ty: Type, tokens: usize, lanes: usize) -> Panels {
    let (rows, columns) = dims(ty, tokens);
    Panels::new(data, rows, columns, lanes)
}

/// The floats that [`view`] spans, rounded up to whole cache lines.
pub(crate) fn floats(ty: Type, tokens: usize, lanes: usize) -> usize {
    let (rows, columns) = dims(ty, tokens);
    whole_lines(Panels::floats(rows, columns, lanes))
}

/// Rounds up. A size beyond any machine is capped, so that sums of sizes cannot overflow.
fn whole_lines(floats: usize) -> usize {
    floats.min(usize::MAX >> 20).next_multiple_of(crate::simd::LINE)
}

fn dims(ty: Type, tokens: usize) -> (usize, usize) {
    match ty {
        Type::Vector(length) => (length, 1),
        Type::Activation(_) | Type::Matrix(..) => ty.dims(tokens),
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Schedule {
    pub(crate) steps: Vec<Step>,
    pub(crate) tensors: Vec<Tensor>,
    /// How many of the first steps read only weights, and so need run only once in a decoder.
    pub(crate) constant_steps: usize,
    /// The size of the arena.
    pub(crate) floats: usize,
}

impl Schedule {
    /// The forward pass and the loss.
    pub(crate) fn evaluation(program: &Program, sizes: Sizes) -> Self {
        lower::forward(program).fused().placed(sizes)
    }

    /// Both passes.
    pub(crate) fn training(program: &Program, recompute: bool, sizes: Sizes) -> Self {
        lower::forward_and_backward(program, recompute).fused().placed(sizes)
    }

    /// The forward pass, with whatever is made from weights alone made first, and kept.
    pub(crate) fn decoding(program: &Program, sizes: Sizes) -> Self {
        let mut schedule = lower::forward(program).fused();
        let is_constant = |step: &Step| {
            step.results.first().is_some_and(|&id| !schedule.tensors[id].ty.is_activation())
        };
        schedule.constant_steps = schedule.steps.iter().filter(|step| is_constant(step)).count();
        schedule.steps.sort_by_key(|step| !is_constant(step));
        schedule.placed(sizes)
    }
}
