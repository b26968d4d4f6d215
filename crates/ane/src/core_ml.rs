//! The whole forward pass as one self-contained program, for a Core ML package.
//!
//! It is the lowering that training uses, with weights and tables as constants. No host is there
//! to adapt the scales, so they are fixed from one run on the CPU, which leaves every tensor a
//! factor of at least 64 below overflow.

use std::sync::Arc;

use anetrain_ir::{Program, Result, Type, Weights};
use anetrain_mil::{Builder, DType, Module, Value};
use anetrain_mil_eval::HostDriver;
use half::f16;

use crate::buffer::{Stored, rows_of};
use crate::emit::emit;
use crate::engine::Engine;
use crate::graph::{Binary, Constant, Graph, Id, Kind, MOST_ROWS, padded};
use crate::inline::{inline, known_params, known_shards, logits_function, read_param};
use crate::kernel::{Kernel, Site};
use crate::lower::{Feed, Geometry, Lowered, port_shape};
use crate::parameters::Sharding;
use crate::recipe::{Recipe, Work};
use crate::scaling::{Aim, Scale};
use crate::{AneOptions, tables};

/// A program from `token_ids`, int32 `[1, S]`, to `logits`, fp16 `[1, S, vocabulary]`, where `S` is
/// the length of `sample`. The sample's activations set the scales.
pub fn core_ml_module(program: &Program, weights: &dyn Weights, sample: &[u32]) -> Result<Module> {
    program.verify()?;
    anetrain_ir::Batch::check_ids(sample, program.vocabulary())?;
    let geometry = Geometry { sequences: 1, seq: sample.len() };
    let engine = Engine::new(Arc::new(HostDriver::new()), AneOptions::default());
    let (table, width) = (program.param(program.embedding), program.width());
    let sharding = Sharding::new(table.ty, MOST_ROWS);

    let rows = read_param(program, program.embedding, weights)?;
    let buffer = engine.buffer(port_shape(Type::Activation(width), geometry))?;
    // One scale must do for every token, not only for those of the sample.
    let mut scale = Scale::fitting(crate::buffer::peak_of(&rows), crate::scaling::TARGET);
    scale.exponent = scale.exponent.min(0);
    let element = |token: u32, channel: usize| {
        if channel < width { rows[token as usize * width + channel] * scale.factor() } else { 0.0 }
    };
    buffer.fill(|channel, column| element(sample[column], channel))?;

    let mut builder = Builder::new();
    let ids =
        builder.typed_input("token_ids", anetrain_mil::Type::new(DType::Int32, [1, sample.len()]));
    let elements = (0..program.vocabulary() as u32).flat_map(|token| {
        (0..padded(width)).map(move |channel| f16::from_f32(element(token, channel)))
    });
    let table =
        builder.constant(&[program.vocabulary(), padded(width)], &elements.collect::<Vec<_>>());
    let hidden = builder.gather(table, ids, 0);
    let hidden = builder.transpose(hidden, &[0, 2, 1]);
    let mut hidden =
        (builder.reshape(hidden, &[1, padded(width), 1, sample.len()]), Stored { buffer, scale });

    let mut add = |work, input: &(Value, Stored), name: &str| {
        add_calibrated(&mut builder, &engine, work, geometry, input, name)
    };
    for (index, call) in program.calls.iter().enumerate() {
        let inlined = inline(program, index..index + 1, &call.name);
        let work =
            Work::Function(inlined.function, known_params(program, &inlined.params, weights)?);
        hidden = add(work, &hidden, &call.name)?.remove(0);
    }
    let classifier = known_shards(sharding, &read_param(program, program.classifier, weights)?);
    let shards =
        add(Work::Function(logits_function(sharding), classifier), &hidden, "the classifier")?;

    let unscale = |(logits, stored): (Value, Stored)| {
        let factor = builder.scalar(stored.scale.factor().recip());
        if stored.scale.exponent == 0 { logits } else { builder.mul(logits, factor) }
    };
    let shards: Vec<Value> = shards.into_iter().map(unscale).collect();
    let logits = builder.concat(&shards, 1);
    let logits =
        builder.slice_by_size(logits, &[0; 4], &[1, program.vocabulary(), 1, sample.len()]);
    let logits = builder.reshape(logits, &[1, program.vocabulary(), sample.len()]);
    let logits = builder.transpose(logits, &[0, 2, 1]);
    builder.output("logits", logits);
    Ok(builder.finish())
}

