//! Gives every value and workspace an offset in one arena.

use std::ops::Range;

use anetrain_ir::Program;

use super::{Action, Home, Kernel, Sizes, Step, Unrolled, ValueId, floats, whole_lines};
use crate::ops::{classifier, delta_rule, norm};

/// Hands out the lowest gap that fits, which keeps reusing memory that is still cached.
#[derive(Default)]
struct Arena {
    /// Sorted.
    taken: Vec<Range<usize>>,
    size: usize,
}

impl Arena {
    fn take(&mut self, floats: usize) -> usize {
        let (mut start, mut index) = (0, 0);
        while self.taken.get(index).is_some_and(|next| next.start < start + floats) {
            (start, index) = (self.taken[index].end, index + 1);
        }
        self.taken.insert(index, start..start + floats);
        self.size = self.size.max(start + floats);
        start
    }

    fn release(&mut self, start: usize) {
        self.taken.remove(self.taken.partition_point(|range| range.start < start));
    }
}

impl Step {
    /// The operands whose memory a result may take over, the likeliest to be cached first.
    fn overwritable(&self) -> &[ValueId] {
        let Action::Compute(kernel) = &self.action else { return &[] };
        let operands = &self.operands[..];
        match kernel {
            Kernel::Map(_) | Kernel::NormInputGrad { .. } | Kernel::ActivationGrad(_) => operands,
            Kernel::Norm { .. } | Kernel::Rope { .. } => &operands[..1],
            Kernel::Product(_) if !operands[2..].iter().any(|id| operands[..2].contains(id)) => {
                &operands[2..]
            }
            Kernel::Product(_) | Kernel::Attention(_) | Kernel::AttentionGrad(_) => &[],
            Kernel::Conv { .. } | Kernel::ConvWeightGrad | Kernel::Mask(_) => &[],
            Kernel::DeltaRule(_) | Kernel::DeltaRuleGrad(_) => &[],
            Kernel::Embed | Kernel::Angles(_) | Kernel::NormGainGrad { .. } | Kernel::SumTokens => {
                &[]
            }
        }
    }
}

impl Unrolled {
    pub(super) fn placed(mut self, program: &Program, sizes: Sizes) -> Self {
        let mut last_use = self.last_uses();
        let mut arena = Arena::default();
        for index in 0..self.steps.len() {
            let step = &self.steps[index];
            for &result in &step.results {
                let ty = self.values[result].ty;
                let dying =
                    |&&id: &&ValueId| last_use[id] == Some(index) && self.values[id].ty == ty;
                self.values[result].home = match step.overwritable().iter().find(dying) {
                    Some(&operand) => {
                        last_use[operand] = None;
                        self.values[operand].home
                    }
                    None => Home::Arena(arena.take(floats(ty, sizes.tokens, sizes.layout))),
                };
            }
            let workspace = arena.take(whole_lines(self.workspace(program, step, sizes).max(1)));
            arena.release(workspace);
            for &id in step.operands.iter().chain(&step.results) {
                let dies = last_use[id].take_if(|last| *last == index).is_some();
                if dies && let Home::Arena(offset) = self.values[id].home {
                    arena.release(offset);
                }
            }
            self.steps[index].workspace = workspace;
        }
        self.floats = arena.size;
        self
    }

    /// The step after which each value's memory is free, if that ever comes.
    fn last_uses(&self) -> Vec<Option<usize>> {
        let mut last_use = vec![None; self.values.len()];
        for (index, step) in self.steps.iter().enumerate() {
            step.results.iter().for_each(|&id| last_use[id] = Some(index));
            let repeats = self.constant_steps > 0 && index >= self.constant_steps;
            for &id in &step.operands {
                if repeats && !self.values[id].ty.is_activation() {
                    // A decoder makes this value once, and reads it in every pass.
                    last_use[id] = None;
                } else if let Some(last) = &mut last_use[id] {
                    *last = index;
                }
            }
        }
        last_use
    }

    /// The floats that a step needs for itself.
    fn workspace(&self, program: &Program, step: &Step, sizes: Sizes) -> usize {
        let Sizes { tokens, threads, layout, .. } = sizes;
        let kernel = match &step.action {
            Action::Compute(kernel) => kernel,
            Action::Score => return classifier::workspace(program, false, tokens, layout),
            Action::ScoreGrad => return classifier::workspace(program, true, tokens, layout),
            Action::Accumulate(_) | Action::AccumulateProduct(..) => return 0,
            Action::AccumulateRows(_) | Action::Finish(_) | Action::Phase(_) => return 0,
        };
        match *kernel {
            Kernel::NormGainGrad { .. } | Kernel::SumTokens => {
                norm::workspace(self.values[step.results[0]].ty.width(), layout)
            }
            Kernel::Attention(heads) => {
                sizes.blocking(heads).forward_workspace().max(threads * sizes.one_token_room(heads))
            }
            Kernel::AttentionGrad(heads) => {
                sizes.blocking(heads).backward_workspace(heads, tokens, layout)
            }
            Kernel::DeltaRule(heads) => delta_rule::workspace(heads, tokens, threads, false),
            Kernel::DeltaRuleGrad(heads) => delta_rule::workspace(heads, tokens, threads, true),
            Kernel::Conv { .. } | Kernel::ConvWeightGrad => 0,
            Kernel::Embed | Kernel::Map(_) | Kernel::ActivationGrad(_) | Kernel::Product(_) => 0,
            Kernel::Norm { .. } | Kernel::NormInputGrad { .. } => 0,
            Kernel::Angles(_) | Kernel::Rope { .. } | Kernel::Mask(_) => 0,
        }
    }
}
