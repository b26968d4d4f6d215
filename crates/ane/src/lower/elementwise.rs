//! Sums, products and fake quantisation.

use anetrain_ir::Type;

use super::ports::Span;
use super::scaled::{Lowering, ScaledNode, matrix_probe};
use crate::graph::{Constant, Id, Kind};
use crate::scaling::{Bound, Mantissa, TARGET, TRUE_SIZE_TARGET, WEIGHT_TARGET};

/// The largest remainder of a sum, as a share of the sum: one step of fp16.
const REMAINDER_SHARE: f32 = 1.0 / 1024.0;

impl Lowering {
    pub fn add(&mut self, a: &ScaledNode, b: &ScaledNode) -> ScaledNode {
        let [left, right] = self.align(a, b);
        self.sum_of_aligned([&left, &right], right.node)
    }

    /// The first of `addends` plus `addend`, which is the second or differs from it by a remainder.
    fn sum_of_aligned(&mut self, addends: [&ScaledNode; 2], addend: Id) -> ScaledNode {
        let bounds = addends.map(|x| self.bound(x));
        let sum = addends[0].viewed(self.graph.add(addends[0].node, addend));
        sum.within(self.scaling.sum_of(bounds))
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
        let [left, right] = self.align(x, y);
        let earlier = self.stored_at(&x.viewed(remainder.node), 1.0, &left.exponent);
        let addend = self.graph.add(right.node, earlier.node);
        let sum = self.sum_of_aligned([&left, &right], addend);
        let added = self.graph.sub(sum.node, left.node);
        let bound = self.bound(&sum).times(REMAINDER_SHARE);
        *remainder = sum.viewed(self.graph.sub(addend, added)).within(bound);
        sum
    }

    /// Brings two addends to one exponent.
    fn align(&mut self, a: &ScaledNode, b: &ScaledNode) -> [ScaledNode; 2] {
        let addends = [a, b].map(|x| self.bounded(x));
        let exponent =
            self.scaling.free_exponent(addends.iter().map(|x| x.exponent.clone()).collect());
        // Each addend is checked, as opposite overflows can give a finite sum on an M1 (R39).
        addends.map(|x| {
            let stored_at = self.stored_at(&x, 1.0, &exponent);
            self.limit(&stored_at, TARGET - 1)
        })
    }

    pub fn mul(&mut self, a: &ScaledNode, b: &ScaledNode) -> ScaledNode {
        let b = self.rescale(b, 1.0, TARGET);
        let product = b.derived(self.graph.mul(a.node, b.node), &a.exponent + &b.exponent);
        self.limit(&product, TARGET)
    }

    pub fn scale(&mut self, x: &ScaledNode, factor: f32) -> ScaledNode {
        let (shifted, mantissa) = self.bounded(x).times(factor);
        if mantissa == 1.0 { shifted } else { self.rescale(&shifted, mantissa, TARGET) }
    }

    /// `factor` is a vector of one element.
    pub fn scale_by(&mut self, x: &ScaledNode, factor: &ScaledNode) -> ScaledNode {
        let factor = factor.viewed(self.graph.slice(factor.node, [0; 4], [1; 4]));
        let factor = self.rescale(&factor, 1.0, TARGET);
        self.bounded_mul(x, &factor, TARGET)
    }

    /// `a · b`, which the two bounds keep in range with no report of its own.
    pub fn bounded_mul(&mut self, a: &ScaledNode, b: &ScaledNode, target: i32) -> ScaledNode {
        let bound = self.bound_of_product([a, b]);
        let product = a.derived(self.graph.mul(a.node, b.node), &a.exponent + &b.exponent);
        let product = product.within(bound);
        self.limit(&product, target)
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
}
