//! Scaled tensors, and the means by which each op's lowering keeps them in range.

use std::ops::Range;

use anetrain_ir::Type;

use super::ports::{Feed, Geometry, Input, Lowered, Span, Table, port_shape};
use super::rewrites::Rewrites;
use crate::graph::{Graph, Id, Kind, Shape, padded};
use crate::scaling::{Bound, Exponent, Mantissa, Scaling, TARGET};

/// A node that holds a true value times `2^exponent`.
#[derive(Clone, Debug)]
pub struct ScaledNode {
    pub node: Id,
    pub exponent: Exponent,
    /// A bound that is known without measuring this tensor.
    pub bound: Option<Bound>,
    pub span: Span,
}

impl ScaledNode {
    /// A node with no known bound.
    pub fn new(node: Id, exponent: Exponent, span: Span) -> Self {
        Self { node, exponent, bound: None, span }
    }

    pub fn within(self, bound: impl Into<Option<Bound>>) -> Self {
        Self { bound: bound.into(), ..self }
    }

    /// The same numbers in another arrangement.
    pub fn viewed(&self, node: Id) -> Self {
        Self { node, ..self.clone() }
    }

    /// A node that is computed from this one, and divides among sequences as it does.
    pub fn derived(&self, node: Id, exponent: Exponent) -> Self {
        Self { node, exponent, bound: None, span: self.span }
    }

    /// The same node, standing for its value times the power of two in `factor`. Also returns the rest
    /// of the factor, which it is yet to be multiplied by.
    pub fn times(self, factor: f32) -> (Self, f32) {
        let (mantissa, power) = split_factor(factor);
        let bound = self.bound.map(|bound| bound.times(2f32.powi(power)));
        (Self { exponent: &self.exponent - &Exponent::constant(power), bound, ..self }, mantissa)
    }
}

/// `factor` as a mantissa of at most 1 in size, times 2 to a power.
pub fn split_factor(factor: f32) -> (f32, i32) {
    let power = if factor == 0.0 { 0 } else { factor.abs().log2().ceil() as i32 };
    (factor / 2f32.powi(power), power)
}

/// One program under construction.
#[derive(Default)]
pub struct Lowering {
    pub graph: Graph,
    pub scaling: Scaling,
    pub geometry: Geometry,
    pub rewrites: Rewrites,
    pub inputs: Vec<Input>,
    results: Vec<(Id, Span)>,
    /// Each with the bound that it gives.
    amax_outputs: Vec<(Id, Span, Bound)>,
    /// The tensors that [`Lowering::adjustable`] has rescaled, and what it made of each.
    rescaled: Vec<(ScaledNode, ScaledNode)>,
}

impl Lowering {
    /// Starts a program. Its operands must be declared next, in order.
    pub fn new(geometry: Geometry, rewrites: Rewrites, operands: usize) -> Self {
        Self { scaling: Scaling::new(operands), geometry, rewrites, ..Self::default() }
    }

    pub fn operand(&mut self, index: usize, ty: Type) -> ScaledNode {
        let (span, probe, extent) = match ty {
            Type::Activation(width) => (Span::Columns, -1.0..1.0, [width, self.geometry.tokens()]),
            Type::Matrix(rows, columns) => {
                (Span::Whole, -matrix_probe(columns)..matrix_probe(columns), [rows, columns])
            }
            Type::Vector(length) => (Span::Whole, 0.5..1.5, [length, 1]),
        };
        let shape = port_shape(ty, self.geometry);
        let operand = self.scaled_operand(index, shape, span, probe);
        // The rows of a folded matrix are not those of its buffer, and no op needs its padding zero.
        if shape[3] == padded(extent[1]) || extent[1] == 1 {
            self.inputs[index].extent = extent;
        }
        operand
    }

    /// An operand of any shape.
    pub fn scaled_operand(
        &mut self,
        index: usize,
        shape: Shape,
        span: Span,
        probe: Range<f32>,
    ) -> ScaledNode {
        let operand = self.true_size_operand(index, shape, span, probe);
        ScaledNode { exponent: self.scaling.input(index).0, ..operand }
    }

    /// An operand that the caller never scales.
    pub fn true_size_operand(
        &mut self,
        index: usize,
        shape: Shape,
        span: Span,
        probe: Range<f32>,
    ) -> ScaledNode {
        let node = self.input(Input { probe, ..Input::new(Feed::Operand(index), shape, span) });
        ScaledNode::new(node, Exponent::default(), span).within(self.scaling.input(index).1)
    }

    pub fn table(&mut self, table: Table) -> Id {
        let (shape, span) = table.shape_and_span(self.geometry);
        self.input(Input::new(Feed::Table(table), shape, span))
    }

    fn input(&mut self, input: Input) -> Id {
        let (shape, known) = (input.shape, self.inputs.iter().position(|it| it.feed == input.feed));
        let index = known.unwrap_or(self.inputs.len());
        self.inputs.extend(known.is_none().then_some(input));
        self.graph.push(Kind::Input(index), &[], shape)
    }

    /// A number from the host that broadcasts over a tensor of this span. A constant would be
    /// folded into neighbouring weights, which can then underflow (R43).
    pub fn factor(&mut self, mantissa: Mantissa, exponent: Exponent, span: Span) -> Id {
        self.factor_for(None, mantissa, exponent, span)
    }

