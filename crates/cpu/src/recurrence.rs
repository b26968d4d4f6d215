//! What a decoder keeps for the convolutions and the delta rule, and their steps on it.

use anetrain_ir::Result;
use anetrain_kernels::Panels;
use anetrain_kernels::memory::Memory;
use anetrain_kernels::recurrent::ConvState;
use anetrain_kernels::simd::Simd;

use crate::ops::delta_rule::{Channels, DeltaRule, state_floats};
use crate::pass::Pass;
use crate::schedule::{Action, Kernel, Step, ValueId};

/// The state of one step.
pub(crate) enum Recurrence {
    /// With room for one token's channels.
    Conv(ConvState, Vec<f32>),
    DeltaRule(Memory),
}

impl Recurrence {
    /// `None` if the step has no such state.
    ///
    /// # Safety
    /// `S` is the model's instruction set, and the pass has made the values that follow from weights alone.
    pub(crate) unsafe fn of<S: Simd>(pass: &Pass<'_>, step: &Step) -> Option<Result<Self>> {
        match step.action {
            Action::Compute(Kernel::Conv { .. }) => {
                let weight = pass.tensor(step.operands[1]);
                let (channels, taps) = (weight.rows, weight.columns);
                let values =
                    (0..channels * taps).map(|at| *weight.element::<S>(at / taps, at % taps));
                Some(Ok(Self::Conv(ConvState::new(values.collect(), taps), vec![0.0; channels])))
            }
            Action::Compute(Kernel::DeltaRule(heads)) => {
                Some(Memory::new(state_floats(heads), "the recurrent state").map(Self::DeltaRule))
            }
            _ => None,
        }
    }

    /// Runs the step on the tokens of the pass, or in one over single tokens on that `token`.
    ///
    /// # Safety
    /// As for [`Pass::compute`], and `step` is the one that this state was made for.
    pub(crate) unsafe fn advance<S: Simd>(
        &mut self,
        pass: &Pass<'_>,
        step: &Step,
        token: Option<usize>,
    ) {
        let positions =
            &pass.tokens.positions[token.map_or(0..pass.tokens.ids.len(), |it| it..it + 1)];
        let channels = |id: ValueId| match token {
            Some(token) => Channels { panels: pass.vector(id, token), is_vector: true },
            None => Channels::matrix(pass.tensor(id)),
        };
        let out = channels(step.results[0]);
        // The spare rows of the last panel must be finite.
        let last_panel = (out.panels.panels::<S>() - 1) * S::LANES..out.panels.rows;
        out.panels.block::<S>(last_panel, 0..out.panels.columns).clear::<S>();
        match (self, &step.action) {
            (Self::Conv(state, row), _) => {
                let x = channels(step.operands[0]);
                for (token, &position) in positions.iter().enumerate() {
                    row.iter_mut()
                        .enumerate()
                        .for_each(|(at, value)| *value = *x.at::<S>(token, at));
                    state.step(row, position as usize);
                    row.iter().enumerate().for_each(|(at, &value)| *out.at::<S>(token, at) = value);
                }
            }
            (Self::DeltaRule(state), &Action::Compute(Kernel::DeltaRule(heads))) => {
                let operands = std::array::from_fn(|index| channels(step.operands[index]));
                let rule =
                    DeltaRule { heads, operands, positions, workspace: pass.workspace(step) };
                rule.forward::<S>(
                    &pass.model.pool,
                    Some(Panels::new(state.at(0), 0, 1, S::LAYOUT)),
                    out,
                );
            }
            (Self::DeltaRule(_), _) => unreachable!("the state of another step"),
        }
    }
}
