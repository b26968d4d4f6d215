//! Lowers IR functions to fp16 graphs. This is the only lowering; the forms are passes over it.
//!
//! Activations are `[1, C, 1, T]`, matrices `[1, 1, O, I]` and vectors `[1, C, 1, 1]`. Channels
//! and each sequence are padded to [`crate::graph::ALIGN`], and padding channels always hold zero.

mod attention;
mod classifier;
mod elementwise;
mod norm;
mod ports;
mod product;
mod tensor;

use anetrain_ir::{Function, Op, Type, Value};

use crate::graph::{Shape, padded};
pub use attention::cached_attention;
pub use classifier::{GRADIENT_SCALE, classifier_backward, classifier_forward};
pub use ports::{Feed, Geometry, Input, Lowered, Span, Table};
pub use product::{Known, WEIGHT_TARGET};
use tensor::{Lowering, Tensor};

/// Lowers a function. `known` has the value of those inputs, by index, that are to be compiled
/// in. The others are the program's operands, in order.
pub fn lower(function: &Function, geometry: Geometry, known: &[Option<Known>]) -> Lowered {
    let mut known = known.to_vec();
    known.resize(function.value_count(), None);
    let runtime: Vec<Value> =
        function.inputs().iter().copied().filter(|input| known[input.index()].is_none()).collect();
    let mut lowering = Lowering::new(geometry, runtime.len());
    let mut tensors: Vec<Option<Tensor>> = vec![None; function.value_count()];
    for (index, &input) in runtime.iter().enumerate() {
        tensors[input.index()] = Some(lowering.operand(index, function.ty(input)));
    }
    for node in function.nodes() {
        if let Some(folded) = Known::fold(function, node, &known) {
            known[node.results[0].index()] = Some(folded);
            continue;
        }
        let mut operands = Vec::new();
        for value in node.op.operands() {
            let constant = || {
                lowering.constant(
                    known[value.index()].as_ref().expect("a constant"),
                    function.ty(value),
                )
            };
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
        operands: &[Tensor],
        function: &Function,
        is_final: bool,
    ) -> Vec<Tensor> {
        let width = |value: Value| function.ty(value).width();
        let first = &operands[0];
        let result = match *op {
            Op::Add(..) | Op::AddBias { .. } => self.add(first, &operands[1]),
            Op::Mul(..) => self.mul(first, &operands[1]),
            Op::Scale { factor, .. } => self.scale(first, factor),
            Op::SwiGlu { .. } => self.swiglu(first, &operands[1]),
            Op::SwiGluGrad { .. } => {
                return self.swiglu_grad(first, &operands[1], &operands[2]).into();
            }
            Op::FakeQuant { x, .. } => self.fake_quant(first, &operands[1], function.ty(x)),
            Op::SumTokens(..) => self.sum_tokens(first),
            Op::Linear { .. } => self.linear(first, &operands[1], false),
            Op::LinearInputGrad { .. } => self.linear(first, &operands[1], true),
            Op::LinearWeightGrad { .. } => {
                self.weight_product(first, &operands[1], [false, true], is_final)
            }
            Op::MatMul { transpose_a, transpose_b, .. } => {
                self.weight_product(first, &operands[1], [transpose_a, transpose_b], is_final)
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
                return self
                    .attention_grad(first, [&operands[1], &operands[2], &operands[3]], heads)
                    .into();
            }
        };
        vec![result]
    }
}

/// The shape that a value of this type has at a port.
pub fn port_shape(ty: Type, geometry: Geometry) -> Shape {
    match ty {
        Type::Activation(width) => [1, padded(width), 1, geometry.tokens()],
        Type::Matrix(rows, columns) => [1, 1, padded(rows), padded(columns)],
        Type::Vector(length) => [1, padded(length), 1, 1],
    }
}
