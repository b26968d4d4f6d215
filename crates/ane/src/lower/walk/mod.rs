//! Lowers a function's values on demand, from its results backwards.
//!
//! So each op can look at the ops that make its operands, and take their work into its own. What
//! nothing asks for, such as a norm whose result was saved, is never lowered.

mod saved;

use anetrain_ir::{Function, Heads, Op, Value};

use super::attention::Operands;
use super::norm::Runs;
use super::ports::{Span, Turn};
use super::saved::{Saved, SavedKind};
use super::scaled::{Lowering, ScaledNode};
use super::sum_of_products::Term;
use super::tiles::is_short_row;
use crate::constants::ConstantWeight;
use crate::scaling::{Bound, Exponent};

pub struct Walk<'a> {
    pub lowering: Lowering,
    function: &'a Function,
    /// The function's last inputs.
    constants: &'a [ConstantWeight],
    /// By value: its tensor, and a factor that it is yet to be multiplied by.
    values: Vec<Option<(ScaledNode, f32)>>,
    saved: Vec<(Saved<Value>, ScaledNode)>,
}

impl<'a> Walk<'a> {
    /// Declares the function's other inputs as the first operands.
    pub fn new(
        mut lowering: Lowering,
        function: &'a Function,
        constants: &'a [ConstantWeight],
    ) -> Self {
        let mut values = vec![None; function.value_count()];
        for &input in &function.inputs()[..function.inputs().len() - constants.len()] {
            values[input.index()] =
                Some((lowering.operand(input.index(), function.ty(input)), 1.0));
        }
        Self { lowering, function, constants, values, saved: Vec::new() }
    }

    /// Declares the operand that holds `saved`.
    pub fn take_saved(&mut self, index: usize, saved: Saved<Value>) {
        let (lowering, width) = (&mut self.lowering, self.function.ty(saved.of[0]).width());
        let (shape, span) = saved.kind.shape_and_span(width, lowering.geometry);
        let node = match saved.kind {
            SavedKind::Unit { size, .. } | SavedKind::Queries(Heads { size, .. }) => {
                let probe = (3.0 / size as f32).sqrt();
                lowering.true_size_operand(index, shape, span, -probe..probe)
            }
            SavedKind::Keys(_) => lowering.true_size_operand(index, shape, span, -1.0..1.0),
            SavedKind::Weights { .. } => {
                lowering.true_size_operand(index, shape, span, 0.0..2.0 / shape[3] as f32)
            }
            _ => lowering.scaled_operand(index, shape, span, -1.0..1.0),
        };
        self.saved.push((saved, node));
    }

    /// Lowers the first result of a residual function with a remainder, which comes in as the operand
    /// with this index. Returns the next remainder.
    pub fn residual_sum(&mut self, index: usize) -> ScaledNode {
        let (input, output) = (self.function.inputs()[0], self.function.outputs()[0]);
        let Some(&Op::Add(a, b)) = self.function.maker(output) else { unreachable!("no residual") };
        let mut remainder = self.lowering.remainder_operand(index, self.function.ty(input));
        let (hidden, addend) = (self.value(input), self.value(if a == input { b } else { a }));
        let sum = self.lowering.add_with_remainder(&hidden, &addend, &mut remainder);
        self.values[output.index()] = Some((sum, 1.0));
        remainder
    }

    pub fn value(&mut self, value: Value) -> ScaledNode {
        let (node, factor) = self.unmultiplied(value);
        if factor == 1.0 {
            return node;
        }
        let scaled = self.lowering.scale(&node, factor);
        self.values[value.index()] = Some((scaled.clone(), 1.0));
        scaled
    }

    /// A tensor and a factor whose product is the value, for ops that multiply by a factor anyway.
    fn unmultiplied(&mut self, value: Value) -> (ScaledNode, f32) {
        if self.values[value.index()].is_none() {
            let function = self.function;
            match function.nodes().iter().find(|node| node.results.contains(&value)) {
                Some(node) => {
                    let results = self.op(&node.op, node.results[0]);
                    for (value, result) in node.results.iter().zip(results) {
                        self.values[value.index()] = Some(result);
                    }
                }
                None => {
                    let index = value.index() + self.constants.len() - function.inputs().len();
                    let constant =
                        self.lowering.constant(&self.constants[index], function.ty(value));
                    self.values[value.index()] = Some((constant, 1.0));
                }
            }
        }
        self.values[value.index()].clone().expect("just lowered")
    }

