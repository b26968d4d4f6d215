//! RMS norm, written so that no square can overflow (R41).
//!
//! With `unit = x / sqrt(‖x‖² + size · epsilon)`, the norm is `unit · gain · sqrt(size)`. Factors
//! multiply the gain or a number for each token, so a change of scale costs no pass.

use super::ports::Span;
use super::scaled::{Lowering, ScaledNode, split_factor};
use crate::graph::{Binary, Id, padded};
use crate::scaling::{Bound, Exponent, Mantissa, PRODUCT_TARGET, TARGET, WEIGHT_TARGET};

/// Keeps a gradient's length, over at most 16,384 channels, inside fp16.
const GRADIENT_TARGET: i32 = 6;

/// How a norm divides its `width` channels into runs of `size`.
#[derive(Clone, Copy)]
pub struct Runs {
    pub width: usize,
    pub size: usize,
}

impl Runs {
    /// The axis along which a run lies.
    fn axis(self) -> usize {
        if self.size == self.width { 1 } else { 2 }
    }

    fn root(self) -> f32 {
        (self.size as f32).sqrt()
    }
}

/// What the norm and both of its gradients share.
pub struct Normalized {
    pub unit: ScaledNode,
    /// The reciprocal length of the stored `x` is the product of these two.
    inverse_amax: Id,
    inverse_length: Id,
}

impl Lowering {
    pub fn normalize(&mut self, x: &ScaledNode, runs: Runs, epsilon: f32) -> Normalized {
        if self.scaling.is_adjustable(&x.exponent) {
            // Epsilon is stored at the exponent of `x`, and would overflow if a tiny `x` raised that far.
            self.scaling.limit(Bound::constant(epsilon.sqrt()), x.exponent.clone(), TARGET);
        }
        let split = self.split_runs(x.node, runs);
        let floor =
            self.factor(Mantissa::Constant(epsilon.sqrt()), x.exponent.clone(), Span::Columns);
        let graph = &mut self.graph;
        let amax = graph.amax(split, &[runs.axis()]);
        let amax = graph.binary(Binary::Maximum, amax, floor);
        // This keeps the reciprocal under 4,094, past which a slice overflows on M1 and M2 (R37).
        let amax = graph.with_scalar(Binary::Maximum, amax, 2f32.powi(-11));
        let inverse_amax = graph.with_scalar(Binary::Pow, amax, -1.0);

        let shrunk = graph.mul(split, inverse_amax);
        let squares = graph.mul(shrunk, shrunk);
        let squares = graph.sum(squares, &[runs.axis()]);
        let guard = graph.mul(floor, inverse_amax);
        let guard = graph.with_scalar(Binary::Mul, guard, runs.root());
        let guard = graph.mul(guard, guard);
        let squares = graph.add(squares, guard);
        let inverse_length = graph.with_scalar(Binary::Pow, squares, -0.5);
        let unit = graph.mul(shrunk, inverse_length);
        let unit = ScaledNode::new(self.join_runs(unit, runs), Exponent::default(), Span::Columns);
        Normalized { unit: unit.within(Bound::constant(1.0)), inverse_amax, inverse_length }
    }

    /// `sqrt(size) / ‖x‖` for each run.
    pub fn inverse_rms(&mut self, x: &ScaledNode, runs: Runs, epsilon: f32) -> ScaledNode {
        let Normalized { inverse_amax, inverse_length, .. } = self.normalize(x, runs, epsilon);
        let (mantissa, power) = split_factor(runs.root());
        let natural = &-&x.exponent - &Exponent::constant(power);
        let exponent = self.scaling.free_exponent(vec![natural.clone()]);
        let factor = self.factor(Mantissa::Constant(mantissa), &exponent - &natural, Span::Columns);
        let raised = self.graph.mul(inverse_amax, factor);
        let inverse =
            ScaledNode::new(self.graph.mul(raised, inverse_length), exponent, Span::Columns);
        self.limit(&inverse, TARGET)
    }

