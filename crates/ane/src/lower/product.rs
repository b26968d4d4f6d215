//! Matrix products, on weights that are inputs or constants.

use anetrain_ir::{Type, int8};
use half::f16;

use super::ports::{Span, port_shape};
use super::scaled::{Lowering, ScaledNode};
use crate::buffer::amax_of;
use crate::constants::ConstantWeight;
use crate::graph::{Constant, Id, Kind, padded};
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
        let x = if is_int8 { x.clone() } else { self.shared_rescale(x, PRODUCT_TARGET) };
        let y = x.derived(self.apply(w.node, x.node, transposed), &x.exponent + &w.exponent);
        self.limit(&y, if is_int8 { TRUE_SIZE_TARGET } else { PRODUCT_TARGET })
    }

    /// The bare product of a matrix and `[1, C, 1, T]`. A run-time weight needs `matmul` (R22).
    pub fn apply(&mut self, w: Id, x: Id, transposed: bool) -> Id {
        let tokens = self.geometry.tokens();
        if let Kind::Constant(_) = self.graph.node(w).kind {
            return self.graph.push(Kind::Conv, &[x, w], [1, self.graph.shape(w)[0], 1, tokens]);
        }
        let x = self.as_matrix(x);
        let y = self.graph.matmul(w, x, [transposed, false]);
        self.graph.reshape(y, [1, self.graph.shape(y)[2], 1, tokens])
    }

    /// A product whose result is a matrix. Activations count as `[C, T]`.
    pub fn weight_product(
        &mut self,
        a: &ScaledNode,
        b: &ScaledNode,
        transposed: [bool; 2],
    ) -> ScaledNode {
        let b = self.shared_rescale(b, PRODUCT_TARGET);
        let a = self.rescale(a, 1.0, PRODUCT_TARGET);
        let [left, right] = [&a, &b].map(|x| self.as_matrix(x.node));
        let node = self.graph.matmul(left, right, transposed);
        let product = ScaledNode::new(node, &a.exponent + &b.exponent, Span::Whole);
        let product = self.limit(&product, PRODUCT_TARGET);
        let bounds = [&b, &a, &product].map(|x| self.bound(x));
        self.scaling.balance(b.exponent, bounds, PRODUCT_TARGET);
        product
    }

    fn as_matrix(&mut self, x: Id) -> Id {
        let [_, channels, height, width] = self.graph.shape(x);
        self.graph.reshape(x, [1, 1, channels * height, width])
    }
}