    fn width(&self, value: Value) -> usize {
        self.function.ty(value).width()
    }

    fn op(&mut self, op: &Op, result: Value) -> Vec<(ScaledNode, f32)> {
        let saved = self.saved_for(op);
        let node = match *op {
            Op::Add(a, b) => self.sum([a, b]),
            Op::AddBias { x: a, bias: b } => self.binary([a, b], Lowering::add),
            Op::Mul(a, b) => self.binary([a, b], Lowering::mul),
            Op::Glu { x, gate } => self.binary([x, gate], Lowering::glu),
            Op::Scale { x, factor } => {
                let (x, earlier) = self.unmultiplied(x);
                return vec![(x, earlier * factor)];
            }
            Op::ScaleBy { x, factor } => self.binary([x, factor], Lowering::scale_by),
            // All but the activations were decomposed.
            Op::Fused { .. } => saved[0].clone(),
            Op::FusedGrad { dy, .. } => {
                let dy = self.value(dy);
                return self
                    .lowering
                    .gated_grad(&dy, &saved)
                    .into_iter()
                    .map(|it| (it, 1.0))
                    .collect();
            }
            Op::Conv { x, weight, reversed } => {
                let taps = self.width(weight);
                self.binary([x, weight], |lowering, x, weight| {
                    lowering.conv(x, weight, taps, reversed)
                })
            }
            Op::ConvWeightGrad { dy, x, taps } => {
                self.binary([dy, x], |lowering, dy, x| lowering.conv_weight_grad(dy, x, taps))
            }
            Op::DeltaRule { operands, heads } => {
                self.probe_slow_decay(operands[3]);
                let operands = operands.map(|operand| self.value(operand));
                return vec![self.lowering.delta_rule(&operands, heads)];
            }
            Op::DeltaRuleGrad { dy, operands, heads } => {
                let (operands, dy) = (operands.map(|operand| self.value(operand)), self.value(dy));
                return self.lowering.delta_rule_grad(&dy, &operands, heads).into();
            }
            Op::FakeQuant { x, scale } => {
                let ty = self.function.ty(x);
                self.binary([x, scale], |lowering, x, scale| lowering.fake_quant(x, scale, ty))
            }
            Op::SumTokens(dy) => {
                let dy = self.value(dy);
                self.lowering.sum_tokens(&dy)
            }
            Op::MatMul { a, b, transpose_a, transpose_b } => match self.term(result) {
                Some(Term { x, w, transposed, .. }) => self.lowering.linear(&x, &w, transposed),
                None => {
                    // Activations lie channel first here, which is the transpose of the IR's order.
                    let [a_flips, b_flips] = [a, b].map(|it| self.function.ty(it).is_activation());
                    let transposed = [transpose_a != a_flips, transpose_b != b_flips];
                    self.binary([a, b], |lowering, a, b| lowering.weight_product(a, b, transposed))
                }
            },
            Op::RmsNorm { x, gain, .. } => {
                let (runs, gain) = (self.runs(x, self.width(gain)), self.value(gain));
                self.lowering.rms_norm(&saved[0], &gain, runs)
            }
            Op::RmsNormInputGrad { .. } => self.norm_gradient(op, None),
            Op::RmsNormGainGrad { dy, x, size, .. } => {
                let (runs, dy) = (self.runs(x, size), self.value(dy));
                self.lowering.rms_norm_gain_grad(&dy, &saved[0], runs)
            }
            Op::Rope { x, ref rotation, inverse } => {
                let (width, (x, factor)) = (self.width(x), self.unmultiplied(x));
                let (x, mantissa) = x.times(factor);
                self.lowering.rope(&x, mantissa, width, Turn::new(rotation, inverse))
            }
            Op::Attention { heads, .. } => {
                let (y, weights) = self.lowering.attention(&operands(&saved, heads));
                let at_most_one = |node| {
                    ScaledNode::new(node, Exponent::default(), Span::Rows)
                        .within(Bound::constant(1.0))
                };
                if is_short_row(self.lowering.geometry.seq, heads) {
                    let all =
                        self.weights_of(op).into_iter().zip(weights.into_iter().map(at_most_one));
                    self.saved.extend(all);
                }
                y
            }
            Op::AttentionGrad { dy, heads, .. } => {
                let weights =
                    self.weights_of(op).iter().map(|it| Some(self.known(it)?.node)).collect();
                let dy = self.value(dy);
                let [dq, dk, dv] =
                    self.lowering.attention_grad(&operands(&saved, heads), weights, &dy);
                return vec![(dq, query_factor(heads)), (dk, 1.0), (dv, 1.0)];
            }
        };
        vec![(node, 1.0)]
    }

