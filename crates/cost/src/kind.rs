//! Sorts ops into the kinds that a profile shows. An op's kind has no effect on its price.

use anetrain_mil::Value;
use anetrain_mil::graph::{Binary, Op, Reduction, Unary};
use strum::{IntoStaticStr, VariantArray};

use crate::dataflow::Dataflow;

/// What the engine spends time on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum OpKind {
    /// Matrix products and convolutions.
    Products,
    /// Multiplies by a factor that the host passes in.
    ScaleMultiplies,
    /// Finding a tensor's largest magnitude for the host.
    MagnitudeReports,
    /// The `softmax` op.
    Softmax,
    /// Transposes, slices and concats.
    Layout,
    /// Every other op.
    OtherPasses,
    /// The fixed cost of a call.
    Calls,
}

impl OpKind {
    /// The kind's name, in snake case.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Each op's result with the op's kind, in order.
pub(crate) fn classify(flow: &Dataflow) -> impl Iterator<Item = (Value, OpKind)> {
    let is_report = magnitude_reports(flow);
    let kind = move |result: Value| match flow.op(result) {
        _ if flow.contraction(result).is_some() => OpKind::Products,
        _ if is_report[result.index()] => OpKind::MagnitudeReports,
        Some(Op::Binary { function: Binary::Mul, .. }) if reads_factor(flow, result) => {
            OpKind::ScaleMultiplies
        }
        Some(Op::Softmax { .. }) => OpKind::Softmax,
        Some(Op::Transpose { .. } | Op::Slice { .. } | Op::Concat { .. }) => OpKind::Layout,
        _ => OpKind::OtherPasses,
    };
    flow.results().map(move |result| (result, kind(result)))
}

/// Factors share one input, so each is a slice with one channel and one row.
fn reads_factor(flow: &Dataflow, result: Value) -> bool {
    let is_factor = |&value| flow.is_slice(value) && matches!(flow.shape(value), [_, 1, 1, ..]);
    flow.operands(result).iter().any(is_factor)
}

/// Marks each `reduce_max` of an `abs`, and that `abs`, if the maximum gets to an output through
/// nothing but further maxima and concats.
fn magnitude_reports(flow: &Dataflow) -> Vec<bool> {
    let mut is_passed_out = vec![false; flow.value_count()];
    let mut is_report = vec![false; flow.value_count()];
    for result in flow.results().rev() {
        if !flow.is_output(result) && !is_passed_out[result.index()] {
            continue;
        }
        let reduces = match flow.op(result) {
            Some(Op::Reduce { function: Reduction::Max, .. }) => true,
            Some(Op::Binary { function: Binary::Maximum, .. } | Op::Concat { .. }) => false,
            _ => continue,
        };
        for &operand in flow.operands(result) {
            is_passed_out[operand.index()] = true;
            if reduces && matches!(flow.op(operand), Some(Op::Unary { function: Unary::Abs, .. })) {
                is_report[result.index()] = true;
                is_report[operand.index()] = true;
            }
        }
    }
    is_report
}
