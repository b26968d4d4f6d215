//! Reverse-mode differentiation: one function in, a forward and a backward function out.

use crate::{Function, Op, Value};

/// Where an input of a backward function comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// The gradient of the layer's output with this index.
    Gradient(usize),
    /// The forward function's input with this index.
    Input(usize),
    /// The forward function's output with this index.
    Saved(usize),
}

/// A layer's two passes.
#[derive(Clone, Debug)]
pub struct Derivative {
    /// Takes the layer's inputs. Returns its outputs, then the activations that `backward` needs.
    pub forward: Function,
    /// Returns the gradients of the layer's activations, then those of its trained parameters.
    pub backward: Function,
    /// The source of each input of `backward`.
    pub operands: Vec<Operand>,
    /// For each output of `backward`, the index of the layer's input that it is the gradient of.
    pub gradient_of: Vec<usize>,
}

/// What the backward pass computes again, so that the forward pass need not save it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repeats {
    /// Norms, gates, and anything on weights alone.
    CheapOps,
    /// Those, and RoPE on what a norm gave: that norm's input is saved in any case.
    CheapOpsAndRope,
    /// The whole layer.
    All,
}

impl Repeats {
    /// The whole layer if a workload is to `recompute`, and else the cheap ops.
    pub fn all_if(recompute: bool) -> Self {
        if recompute { Self::All } else { Self::CheapOps }
    }

    fn includes(self, function: &Function, op: &Op) -> bool {
        let follows_a_norm = |x| matches!(function.maker(x), Some(Op::RmsNorm { .. }));
        match (self, op) {
            (Self::All, _) => true,
            (Self::CheapOpsAndRope, &Op::Rope { x, .. }) => follows_a_norm(x),
            _ => is_cheap(function, op),
        }
    }
}

/// Differentiates a layer. `varies` has a flag for each input: set for a trained parameter, and
/// for an activation that is no mask.
///
/// # Panics
/// If the layer would not pass [`crate::Program::verify`].
pub fn differentiate(layer: &Function, varies: &[bool], repeats: Repeats) -> Derivative {
    let mut joint = Joint::new(layer, varies);
    let inputs = joint.function.inputs()[..varies.len()].to_vec();
    let (activations, params): (Vec<Value>, Vec<Value>) =
        inputs.iter().partition(|&&input| layer.ty(input).is_activation());
    let (activations, masks): (Vec<Value>, Vec<Value>) =
        activations.into_iter().partition(|input| varies[input.index()]);
    let trained = params.into_iter().filter(|param| joint.gradients[param.index()].is_some());
    let differentiated: Vec<Value> = activations.into_iter().chain(trained).collect();
    let gradients: Vec<Value> = differentiated.iter().map(|&input| joint.gradient(input)).collect();

    let function = &joint.function;
    let worth_saving = |value: Value| {
        let is_forward = value.index() < joint.gradients.len();
        let is_masked = |op: &Op| matches!(op, Op::Mul(_, mask) if masks.contains(mask));
        let is_repeated = |op| repeats.includes(function, op) || is_masked(op);
        let is_costly = function.maker(value).is_some_and(|op| !is_repeated(op));
        is_forward && is_costly && function.ty(value).is_activation()
    };
    let backward_nodes = function.nodes_needed(&gradients, worth_saving);
    let mut read: Vec<Value> = backward_nodes.iter().flat_map(|node| node.op.operands()).collect();
    read.sort();
    read.dedup();

    let mut outputs = joint.outputs.clone();
    let mut sources = function.inputs()[inputs.len()..].to_vec();
    let mut operands: Vec<Operand> = (0..sources.len()).map(Operand::Gradient).collect();
    for value in read {
        if inputs.contains(&value) {
            operands.push(Operand::Input(value.index()));
        } else if worth_saving(value) {
            operands.push(Operand::Saved(outputs.len()));
            outputs.push(value);
        } else {
            continue;
        }
        sources.push(value);
    }
    Derivative {
        forward: function.extract(format!("{}_forward", layer.name()), &inputs, &outputs),
        backward: function.extract(format!("{}_backward", layer.name()), &sources, &gradients),
        operands,
        gradient_of: differentiated.iter().map(|input| input.index()).collect(),
    }
}

