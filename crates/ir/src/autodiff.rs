//! Reverse-mode differentiation: one function in, a forward and a backward function out.

use crate::{Function, Op, Type, Value};

/// Where an input of a backward function comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// The gradient of the forward function's first output.
    Gradient,
    /// The forward function's input with this index: 0 is the hidden state, then parameters.
    Input(usize),
    /// The forward function's output with this index, which is never 0.
    Saved(usize),
}

/// A layer's two passes.
#[derive(Clone, Debug)]
pub struct Derivative {
    /// Takes the layer's inputs. Returns its output, then the activations that `backward` needs.
    pub forward: Function,
    /// Returns the gradient of the hidden state, then those of the inputs in `trained`.
    pub backward: Function,
    /// The source of each input of `backward`. The first is [`Operand::Gradient`].
    pub operands: Vec<Operand>,
    /// For each output of `backward` after the first, the index of the layer input that it is for.
    pub trained: Vec<usize>,
}

/// Differentiates a layer: a function of the hidden state and parameters, with one output.
///
/// `trainable` has a flag for each parameter. The backward pass repeats cheap ops (norms, SwiGLU,
/// anything on weights alone) rather than have their results saved. With `recompute` it repeats
/// the whole layer, and nothing is saved.
///
/// # Panics
/// If the layer would not pass [`crate::Program::verify`].
pub fn differentiate(layer: &Function, trainable: &[bool], recompute: bool) -> Derivative {
    let (mut joint, dy) = Joint::new(layer, trainable);
    for node in joint.function.nodes().to_vec().iter().rev() {
        if let Some(dy) = joint.gradients[node.results[0].index()] {
            joint.pull_back(&node.op, node.results[0], dy);
        }
    }
    let inputs = joint.function.inputs()[..layer.inputs().len()].to_vec();
    let dx = joint.gradients[0].unwrap_or_else(|| joint.push(Op::Scale { x: dy, factor: 0.0 }));
    let (trained, param_gradients): (Vec<usize>, Vec<Value>) =
        (1..inputs.len()).filter_map(|index| Some((index, joint.gradients[index]?))).unzip();
    let gradients = [vec![dx], param_gradients].concat();

    let forward_nodes = &joint.function.nodes()[..layer.nodes().len()];
    let worth_saving = |value: Value| {
        let produces = |node: &crate::Node| node.results[0] == value && !is_cheap(&node.op);
        !recompute && joint.function.ty(value).is_activation() && forward_nodes.iter().any(produces)
    };
    let backward_nodes = joint.function.nodes_needed(&gradients, worth_saving);
    let mut read: Vec<Value> = backward_nodes.iter().flat_map(|node| node.op.operands()).collect();
    read.sort();
    read.dedup();

    let (mut outputs, mut sources, mut operands) =
        (vec![joint.output], vec![dy], vec![Operand::Gradient]);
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
        forward: joint.function.extract(format!("{}_forward", layer.name()), &inputs, &outputs),
        backward: joint.function.extract(
            format!("{}_backward", layer.name()),
            &sources,
            &gradients,
        ),
        operands,
        trained,
    }
}

/// Whether repeating the op costs less than keeping its result.
fn is_cheap(op: &Op) -> bool {
    matches!(op, Op::RmsNorm { .. } | Op::SwiGlu { .. } | Op::FakeQuant { .. })
}

/// Whether a layer may use the op.
pub(crate) fn has_gradient(op: &Op) -> bool {
    !matches!(
        op,
        Op::LinearInputGrad { .. }
            | Op::LinearWeightGrad { .. }
            | Op::SumTokens(..)
            | Op::RmsNormInputGrad { .. }
            | Op::RmsNormGainGrad { .. }
            | Op::AttentionGrad { .. }
            | Op::SwiGluGrad { .. }
    )
}

/// The layer's nodes followed by their gradients, in one function that is then cut in two.
struct Joint {
    function: Function,
    output: Value,
    /// By forward value: whether it depends on the hidden state or on a trained parameter.
    varies: Vec<bool>,
    /// By forward value: the sum of the gradients that have reached it so far.
    gradients: Vec<Option<Value>>,
}

impl Joint {
    /// Copies the layer, with the gradient of its output as one more input.
    fn new(layer: &Function, trainable: &[bool]) -> (Self, Value) {
        let values = layer.inputs().iter().chain(&layer.outputs()[..1]);
        let types: Vec<Type> = values.map(|&value| layer.ty(value)).collect();
        let mut function = Function::new(layer.name(), &types);
        let mut renamed = function.inputs().to_vec();
        let dy = renamed.pop().expect("the gradient is the last input");
        let mut varies = [&[true], trainable, &[false]].concat();
        for node in layer.nodes() {
            let op = node.op.map_operands(|value| renamed[value.index()]);
            varies.push(op.operands().iter().any(|value| varies[value.index()]));
            renamed.extend(function.push(op).expect("the node was verified in the layer"));
        }
        let output = renamed[layer.outputs()[0].index()];
        let mut gradients = vec![None; varies.len()];
        gradients[output.index()] = Some(dy);
        (Self { function, output, varies, gradients }, dy)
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
            Op::AddBias { x, bias } => {
                self.accumulate(x, dy);
                self.send(bias, Op::SumTokens(dy));
            }
            Op::Linear { x, w } => {
                self.send(w, Op::LinearWeightGrad { dy, x });
                self.send(x, Op::LinearInputGrad { dy, w });
            }
            Op::MatMul { a, b, transpose_a, transpose_b } => {
                // The gradient of a transposed operand is the transpose of the usual product.
                let product = |(a, transpose_a): (Value, bool),
                               (b, transpose_b): (Value, bool),
                               flip| match flip {
                    false => Op::MatMul { a, b, transpose_a, transpose_b },
                    true => Op::MatMul {
                        a: b,
                        b: a,
                        transpose_a: !transpose_b,
                        transpose_b: !transpose_a,
                    },
                };
                self.send(a, product((dy, false), (b, !transpose_b), transpose_a));
                self.send(b, product((a, !transpose_a), (dy, false), transpose_b));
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
            Op::SwiGlu { gate, up } => self.send_each(&[gate, up], Op::SwiGluGrad { dy, gate, up }),
            Op::FakeQuant { x, .. } => self.accumulate(x, dy),
            Op::LinearInputGrad { .. }
            | Op::LinearWeightGrad { .. }
            | Op::SumTokens(..)
            | Op::RmsNormInputGrad { .. }
            | Op::RmsNormGainGrad { .. }
            | Op::AttentionGrad { .. }
            | Op::SwiGluGrad { .. } => unreachable!("a verified layer has no {}", op.name()),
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
