//! Matrix products, on weights that are inputs or constants.

use anetrain_ir::{Type, int8};
use half::f16;

use super::ports::{Span, port_shape};
use super::scaled::{Lowering, ScaledNode};
use crate::buffer::amax_of;
use crate::constants::ConstantWeight;
use crate::graph::{Constant, Id, Kind, Matrices, Product, matrix_shape, padded};
use crate::scaling::{Bound, Exponent, PRODUCT_TARGET, Scale, TRUE_SIZE_TARGET, WEIGHT_TARGET};

impl Lowering {
    pub fn constant(&mut self, weight: &ConstantWeight, ty: Type) -> ScaledNode {
        let amax = amax_of(&weight.values);
        let is_moderate = (1.0 / 16.0..=16.0).contains(&amax)
            || weight.int8_scale.is_some()
            || ty == Type::Vector(1);
        let scale =
            if is_moderate { Scale::unscaled(amax) } else { Scale::fitting(amax, WEIGHT_TARGET) };
        let factor = scale.factor();
        let constant = match weight.int8_scale {
            _ if ty == Type::Vector(1) => Constant::Scalar(weight.values[0]),
            Some(scale) => {
                Constant::Int8 { codes: weight.padded(ty, |x| int8::quantize(x, scale)), scale }
            }
            None => Constant::Half(weight.padded(ty, |x| f16::from_f32(x * factor))),
        };
        let shape = match ty {
            Type::Vector(1) => [1; 4],
            Type::Matrix(rows, columns) => [padded(rows), padded(columns), 1, 1],
            Type::Vector(_) | Type::Activation(_) => port_shape(ty, self.geometry),
        };
        let node = self.graph.push(Kind::Constant(constant), &[], shape);
        ScaledNode::new(node, Exponent::constant(scale.exponent), Span::Whole)
            .within(Bound::constant(amax))
    }

    /// `w · x`, or `wᵀ · x`.
    pub fn linear(&mut self, x: &ScaledNode, w: &ScaledNode, transposed: bool) -> ScaledNode {
        let is_int8 = matches!(self.graph.node(w.node).kind, Kind::Constant(Constant::Int8 { .. }))
            && matches!(self.graph.node(x.node).kind, Kind::Requantize(_));
        let x = if is_int8 { x.clone() } else { self.adjustable(x, PRODUCT_TARGET) };
        let product = self.apply(w.node, x.node, transposed);
        let y = self.measured(product, &x.exponent + &w.exponent, x.span);
        self.limit(&y, if is_int8 { TRUE_SIZE_TARGET } else { PRODUCT_TARGET })
    }

    /// The bare product of a matrix and `[1, C, 1, T]`. A run-time weight needs `matmul` (R22).
    pub fn apply(&mut self, w: Id, x: Id, transposed: bool) -> Product {
        if let Kind::Constant(_) = self.graph.node(w).kind {
            return self.graph.convolve(x, w);
        }
        self.activations(self.graph.matrix(w).transposed_if(transposed), self.graph.matrix(x))
    }

    /// A product whose result has a column for each token.
    pub fn activations(&mut self, w: Matrices, x: Matrices) -> Product {
        let product = self.graph.product(w, x);
        Product { node: self.graph.reshape(product.node, [1, w.rows(), 1, x.columns()]), ..product }
    }

    /// A product whose result is a matrix. Activations count as `[C, T]`.
    ///
    /// One operand must have a free exponent. If neither has, the smaller one is rescaled, and else
    /// `b`: in a weight's gradient, `a` is the gradient, which spreads wider and should stay high.
    pub fn weight_product(
        &mut self,
        a: &ScaledNode,
        b: &ScaledNode,
        transposed: [bool; 2],
    ) -> ScaledNode {
        let mut operands = [a.clone(), b.clone()];
        if !self.scaling.is_adjustable(&(&a.exponent + &b.exponent)) {
            let [a_size, b_size] =
                [a, b].map(|x| self.graph.shape(x.node).iter().product::<usize>());
            let smaller = &mut operands[usize::from(b_size <= a_size)];
            *smaller = self.adjustable(smaller, PRODUCT_TARGET);
        }
        let [left, right] = [0, 1]
            .map(|side| self.graph.matrix(operands[side].node).transposed_if(transposed[side]));
        let mut product = self.graph.product(left, right);
        product.node = self.graph.reshape(product.node, matrix_shape(left.rows(), right.columns()));
        let exponent = &operands[0].exponent + &operands[1].exponent;
        let product = self.measured(product, exponent, Span::Whole);
        self.limit(&product, PRODUCT_TARGET)
    }

    /// A product, with the report that guards it.
    pub fn measured(&mut self, product: Product, exponent: Exponent, span: Span) -> ScaledNode {
        let bound = self.report(product.amax, exponent.clone(), span);
        ScaledNode::new(product.node, exponent, span).within(bound)
    }
}
