//! The stages that take an IR function to a scaled graph.

use anetrain_ir::{Function, Fused, Node, Op, Value, passes};

use super::ports::{Geometry, Lowered};
use super::scaled::{Lowering, ScaledNode};
use crate::constants::ConstantWeight;

/// Stage 1 leaves only the ops that [`insert_scales`] has a form for.
pub fn decompose(function: &Function) -> Function {
    passes::decompose(function, &|op| match op {
        Op::Fused { kind, .. } | Op::FusedGrad { kind, .. } => *kind == Fused::SwiGlu,
        _ => true,
    })
}

/// Stage 2 rewrites the function while it has no scales. `constants` has the value of each input,
/// by index, that is to be compiled in, and all that depends on those alone is worked out here.
/// The result takes the other inputs, and then the constants that are returned with it.
pub fn rewrite(
    function: &Function,
    constants: &[Option<ConstantWeight>],
) -> (Function, Vec<ConstantWeight>) {
    let is_constant = |input: Value| constants.get(input.index()).is_some_and(Option::is_some);
    let (folded, read) = passes::fold(function, is_constant);
    let work_out = |value| ConstantWeight::of_value(function, value, constants);
    (folded, read.into_iter().map(work_out).collect())
}

/// Stage 3 writes each op in fp16 ops, with the scales that keep every tensor in range. The last
/// inputs of `function` are the `constants`, and the others are the program's operands.
pub fn insert_scales(
    function: &Function,
    constants: &[ConstantWeight],
    geometry: Geometry,
) -> Lowered {
    lower(function, constants, geometry, false)
}

/// Whether a function's first result is its first input plus something.
pub fn is_residual(function: &Function) -> bool {
    let (input, result) = (function.inputs()[0], function.outputs()[0]);
    matches!(function.maker(result), Some(&Op::Add(a, b)) if a == input || b == input)
}

/// [`insert_scales`] for a function that [`is_residual`]. Its sum carries a remainder.
///
/// In a pretrained model, one layer adds thousands to a few channels of a few tokens, and a later
/// one takes them away again. Without the remainder, each layer between would leave a rounding
/// error of that size in what is left.
pub fn residual_block(function: &Function, geometry: Geometry) -> Lowered {
    lower(function, &[], geometry, true)
}

fn lower(
    function: &Function,
    constants: &[ConstantWeight],
    geometry: Geometry,
    has_remainder: bool,
) -> Lowered {
    let operand_count = function.inputs().len() - constants.len();
    let mut lowering = Lowering::new(geometry, operand_count + usize::from(has_remainder));
    let mut tensors: Vec<Option<ScaledNode>> = vec![None; function.value_count()];
    for &input in &function.inputs()[..operand_count] {
        tensors[input.index()] = Some(lowering.operand(input.index(), function.ty(input)));
    }
    let hidden_type = function.ty(function.inputs()[0]);
    let mut remainder =
        has_remainder.then(|| lowering.remainder_operand(operand_count, hidden_type));
    for node in function.nodes() {
        let mut operands = Vec::new();
        for value in node.op.operands() {
            let constant =
                || lowering.constant(&constants[value.index() - operand_count], function.ty(value));
            operands.push(tensors[value.index()].get_or_insert_with(constant).clone());
        }
        let results = match (&node.op, key_bias_input(function, node)) {
            (&Op::Rope { x, ref rotation, .. }, Some(unbiased)) => {
                let unbiased = tensors[unbiased.index()].as_ref().expect("a value before its use");
                vec![lowering.centred_keys(
                    unbiased,
                    &operands[0],
                    function.ty(x).width(),
                    rotation,
                )]
            }
            (&Op::Add(first, _), _)
                if node.results[0] == function.outputs()[0] && has_remainder =>
            {
                let hidden = usize::from(first != function.inputs()[0]);
                let remainder = remainder.as_mut().expect("the function has one");
                vec![lowering.add_with_remainder(
                    &operands[hidden],
                    &operands[1 - hidden],
                    remainder,
                )]
            }
            (op, _) => lowering.op(op, &operands, function),
        };
        for (value, result) in node.results.iter().zip(results) {
            tensors[value.index()] = Some(result);
        }
    }
    for output in function.outputs() {
        lowering.result(tensors[output.index()].as_ref().expect("an output depends on an operand"));
    }
    remainder.iter().for_each(|remainder| lowering.result(remainder));
    lowering.finish()
}

