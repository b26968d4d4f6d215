//! Where each parameter lies in the weights' memory, and which stay in their storage type.

use std::ops::Range;

use anetrain_ir::{Function, Op, Param, ParamId, Program, Storage, Type, Value};
use anetrain_kernels::{Layout, Packed};

use crate::schedule::{floats, whole_lines};

/// Trained matrices come first, then trained vectors and token rows, so that gradients and the
/// optimizer's state can share the offsets, and the optimizer sees three flat ranges.
pub(crate) struct WeightOffsets {
    spans: Vec<Range<usize>>,
    is_packed: Vec<bool>,
    /// Where each of the four groups ends, in floats.
    pub(crate) trained_matrices: usize,
    pub(crate) trained_vectors: usize,
    pub(crate) trained: usize,
    pub(crate) all: usize,
}

impl WeightOffsets {
    pub(crate) fn new(program: &Program, layout: Layout) -> Self {
        let is_packed = packed_params(program);
        let size = |id: ParamId, param: &Param| match is_packed[id.0] {
            true => {
                whole_lines(Packed::words(param.ty.dims(0).into(), param.storage, layout.lanes))
            }
            false => floats(param.ty, 0, layout),
        };
        let mut spans = vec![0..0; program.params.len()];
        let mut end = 0;
        let mut place = |belongs: &dyn Fn(ParamId, &Param) -> bool| {
            for (id, param) in program.each_param().filter(|&(id, param)| belongs(id, param)) {
                spans[id.0] = end..end + size(id, param);
                end = spans[id.0].end;
            }
            end
        };
        let is_rows = |id| program.table_of_rows(id).is_some();
        let trained_matrices =
            place(&|id, it| it.trainable && matches!(it.ty, Type::Matrix(..)) && !is_rows(id));
        let trained_vectors = place(&|_, it| it.trainable && matches!(it.ty, Type::Vector(_)));
        let trained = place(&|id, _| is_rows(id));
        let all = place(&|_, it| !it.trainable);
        Self { spans, is_packed, trained_matrices, trained_vectors, trained, all }
    }

    pub(crate) fn span(&self, param: ParamId) -> Range<usize> {
        self.spans[param.0].clone()
    }

    pub(crate) fn is_packed(&self, param: ParamId) -> bool {
        self.is_packed[param.0]
    }
}

/// Products and lookups widen a weight as they go. Any other use, such as a convolution's, takes f32.
fn packed_params(program: &Program) -> Vec<bool> {
    let mut is_packed: Vec<bool> =
        program.params.iter().map(|it| it.storage != Storage::F32).collect();
    for call in &program.calls {
        let function = &program.functions[call.function];
        for (id, &input) in call.params.iter().zip(&function.inputs()[1..]) {
            is_packed[id.0] = is_packed[id.0] && is_only_a_linears_weight(function, input);
        }
    }
    is_packed
}

fn is_only_a_linears_weight(function: &Function, weight: Value) -> bool {
    let mut readers = function.nodes().iter().filter(|node| node.op.operands().contains(&weight));
    readers.all(|node| {
        let x = node.op.operands()[0];
        node.op == Op::linear(x, weight) && function.ty(x).is_activation()
    })
}
