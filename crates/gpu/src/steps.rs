//! Turns a function's ops on activations into a few steps.
//!
//! A product takes in the norm before it, the other linears on the same input, and the SwiGLU or
//! residual after it. Attention takes in RoPE. A Llama layer is then four products and one
//! attention. Ops on weights alone make no step: the host works them out as it loads.

use std::collections::HashMap;

use anetrain_ir::{DeltaHeads, Function, Fused, Heads, Op, Rotation, Value, passes};

use crate::launch::View;

/// Where an activation lies. A function has a buffer for each input, then one for each step.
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
    Glu(Place),
    SwiGlu(Place),
    Scale(f32),
    ScaleBy(Value),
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
    Conv { x: Place, weight: Value, taps: usize },
    DeltaRule([Place; 6], DeltaHeads),
}

/// A function as the GPU runs it.
pub(crate) struct Steps {
    /// Each with the width of its result.
    pub steps: Vec<(Step, usize)>,
    /// For each output, the step that fills it.
    pub outputs: Vec<usize>,
}

impl Steps {
    /// `function` has been through [`tuned`].
    pub fn new(function: &Function) -> Self {
        let whole = |input: Value| Place {
            buffer: input.index(),
            view: View::whole(function.ty(input).width()),
        };
        let places = function.inputs().iter().map(|&input| (input, whole(input))).collect();
        let (mut selector, mut outputs) =
            (Selector { function, places, steps: Vec::new() }, Vec::new());
        for &output in function.outputs() {
            let (place, width) = (selector.place(output), selector.width(output));
            let step = place.buffer.checked_sub(function.inputs().len());
            // An output needs a whole buffer to itself, and else it is copied to one.
            let own =
                step.filter(|step| place.view == View::whole(width) && !outputs.contains(step));
            outputs.push(own.unwrap_or_else(|| {
                selector.push(Step::Elementwise(place, Elementwise::Scale(1.0)), width);
                selector.steps.len() - 1
            }));
        }
        Self { steps: selector.steps, outputs }
    }

    /// The widths of the results that only the function itself reads, by step.
    pub fn inner_widths(&self) -> impl Iterator<Item = Option<usize>> {
        let steps = self.steps.iter().enumerate();
        steps.map(|(index, &(_, width))| (!self.outputs.contains(&index)).then_some(width))
    }
}

/// A linear with a residual added.
const LINEAR_PLUS: Fused = Fused::Gemm { transpose_a: false, transpose_b: true, factor: 1.0 };

/// The function with only those fused ops that the GPU has a kernel for.
pub(crate) fn tuned(function: &Function) -> Function {
    let has_kernel = &|op: &Op| match op {
        Op::Fused { kind, operands } => {
            *kind == Fused::SwiGlu || *kind == LINEAR_PLUS && operands.len() == 3
        }
        _ => false,
    };
    passes::fuse(&passes::decompose(function, has_kernel), has_kernel)
}

/// Works back from the output, so an op that a step takes in is simply never asked for.
struct Selector<'f> {
    function: &'f Function,
    places: HashMap<Value, Place>,
    steps: Vec<(Step, usize)>,
}

