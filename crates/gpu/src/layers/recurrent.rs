//! Binds the steps that carry a state other than keys and values.

use anetrain_ir::DeltaHeads;
use wgpu::Buffer;

use super::{Binder, Operand};
use crate::kernels::{Grid, Kernel};
use crate::launch::{Sequence, shape};

/// The most turns of a shader's loops in one launch. Mesa's software driver ends them there.
const MOST_TURNS: usize = 60_000;

impl Binder<'_> {
    pub(super) fn conv(
        &self,
        sequence: &mut Sequence,
        x: Operand<'_>,
        weight: &Buffer,
        taps: usize,
        y: Operand<'_>,
    ) {
        let history = self.context.storage(4 * taps * x.1.width);
        for remembers in [0, 1] {
            let (grid, words) = (
                Grid::per_item(Kernel::Conv, x.1.width),
                shape(&[x.1, y.1], &[taps, remembers], &[]),
            );
            sequence.push(&[grid], &words, &[x.0, &self.tokens, weight, &history, y.0]);
        }
    }

    pub(super) fn delta_rule(
        &self,
        sequence: &mut Sequence,
        operands: [Operand<'_>; 6],
        heads: DeltaHeads,
        y: Operand<'_>,
    ) {
        let ([q, k, v, step, log_rate, strength], tokens) = (operands, self.sizes.pass_tokens);
        let gates = self.context.storage(8 * tokens * heads.value);
        let (grid, words) = (
            Grid::per_item(Kernel::Gates, heads.value),
            shape(&[step.1, log_rate.1, strength.1], &[], &[]),
        );
        sequence.push(&[grid], &words, &[step.0, log_rate.0, strength.0, &self.tokens, &gates]);

        let state = self.context.storage(4 * heads.state_elements());
        let most = (MOST_TURNS / (2 * heads.key_size + 3)).max(1);
        for first in (0..tokens).step_by(most) {
            let grid = Grid { tokens, ..Grid::per_item(Kernel::DeltaRule, v.1.width) };
            let sizes = [heads.key_size, heads.value_size, heads.group(), first, first + most];
            let words = shape(&[q.1, k.1, v.1, y.1], &sizes, &[]);
            sequence.push(&[grid], &words, &[q.0, k.0, v.0, &gates, &state, y.0]);
        }
    }
}