/// The function from the gradients of `forward`'s outputs, and then its inputs, to the gradient
/// of every input.
pub(crate) fn gradient_function(forward: &Function) -> Function {
    let mut joint = Joint::new(forward, &vec![true; forward.inputs().len()]);
    let gradients: Vec<Value> =
        forward.inputs().iter().map(|&input| joint.gradient(input)).collect();
    let mut inputs = joint.function.inputs().to_vec();
    inputs.rotate_left(forward.inputs().len());
    joint.function.extract(format!("{}_grad", forward.name()), &inputs, &gradients)
}

/// Whether repeating the op costs less than keeping its result.
fn is_cheap(function: &Function, op: &Op) -> bool {
    let has_no_product = function.decomposition(op).is_some_and(|parts| parts.flops(1, 1) == 0);
    has_no_product || matches!(op, Op::RmsNorm { .. } | Op::Glu { .. } | Op::FakeQuant { .. })
}

/// Whether a layer may use this primitive. Tokens meet only in ops that look back, so the one
/// product that takes activations is a linear layer.
pub(crate) fn is_forward_op(function: &Function, op: &Op) -> bool {
    match *op {
        Op::MatMul { a, .. } => op.as_linear().is_some() || !function.ty(a).is_activation(),
        Op::Conv { reversed, .. } => !reversed,
        Op::ScaleBy { .. } | Op::DeltaRule { .. } => true,
        Op::SumTokens(..) | Op::AttentionGrad { .. } => false,
        Op::ConvWeightGrad { .. } | Op::DeltaRuleGrad { .. } => false,
        Op::RmsNormInputGrad { .. } | Op::RmsNormGainGrad { .. } => false,
        Op::Add(..) | Op::Mul(..) | Op::Scale { .. } | Op::AddBias { .. } | Op::Glu { .. } => true,
        Op::RmsNorm { .. } | Op::Rope { .. } | Op::Attention { .. } | Op::FakeQuant { .. } => true,
        Op::Fused { .. } | Op::FusedGrad { .. } => true,
    }
}

/// The layer's nodes followed by their gradients, in one function that is then cut in two. Its
/// inputs are the layer's, then the gradient of each of the layer's outputs.
struct Joint {
    function: Function,
    outputs: Vec<Value>,
    /// By forward value: whether it depends on an activation or on a trained parameter.
    varies: Vec<bool>,
    /// By forward value: the sum of the gradients that have reached it so far.
    gradients: Vec<Option<Value>>,
}

impl Joint {
    fn new(layer: &Function, varying_inputs: &[bool]) -> Self {
        let types = layer.types_of(&[layer.inputs(), layer.outputs()].concat());
        let mut function = Function::new(layer.name(), &types);
        let output_gradients = function.inputs()[layer.inputs().len()..].to_vec();
        let outputs = function.inline(layer, layer.inputs());
        let nodes = function.nodes().to_vec();

        let mut varies = varying_inputs.to_vec();
        varies.resize(types.len(), false);
        for node in &nodes {
            varies.push(node.op.operands().iter().any(|value| varies[value.index()]));
        }
        let gradients = vec![None; varies.len()];
        let mut joint = Self { function, outputs: outputs.clone(), varies, gradients };
        for (output, dy) in outputs.into_iter().zip(output_gradients) {
            joint.accumulate(output, dy);
        }
        for node in nodes.iter().rev() {
            if let Some(dy) = joint.gradients[node.results[0].index()] {
                joint.pull_back(&node.op, node.results[0], dy);
            }
        }
        joint
    }

    /// The gradient of an input, which is zero if no output depends on it.
    fn gradient(&mut self, input: Value) -> Value {
        self.gradients[input.index()]
            .unwrap_or_else(|| self.push(Op::Scale { x: input, factor: 0.0 }))
    }