impl Selector<'_> {
    /// Makes the steps that compute `value`, unless they exist.
    fn place(&mut self, value: Value) -> Place {
        if let Some(&place) = self.places.get(&value) {
            return place;
        }
        let op = self.function.maker(value).expect("an activation is the input or a result");
        let step = match *op {
            Op::MatMul { a, .. } => return self.place_linears(a, value),
            Op::Add(a, b) => self.binary(Elementwise::Add, a, b),
            Op::Glu { x, gate } => self.binary(Elementwise::Glu, x, gate),
            Op::Fused { kind: Fused::SwiGlu, ref operands } => match self.gated_linears(op) {
                Some((x, weights)) => {
                    Step::Product(Product { gated: true, ..self.product(x, weights.to_vec()) })
                }
                None => self.binary(Elementwise::SwiGlu, operands[0], operands[1]),
            },
            Op::Fused { kind, ref operands } if kind == LINEAR_PLUS => {
                let residual = Some(self.place(operands[2]));
                Step::Product(Product { residual, ..self.product(operands[0], vec![operands[1]]) })
            }
            Op::Attention { q, k, v, heads } => {
                let (q, k) = (self.unrotated(q, heads), self.unrotated(k, heads));
                Step::Attention(Attention { q, k, v: self.place(v), heads })
            }
            Op::Mul(a, b) => self.binary(Elementwise::Mul, a, b),
            Op::Scale { x, factor } => Step::Elementwise(self.place(x), Elementwise::Scale(factor)),
            Op::ScaleBy { x, factor } => {
                Step::Elementwise(self.place(x), Elementwise::ScaleBy(factor))
            }
            Op::Conv { x, weight, .. } => {
                Step::Conv { x: self.place(x), weight, taps: self.width(weight) }
            }
            Op::DeltaRule { operands, heads } => {
                Step::DeltaRule(operands.map(|x| self.place(x)), heads)
            }
            Op::AddBias { x, bias } => Step::Elementwise(self.place(x), Elementwise::AddBias(bias)),
            Op::FakeQuant { x, scale } => {
                Step::Elementwise(self.place(x), Elementwise::FakeQuant(scale))
            }
            Op::RmsNorm { x, gain, epsilon } => Step::Norm { x: self.place(x), gain, epsilon },
            Op::Rope { x, ref rotation, inverse } => {
                Step::Rope { x: self.place(x), rotation: rotation.clone(), inverse }
            }
            Op::Fused { .. }
            | Op::FusedGrad { .. }
            | Op::SumTokens(..)
            | Op::RmsNormInputGrad { .. }
            | Op::RmsNormGainGrad { .. }
            | Op::ConvWeightGrad { .. }
            | Op::DeltaRuleGrad { .. }
            | Op::AttentionGrad { .. } => unreachable!("{} makes no layer's activation", op.name()),
        };
        let place = self.push(step, self.width(value));
        self.places.insert(value, place);
        place
    }

    fn binary(&mut self, op: fn(Place) -> Elementwise, a: Value, b: Value) -> Step {
        Step::Elementwise(self.place(a), op(self.place(b)))
    }

    fn push(&mut self, step: Step, width: usize) -> Place {
        self.steps.push((step, width));
        let buffer = self.function.inputs().len() + self.steps.len() - 1;
        Place { buffer, view: View::whole(width) }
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
        let (x, norm) = match self.function.maker(x) {
            Some(&Op::RmsNorm { x, gain, epsilon }) if self.width(gain) == self.width(x) => {
                (x, Some((gain, epsilon)))
            }
            _ => (x, None),
        };
        Product { x: self.place(x), norm, weights, gated: false, residual: None }
    }

    fn unrotated(&mut self, value: Value, heads: Heads) -> (Place, Option<Rotation>) {
        match self.function.maker(value) {
            Some(Op::Rope { x, rotation, inverse: false }) if rotation.head_size == heads.size => {
                (self.place(*x), Some(rotation.clone()))
            }
            _ => (self.place(value), None),
        }
    }

    /// The input and the two weights, if `op` is a SwiGLU of two linears that it can take in.
    fn gated_linears(&self, op: &Op) -> Option<(Value, [Value; 2])> {
        let Op::Fused { kind: Fused::SwiGlu, operands } = op else { return None };
        let ((x, gate), (other, up)) =
            (self.private_linear(operands[0])?, self.private_linear(operands[1])?);
        (x == other).then_some((x, [gate, up]))
    }

    /// The result and weight of each linear on `x` that no SwiGLU takes in.
    fn plain_linears(&self, x: Value) -> Vec<(Value, Value)> {
        let nodes = || self.function.nodes().iter();
        let is_gated = |result: Value| {
            nodes().any(|node| {
                node.op.operands().contains(&result) && self.gated_linears(&node.op).is_some()
            })
        };
        let linears = nodes().filter_map(|node| {
            node.op.as_linear().filter(|&(input, _)| input == x).map(|(_, w)| (node.results[0], w))
        });
        linears.filter(|&(result, _)| !is_gated(result)).collect()
    }

    /// The operands of the linear that makes `value`, if that has only one use.
    fn private_linear(&self, value: Value) -> Option<(Value, Value)> {
        self.function.maker(value)?.as_linear().filter(|_| self.function.use_count(value) == 1)
    }

    fn width(&self, value: Value) -> usize {
        self.function.ty(value).width()
    }
}
