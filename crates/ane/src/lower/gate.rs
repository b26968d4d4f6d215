//! Gates, as `x / (1 + exp(-gate))`. The engine's own sigmoid is a coarse table (R40).
//!
//! Below a gate of -11 the divisor overflows, on purpose: the quotient is then zero, as it should be.

use anetrain_ir::Activation;

use super::scaled::{Lowering, ScaledNode};
use super::sum_of_products::Term;
use crate::graph::{Binary, Graph, Id, Kind};
use crate::scaling::{Bound, Exponent, PRODUCT_TARGET, TRUE_SIZE_TARGET};

/// `up` is stored low, so that it can multiply the activation at its true size, and in the backward
/// pass a gradient, with no pass to rescale either.
const UP_TARGET: i32 = 6;
/// The steepest slope of either activation, and how far they go below zero.
const STEEPEST: f32 = 1.13;
const LOWEST: f32 = 0.28;
/// GELU is fully open or shut well within this range, in which its cube cannot overflow.
const GELU_RANGE: Kind = Kind::Clip(-8.0, 8.0);

/// `activation(gate) · up`, and its slope in each operand. With no `up`, that counts as 1.
pub struct Gated {
    pub result: ScaledNode,
    pub gate_slope: ScaledNode,
    pub up_slope: ScaledNode,
}

/// From minus `x`: the activation `x · sigmoid(u)`, and its slope
/// `(1 + (x - activation) · u') / (1 + exp(-u))`.
///
/// Both sides of each quotient are negated, so that `exp` needs no pass to negate its operand.
fn activate(graph: &mut Graph, activation: Activation, negated: Id) -> [Id; 2] {
    let (mut logit, mut logit_slope) = (negated, None);
    if activation == Activation::Gelu {
        let ([linear, cubic], clipped) = (Activation::GELU_TERMS, graph.map(GELU_RANGE, negated));
        let square = graph.mul(clipped, clipped);
        let [ratio, slope] = [cubic, 3.0 * cubic].map(|factor| {
            let bend = graph.with_scalar(Binary::Mul, square, factor);
            graph.with_scalar(Binary::Add, bend, linear)
        });
        (logit, logit_slope) = (graph.mul(clipped, ratio), Some(slope));
    }
    let divisor = graph.map(Kind::OnePlusExp { negated: true }, logit);
    let activated = graph.binary(Binary::Div, negated, divisor);
    let mut shortfall = graph.add(negated, activated);
    if let Some(slope) = logit_slope {
        let clipped = graph.map(GELU_RANGE, shortfall);
        shortfall = graph.mul(clipped, slope);
    }
    let dividend = graph.with_scalar(Binary::Add, shortfall, -1.0);
    [activated, graph.binary(Binary::Div, dividend, divisor)]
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

    /// Minus a gate, at its true size.
    pub fn negated_gate(&mut self, gate: &ScaledNode) -> ScaledNode {
        self.unscale(gate, -1.0, TRUE_SIZE_TARGET)
    }

    /// The same for a gate that is a product, whose narrower operand takes the factor.
    pub fn negated_product(&mut self, Term { x, w, transposed, .. }: &Term) -> ScaledNode {
        let x = self.bounded(x);
        let x = self.stored_at(&x, -1.0, &-&w.exponent);
        let x = self.limit(&x, TRUE_SIZE_TARGET);
        let product = self.apply(w.node, x.node, *transposed);
        let negated = self.measured(product, Exponent::default(), x.span);
        self.limit(&negated, TRUE_SIZE_TARGET)
    }

    pub fn gated(
        &mut self,
        activation: Activation,
        negated: &ScaledNode,
        up: Option<&ScaledNode>,
    ) -> Gated {
        let up = up.map(|up| self.adjustable(up, UP_TARGET));
        let [activated, slope] = activate(&mut self.graph, activation, negated.node);
        let gate_slope = match &up {
            Some(up) => up
                .viewed(self.graph.mul(slope, up.node))
                .within(up.bound.map(|it| it.times(STEEPEST))),
            None => negated.viewed(slope).within(Bound::constant(STEEPEST)),
        };
        // The gate's own bound would be far too high if its largest values shut their channels.
        let highest = self.graph.max(activated, &[1]);
        let highest = self.report(highest, Exponent::default(), negated.span);
        let up_slope = negated
            .viewed(activated)
            .within(self.scaling.sum_of([highest, Bound::constant(LOWEST)]));
        let result =
            up.map_or(up_slope.clone(), |up| self.bounded_mul(&up, &up_slope, PRODUCT_TARGET));
        Gated { result, gate_slope, up_slope }
    }

    /// The gradient of each operand, from the slope in it.
    pub fn gated_grad(&mut self, dy: &ScaledNode, slopes: &[ScaledNode]) -> Vec<ScaledNode> {
        let dy = self.adjustable(dy, PRODUCT_TARGET);
        slopes.iter().map(|slope| self.bounded_mul(&dy, slope, PRODUCT_TARGET)).collect()
    }
}
