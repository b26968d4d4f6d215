//! RoPE. Its factor multiplies the small tables of angles, so a change of scale costs no pass.

use std::f32::consts::SQRT_2;

use anetrain_ir::Rotation;

use super::ports::{Span, Table, Turn};
use super::scaled::{Lowering, ScaledNode};
use crate::graph::{Id, padded};
use crate::scaling::{Exponent, Mantissa, PRODUCT_TARGET, TARGET};

/// No chip has a longer axis (R11).
const LAST_POSITION: u32 = 65_535;

impl Lowering {
    /// `x · mantissa`, turned, at a new free exponent.
    pub fn rope(&mut self, x: &ScaledNode, mantissa: f32, width: usize, turn: Turn) -> ScaledNode {
        let exponent = self.scaling.free_exponent(vec![x.exponent.clone()]);
        self.rope_at(x, mantissa, width, turn, exponent)
    }

    /// `rope(biased) - bias`, where `biased` is `unbiased + bias`.
    ///
    /// Softmax ignores what is common to a query's scores, so any one vector can be taken from all
    /// keys. Large biases sit in slow pairs, which hardly turn, so this leaves small keys and small
    /// scores. The vector depends on no token, so nothing crosses examples or comes from the future.
    /// It is computed as `unbiased + (rope - 1)(biased)`, in which nothing large has to cancel.
    pub fn centred_keys(
        &mut self,
        unbiased: &ScaledNode,
        biased: &ScaledNode,
        width: usize,
        rotation: &Rotation,
    ) -> ScaledNode {
        self.scaling.has_biased_scores = true;
        let turn = Turn { rotation: rotation.clone(), inverse: false, less_one: true };
        let change = self.rope(biased, 1.0, width, turn);
        self.add(unbiased, &change)
    }

    /// `x · mantissa`, turned, and stored at `exponent`.
    pub fn rope_at(
        &mut self,
        x: &ScaledNode,
        mantissa: f32,
        width: usize,
        turn: Turn,
        exponent: Exponent,
    ) -> ScaledNode {
        // If `x` were stored far above the result, the tables would turn subnormal.
        let is_adjustable = self.scaling.is_adjustable(&x.exponent);
        let is_at_true_size = exponent == Exponent::default();
        let x =
            self.limit(x, if is_adjustable && is_at_true_size { TARGET } else { PRODUCT_TARGET });
        // The largest that the magnitudes of a cosine and a sine add up to.
        let turning = (SQRT_2 * turn.rotation.gain_at(LAST_POSITION) as f32).abs();
        let turns_all = 2 * turn.rotation.pairs() == turn.rotation.head_size;
        let growth = mantissa.abs()
            * if turn.less_one {
                1.0 + turning
            } else if turns_all {
                turning
            } else {
                turning.max(1.0)
            };
        let factor =
            self.factor(Mantissa::Constant(mantissa), &exponent - &x.exponent, Span::Columns);
        let (size, count) = (turn.rotation.head_size, width / turn.rotation.head_size);
        let y = match self.rewrites.rope_as_sum && turns_all && size == padded(size) {
            true => self.turn_by_sum(x.node, count, turn, factor),
            false => self.turn_by_product(x.node, count, turn, factor),
        };
        let y = x.derived(self.join_heads(y, count, size), exponent);
        self.limit(&y.within(x.bound.map(|bound| bound.times(growth))), TARGET)
    }

    fn scaled_table(&mut self, table: Table, factor: Id) -> Id {
        let table = self.table(table);
        self.graph.mul(table, factor)
    }

    /// `x · cosines`, plus its quarter turn times the sines (R21).
    fn turn_by_product(&mut self, x: Id, count: usize, turn: Turn, factor: Id) -> Id {
        let (size, pairs) = (turn.rotation.head_size, turn.rotation.pairs());
        let heads = self.split_heads(x, count, size);
        let cosines = self.scaled_table(Table::Cosines(turn.clone()), factor);
        let sines = self.scaled_table(Table::Sines(turn), factor);
        let quarter_turn = self.table(Table::QuarterTurn { count, size, pairs });
        let graph = &mut self.graph;
        let turned = graph.matmul(quarter_turn, heads, [false, false]);
        let (along, across) = (graph.mul(heads, cosines), graph.mul(turned, sines));
        graph.add(along, across)
    }

    /// Each pair times its 2 × 2 matrix, as a broadcast multiply and a sum over the pair.
    fn turn_by_sum(&mut self, x: Id, count: usize, turn: Turn, factor: Id) -> Id {
        let (size, tokens) = (turn.rotation.head_size, self.geometry.tokens());
        let matrices = self.scaled_table(Table::Turns(turn), factor);
        let graph = &mut self.graph;
        let heads = graph.reshape(x, [count, 1, size, tokens]);
        let terms = graph.mul(heads, matrices);
        let pairs = graph.reshape(terms, [2 * count, 2, size / 2, tokens]);
        graph.sum(pairs, &[1])
    }
}