    /// The same, for a tensor that may have a known bound.
    fn factor_for(
        &mut self,
        bound: Option<Bound>,
        mantissa: Mantissa,
        exponent: Exponent,
        span: Span,
    ) -> Id {
        let (row, tokens) =
            (self.scaling.factor(mantissa, exponent, bound), self.geometry.tokens());
        // The number of rows is set in `finish`.
        let factors = self.input(Input::new(Feed::Factors, [1, 0, 1, tokens], Span::Columns));
        let width = if span == Span::Columns { tokens } else { 1 };
        self.graph.slice(factors, [0, row, 0, 0], [1, 1, 1, width])
    }

    /// `x · mantissa`, stored at `exponent`.
    pub fn stored_at(&mut self, x: &ScaledNode, mantissa: f32, exponent: &Exponent) -> ScaledNode {
        let bound = x.bound.map(|bound| bound.times(mantissa.abs()));
        if mantissa == 1.0 && x.exponent == *exponent {
            return x.clone();
        }
        let factor =
            self.factor_for(x.bound, Mantissa::Constant(mantissa), exponent - &x.exponent, x.span);
        ScaledNode::new(self.graph.mul(x.node, factor), exponent.clone(), x.span).within(bound)
    }

    /// `x · mantissa` at a new free exponent. Limits on what is computed from it lower that too.
    pub fn rescale(&mut self, x: &ScaledNode, mantissa: f32, target: i32) -> ScaledNode {
        let x = self.bounded(x);
        let exponent = self.scaling.free_exponent(vec![x.exponent.clone()]);
        let rescaled = self.stored_at(&x, mantissa, &exponent);
        self.limit(&rescaled, target)
    }

    /// `x` at an exponent that limits can lower. It is rescaled only if it has none yet, and then once
    /// for all who ask.
    pub fn adjustable(&mut self, x: &ScaledNode, target: i32) -> ScaledNode {
        if self.scaling.is_adjustable(&x.exponent) {
            return self.limit(x, target);
        }
        let is_same = |other: &ScaledNode| other.node == x.node && other.exponent == x.exponent;
        if let Some((_, earlier)) = self.rescaled.iter().find(|(other, _)| is_same(other)) {
            return self.limit(&earlier.clone(), target);
        }
        let rescaled = self.rescale(x, 1.0, target);
        self.rescaled.push((x.clone(), rescaled.clone()));
        rescaled
    }

    /// `x · mantissa` at its true size, as a nonlinear function needs it.
    pub fn unscale(&mut self, x: &ScaledNode, mantissa: f32, target: i32) -> ScaledNode {
        let x = self.bounded(x);
        let unscaled = self.stored_at(&x, mantissa, &Exponent::default());
        self.limit(&unscaled, target)
    }

    /// Asks that `x` be stored at about `2^target` at most. Unless its bound is known, it is measured.
    pub fn limit(&mut self, x: &ScaledNode, target: i32) -> ScaledNode {
        let bound = self.bound(x);
        self.scaling.limit(bound, x.exponent.clone(), target);
        ScaledNode { bound: Some(bound), ..x.clone() }
    }

    pub fn bounded(&mut self, x: &ScaledNode) -> ScaledNode {
        ScaledNode { bound: Some(self.bound(x)), ..x.clone() }
    }

    pub fn bound(&mut self, x: &ScaledNode) -> Bound {
        x.bound.unwrap_or_else(|| {
            let amax = self.graph.amax(x.node, &[1, 2]);
            self.report(amax, x.exponent.clone(), x.span)
        })
    }

    /// The bound of an elementwise product.
    pub fn bound_of_product(&mut self, operands: [&ScaledNode; 2]) -> Bound {
        let bounds = operands.map(|x| self.bound(x));
        self.scaling.product_of(bounds)
    }

    /// Makes an amax output of `amax`, which has the magnitudes of a tensor at `exponent`.
    pub fn report(&mut self, amax: Id, exponent: Exponent, span: Span) -> Bound {
        if let Some(&(.., bound)) = self.amax_outputs.iter().find(|(node, ..)| *node == amax) {
            return bound;
        }
        let bound = self.scaling.amax_output(exponent);
        self.amax_outputs.push((amax, span, bound));
        bound
    }

    pub fn result(&mut self, x: &ScaledNode) {
        // An output must be the result of an op, and of no other output (R27).
        let mut source = self.graph.node(x.node);
        if source.kind == Kind::Reshape {
            source = self.graph.node(source.args[0]);
        }
        let is_taken = matches!(source.kind, Kind::Input(_))
            || self.results.iter().any(|(node, _)| *node == x.node);
        let x = if is_taken { self.rescale(x, 1.0, TARGET) } else { x.clone() };
        let bound = self.bound(&x);
        self.scaling.result(x.exponent, bound);
        self.results.push((x.node, x.span));
    }

    pub fn finish(mut self) -> Lowered {
        if let Some(index) = self.inputs.iter().position(|input| input.feed == Feed::Factors) {
            self.inputs[index].shape[1] = self.scaling.factor_count();
            let node = self.graph.nodes.iter_mut().find(|node| node.kind == Kind::Input(index));
            node.expect("every input has a node").shape = self.inputs[index].shape;
        }
        let amax_outputs = self.amax_outputs.iter().map(|&(output, span, _)| (output, span));
        let (outputs, spans) = self.results.iter().copied().chain(amax_outputs).unzip();
        self.graph.outputs = outputs;
        if let Some(most_rows) = self.rewrites.stacked_weights {
            self.graph = self.graph.with_stacked_weights(most_rows);
        }
        Lowered { graph: self.graph, inputs: self.inputs, spans, scaling: self.scaling }
    }
}

/// The size of random weights that keep an activation's size.
pub fn matrix_probe(columns: usize) -> f32 {
    (3.0 / columns as f32).sqrt()
}
