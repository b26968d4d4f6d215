//! Scaled tensors, and the means by which each op's lowering keeps them in range.

use std::ops::Range;

use anetrain_ir::Type;

use super::ports::{Feed, Geometry, Input, Lowered, Span, Table, port_shape};
use crate::graph::{Graph, Id, Kind, Shape};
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
}

/// One program under construction.
#[derive(Default)]
pub struct Lowering {
    pub graph: Graph,
    pub scaling: Scaling,
    pub geometry: Geometry,
    pub inputs: Vec<Input>,
    results: Vec<(Id, Span)>,
    /// The tensor, the output that reports it, and the bound that this gives.
    amax_outputs: Vec<(Id, (Id, Span), Bound)>,
    /// The results of [`Lowering::shared_rescale`], by node and target.
    rescaled: Vec<((Id, i32), ScaledNode)>,
}

impl Lowering {
    /// Starts a program. Its operands must be declared next, in order.
    pub fn new(geometry: Geometry, operands: usize) -> Self {
        Self { scaling: Scaling::new(operands), geometry, ..Self::default() }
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
        let node = self.input(Input { feed: Feed::Operand(index), shape, span, probe, extent });
        let (exponent, bound) = self.scaling.input(index);
        ScaledNode { node, exponent, bound: Some(bound), span }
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
        let (row, tokens) = (self.scaling.factor(mantissa, exponent), self.geometry.tokens());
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
        let factor = self.factor(Mantissa::Constant(mantissa), exponent - &x.exponent, x.span);
        ScaledNode::new(self.graph.mul(x.node, factor), exponent.clone(), x.span).within(bound)
    }

    /// `x · mantissa` at a new free exponent. Limits on what is computed from it lower that too.
    pub fn rescale(&mut self, x: &ScaledNode, mantissa: f32, target: i32) -> ScaledNode {
        let x = self.bounded(x);
        let exponent = self.scaling.free_exponent(vec![x.exponent.clone()]);
        let rescaled = self.stored_at(&x, mantissa, &exponent);
        self.limit(&rescaled, target)
    }

    /// Like [`Lowering::rescale`], with one free exponent for all who ask for the same tensor and target.
    pub fn shared_rescale(&mut self, x: &ScaledNode, target: i32) -> ScaledNode {
        if let Some((_, earlier)) = self.rescaled.iter().find(|(key, _)| *key == (x.node, target)) {
            return earlier.clone();
        }
        let rescaled = self.rescale(x, 1.0, target);
        self.rescaled.push(((x.node, target), rescaled.clone()));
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
        let measured =
            self.amax_outputs.iter().find(|(node, ..)| *node == x.node).map(|&(.., bound)| bound);
        x.bound.or(measured).unwrap_or_else(|| {
            let bound = self.scaling.amax_output(x.exponent.clone());
            self.amax_outputs.push((x.node, (self.graph.amax(x.node, &[1, 2]), x.span), bound));
            bound
        })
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
        let amax_outputs = self.amax_outputs.iter().map(|&(_, output, _)| output);
        let (outputs, spans) = self.results.iter().copied().chain(amax_outputs).unzip();
        self.graph.outputs = outputs;
        Lowered { graph: self.graph, inputs: self.inputs, spans, scaling: self.scaling }
    }
}

/// The size of random weights that keep an activation's size.
pub fn matrix_probe(columns: usize) -> f32 {
    (3.0 / columns as f32).sqrt()
}