/// Runs a function on the CPU to settle its factors, and adds it to the program with those fixed.
fn add_calibrated(
    builder: &mut Builder,
    engine: &Arc<Engine>,
    work: Work,
    geometry: Geometry,
    (input, stored): &(Value, Stored),
    name: &str,
) -> Result<Vec<(Value, Stored)>> {
    let recipe = Recipe { name: "core_ml".into(), work, geometry, calls: 1, flops: 0 };
    let mut lowered = recipe.lower();
    lowered.scaling.aim = Aim::FewFactors;
    let positions: Vec<u32> = (0..geometry.seq as u32).collect();
    let mut tables = tables::Tables::new(geometry);
    tables.set_positions(&positions)?;
    let buffers = recipe
        .result_shapes()
        .into_iter()
        .map(|shape| engine.buffer(shape))
        .collect::<Result<Vec<_>>>()?;
    let mut kernel = Kernel::on_cpu(engine, recipe, &lowered, &mut tables)?;
    // The first run backs off from what it has not measured yet. The second knows it all.
    let mut run = || kernel.run(Site { index: 0, name }, std::slice::from_ref(stored), &buffers);
    let results = run().and_then(|_| run())?;
    let factors = kernel.ports.factors.as_ref().map_or(Ok(Vec::new()), |buffer| buffer.to_vec())?;

    let graph = with_fixed_factors(&lowered, |row| factors[row * geometry.seq]);
    let values = emit(&graph, builder, |builder, index, shape| match &lowered.inputs[index].feed {
        Feed::Table(table) => {
            let at = |index: usize| {
                tables::element(table, geometry.seq, &positions, index / shape[3], index % shape[3])
            };
            let elements: Vec<f16> = (0..rows_of(lowered.inputs[index].shape) * shape[3])
                .map(at)
                .map(f16::from_f32)
                .collect();
            builder.constant(shape, &elements)
        }
        Feed::Operand(_) | Feed::Factors => *input,
    });
    Ok(values.into_iter().zip(results).collect())
}

/// The graph without its gauges, with each row of factors as a scalar, and no multiplying by one.
fn with_fixed_factors(lowered: &Lowered, factor: impl Fn(usize) -> f32) -> Graph {
    let (old, mut graph) = (&lowered.graph, Graph::default());
    let is_factors = |id: Id| matches!(old.node(id).kind, Kind::Input(index) if lowered.inputs[index].feed == Feed::Factors);
    let mut renamed: Vec<Id> = Vec::new();
    for node in &old.nodes {
        let args: Vec<Id> = node.args.iter().map(|arg| renamed[arg.0]).collect();
        renamed.push(match node.kind {
            Kind::Slice(begin) if is_factors(node.args[0]) => graph.scalar(factor(begin[1])),
            Kind::Binary(Binary::Mul)
                if graph.node(args[1]).kind == Kind::Constant(Constant::Scalar(1.0)) =>
            {
                args[0]
            }
            _ => graph.push(node.kind.clone(), &args, node.shape),
        });
    }
    let results: Vec<Id> =
        old.outputs[..lowered.result_count()].iter().map(|output| renamed[output.0]).collect();
    graph.copy(
        &results,
        |_| false,
        |copy, id| copy.push(graph.node(id).kind.clone(), &[], graph.shape(id)),
    )
}
