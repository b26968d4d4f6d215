//! Probes of ports, surfaces, requests and weight files.

use anetrain_ane_sys::{Driver, Port, Result, failed};
use anetrain_mil::{input_name, output_name};

use super::patterns::{ACTIVATION, constant_convolution, expect_product, random_product};
use super::{Probe, probe};
use crate::buffers::{self, PortBuffers};
use crate::tensor::ProbeValues;
use crate::trial::{Draft, Outputs, Procedure, Trial, once};

pub const RELIED_ON: &[Probe] = &[
    probe("R3", "a product of two inputs, with no weight file", |d| random_product(d, 32, 64, 32)),
    probe("R2", "two tensors in one weight file", |d| {
        constant_convolution(d, 5, 10);
        constant_convolution(d, 5, 10);
    }),
    probe("R4", "rows of 1, 20 and 40 values padded to 64 bytes", |d| {
        for width in [1, 20, 40] {
            let (x, xs) = d.noise([1, 3, 2, width]);
            let y = d.mil.add(x, x);
            d.expect(y, |at| 2.0 * xs.at(at));
        }
        d.procedure = with_predicted_strides;
    }),
    probe("R5", "ports declared out of name order", |d| {
        let [b, a] = [1, 0].map(|index| d.mil.input(&input_name(index), &ACTIVATION));
        let [first, second] = [0, 1].map(|seed| ProbeValues::noise(ACTIVATION, seed));
        let y = d.mil.sub(a, b);
        d.expect(y, |at| first.at(at) - second.at(at));
        d.inputs = vec![first, second];
    }),
    probe("R6", "ports of unequal sizes", |d| {
        random_product(d, 256, 128, 32);
        random_product(d, 32, 32, 64);
    }),
    probe("R7", "ports of one value", |d| {
        let ((a, first), (b, second)) = (d.noise([1; 4]), d.noise([1; 4]));
        let y = d.mil.mul(a, b);
        d.expect(y, |at| first.at(at) * second.at(at));
    }),
    probe("R8", "32 inputs and 16 outputs", |d| {
        (0..16).for_each(|_| random_product(d, 32, 32, 32))
    }),
    probe("R9", "weights that change between calls", |d| product_by(d, after_other_inputs)),
    probe("R45", "the same bits from each call", |d| product_by(d, twice_alike)),
    probe("", "one surface bound to two inputs", |d| {
        let x = d.noise([1, 1, 32, 32]);
        let y = d.given(x.1.clone());
        expect_product(d, x, y);
        d.procedure = with_one_input_surface;
    }),
    probe("", "an output's surface as the next call's input", |d| {
        let (x, xs) = d.noise(ACTIVATION);
        let y = d.mil.add(x, x);
        d.expect(y, |at| 4.0 * xs.at(at));
        d.procedure = fed_to_itself;
    }),
    probe("", "two requests in flight while the host reads", |d| product_by(d, from_two_threads)),
];

/// These may use up the engine's programs, so they come after the others that we rely on.
pub const EXHAUSTING: &[Probe] = &[
    probe("R10", "48 programs loaded at once", |d| {
        product_by(d, |on, it| crowded(on, it, 48, true))
    }),
    probe("R10", "130 loads and unloads", |d| product_by(d, |on, it| crowded(on, it, 130, false))),
];

fn product_by(d: &mut Draft, procedure: Procedure) {
    random_product(d, 64, 128, 64);
    d.procedure = procedure;
}

fn with_predicted_strides(driver: &dyn Driver, trial: &Trial) -> Result<Outputs> {
    let model = buffers::load(driver, &trial.module)?;
    for port in model.inputs().iter().chain(model.outputs()) {
        let Port { name, element, shape, strides } = port;
        if *strides != Port::predicted(name, *element, *shape).strides {
            return Err(failed(format!("shape {shape:?} has the unexpected strides {strides:?}")));
        }
    }
    drop(model);
    once(driver, trial)
}

