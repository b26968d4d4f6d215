//! Chooses the scale of each `FakeQuant` op of a program, from one forward pass in floating point.
//!
//! The pass runs on the host whatever the device, so that every device gets the same scales. It
//! holds the weights of one layer at a time.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod forward;
mod search;

use std::collections::HashMap;

use anetrain_ir::{
    Action, Error, Function, Op, ParamId, Program, Result, Schedule, Value, ValueId, Weights,
    WithTokenRows,
};

use crate::search::Reader;

/// What calibration found for one activation and for the linears that read it.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    /// Each scale's parameter and value: the activation's, then those of the weights.
    pub scales: Vec<(ParamId, f32)>,
    /// The error that rounding adds to the linears' results, relative to those results: a root
    /// mean square over tokens, so that a token with huge values counts like any other.
    pub error: f32,
}

/// Runs `tokens`, with `positions` as in a batch, and reports on each rounded activation in order.
pub fn calibrate(
    program: &Program,
    weights: &dyn Weights,
    tokens: &[u32],
    positions: &[u32],
) -> Result<Vec<Finding>> {
    anetrain_ir::Batch::check_ids(tokens, program.vocabulary())?;
    let (weights, schedule) = (WithTokenRows(program, weights), Schedule::forward(program));
    let (mut activations, last_uses) = (HashMap::<ValueId, Vec<f32>>::new(), schedule.last_uses());
    let mut findings = Vec::new();
    let steps = schedule.steps.iter().take_while(|step| step.action != Action::Score);
    for (index, step) in steps.enumerate() {
        let read = |&value: &ValueId| match activations.get(&value) {
            Some(activation) => Ok(activation.clone()),
            None => weights.values(ParamId(value), &program.params[value]),
        };
        let operands = step.operands.iter().map(read).collect::<Result<Vec<_>>>()?;
        activations.retain(|&value, _| last_uses[value] > index);
        let Some(callee) = step.callee() else {
            let row =
                |&token: &u32| &operands[0][token as usize * program.width()..][..program.width()];
            activations.insert(step.results[0], tokens.iter().flat_map(row).copied().collect());
            continue;
        };
        let function = &schedule.functions[callee.function];
        let values = forward::trace(function, operands, positions)?;
        let outputs = || function.outputs().iter().map(|output| &values[output.index()]);
        if !outputs().flatten().all(|value| value.is_finite()) {
            return Err(Error::Numeric(format!(
                "{} overflows while int8 scales are calibrated; check the model's weights, or \
                 train with a lower --lr",
                callee.name
            )));
        }
        findings.extend(examine(function, &step.operands, &values));
        activations.extend(step.results.iter().copied().zip(outputs().cloned()));
    }
    Ok(findings)
}

/// `operands` are those of the function's call.
fn examine(function: &Function, operands: &[ValueId], values: &[Vec<f32>]) -> Vec<Finding> {
    // The parameter that holds the scale of a value, if the value is rounded.
    let scale_of = |value: Value| match function.maker(value)? {
        Op::FakeQuant { scale, .. } => Some(ParamId(operands[scale.index()])),
        _ => None,
    };
    let results = function.nodes().iter().map(|node| node.results[0]);
    let activations = results.filter(|&value| function.ty(value).is_activation());
    let finding = |input: Value| {
        let mut scales = vec![(scale_of(input)?, 0.0)];
        let mut readers = Vec::new();
        for node in function.nodes() {
            if let Some((x, w)) = node.op.as_linear()
                && x == input
            {
                let reader = Reader::new(&values[w.index()], &values[node.results[0].index()]);
                scales.extend(scale_of(w).map(|param| (param, reader.scale)));
                readers.push(reader);
            }
        }
        let (scale, error) =
            search::best_scale(&values[input.index()], function.ty(input).width(), &readers);
        scales[0].1 = scale;
        Some(Finding { scales, error })
    };
    activations.filter_map(finding).collect()
}
