//! Matrix products, on weights that are inputs or constants.

use std::sync::Arc;

use anetrain_ir::{Function, Node, Op, Type, int8, interpret};
use half::f16;
use rayon::prelude::*;

use super::elementwise::TRUE_SIZE_TARGET;
use super::tensor::{Lowering, Tensor};
use super::{Span, port_shape};
use crate::buffer::peak_of;
use crate::graph::{Constant, Id, Kind, padded};
use crate::scaling::{Bound, Exponent, Scale, TARGET};

/// Weights are stored with their largest magnitude under 1/2. The smaller they are, the larger
/// the activations beside them can be, and those span far more orders of magnitude.
pub const WEIGHT_TARGET: i32 = -1;
/// A gradient that only the host will read needs less room for what follows.
const FINAL_TARGET: i32 = 11;

/// The value of a weight that is compiled in, row-major.
#[derive(Clone, Debug)]
pub struct Known {
    values: Arc<Vec<f32>>,
    /// The scale of the int8 grid on which the weight is to be stored.
    int8_scale: Option<f32>,
}

impl Known {
    pub fn new(values: Vec<f32>) -> Self {
        Self { values: Arc::new(values), int8_scale: None }
    }

    /// The node's result, if all of its operands are known.
    pub(super) fn fold(function: &Function, node: &Node, known: &[Option<Known>]) -> Option<Self> {
        let operands = node.op.operands();
        let values: Vec<&Known> =
            operands.iter().map(|value| known[value.index()].as_ref()).collect::<Option<_>>()?;
        if let Op::FakeQuant { .. } = node.op {
            return Some(Self {
                values: values[0].values.clone(),
                int8_scale: Some(values[1].values[0]),
            });
        }
        let widen = |known: &&Known| {
            let rounded =
                |&x: &f32| known.int8_scale.map_or(x, |scale| int8::fake_quantize(x, scale));
            known.values.iter().map(rounded).map(f64::from).collect()
        };
        let alone = function.extract("fold", &operands, &node.results);
        let result = interpret::run(&alone, values.iter().map(widen).collect(), &[]).remove(0);
        Some(Self::new(result.into_iter().map(|x| x as f32).collect()))
    }

    fn padded<T: Copy + Default + Send>(
        &self,
        ty: Type,
        convert: impl Fn(f32) -> T + Sync,
    ) -> Arc<[T]> {
        let (rows, columns) = ty.dims(0);
        let height = if matches!(ty, Type::Vector(_)) { 1 } else { padded(rows) };
        let mut data = vec![T::default(); height * padded(columns)];
        data.par_chunks_mut(padded(columns)).zip(self.values.par_chunks(columns)).for_each(
            |(into, row)| {
                into.iter_mut().zip(row).for_each(|(into, &x)| *into = convert(x));
            },
        );
        data.into()
    }
}

impl Lowering {
    pub fn constant(&mut self, known: &Known, ty: Type) -> Tensor {
        let peak = peak_of(&known.values);
        let is_moderate = (1.0 / 16.0..=16.0).contains(&peak)
            || known.int8_scale.is_some()
            || ty == Type::Vector(1);
        let scale =
            if is_moderate { Scale::unscaled(peak) } else { Scale::fitting(peak, WEIGHT_TARGET) };
        let factor = scale.factor();
        let (constant, shape) = match (known.int8_scale, port_shape(ty, self.geometry)) {
            _ if ty == Type::Vector(1) => (Constant::Scalar(known.values[0]), [1; 4]),
            (Some(scale), shape) => (
                Constant::Int8 { codes: known.padded(ty, |x| int8::quantize(x, scale)), scale },
                shape,
            ),
            (None, shape) => {
                (Constant::Half(known.padded(ty, |x| f16::from_f32(x * factor))), shape)
            }
        };
        let shape = if let Type::Matrix(..) = ty { [shape[2], shape[3], 1, 1] } else { shape };
        Tensor {
            node: self.graph.push(Kind::Constant(constant), &[], shape),
            exponent: Exponent::constant(scale.exponent),
            bound: Some(Bound::constant(peak)),
            span: Span::Whole,
        }
    }

    /// `w · x`, or `wᵀ · x`.
    pub fn linear(&mut self, x: &Tensor, w: &Tensor, transposed: bool) -> Tensor {
        let is_int8 = matches!(self.graph.node(w.node).kind, Kind::Constant(Constant::Int8 { .. }))
            && matches!(self.graph.node(x.node).kind, Kind::Requantize(_));
        let x = if is_int8 { x.clone() } else { self.shared_rescale(x, TARGET) };
        let y = x.beside(self.apply(w.node, x.node, transposed), &x.exponent + &w.exponent);
        self.limit(&y, if is_int8 { TRUE_SIZE_TARGET } else { TARGET })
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
        a: &Tensor,
        b: &Tensor,
        transposed: [bool; 2],
        is_final: bool,
    ) -> Tensor {
        let b = self.shared_rescale(b, TARGET);
        let a = self.rescale(a, 1.0, TARGET);
        let [left, right] = [&a, &b].map(|x| self.as_matrix(x.node));
        let node = self.graph.matmul(left, right, transposed);
        let product =
            Tensor { node, exponent: &a.exponent + &b.exponent, bound: None, span: Span::Whole };
        let target = if is_final { FINAL_TARGET } else { TARGET };
        let product = self.limit(&product, target);
        let bounds = [&b, &a, &product].map(|x| self.bound(x));
        self.scaling.share(b.exponent, bounds, target);
        product
    }

    fn as_matrix(&mut self, x: Id) -> Id {
        let [_, channels, height, width] = self.graph.shape(x);
        self.graph.reshape(x, [1, 1, channels * height, width])
    }
}