    pub fn rms_norm(&mut self, unit: &ScaledNode, gain: &ScaledNode, runs: Runs) -> ScaledNode {
        if self.scaling.is_adjustable(&gain.exponent) {
            // A gain that was computed is stored as low as one that was given.
            self.limit(gain, WEIGHT_TARGET);
        }
        let bound = self.bound(gain).times(runs.root());
        let gain = gain.viewed(self.graph.with_scalar(Binary::Mul, gain.node, runs.root()));
        let gain = self.rescale(&gain.within(bound), 1.0, PRODUCT_TARGET);
        let (split, along) = (self.split_runs(unit.node, runs), self.along_runs(gain.node, runs));
        let y = self.graph.mul(split, along);
        ScaledNode::new(self.join_runs(y, runs), gain.exponent, Span::Columns).within(bound)
    }

    /// The gradient of the norm's input, plus any `addend`.
    pub fn rms_norm_input_grad(
        &mut self,
        dy: &ScaledNode,
        [unit, inverse_rms]: [&ScaledNode; 2],
        gain: &ScaledNode,
        runs: Runs,
        addend: Option<&ScaledNode>,
    ) -> ScaledNode {
        let bounds = [dy, gain].map(|x| self.bound(x));
        let gain = self.rescale(gain, 1.0, TARGET);
        let (weighted_exponent, bound) =
            (&dy.exponent + &gain.exponent, self.scaling.product_of(bounds));
        self.scaling.limit(bound, weighted_exponent.clone(), GRADIENT_TARGET);
        let [split, unit] = [dy, unit].map(|x| self.split_runs(x.node, runs));
        let along = self.along_runs(gain.node, runs);
        let graph = &mut self.graph;
        let weighted = graph.mul(split, along);
        let overlap = graph.mul(weighted, unit);
        let overlap = graph.sum(overlap, &[runs.axis()]);
        let parallel = graph.mul(unit, overlap);
        let across = graph.sub(weighted, parallel);

        let natural = &weighted_exponent + &inverse_rms.exponent;
        let sources = [natural].into_iter().chain(addend.map(|x| x.exponent.clone()));
        let exponent = self.scaling.free_exponent(sources.collect());
        let slope = self.stored_at(inverse_rms, 1.0, &(&exponent - &weighted_exponent));
        let slope = self.limit(&slope, TARGET);
        let dx = self.graph.mul(across, slope.node);
        let mut dx = self.join_runs(dx, runs);
        if let Some(addend) = addend {
            // The addend is known to be finite, so an overflow in the other term shows in the sum.
            let addend = self.bounded(addend);
            let addend = self.stored_at(&addend, 1.0, &exponent);
            let addend = self.limit(&addend, TARGET);
            dx = self.graph.add(dx, addend.node);
        }
        self.limit(&dy.derived(dx, exponent), TARGET)
    }

    pub fn rms_norm_gain_grad(
        &mut self,
        dy: &ScaledNode,
        unit: &ScaledNode,
        runs: Runs,
    ) -> ScaledNode {
        let (dy, mantissa) = self.bounded(dy).times(runs.root());
        let dy = self.rescale(&dy, mantissa, TARGET);
        let [split, unit] = [&dy, unit].map(|x| self.split_runs(x.node, runs));
        let terms = self.graph.mul(split, unit);
        let sum = self.graph.sum(terms, &[3]);
        let sum = self.graph.sum(sum, &[3 - runs.axis()]);
        let node = self.graph.reshape(sum, [1, padded(runs.size), 1, 1]);
        self.limit(&ScaledNode::new(node, dy.exponent, Span::Whole), TARGET)
    }

    fn split_runs(&mut self, x: Id, Runs { width, size }: Runs) -> Id {
        if size == width { x } else { self.split_heads(x, width / size, size) }
    }

    fn join_runs(&mut self, x: Id, Runs { width, size }: Runs) -> Id {
        if size == width { x } else { self.join_heads(x, width / size, size) }
    }

    fn along_runs(&mut self, gain: Id, runs: Runs) -> Id {
        let mut shape = [1; 4];
        shape[runs.axis()] = self.graph.shape(gain)[1];
        self.graph.reshape(gain, shape)
    }
}
