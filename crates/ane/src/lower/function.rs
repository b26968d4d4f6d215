//! The stages that take an IR function to a scaled graph.

use anetrain_ir::{Function, Fused, Op, Value, passes};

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
    let operand_count = function.inputs().len() - constants.len();
    let mut lowering = Lowering::new(geometry, operand_count);
    let mut tensors: Vec<Option<ScaledNode>> = vec![None; function.value_count()];
    for &input in &function.inputs()[..operand_count] {
        tensors[input.index()] = Some(lowering.operand(input.index(), function.ty(input)));
    }
    for node in function.nodes() {
        let mut operands = Vec::new();
        for value in node.op.operands() {
            let constant =
                || lowering.constant(&constants[value.index() - operand_count], function.ty(value));
            operands.push(tensors[value.index()].get_or_insert_with(constant).clone());
        }
        let is_final = |value: &Value| {
            function.nodes().iter().all(|other| !other.op.operands().contains(value))
        };
        let results = lowering.op(&node.op, &operands, function, node.results.iter().all(is_final));
        for (value, result) in node.results.iter().zip(results) {
            tensors[value.index()] = Some(result);
        }
    }
    for output in function.outputs() {
        lowering.result(tensors[output.index()].as_ref().expect("an output depends on an operand"));
    }
    lowering.finish()
}

impl Lowering {
    /// `is_final` says that no other op reads the results.
    fn op(
        &mut self,
        op: &Op,
        operands: &[ScaledNode],
        function: &Function,
        is_final: bool,
    ) -> Vec<ScaledNode> {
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
                    self.weight_product(first, &operands[1], transposed, is_final)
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
