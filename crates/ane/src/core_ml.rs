//! The whole forward pass as one self-contained program, for a Core ML package.
//!
//! It is the lowering that training uses, with weights and tables as constants. No host is there
//! to adapt the scales, so they are fixed from one run on the CPU, which leaves every tensor a
//! factor of at least 64 below overflow.

use std::collections::HashMap;
use std::sync::Arc;

use anetrain_ir::{Error, Op, Program, Result, Schedule, Weights};
use anetrain_mil::{Builder, DType, Module, Type, Value};
use anetrain_mil_eval::HostDriver;
use half::f16;

use crate::buffer::{ScaledBuffer, amax_of, rows_of};
use crate::constants::{constant_classifier, constant_params, logits_function};
use crate::emit::emit;
use crate::engine::Engine;
use crate::graph::{Binary, Constant, Graph, Id, Kind, MOST_ROWS, padded};
use crate::kernel::{CallSite, Kernel, LARGEST_PRECISE_SCORE};
use crate::kernel_spec::{KernelSpec, Work};
use crate::lower::{Feed, Geometry, Lowered};
use crate::scaling::{Aim, Range, Scale, TARGET};
use crate::sharding::Sharding;
use crate::{AneOptions, tables};

/// From here on, the engine's arithmetic gives infinity (R35).
const LOGIT_LIMIT: f32 = 32_768.0;
/// The largest power of two, up or down, that is a normal number in fp16.
const MAX_SHIFT: i32 = 14;

/// A program from `token_ids`, int32 `[1, S]`, to `logits`, fp16 `[1, S, vocabulary]`, where `S` is
/// the length of `sample`. The sample's activations set the scales.
pub fn core_ml_module(program: &Program, weights: &dyn Weights, sample: &[u32]) -> Result<Module> {
    program.verify()?;
    refuse_unbuilt(program)?;
    let weights = &anetrain_ir::WithTokenRows(program, weights);
    anetrain_ir::Batch::check_ids(sample, program.vocabulary())?;
    let geometry = Geometry { sequences: 1, seq: sample.len() };
    let engine = Engine::new(Arc::new(HostDriver::new()), AneOptions::default());
    let sharding = Sharding::of(program, program.classifier, MOST_ROWS);
    let mut builder = Builder::new();
    let schedule = Schedule::forward(program);
    let embedded = add_embedding(&mut builder, &engine, program, weights, sample)?;
    let (mut activations, mut shards) =
        (HashMap::from([(schedule.steps[0].results[0], embedded)]), Vec::new());
    let last_uses = schedule.last_uses();
    for (index, step) in schedule.steps.iter().enumerate().skip(1) {
        let inputs: Vec<_> =
            step.operands.iter().filter_map(|value| activations.get(value)).cloned().collect();
        activations.retain(|&value, _| last_uses[value] > index);
        let mut add =
            |work, name| add_calibrated(&mut builder, &engine, work, geometry, &inputs, name);
        if let Some(callee) = step.callee() {
            let constants = constant_params(program, &step.operands, weights)?;
            let work = Work::function(schedule.functions[callee.function].clone(), constants);
            activations.extend(step.results.iter().copied().zip(add(work, &callee.name)?));
        } else {
            let work =
                Work::function(logits_function(sharding), constant_classifier(program, weights)?);
            shards = add(work, "the classifier")?;
        }
    }
    let largest = shards.iter().map(|(_, stored)| stored.scale.amax).fold(0.0, f32::max);
    if largest >= LOGIT_LIMIT {
        return Err(Error::Numeric(format!(
            "the model's logits reach {largest:.0}, and a Core ML package gives them in fp16, \
             which the Neural Engine keeps under {LOGIT_LIMIT}; export it with `--format hf` or \
             `gguf`, or check that its training did not diverge"
        )));
    }
    let unscale =
        |(logits, stored): (Value, ScaledBuffer)| at_true_size(&mut builder, logits, stored.scale);
    let shards: Vec<Value> = shards.into_iter().map(unscale).collect();
    let logits = builder.concat(&shards, 1);
    let logits =
        builder.slice_by_size(logits, &[0; 4], &[1, program.vocabulary(), 1, sample.len()]);
    let logits = builder.reshape(logits, &[1, program.vocabulary(), sample.len()]);
    let logits = builder.transpose(logits, &[0, 2, 1]);
    builder.output("logits", logits);
    Ok(builder.finish())
}

fn refuse_unbuilt(program: &Program) -> Result<()> {
    let mut nodes = program.functions.iter().flat_map(|function| function.nodes());
    let parts = [
        (nodes.any(|node| matches!(node.op, Op::DeltaRule { .. })), "the gated delta rule"),
        (program.calls.iter().any(|call| call.tables().count() > 0), "an embedding for each layer"),
        (program.logit_cap.is_some(), "a cap on logits"),
    ];
    parts.iter().find(|(is_used, _)| *is_used).map_or(Ok(()), |(_, part)| {
        Err(Error::Unsupported(format!(
            "the Core ML export has no form for {part}; export with `--format hf` or `gguf`"
        )))
    })
}

/// Undoes a scale, in several steps if fp16 cannot hold its factor.
fn at_true_size(builder: &mut Builder, mut value: Value, scale: Scale) -> Value {
    let mut exponent = scale.exponent;
    while exponent != 0 {
        let shift = exponent.clamp(-MAX_SHIFT, MAX_SHIFT);
        let factor = builder.scalar(2f32.powi(-shift));
        value = builder.mul(value, factor);
        exponent -= shift;
    }
    value
}

