//! Gates, as `x / (1 + exp(-gate))`. The engine's own sigmoid is a coarse table (R40).
//!
//! Below a gate of -11 the divisor overflows, on purpose: the quotient is then zero, as it should be.

use super::scaled::{Lowering, ScaledNode};
use crate::graph::{Binary, Kind};
use crate::scaling::{Bound, Exponent, PRODUCT_TARGET, TRUE_SIZE_TARGET};

/// SwiGLU's `up` is stored low, so that it can multiply the gate at its true size, and in the
/// backward pass a gradient, with no pass to rescale either.
const UP_TARGET: i32 = 6;
/// SiLU's steepest slope, and how far it goes below zero.
const STEEPEST: f32 = 1.1;
const LOWEST: f32 = 0.28;

/// SwiGLU's result, and its slope in each operand.
pub struct SwiGlu {
    pub gated: ScaledNode,
    pub gate_slope: ScaledNode,
    pub up_slope: ScaledNode,
}

impl Lowering {
    /// A gate that overflows at its true size is still fully open or shut, so it needs no limit.
    pub fn glu(&mut self, x: &ScaledNode, gate: &ScaledNode) -> ScaledNode {
        let gate = self.bounded(gate);
        let negated = self.stored_at(&gate, -1.0, &Exponent::default());
        let divisor = self.graph.map(Kind::OnePlusExp { negated: false }, negated.node);
        let x = self.bounded(x);
        x.viewed(self.graph.binary(Binary::Div, x.node, divisor))
    }

    pub fn swiglu(&mut self, gate: &ScaledNode, up: &ScaledNode) -> SwiGlu {
        // Both sides of each quotient are negated, so that `exp` needs no pass to negate its operand.
        let negated = self.unscale(gate, -1.0, TRUE_SIZE_TARGET);
        let up = self.adjustable(up, UP_TARGET);
        let graph = &mut self.graph;
        let divisor = graph.map(Kind::OnePlusExp { negated: true }, negated.node);
        let silu = graph.binary(Binary::Div, negated.node, divisor);
        // SiLU's slope is `(1 + gate - silu) / (1 + exp(-gate))`.
        let shortfall = graph.add(negated.node, silu);
        let dividend = graph.with_scalar(Binary::Add, shortfall, -1.0);
        let slope = graph.binary(Binary::Div, dividend, divisor);
        let gate_slope =
            up.viewed(graph.mul(slope, up.node)).within(up.bound.map(|it| it.times(STEEPEST)));
        // The gate's own bound would be far too high if its largest values shut their channels.
        let highest = graph.max(silu, &[1]);
        let highest = self.report(highest, Exponent::default(), gate.span);
        let bound = self.scaling.sum_of([highest, Bound::constant(LOWEST)]);
        let up_slope = negated.viewed(silu).within(bound);
        SwiGlu { gated: self.bounded_mul(&up, &up_slope), gate_slope, up_slope }
    }

    /// The gradients of the gate and of up, from the slopes in each.
    pub fn swiglu_grad(&mut self, dy: &ScaledNode, slopes: [&ScaledNode; 2]) -> [ScaledNode; 2] {
        let dy = self.adjustable(dy, PRODUCT_TARGET);
        slopes.map(|slope| self.bounded_mul(&dy, slope))
    }

    /// `a · b`, which the two bounds keep in range with no report of its own.
    fn bounded_mul(&mut self, a: &ScaledNode, b: &ScaledNode) -> ScaledNode {
        let bounds = [a, b].map(|x| self.bound(x));
        let product = a.derived(self.graph.mul(a.node, b.node), &a.exponent + &b.exponent);
        let product = product.within(self.scaling.product_of(bounds));
        self.limit(&product, PRODUCT_TARGET)
    }
}
