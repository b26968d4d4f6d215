//! The IR's schedule as one list of kernels, with a place in memory for every value.
//!
//! `unroll` inlines the calls, and `place` gives values that never live at once the same memory.

mod place;
mod unroll;

pub(crate) use anetrain_ir::ValueId;
use anetrain_ir::{
    Activation, DeltaHeads, Error, Heads, ParamId, Program, Result, Rotation, Schedule, Type,
};
use anetrain_kernels::{Layout, Panels};

use crate::ops::attention::Blocking;
use crate::ops::cached_attention;
use crate::ops::elementwise::Elementwise;

/// Attention's mask compares token indices as f32, which is exact this far.
const MOST_TOKENS: usize = 1 << 24;

/// A step that only computes its results from its operands.
///
/// `Angles` gives the cosines and sines of the tokens' positions, which are the second operand of
/// `Rope`. `Product` adds a third operand to its result, and `NormInputGrad` a fourth.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kernel {
    Embed,
    Mask(usize),
    Angles(Rotation),
    Map(Elementwise),
    Product(Orientation),
    Norm { epsilon: f32 },
    NormInputGrad { epsilon: f32 },
    NormGainGrad { epsilon: f32 },
    SumTokens,
    Rope { head_size: usize, inverse: bool },
    Attention(Heads),
    AttentionGrad(Heads),
    ActivationGrad(Activation),
    Conv { reversed: bool },
    ConvWeightGrad,
    DeltaRule(DeltaHeads),
    DeltaRuleGrad(DeltaHeads),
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
    /// Finds the targets' log-probabilities from the hidden state and the classifier.
    Score,
    /// Does so too, a chunk of tokens at a time, and differentiates each chunk while its logits
    /// exist. Its result, if anything reads that, is the hidden state's gradient.
    ScoreGrad,
    /// Adds the operand to a parameter's gradient.
    Accumulate(ParamId),
    /// Adds a product to a parameter's gradient.
    AccumulateProduct(ParamId, Orientation),
    /// Adds each token's row of the operand to its row of the gradient of a table or of token rows.
    AccumulateRows(ParamId),
    /// Nothing more will be added to this gradient.
    Finish(ParamId),
    /// A phase begins.
    Phase(&'static str),
}

#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub(crate) action: Action,
    pub(crate) operands: Vec<ValueId>,
    pub(crate) results: Vec<ValueId>,
    /// The offset in the arena of memory that only this step uses.
    pub(crate) workspace: usize,
}

impl Step {
    /// Whether both are products of one activation with no addend, and so can run at the same time.
    pub(crate) fn can_multiply_with(&self, next: &Self) -> bool {
        let is_plain = |step: &Self| {
            matches!(step.action, Action::Compute(Kernel::Product(_))) && step.operands.len() == 2
        };
        is_plain(self) && is_plain(next) && self.operands[0] == next.operands[0]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Home {
    Weight(ParamId),
    /// An offset in floats.
    Arena(usize),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Placed {
    pub(crate) ty: Type,
    pub(crate) home: Home,
}

/// All that the layout of a pass depends on, besides the program.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    /// The rows of an activation, a multiple of the lanes.
    pub(crate) tokens: usize,
    /// The most tokens that one attends to.
    pub(crate) span: usize,
    pub(crate) threads: usize,
    pub(crate) layout: Layout,
}

impl Sizes {
    /// For `rows` of `span` tokens.
    pub(crate) fn new(rows: usize, span: usize, threads: usize, layout: Layout) -> Result<Self> {
        match rows.checked_mul(span) {
            Some(tokens @ 1..=MOST_TOKENS) => {
                Ok(Self { tokens: tokens.next_multiple_of(layout.lanes), span, threads, layout })
            }
            Some(0) => Err(Error::Input("a batch or a context needs at least one token".into())),
            _ => Err(Error::Unsupported(format!(
                "the CPU takes at most {MOST_TOKENS} tokens in a micro-batch or a context; \
                 use a smaller batch or a shorter sequence"
            ))),
        }
    }

    pub(crate) fn blocking(self, heads: Heads) -> Blocking {
        Blocking::new(heads, self.span, self.threads, self.layout)
    }

    /// What one thread needs to attend for a single token.
    pub(crate) fn one_token_room(self, heads: Heads) -> usize {
        cached_attention::workspace(heads, self.span, self.layout)
    }
}

/// A value of this type at `data`, for `tokens` tokens.
pub(crate) fn view(data: *mut f32, ty: Type, tokens: usize, layout: Layout) -> Panels {
    let (rows, columns) = dims(ty, tokens);
    Panels::new(data, rows, columns, layout)
}

/// The floats that [`view`] spans, rounded up to whole cache lines.
pub(crate) fn floats(ty: Type, tokens: usize, layout: Layout) -> usize {
    let (rows, columns) = dims(ty, tokens);
    whole_lines(layout.floats(rows, columns))
}

/// Rounds up. A size beyond any machine is capped, so that sums of sizes cannot overflow.
pub(crate) fn whole_lines(floats: usize) -> usize {
    floats.min(usize::MAX >> 20).next_multiple_of(anetrain_kernels::simd::LINE)
}

fn dims(ty: Type, tokens: usize) -> (usize, usize) {
    match ty {
        Type::Vector(length) => (length, 1),
        Type::Activation(_) | Type::Matrix(..) => ty.dims(tokens),
    }
}

/// A schedule with its calls inlined, so that each step is one kernel.
#[derive(Clone, Debug, Default)]
pub(crate) struct Unrolled {
    pub(crate) steps: Vec<Step>,
    pub(crate) values: Vec<Placed>,
    /// How many of the first steps read only weights, and so need run only once in a decoder.
    pub(crate) constant_steps: usize,
    /// The size of the arena.
    pub(crate) floats: usize,
}

impl Unrolled {
    pub(crate) fn new(program: &Program, schedule: &Schedule, sizes: Sizes) -> Self {
        unroll::unroll(program, schedule).placed(program, sizes)
    }

    /// The forward pass, with whatever is made from weights alone made first, and kept.
    pub(crate) fn decoding(program: &Program, sizes: Sizes) -> Self {
        let mut schedule = unroll::unroll(program, &Schedule::forward(program));
        let is_constant = |step: &Step| {
            step.results.first().is_some_and(|&id| !schedule.values[id].ty.is_activation())
        };
        schedule.constant_steps = schedule.steps.iter().filter(|step| is_constant(step)).count();
        schedule.steps.sort_by_key(|step| !is_constant(step));
        schedule.placed(program, sizes)
    }
}