/// Adds the program's input and its lookup. Also returns what that gives for `sample`.
fn add_embedding(
    builder: &mut Builder,
    engine: &Engine,
    program: &Program,
    weights: &dyn Weights,
    sample: &[u32],
) -> Result<(Value, ScaledBuffer)> {
    let (vocabulary, width) = (program.vocabulary(), program.width());
    let rows = weights.values(program.embedding, program.param(program.embedding))?;
    // One scale must do for every token, not only for those of the sample.
    let mut scale = Scale::fitting(amax_of(&rows), TARGET);
    scale.exponent = scale.exponent.min(0);
    let element = |token: usize, channel: usize| {
        if channel < width { rows[token * width + channel] * scale.factor() } else { 0.0 }
    };
    let shape = [1, padded(width), 1, sample.len()];
    let buffer = engine.buffer(shape)?;
    buffer.fill(|channel, column| element(sample[column] as usize, channel))?;

    let ids = builder.typed_input("token_ids", Type::new(DType::Int32, [1, sample.len()]));
    let table =
        builder.constant(&[vocabulary, padded(width)], &halves(vocabulary, padded(width), element));
    let hidden = builder.gather(table, ids, 0);
    let hidden = builder.transpose(hidden, &[0, 2, 1]);
    Ok((builder.reshape(hidden, &shape), ScaledBuffer { buffer, scale }))
}

/// A matrix in fp16, from each element's row and column.
fn halves(rows: usize, columns: usize, element: impl Fn(usize, usize) -> f32) -> Vec<f16> {
    let places = (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column)));
    places.map(|(row, column)| f16::from_f32(element(row, column))).collect()
}

/// Runs a function on the CPU to find its factors, and adds it to the program with those fixed.
fn add_calibrated(
    builder: &mut Builder,
    engine: &Arc<Engine>,
    work: Work,
    geometry: Geometry,
    inputs: &[(Value, ScaledBuffer)],
    name: &str,
) -> Result<Vec<(Value, ScaledBuffer)>> {
    let spec = KernelSpec::alone("core_ml", work, geometry);
    let mut lowered = spec.lower();
    lowered.scaling.aim = Aim::FewFactors;
    let positions: Vec<u32> = (0..geometry.seq as u32).collect();
    let mut tables = tables::Tables::new(geometry);
    tables.set_positions(&positions)?;
    let buffers = engine.buffers(&lowered.result_shapes())?;
    let mut kernel = Kernel::on_cpu(engine, spec, &lowered, &mut tables)?;
    let operands: Vec<ScaledBuffer> = inputs.iter().map(|(_, sample)| sample.clone()).collect();
    // The first run leaves a margin for tensors that it has yet to measure. The second needs none.
    let site = CallSite { index: 0, name };
    let mut run = || kernel.run_in_range(Range::Narrow, site, &operands, &buffers);
    let results = run().and_then(|_| run()).map_err(|error| match error {
        // The kernel's own advice is for a run in training.
        Error::Numeric(_) => Error::Numeric(format!(
            "no scale brings the values of {name} into the fp16 range of a Core ML package; if \
             this is `--dtype int8`, try `f16`, and otherwise export with `--format hf` or `gguf`"
        )),
        other => other,
    })?;
    let score = kernel.largest_score(site);
    if score > LARGEST_PRECISE_SCORE {
        return Err(Error::Numeric(format!(
            "the attention scores of {name} reach {score:.0}, too large for the fp16 of a Core ML \
             package to tell apart; export with `--format hf` or `gguf`"
        )));
    }
    let factors = kernel.ports.factors.as_ref().map_or(Ok(Vec::new()), |buffer| buffer.to_vec())?;

    let graph = with_fixed_factors(&lowered, |row| factors[row * geometry.seq]);
    let values = emit(&graph, builder, |builder, index, shape| match &lowered.inputs[index].feed {
        Feed::Table(table) => {
            let element =
                |row, column| tables::element(table, geometry.seq, &positions, row, column);
            builder
                .constant(shape, &halves(rows_of(lowered.inputs[index].shape), shape[3], element))
        }
        Feed::Operand(operand) => inputs[*operand].0,
        Feed::Factors => unreachable!("the factors are constants now"),
    });
    Ok(values.into_iter().zip(results).collect())
}

/// The graph without its amax outputs, with each row of factors as a scalar, and no multiplying by one.
fn with_fixed_factors(lowered: &Lowered, factor: impl Fn(usize) -> f32) -> Graph {
    let (old, mut graph) = (&lowered.graph, Graph::default());
    let is_factors = |id: Id| match old.node(id).kind {
        Kind::Input(index) => lowered.inputs[index].feed == Feed::Factors,
        _ => false,
    };
    let one = Kind::Constant(Constant::Scalar(1.0));
    let mut renamed: Vec<Id> = Vec::new();
    for node in &old.nodes {
        let args: Vec<Id> = node.args.iter().map(|arg| renamed[arg.0]).collect();
        renamed.push(match node.kind {
            Kind::Slice(begin) if is_factors(node.args[0]) => graph.scalar(factor(begin[1])),
            Kind::Binary(Binary::Mul) if graph.node(args[1]).kind == one => args[0],
            _ => graph.push(node.kind.clone(), &args, node.shape),
        });
    }
    let results: Vec<Id> =
        old.outputs[..lowered.result_count()].iter().map(|output| renamed[output.0]).collect();
    let same = |copy: &mut Graph, id| copy.push(graph.node(id).kind.clone(), &[], graph.shape(id));
    graph.copy(&results, |_| false, same)
}
