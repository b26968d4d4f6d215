//! The bytes that an op reads and writes, and whether they stay on the chip.

use anetrain_mil::Value;
use anetrain_mil::graph::Op;

use crate::CostModel;
use crate::dataflow::Dataflow;

/// A softmax reads or writes its tensor this many times, besides its operand and its result.
const SOFTMAX_INNER_PASSES: u64 = 4;

/// The bytes that one op moves.
#[derive(Default)]
pub(crate) struct Traffic {
    pub memory_bytes: u64,
    pub on_chip_bytes: u64,
}

impl Traffic {
    fn count(&mut self, bytes: u64, on_chip: bool) {
        if on_chip { self.on_chip_bytes += bytes } else { self.memory_bytes += bytes }
    }
}

/// Where a program's tensors lie, under one model's assumptions.
pub(crate) struct Placement<'a> {
    pub flow: &'a Dataflow<'a>,
    pub model: &'a CostModel,
}

impl Placement<'_> {
    /// What the op of `result` moves.
    pub fn traffic(&self, result: Value) -> Traffic {
        let flow = self.flow;
        let mut traffic = Traffic::default();
        if self.is_window(result) {
            return traffic;
        }
        for &tensor in flow.operands(result).iter().chain([&result]) {
            if !self.is_handed_over(tensor) {
                // A slice reads only the part that it keeps.
                let bytes = flow.bytes(if flow.is_slice(result) { result } else { tensor });
                traffic.count(bytes, self.is_on_chip(tensor));
            }
        }
        if let Some(Op::Softmax { .. }) = flow.op(result) {
            traffic.count(SOFTMAX_INNER_PASSES * flow.bytes(result), self.fits_on_chip(result));
        }
        traffic
    }

    fn fits_on_chip(&self, tensor: Value) -> bool {
        self.flow.bytes(tensor) <= self.model.on_chip_bytes
    }

    fn is_on_chip(&self, tensor: Value) -> bool {
        let holder = match self.flow.operands(tensor) {
            &[whole] if self.is_window(tensor) => whole,
            _ => tensor,
        };
        !self.flow.is_external(holder) && self.fits_on_chip(holder)
    }

    fn may_fuse(&self, tensor: Value) -> bool {
        self.model.fuses && !self.flow.is_external(tensor)
    }

    /// Whether a tensor is a slice that is never copied: its readers look into the whole.
    fn is_window(&self, tensor: Value) -> bool {
        self.may_fuse(tensor) && self.flow.is_slice(tensor)
    }

    /// Whether a tensor is never stored, because its op and its only reader run as one.
    fn is_handed_over(&self, tensor: Value) -> bool {
        let flow = self.flow;
        let &[reader] = flow.readers(tensor) else { return false };
        let is_product = |value| flow.contraction(value).is_some();
        let run_as_one = match flow.op(reader) {
            Some(Op::Concat { .. }) => true,
            Some(Op::Reduce { .. }) => self.maps_one_tensor(tensor),
            _ if is_product(reader) => self.swaps_last_axes(tensor),
            _ if self.swaps_last_axes(reader) => is_product(tensor),
            _ => self.maps_one_tensor(reader),
        };
        run_as_one && self.may_fuse(tensor) && !flow.is_slice(tensor)
    }

    /// Whether an op is elementwise with one input, as `exp(x)`, `x + 1` and `x * x` are.
    fn maps_one_tensor(&self, result: Value) -> bool {
        matches!(self.flow.op(result), Some(Op::Unary { .. } | Op::Binary { .. } | Op::Cast { .. }))
            && self.flow.operands(result).len() == 1
    }

    fn swaps_last_axes(&self, result: Value) -> bool {
        matches!(self.flow.op(result), Some(Op::Transpose { perm, .. }) if perm == &[0, 1, 3, 2])
    }
}
