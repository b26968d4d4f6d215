//! Sums, products, SwiGLU and fake quantisation.

use anetrain_ir::Type;

use super::ports::Span;
use super::scaled::{Lowering, ScaledNode, matrix_probe};
use crate::graph::{Binary, Constant, Id, Kind};
use crate::scaling::{Bound, Exponent, Mantissa, TARGET, TRUE_SIZE_TARGET, WEIGHT_TARGET};

/// The largest remainder of a sum, as a share of the sum: one step of fp16.
const REMAINDER_SHARE: f32 = 1.0 / 1024.0;

impl Lowering {
    pub fn add(&mut self, a: &ScaledNode, b: &ScaledNode) -> ScaledNode {
        let ([left, right], exponent) = self.align(a, b);
        a.derived(self.graph.add(left, right), exponent)
    }

    /// The operand for what an earlier sum's rounding lost.
    pub fn remainder_operand(&mut self, index: usize, ty: Type) -> ScaledNode {
        let operand = self.operand(index, ty);
        self.inputs[index].probe = -REMAINDER_SHARE..REMAINDER_SHARE;
        operand
    }

    /// `x + y + remainder`, by Kahan's summation. `remainder`, which is stored at the exponent of
    /// `x`, becomes what the sum's rounding lost, at the exponent of the sum.
    pub fn add_with_remainder(
        &mut self,
        x: &ScaledNode,
        y: &ScaledNode,
        remainder: &mut ScaledNode,
    ) -> ScaledNode {
        let ([left, right], exponent) = self.align(x, y);
        let earlier = self.stored_at(&x.viewed(remainder.node), 1.0, &exponent);
        let addend = self.graph.add(right, earlier.node);
        let sum = x.derived(self.graph.add(left, addend), exponent);
        let added = self.graph.sub(sum.node, left);
        let bound = self.bound(&sum).times(REMAINDER_SHARE);
        *remainder = sum.viewed(self.graph.sub(addend, added)).within(bound);
        sum
    }

    /// Brings two addends to one exponent.
    fn align(&mut self, a: &ScaledNode, b: &ScaledNode) -> ([Id; 2], Exponent) {
        let addends = [a, b].map(|x| self.bounded(x));
        let exponent =
            self.scaling.free_exponent(addends.iter().map(|x| x.exponent.clone()).collect());
        // Each addend is checked, as opposite overflows can give a finite sum on an M1 (R39).
        let aligned = addends.map(|x| {
            let stored_at = self.stored_at(&x, 1.0, &exponent);
            self.limit(&stored_at, TARGET - 1).node
        });
        (aligned, exponent)
    }

    pub fn mul(&mut self, a: &ScaledNode, b: &ScaledNode) -> ScaledNode {
        let b = self.rescale(b, 1.0, TARGET);
        self.limited_product(a.node, &a.exponent, &b)
    }

    fn limited_product(&mut self, a: Id, exponent: &Exponent, b: &ScaledNode) -> ScaledNode {
        let product = b.derived(self.graph.mul(a, b.node), exponent + &b.exponent);
        self.limit(&product, TARGET)
    }

    pub fn scale(&mut self, x: &ScaledNode, factor: f32) -> ScaledNode {
        let power = if factor == 0.0 { 0 } else { factor.abs().log2().ceil() as i32 };
        let bound = Some(self.bound(x).times(2f32.powi(power)));
        let shifted =
            ScaledNode { exponent: &x.exponent - &Exponent::constant(power), bound, ..x.clone() };
        self.rescale(&shifted, factor / 2f32.powi(power), TARGET)
    }

    /// The gate at its true size, and its sigmoid.
    fn sigmoid(&mut self, gate: &ScaledNode) -> (Id, Id) {
        let gate = self.unscale(gate, 1.0, TRUE_SIZE_TARGET).node;
        (gate, self.graph.map(Kind::Sigmoid, gate))
    }