/// The trial's inputs with other numbers.
fn decoys(trial: &Trial) -> Vec<ProbeValues> {
    let decoy =
        |(index, input): (usize, &ProbeValues)| ProbeValues::noise(input.shape, 1000 + index);
    trial.inputs.iter().enumerate().map(decoy).collect()
}

fn after_other_inputs(driver: &dyn Driver, trial: &Trial) -> Result<Outputs> {
    let model = buffers::load(driver, &trial.module)?;
    let buffers = PortBuffers::new(driver, &*model, &decoys(trial))?;
    let mut request = buffers.bind(&*model)?;
    request.evaluate()?;
    buffers.write(&trial.inputs)?;
    request.evaluate()?;
    buffers.read(&trial.expected)
}

fn twice_alike(driver: &dyn Driver, trial: &Trial) -> Result<Outputs> {
    let (first, second) = (once(driver, trial)?, once(driver, trial)?);
    if first == second { Ok(first) } else { Err(failed("two runs gave different bits")) }
}

/// Runs the trial as the last of `count` different programs.
fn crowded(driver: &dyn Driver, trial: &Trial, count: usize, keep: bool) -> Result<Outputs> {
    let mut kept = Vec::new();
    for rows in 1..count {
        let mut mil = anetrain_mil::Builder::new();
        let x = mil.input(&input_name(0), &[1, rows, 1, 32]);
        let y = mil.add(x, x);
        mil.output(&output_name(0), y);
        let model = buffers::load(driver, &mil.finish()).map_err(|mut error| {
            error.message = format!("program {rows}: {error}");
            error
        })?;
        kept.extend(keep.then_some(model));
    }
    once(driver, trial)
}

fn with_one_input_surface(driver: &dyn Driver, trial: &Trial) -> Result<Outputs> {
    let model = buffers::load(driver, &trial.module)?;
    let mut buffers = PortBuffers::new(driver, &*model, &trial.inputs)?;
    buffers.inputs[1] = buffers.inputs[0].clone();
    buffers.bind(&*model)?.evaluate()?;
    buffers.read(&trial.expected)
}

fn fed_to_itself(driver: &dyn Driver, trial: &Trial) -> Result<Outputs> {
    let model = buffers::load(driver, &trial.module)?;
    let first = PortBuffers::new(driver, &*model, &trial.inputs)?;
    let second = PortBuffers { inputs: first.outputs.clone(), outputs: first.inputs.clone() };
    first.bind(&*model)?.evaluate()?;
    second.bind(&*model)?.evaluate()?;
    second.read(&trial.expected)
}

/// Each request has inputs of its own, and must always give what it gave when it ran alone.
fn from_two_threads(driver: &dyn Driver, trial: &Trial) -> Result<Outputs> {
    let model = buffers::load(driver, &trial.module)?;
    let prepare = |inputs: &[ProbeValues]| -> Result<_> {
        let buffers = PortBuffers::new(driver, &*model, inputs)?;
        buffers.bind(&*model)?.evaluate()?;
        Ok((buffers.read(&trial.expected)?, buffers))
    };
    let (real, decoy) = (prepare(&trial.inputs)?, prepare(&decoys(trial))?);
    let repeat = |(alone, buffers): &(Outputs, PortBuffers), other: &PortBuffers| -> Result<()> {
        let mut request = buffers.bind(&*model)?;
        for _ in 0..20 {
            buffers.outputs[0].clear()?;
            request.evaluate()?;
            other.inputs[0].read(&trial.inputs[0])?;
            if buffers.read(&trial.expected)? != *alone {
                return Err(failed("a request gave other numbers beside a second one"));
            }
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let beside = scope.spawn(|| repeat(&decoy, &real.1));
        repeat(&real, &decoy.1).and(beside.join().expect("the probe does not panic"))
    })?;
    Ok(real.0)
}
