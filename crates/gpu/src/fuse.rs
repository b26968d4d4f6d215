//! Turns a function's ops on activations into a few steps.
//!
//! A product takes in the norm before it, the other linears on the same input, and the SwiGLU or
//! residual after it. Attention takes in RoPE. A Llama layer is then four products and one
//! attention. Ops on weights alone make no step: the host works them out as it loads.

use std::collections::HashMap;

use anetrain_ir::{Function, Heads, Op, Rotation, Value};

use crate::launch::View;

/// Where an activation lies. Buffer 0 is the function's input.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub buffer: usize,
    pub view: View,
}

/// An elementwise op, with what it reads besides its first operand.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Elementwise {
    Add(Place),
    Mul(Place),
    SwiGlu(Place),
    Scale(f32),
    AddBias(Value),
    FakeQuant(Value),
}

/// `x`, normalised if there is a gain and an epsilon, times several matrices at once.
#[derive(Clone, Debug)]
pub(crate) struct Product {
    pub x: Place,
    pub norm: Option<(Value, f32)>,
    pub weights: Vec<Value>,
    /// The weights are a gate and an up, and the result is their SwiGLU.
    pub gated: bool,
    pub residual: Option<Place>,
}

/// Queries and keys come with the rotation that is still to be applied to them.
#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub q: (Place, Option<Rotation>),
    pub k: (Place, Option<Rotation>),
    pub v: Place,
    pub heads: Heads,
}

#[derive(Clone, Debug)]
pub(crate) enum Step {
    Product(Product),
    Attention(Attention),
    Elementwise(Place, Elementwise),
    Norm { x: Place, gain: Value, epsilon: f32 },
    Rope { x: Place, rotation: Rotation, inverse: bool },
}

/// The steps of a function, each with the width of its result. Step `i` fills buffer `i + 1`, and
/// the last of them is the output.
pub(crate) fn fuse(function: &Function) -> Vec<(Step, usize)> {
    let input = function.inputs()[0];
    let place = Place { buffer: 0, view: View::whole(function.ty(input).width()) };
    let mut fuser = Fuser { function, places: HashMap::from([(input, place)]), steps: Vec::new() };
    fuser.place(function.outputs()[0]);
    fuser.steps
}

/// Works back from the output, so an op that a step takes in is simply never asked for.
struct Fuser<'f> {
    function: &'f Function,
    places: HashMap<Value, Place>,
    steps: Vec<(Step, usize)>,
}

impl<'f> Fuser<'f> {
    /// Makes the steps that compute `value`, unless they exist.
    fn place(&mut self, value: Value) -> Place {
        if let Some(&place) = self.places.get(&value) {
            return place;
        }
        let op = self.op(value).expect("an activation is the input or a result");
        let step = match *op {
            Op::Linear { x, .. } => return self.place_linears(x, value),
            Op::Add(a, b) => match self.with_residual(b, a).or_else(|| self.with_residual(a, b)) {
                Some(product) => Step::Product(product),
                None => Step::Elementwise(self.place(a), Elementwise::Add(self.place(b))),
            },
            Op::SwiGlu { gate, up } => match self.gated_linears(gate, up) {
                Some((x, weights)) => {
                    Step::Product(Product { gated: true, ..self.product(x, weights.to_vec()) })
                }
                None => Step::Elementwise(self.place(gate), Elementwise::SwiGlu(self.place(up))),
            },
            Op::Attention { q, k, v, heads } => {
                let (q, k) = (self.unturned(q), self.unturned(k));
                Step::Attention(Attention { q, k, v: self.place(v), heads })
            }
            Op::Mul(a, b) => Step::Elementwise(self.place(a), Elementwise::Mul(self.place(b))),
            Op::Scale { x, factor } => Step::Elementwise(self.place(x), Elementwise::Scale(factor)),
            Op::AddBias { x, bias } => Step::Elementwise(self.place(x), Elementwise::AddBias(bias)),
            Op::FakeQuant { x, scale } => {
                Step::Elementwise(self.place(x), Elementwise::FakeQuant(scale))
            }
            Op::RmsNorm { x, gain, epsilon } => Step::Norm { x: self.place(x), gain, epsilon },
            Op::Rope { x, ref rotation, inverse } => {
                Step::Rope { x: self.place(x), rotation: rotation.clone(), inverse }
            }
            Op::MatMul { .. }
            | Op::LinearInputGrad { .. }
            | Op::LinearWeightGrad { .. }
            | Op::SumTokens(..)
            | Op::RmsNormInputGrad { .. }
            | Op::RmsNormGainGrad { .. }
            | Op::AttentionGrad { .. }
            | Op::SwiGluGrad { .. } => unreachable!("{} makes no layer's activation", op.name()),
        };
        let place = self.push(step, self.width(value));
        self.places.insert(value, place);
        place
    }

