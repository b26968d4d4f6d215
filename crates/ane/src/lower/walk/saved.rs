//! Computes the tensors that a forward kernel can save, unless this kernel is given them.

use anetrain_ir::{Op, Value};

use super::{Walk, query_factor};
use crate::lower::ports::Turn;
use crate::lower::saved::{Saved, SavedKind};
use crate::lower::scaled::ScaledNode;
use crate::scaling::{Exponent, TARGET};

impl Walk<'_> {
    pub(super) fn weights_of(&self, op: &Op) -> Vec<Saved<Value>> {
        Saved::weights_of(op, self.lowering.rewrites.tiling, self.lowering.geometry.seq)
    }

    pub(super) fn known(&self, saved: &Saved<Value>) -> Option<&ScaledNode> {
        self.saved.iter().find(|(known, _)| known == saved).map(|(_, node)| node)
    }

    /// Each tensor that is [`Saved::useful_to`] the op.
    pub(super) fn saved_for(&mut self, op: &Op) -> Vec<ScaledNode> {
        Saved::useful_to(self.function, op).into_iter().map(|saved| self.saved(saved)).collect()
    }

    /// The operand that holds `saved` if there is one, and else what computes it.
    pub fn saved(&mut self, saved: Saved<Value>) -> ScaledNode {
        if let Some(node) = self.known(&saved) {
            return node.clone();
        }
        let first = saved.of[0];
        let node = match saved.kind {
            SavedKind::Unit { size, epsilon } => {
                let (runs, x) = (self.runs(first, size), self.value(first));
                self.lowering.normalize(&x, runs, epsilon).unit
            }
            SavedKind::InverseRms { size, epsilon } => {
                let (runs, x) = (self.runs(first, size), self.value(first));
                self.lowering.inverse_rms(&x, runs, epsilon)
            }
            SavedKind::Gated(activation)
            | SavedKind::GateSlope(activation)
            | SavedKind::UpSlope(activation) => {
                let (gate, up) =
                    (self.negated_gate(first), saved.of.get(1).map(|&up| self.value(up)));
                let all = self.lowering.gated(activation, &gate, up.as_ref());
                let kinds = [SavedKind::Gated, SavedKind::GateSlope, SavedKind::UpSlope];
                let each = kinds.map(|kind| Saved::new(kind(activation), &saved.of));
                self.saved.extend(each.into_iter().zip([all.result, all.gate_slope, all.up_slope]));
                return self.saved(saved);
            }
            SavedKind::Weights { .. } => {
                unreachable!("attention is lowered before its weights are saved")
            }
            SavedKind::Queries(heads) => {
                let queries = self.at_true_size(first, query_factor(heads));
                self.lowering.scaled_by_token(&queries, heads.query, heads)
            }
            SavedKind::Keys(heads) => {
                let keys =
                    self.centred_keys(first).unwrap_or_else(|| self.at_true_size(first, 1.0));
                self.lowering.scaled_by_token(&keys, heads.key_value, heads)
            }
            SavedKind::Values(heads) => {
                let values = self.value(first);
                let values = self.lowering.attention_values(&values);
                self.lowering.scaled_by_token(&values, heads.key_value, heads)
            }
        };
        self.saved.push((saved, node.clone()));
        node
    }

    fn negated_gate(&mut self, gate: Value) -> ScaledNode {
        let is_narrower =
            |op: &Op| op.as_linear().is_some_and(|(x, _)| self.width(x) < self.width(gate));
        match self
            .function
            .maker(gate)
            .filter(|op| self.constants.is_empty() && is_narrower(op))
            .and_then(|_| self.term(gate))
        {
            Some(term) => self.lowering.negated_product(&term),
            None => {
                let gate = self.value(gate);
                self.lowering.negated_gate(&gate)
            }
        }
    }

    /// `value · factor`. If RoPE makes the value, its tables take the change of scale.
    fn at_true_size(&mut self, value: Value, factor: f32) -> ScaledNode {
        if let Some(&Op::Rope { x, ref rotation, inverse }) = self.function.maker(value) {
            let (width, x, turn) = (self.width(x), self.value(x), Turn::new(rotation, inverse));
            return self.lowering.rope_at(&x, factor, width, turn, Exponent::default());
        }
        let value = self.value(value);
        self.lowering.unscale(&value, factor, TARGET)
    }

    /// Keys that had a bias before RoPE, less that bias, at their true size.
    fn centred_keys(&mut self, keys: Value) -> Option<ScaledNode> {
        let Op::Rope { x, rotation, inverse: false } = self.function.maker(keys)? else {
            return None;
        };
        let &Op::AddBias { x: unbiased, .. } = self.function.maker(*x)? else { return None };
        let (width, unbiased, biased) = (self.width(*x), self.value(unbiased), self.value(*x));
        let centred = self.lowering.centred_keys(&unbiased, &biased, width, rotation);
        Some(self.lowering.unscale(&centred, 1.0, TARGET))
    }
}