/// If `node` turns biased keys that only attention reads, returns the keys before their bias.
/// Beside a function's first output, which is its result, the others are saved for its gradient.
fn key_bias_input(function: &Function, node: &Node) -> Option<Value> {
    let Op::Rope { x, inverse: false, .. } = node.op else { return None };
    let &Op::AddBias { x: unbiased, .. } = function.maker(x)? else { return None };
    let keys = node.results[0];
    let reads_as_keys = |reader: &&Node| matches!(reader.op, Op::Attention { k, .. } | Op::AttentionGrad { k, .. } if k == keys);
    let as_keys = function.nodes().iter().filter(reads_as_keys).count();
    let saved = function.outputs()[1..].iter().filter(|&&output| output == keys).count();
    (as_keys > 0 && as_keys + saved == function.use_count(keys)).then_some(unbiased)
}

impl Lowering {
    fn op(&mut self, op: &Op, operands: &[ScaledNode], function: &Function) -> Vec<ScaledNode> {
        let width = |value: Value| function.ty(value).width();
        let first = &operands[0];
        let result = match *op {
            Op::Add(..) | Op::AddBias { .. } => self.add(first, &operands[1]),
            Op::Mul(..) => self.mul(first, &operands[1]),
            Op::Scale { factor, .. } => self.scale(first, factor),
            Op::Glu { .. } => self.glu(first, &operands[1]),
            Op::Fused { kind: Fused::SwiGlu, .. } => self.swiglu(first, &operands[1]),
            Op::FusedGrad { kind: Fused::SwiGlu, .. } => {
                return self.swiglu_grad(first, &operands[1], &operands[2]).into();
            }
            Op::Fused { .. } | Op::FusedGrad { .. } => unreachable!("{} was decomposed", op.name()),
            Op::FakeQuant { x, .. } => self.fake_quant(first, &operands[1], function.ty(x)),
            Op::SumTokens(..) => self.sum_tokens(first),
            Op::MatMul { a, b, transpose_a, transpose_b } => {
                // Activations lie channel first here, which is the transpose of the IR's order.
                let [a_flips, b_flips] = [a, b].map(|value| function.ty(value).is_activation());
                if a_flips && !b_flips {
                    self.linear(first, &operands[1], !transpose_b)
                } else {
                    let transposed = [transpose_a != a_flips, transpose_b != b_flips];
                    self.weight_product(first, &operands[1], transposed)
                }
            }
            Op::RmsNorm { x, gain, epsilon } => {
                let norm = self.normalize(first, width(x), width(gain), epsilon);
                self.rms_norm(&norm, &operands[1])
            }
            Op::RmsNormInputGrad { x, gain, epsilon, .. } => {
                let norm = self.normalize(&operands[1], width(x), width(gain), epsilon);
                self.rms_norm_input_grad(&norm, first, &operands[2])
            }
            Op::RmsNormGainGrad { x, size, epsilon, .. } => {
                let norm = self.normalize(&operands[1], width(x), size, epsilon);
                self.rms_norm_gain_grad(&norm, first)
            }
            Op::Rope { x, ref rotation, inverse } => self.rope(first, width(x), rotation, inverse),
            Op::Attention { heads, .. } => self.attention(first, &operands[1], &operands[2], heads),
            Op::AttentionGrad { heads, .. } => {
                let qkv = [&operands[1], &operands[2], &operands[3]];
                return self.attention_grad(first, qkv, heads).into();
            }
        };
        vec![result]
    }
}