    fn binary(
        &mut self,
        operands: [Value; 2],
        lower: impl FnOnce(&mut Lowering, &ScaledNode, &ScaledNode) -> ScaledNode,
    ) -> ScaledNode {
        let [a, b] = operands.map(|operand| self.value(operand));
        lower(&mut self.lowering, &a, &b)
    }

    fn runs(&self, x: Value, size: usize) -> Runs {
        Runs { width: self.width(x), size }
    }

    /// The operands of `value`, if it is activations times a matrix.
    fn term(&mut self, value: Value) -> Option<Term> {
        let &Op::MatMul { a, b, transpose_b, .. } = self.function.maker(value)? else {
            return None;
        };
        self.function.ty(value).is_activation().then(|| Term {
            x: self.value(a),
            w: self.value(b),
            transposed: !transpose_b,
            depth: self.width(a),
        })
    }

    /// The op that makes a value which has only one use.
    fn sole_maker(&self, value: Value) -> Option<&'a Op> {
        self.function.maker(value).filter(|_| self.function.use_count(value) == 1)
    }

    /// Lowers a whole tree of additions at once.
    fn sum(&mut self, addends: [Value; 2]) -> ScaledNode {
        let (mut open, mut terms, mut others) = (addends.to_vec(), Vec::new(), Vec::new());
        let mut norm_gradient = None;
        while let Some(value) = open.pop() {
            match self.sole_maker(value) {
                Some(&Op::Add(a, b)) => open.extend([a, b]),
                Some(op @ Op::RmsNormInputGrad { .. }) if norm_gradient.is_none() => {
                    norm_gradient = Some(op)
                }
                maker => match maker.and_then(|_| self.term(value)) {
                    Some(term) => terms.push(term),
                    None => others.push(self.value(value)),
                },
            }
        }
        if !terms.is_empty() {
            others.push(self.lowering.sum_of_products(terms, self.width(addends[0])));
        }
        let sum = others.into_iter().reduce(|sum, addend| self.lowering.add(&sum, &addend));
        match norm_gradient {
            Some(op) => self.norm_gradient(op, sum.as_ref()),
            None => sum.expect("a sum has addends"),
        }
    }

    fn norm_gradient(&mut self, op: &Op, addend: Option<&ScaledNode>) -> ScaledNode {
        let &Op::RmsNormInputGrad { dy, x, gain, .. } = op else { unreachable!("another op") };
        let saved = self.saved_for(op);
        let (runs, dy, gain) = (self.runs(x, self.width(gain)), self.value(dy), self.value(gain));
        self.lowering.rms_norm_input_grad(&dy, [&saved[0], &saved[1]], &gain, runs, addend)
    }

    /// Has the self-check draw a bias of `step` that decays slowly, as trained ones do. With no memory,
    /// the result is near zero wherever a query is across its own key, and a norm of that is erratic.
    fn probe_slow_decay(&mut self, step: Value) {
        if let Some(&Op::AddBias { bias, .. }) = self.function.maker(step)
            && let Some(input) = self.lowering.inputs.get_mut(bias.index())
            && bias.index() < self.function.inputs().len() - self.constants.len()
        {
            input.probe = -5.0..-3.0;
        }
    }
}

fn query_factor(heads: Heads) -> f32 {
    (heads.size as f32).sqrt().recip()
}

fn operands(saved: &[ScaledNode], heads: Heads) -> Operands {
    Operands { queries: saved[0].node, keys: saved[1].node, values: saved[2].clone(), heads }
}
