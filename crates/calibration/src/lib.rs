//! Chooses the scale of each `FakeQuant` op of a program, from one forward pass in floating point.
//!
//! The pass runs on the host whatever the device, so that every device gets the same scales. It
//! holds the weights of one layer at a time.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod forward;
mod search;

use anetrain_ir::{
    Call, Error, Function, Op, ParamId, Program, Result, Value, Weights, WithTokenRows,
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
    let weights = WithTokenRows(program, weights);
    let read = |id: ParamId| {
        let mut values = vec![0.0; program.param(id).elements()];
        weights.read(id, &mut values).map(|()| values)
    };
    anetrain_ir::Batch::check_ids(tokens, program.vocabulary())?;
    let embed = |table: Vec<f32>| {
        let row = |&token: &u32| &table[token as usize * program.width()..][..program.width()];
        tokens.iter().flat_map(row).copied().collect()
    };
    let mut hidden: Vec<f32> = embed(read(program.embedding)?);
    let mut findings = Vec::new();
    for call in &program.calls {
        let function = &program.functions[call.function];
        let params = call.params.iter().map(|&id| read(id));
        let inputs = std::iter::once(Ok(hidden)).chain(params).collect::<Result<_>>()?;
        let mut values = forward::trace(function, inputs, positions);
        if !values[function.outputs()[0].index()].iter().all(|value| value.is_finite()) {
            return Err(Error::Numeric(format!(
                "{} overflows while int8 scales are calibrated; check the model's weights, or \
                 train with a lower --lr",
                call.name
            )));
        }
        findings.extend(examine(function, call, &values));
        hidden = values.swap_remove(function.outputs()[0].index());
    }
    Ok(findings)
}

fn examine(function: &Function, call: &Call, values: &[Vec<f32>]) -> Vec<Finding> {
    // The parameter that holds the scale of a value, if the value is rounded.
    let scale_of = |value: Value| {
        function.nodes().iter().find_map(|node| match node.op {
            Op::FakeQuant { scale, .. } if node.results[0] == value => {
                Some(call.params[scale.index() - 1])
            }
            _ => None,
        })
    };
    let results = function.nodes().iter().map(|node| node.results[0]);
    let activations = results.filter(|&value| function.ty(value).is_activation());
    let finding = |input: Value| {
        let mut scales = vec![(scale_of(input)?, 0.0)];
        let mut readers = Vec::new();
        for node in function.nodes() {
            if let Op::Linear { x, w } = node.op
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