    /// Sends `dy`, the gradient of `y = op(..)`, back to the operands of `op`.
    fn pull_back(&mut self, op: &Op, y: Value, dy: Value) {
        match *op {
            Op::Add(a, b) => {
                self.accumulate(a, dy);
                self.accumulate(b, dy);
            }
            Op::Mul(a, b) => {
                self.send(a, Op::Mul(dy, b));
                self.send(b, Op::Mul(dy, a));
            }
            Op::Scale { x, factor } => self.send(x, Op::Scale { x: dy, factor }),
            Op::ScaleBy { x, factor } => self.send(x, Op::ScaleBy { x: dy, factor }),
            Op::Conv { x, weight, reversed } => {
                let taps = self.function.ty(weight).width();
                self.send(weight, Op::ConvWeightGrad { dy, x, taps });
                self.send(x, Op::Conv { x: dy, weight, reversed: !reversed });
            }
            Op::DeltaRule { operands, heads } => {
                self.send_each(&operands, Op::DeltaRuleGrad { dy, operands, heads })
            }
            Op::AddBias { x, bias } => {
                self.accumulate(x, dy);
                self.send(bias, Op::SumTokens(dy));
            }
            Op::Glu { x, gate } => {
                self.send(x, Op::Glu { x: dy, gate });
                // The slope of `sigmoid(gate)` is `sigmoid(gate) · sigmoid(-gate)`.
                let gated = self.push(Op::Mul(dy, y));
                let negated = self.push(Op::Scale { x: gate, factor: -1.0 });
                self.send(gate, Op::Glu { x: gated, gate: negated });
            }
            Op::MatMul { a, b, transpose_a, transpose_b } => {
                // The gradient of a transposed operand is the transpose of the usual product.
                let product = |a, b, [first, second]: [bool; 2], is_transposed| match is_transposed
                {
                    false => Op::matmul(a, b, [first, second]),
                    true => Op::matmul(b, a, [!second, !first]),
                };
                self.send(b, product(a, dy, [!transpose_a, false], transpose_b));
                self.send(a, product(dy, b, [false, !transpose_b], transpose_a));
            }
            Op::RmsNorm { x, gain, epsilon } => {
                let size = self.function.ty(gain).width();
                self.send(gain, Op::RmsNormGainGrad { dy, x, size, epsilon });
                self.send(x, Op::RmsNormInputGrad { dy, x, gain, epsilon });
            }
            Op::Rope { x, ref rotation, inverse } => {
                self.send(x, Op::Rope { x: dy, rotation: rotation.clone(), inverse: !inverse });
            }
            Op::Attention { q, k, v, heads } => {
                self.send_each(&[q, k, v], Op::AttentionGrad { dy, q, k, v, y, heads })
            }
            Op::Fused { kind, ref operands } => {
                self.send_each(operands, Op::FusedGrad { kind, dy, operands: operands.clone() })
            }
            Op::FakeQuant { x, .. } => self.accumulate(x, dy),
            Op::SumTokens(..)
            | Op::RmsNormInputGrad { .. }
            | Op::RmsNormGainGrad { .. }
            | Op::AttentionGrad { .. }
            | Op::ConvWeightGrad { .. }
            | Op::DeltaRuleGrad { .. }
            | Op::FusedGrad { .. } => unreachable!("a verified layer has no {}", op.name()),
        }
    }

    fn push(&mut self, op: Op) -> Value {
        self.function.push(op).expect("gradient rules are well typed")[0]
    }

    fn send(&mut self, target: Value, gradient: Op) {
        self.send_each(&[target], gradient);
    }

    fn send_each(&mut self, targets: &[Value], gradients: Op) {
        let results = self.function.push(gradients).expect("gradient rules are well typed");
        for (&target, gradient) in targets.iter().zip(results) {
            self.accumulate(target, gradient);
        }
    }

    fn accumulate(&mut self, target: Value, gradient: Value) {
        if self.varies[target.index()] {
            let sum = match self.gradients[target.index()] {
                Some(earlier) => self.push(Op::Add(earlier, gradient)),
                None => gradient,
            };
            self.gradients[target.index()] = Some(sum);
        }
    }
}