    fn push(&mut self, step: Step, width: usize) -> Place {
        self.steps.push((step, width));
        Place { buffer: self.steps.len(), view: View::whole(width) }
    }

    /// One product for all the plain linears on `x`, whose results lie side by side.
    fn place_linears(&mut self, x: Value, wanted: Value) -> Place {
        let (results, weights): (Vec<Value>, _) = self.plain_linears(x).into_iter().unzip();
        let product = self.product(x, weights);
        let width = results.iter().map(|&result| self.width(result).next_multiple_of(4)).sum();
        let mut place = self.push(Step::Product(product), width);
        for result in results {
            place.view.width = self.width(result);
            self.places.insert(result, place);
            place.view.first += place.view.width.next_multiple_of(4);
        }
        self.places[&wanted]
    }

    fn product(&mut self, x: Value, weights: Vec<Value>) -> Product {
        let (x, norm) = match self.op(x) {
            Some(&Op::RmsNorm { x, gain, epsilon }) if self.width(gain) == self.width(x) => {
                (x, Some((gain, epsilon)))
            }
            _ => (x, None),
        };
        Product { x: self.place(x), norm, weights, gated: false, residual: None }
    }

    /// `linear + residual` as one product, unless the linear shares one with others.
    fn with_residual(&mut self, linear: Value, residual: Value) -> Option<Product> {
        let (x, w) =
            self.private_linear(linear).filter(|&(x, _)| self.plain_linears(x).len() == 1)?;
        let residual = Some(self.place(residual));
        Some(Product { residual, ..self.product(x, vec![w]) })
    }

    fn unturned(&mut self, value: Value) -> (Place, Option<Rotation>) {
        match self.op(value) {
            Some(Op::Rope { x, rotation, inverse: false }) => {
                (self.place(*x), Some(rotation.clone()))
            }
            _ => (self.place(value), None),
        }
    }

    /// The input and the two weights, if a SwiGLU's operands are linears that it can take in.
    fn gated_linears(&self, gate: Value, up: Value) -> Option<(Value, [Value; 2])> {
        let ((x, gate), (other, up)) = (self.private_linear(gate)?, self.private_linear(up)?);
        (x == other).then_some((x, [gate, up]))
    }

    /// The result and weight of each linear on `x` that no SwiGLU takes in.
    fn plain_linears(&self, x: Value) -> Vec<(Value, Value)> {
        let is_gated = |result: Value| {
            self.function.nodes().iter().any(|node| {
                matches!(node.op, Op::SwiGlu { gate, up }
                    if [gate, up].contains(&result) && self.gated_linears(gate, up).is_some())
            })
        };
        let linears = self.function.nodes().iter().filter_map(|node| match node.op {
            Op::Linear { x: input, w } if input == x => Some((node.results[0], w)),
            _ => None,
        });
        linears.filter(|&(result, _)| !is_gated(result)).collect()
    }

    /// The operands of the linear that makes `value`, if only one op reads it.
    fn private_linear(&self, value: Value) -> Option<(Value, Value)> {
        let &Op::Linear { x, w } = self.op(value)? else { return None };
        let operands = self.function.nodes().iter().flat_map(|node| node.op.operands());
        (operands.filter(|&operand| operand == value).count() == 1).then_some((x, w))
    }

    fn op(&self, value: Value) -> Option<&'f Op> {
        self.function.nodes().iter().find(|node| node.results[0] == value).map(|node| &node.op)
    }

    fn width(&self, value: Value) -> usize {
        self.function.ty(value).width()
    }
}
