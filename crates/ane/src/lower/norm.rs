//! RMS norm, written so that no square can overflow (R41).
//!
//! With `unit = x / sqrt(‖x‖² + size · epsilon)`, the norm is `unit · gain · sqrt(size)`.

use super::ports::Span;
use super::scaled::{Lowering, ScaledNode};
use crate::graph::{Binary, Id, padded};
use crate::scaling::{Bound, Exponent, Mantissa, TARGET};

/// Keeps a gradient's length, over at most 16,384 channels, inside fp16.
const GRADIENT_TARGET: i32 = 7;

/// What the norm and both of its gradients share.
pub struct Normalized {
    width: usize,
    size: usize,
    /// The axis along which a run of channels lies.
    axis: usize,
    unit: Id,
    /// The reciprocal length of the stored `x` is the product of these two.
    inverse_amax: Id,
    inverse_length: Id,
    exponent: Exponent,
}

impl Lowering {
    pub fn normalize(
        &mut self,
        x: &ScaledNode,
        width: usize,
        size: usize,
        epsilon: f32,
    ) -> Normalized {
        if self.scaling.is_adjustable(&x.exponent) {
            // Epsilon is stored at the exponent of `x`, and would overflow if a tiny `x` raised that far.
            self.scaling.limit(Bound::constant(epsilon.sqrt()), x.exponent.clone(), TARGET);
        }
        let axis = if size == width { 1 } else { 2 };
        let runs = self.split_runs(x.node, width, size);
        let floor =
            self.factor(Mantissa::Constant(epsilon.sqrt()), x.exponent.clone(), Span::Columns);
        let graph = &mut self.graph;
        let amax = graph.amax(runs, &[axis]);
        let amax = graph.binary(Binary::Maximum, amax, floor);
        // This keeps the reciprocal under 4,094, past which a slice overflows on M1 and M2 (R37).
        let amax = graph.with_scalar(Binary::Maximum, amax, 2f32.powi(-11));
        let inverse_amax = graph.with_scalar(Binary::Pow, amax, -1.0);

        let shrunk = graph.mul(runs, inverse_amax);
        let squares = graph.mul(shrunk, shrunk);
        let squares = graph.sum(squares, &[axis]);
        let guard = graph.mul(floor, inverse_amax);
        let guard = graph.with_scalar(Binary::Mul, guard, (size as f32).sqrt());
        let guard = graph.mul(guard, guard);
        let squares = graph.add(squares, guard);
        let inverse_length = graph.with_scalar(Binary::Pow, squares, -0.5);
        let unit = graph.mul(shrunk, inverse_length);
        let exponent = x.exponent.clone();
        Normalized { width, size, axis, unit, inverse_amax, inverse_length, exponent }
    }

    pub fn rms_norm(&mut self, norm: &Normalized, gain: &ScaledNode) -> ScaledNode {
        let along = self.along_runs(norm, gain.node);
        let along = self.graph.with_scalar(Binary::Mul, along, (norm.size as f32).sqrt());
        let y = self.graph.mul(norm.unit, along);
        ScaledNode::new(self.join_runs(norm, y), gain.exponent.clone(), Span::Columns)
    }

    pub fn rms_norm_input_grad(
        &mut self,
        norm: &Normalized,
        dy: &ScaledNode,
        gain: &ScaledNode,
    ) -> ScaledNode {
        let dy = self.shared_rescale(dy, GRADIENT_TARGET);
        let (runs, along) =
            (self.split_runs(dy.node, norm.width, norm.size), self.along_runs(norm, gain.node));
        let graph = &mut self.graph;
        let weighted = graph.mul(runs, along);
        let overlap = graph.mul(weighted, norm.unit);
        let overlap = graph.sum(overlap, &[norm.axis]);
        let parallel = graph.mul(norm.unit, overlap);
        let across = graph.sub(weighted, parallel);

        // What remains is a factor for each run, `sqrt(size) / ‖x‖`, with a free exponent of its own.
        let root = (norm.size as f32).sqrt();
        let power = root.log2().ceil() as i32;
        let natural = &-&norm.exponent - &Exponent::constant(power);
        let exponent = self.scaling.free_exponent(vec![natural.clone()]);
        let mantissa = Mantissa::Constant(root / 2f32.powi(power));
        let factor = self.factor(mantissa, &exponent - &natural, Span::Columns);
        let slope = self.graph.mul(norm.inverse_amax, factor);
        let slope = dy.derived(self.graph.mul(slope, norm.inverse_length), exponent);
        let slope = self.limit(&slope, TARGET);
        let dx = self.graph.mul(across, slope.node);
        let dx = dy
            .derived(self.join_runs(norm, dx), &(&dy.exponent + &gain.exponent) + &slope.exponent);
        self.limit(&dx, TARGET)
    }

    pub fn rms_norm_gain_grad(&mut self, norm: &Normalized, dy: &ScaledNode) -> ScaledNode {
        let root = (norm.size as f32).sqrt();
        let dy = self.scale(dy, root);
        let runs = self.split_runs(dy.node, norm.width, norm.size);
        let terms = self.graph.mul(runs, norm.unit);
        let sum = self.graph.sum(terms, &[3]);
        let sum = self.graph.sum(sum, &[3 - norm.axis]);
        let node = self.graph.reshape(sum, [1, padded(norm.size), 1, 1]);
        self.limit(&ScaledNode::new(node, dy.exponent, Span::Whole), TARGET)
    }

    fn split_runs(&mut self, x: Id, width: usize, size: usize) -> Id {
        if size == width { x } else { self.split_heads(x, width / size, size) }
    }

    fn join_runs(&mut self, norm: &Normalized, x: Id) -> Id {
        let Normalized { width, size, .. } = *norm;
        if size == width { x } else { self.join_heads(x, width / size, size) }
    }

    fn along_runs(&mut self, norm: &Normalized, gain: Id) -> Id {
        let mut shape = [1; 4];
        shape[norm.axis] = self.graph.shape(gain)[1];
        self.graph.reshape(gain, shape)
    }
}
