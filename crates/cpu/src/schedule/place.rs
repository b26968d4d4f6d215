//! Gives every value and workspace an offset in one arena.

use std::ops::Range;

use super::{Action, Home, Id, Kernel, Schedule, Sizes, Step, floats, whole_lines};
use crate::kernels::{classifier, norm};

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
    fn overwritable(&self) -> &[Id] {
        let Action::Compute(kernel) = &self.action else { return &[] };
        let operands = &self.operands[..];
        match kernel {
            Kernel::Map(_) | Kernel::NormInputGrad { .. } | Kernel::SwiGluGrad => operands,
            Kernel::Norm { .. } | Kernel::Rope { .. } => &operands[..1],
            Kernel::Product(_) if !operands[2..].iter().any(|id| operands[..2].contains(id)) => {
                &operands[2..]
            }
            _ => &[],
        }
    }
}

impl Schedule {
    pub(super) fn placed(mut self, sizes: Sizes) -> Self {
        let mut last_use = self.last_uses();
        let mut arena = Arena::default();
        for index in 0..self.steps.len() {
            let step = &self.steps[index];
            for &result in &step.results {
                let ty = self.tensors[result].ty;
                let dying = |&&id: &&Id| last_use[id] == Some(index) && self.tensors[id].ty == ty;
                self.tensors[result].home = match step.overwritable().iter().find(dying) {
                    Some(&operand) => {
                        last_use[operand] = None;
                        self.tensors[operand].home
                    }
                    None => Home::Arena(arena.take(floats(ty, sizes.tokens, sizes.lanes))),
                };
            }
            let workspace = arena.take(whole_lines(self.workspace(step, sizes).max(1)));
            arena.release(workspace);
            for &id in step.operands.iter().chain(&step.results) {
                let dies = last_use[id].take_if(|last| *last == index).is_some();
                if dies && let Home::Arena(offset) = self.tensors[id].home {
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
        let mut last_use = vec![None; self.tensors.len()];
        for (index, step) in self.steps.iter().enumerate() {
            step.results.iter().for_each(|&id| last_use[id] = Some(index));
            let repeats = self.constant_steps > 0 && index >= self.constant_steps;
            for &id in &step.operands {
                if repeats && !self.tensors[id].ty.is_activation() {
                    // A decoder makes this value once, and reads it in every pass.
                    last_use[id] = None;
                } else if let Some(last) = &mut last_use[id] {
                    *last = index;
                }
            }
        }
        last_use
    }

    fn workspace(&self, step: &Step, sizes: Sizes) -> usize {
        let Sizes { tokens, threads, lanes, .. } = sizes;
        match step.action {
            Action::Classify => {
                let shape = |&id: &Id| self.tensors[id].ty.dims(0);
                let token_rows = step.operands.get(2).map_or(0, |id| shape(id).0);
                classifier::workspace(tokens, shape(&step.operands[1]), token_rows, lanes)
            }
            Action::Compute(Kernel::NormGainGrad { .. } | Kernel::SumTokens) => {
                norm::workspace(self.tensors[step.results[0]].ty.width(), lanes)
            }
            Action::Compute(Kernel::Attention(heads)) => {
                sizes.blocking(heads).forward_workspace().max(threads * sizes.one_token_room(heads))
            }
            Action::Compute(Kernel::AttentionGrad(heads)) => {
                sizes.blocking(heads).backward_workspace(heads, tokens, lanes)
            }
            _ => 0,
        }
    }
}
