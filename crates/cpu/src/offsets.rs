//! Where each parameter lies in the weights' memory, and which stay in their storage type.

use std::ops::Range;

use anetrain_ir::{Function, Op, Optimizer, Param, ParamId, Program, Storage, Type, Value};
use anetrain_kernels::{Layout, Packed};

use crate::schedule::{floats, whole_lines};

/// Trained parameters that the optimizer treats alike, and so takes as one flat range.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Group {
    LayerMatrices,
    OtherMatrices,
    Vectors,
    TokenRows,
}

impl Group {
    /// `None` for a frozen parameter.
    fn of(program: &Program, id: ParamId) -> Option<Self> {
        program.param(id).trainable.then(|| match program.param(id).ty {
            _ if program.table_of_rows(id).is_some() => Self::TokenRows,
            _ if program.is_layer_matrix(id) => Self::LayerMatrices,
            Type::Vector(_) => Self::Vectors,
            Type::Matrix(..) | Type::Activation(_) => Self::OtherMatrices,
        })
    }

    pub(crate) fn optimizer(self, of_run: Optimizer) -> Optimizer {
        if self == Self::LayerMatrices { of_run } else { of_run.for_the_rest() }
    }
}

/// Trained parameters come first, a group at a time. Offsets are in floats.
pub(crate) struct WeightOffsets {
    spans: Vec<Range<usize>>,
    is_packed: Vec<bool>,
    /// The groups that have parameters.
    pub(crate) trained: Vec<(Group, Range<usize>)>,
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
        let groups: Vec<_> = program.each_param().map(|(id, _)| Group::of(program, id)).collect();
        let mut end = 0;
        let mut place = |group: Option<Group>| {
            let start = end;
            for (id, param) in program.each_param().filter(|&(id, _)| groups[id.0] == group) {
                spans[id.0] = end..end + size(id, param);
                end = spans[id.0].end;
            }
            start..end
        };
        let order = [Group::LayerMatrices, Group::OtherMatrices, Group::Vectors, Group::TokenRows];
        let trained = order.map(|group| (group, place(Some(group))));
        let trained = trained.into_iter().filter(|(_, span)| !span.is_empty()).collect();
        let all = place(None).end;
        Self { spans, is_packed, trained, all }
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