    pub fn glu(&mut self, x: &ScaledNode, gate: &ScaledNode) -> ScaledNode {
        let (_, sigmoid) = self.sigmoid(gate);
        x.derived(self.graph.mul(x.node, sigmoid), x.exponent.clone())
    }

    pub fn swiglu(&mut self, gate: &ScaledNode, up: &ScaledNode) -> ScaledNode {
        let (_, sigmoid) = self.sigmoid(gate);
        let silu = self.graph.mul(gate.node, sigmoid);
        let up = self.rescale(up, 1.0, TARGET);
        self.limited_product(silu, &gate.exponent, &up)
    }

    pub fn swiglu_grad(
        &mut self,
        dy: &ScaledNode,
        gate: &ScaledNode,
        up: &ScaledNode,
    ) -> [ScaledNode; 2] {
        let (true_gate, sigmoid) = self.sigmoid(gate);
        let graph = &mut self.graph;
        let one = graph.scalar(1.0);
        let (true_silu, complement) = (graph.mul(true_gate, sigmoid), graph.sub(one, sigmoid));
        let bend = graph.mul(true_silu, complement);
        let slope = graph.add(sigmoid, bend);
        let (slope_up, silu) = (graph.mul(slope, up.node), graph.mul(gate.node, sigmoid));
        let dy = self.rescale(dy, 1.0, TARGET);
        [
            self.limited_product(slope_up, &up.exponent, &dy),
            self.limited_product(silu, &gate.exponent, &dy),
        ]
    }

    pub fn sum_tokens(&mut self, dy: &ScaledNode) -> ScaledNode {
        let dy = self.rescale(dy, 1.0, TARGET);
        let sum = ScaledNode::new(self.graph.sum(dy.node, &[3]), dy.exponent, Span::Whole);
        self.limit(&sum, TARGET)
    }

    pub fn fake_quant(&mut self, x: &ScaledNode, scale: &ScaledNode, ty: Type) -> ScaledNode {
        let step = self.bound(scale);
        let index = match self.graph.node(scale.node).kind {
            Kind::Constant(Constant::Scalar(step)) => return self.requantize(x, step),
            Kind::Input(index) => index,
            _ => unreachable!("a verified program's scales are parameters"),
        };
        let is_weight = !ty.is_activation();
        let probe_step = if is_weight { 2.0 * matrix_probe(ty.width()) } else { 4.0 } / 127.0;
        self.inputs[index].probe = probe_step..probe_step * 1.1;

        // Layers share this program but not their scales, and `quantize` takes only a constant.
        // So it gets a scale of 1, between the two multiplies that it would have made itself.
        let inverse = self.factor(Mantissa::InverseOf(step), -&x.exponent, x.span);
        let steps = self.graph.mul(x.node, inverse);
        let codes = self.graph.map(Kind::Requantize(1.0), steps);
        let exponent = self.scaling.free_exponent(vec![x.exponent.clone()]);
        let factor = self.factor(Mantissa::Of(step), exponent.clone(), x.span);
        let rounded = ScaledNode::new(self.graph.mul(codes, factor), exponent, x.span)
            .within(step.times(128.0));
        self.limit(&rounded, if is_weight { WEIGHT_TARGET } else { TARGET })
    }

    /// The deployed form, in which the compiler finds a `dequantize` right before its `conv`.
    fn requantize(&mut self, x: &ScaledNode, step: f32) -> ScaledNode {
        let x = self.unscale(x, 1.0, TRUE_SIZE_TARGET);
        let rounded = self.graph.map(Kind::Requantize(step), x.node);
        x.viewed(rounded).within(Bound::constant(128.0 * step))
    }

    /// `mask`, whose ones become so negative that a softmax ignores them, added to `scores`.
    /// The mask is a run-time input and finite (R19, R39).
    pub fn masked(&mut self, scores: Id, mask: Id) -> Id {
        let penalty = self.graph.with_scalar(Binary::Mul, mask, -30000.0);
        self.graph.add(scores, penalty)
    }
}
