//! Counts a workload's programs, calls and memory, and estimates its time, with no driver involved.

use anetrain_cost::CostModel;
use anetrain_ir::{Error, Plan, Program, Result, Workload};
use anetrain_mil::Module;
use anetrain_mil_eval::scratch_bytes;

use super::buffers::Buffers;
use super::estimate::{ProgramCost, estimate, resolved};
use super::rotation::Rotation;
use super::schedule::EngineSchedule;
use super::tuning;
use crate::WeightGrads;
use crate::buffer::bytes_of;
use crate::engine::Engine;
use crate::form::Form;
use crate::graph::Shape;
use crate::kernel_spec::KernelSpec;
use crate::lower::{Feed, Lowered, Table};
use crate::partition::{Partition, file_name};

pub fn plan(engine: &Engine, program: &Program, workload: &Workload) -> Result<Plan> {
    let schedule = tuning::by_estimate(engine, program, workload)?;
    let (mut plan, mut tables, mut costs) = (Plan::default(), Vec::new(), Vec::new());
    // The most scratch memory of any program, for each lane.
    let (mut activations, mut scratch) = (0, [0; 2]);
    let model = engine.options.cost_model.unwrap_or(CostModel::CENTRAL);
    for (index, spec) in schedule.kernels().enumerate() {
        let on_cpu =
            index >= schedule.main.len() && engine.options.weight_grads == WeightGrads::Cpu;
        let Choice { spec, lowered, partition, modules } = first_legal_form(engine, spec, on_cpu)?;
        plan.placement.extend(partition.placement(&spec));
        plan.host_activation_bytes += partition.copied_activation_bytes() * spec.calls as u64;
        for (name, module) in modules {
            plan.sources.push((file_name(&name, "mil"), module.program.to_string()));
            let lane = &mut scratch[usize::from(index >= schedule.main.len())];
            let graph = resolved(&module);
            *lane = scratch_bytes(&graph).max(*lane);
            let cost = model.price(&graph).times((spec.calls * partition.rounds) as f64);
            costs.push(ProgramCost { name, is_forward: schedule.is_forward(index), cost });
        }
        plan.stages.extend(partition.lowering_texts(&spec));

        let buffers = kernel_buffers(&lowered, &partition, &mut tables);
        activations += buffers.into_iter().map(bytes_of).sum::<u64>();
    }
    plan.placement.extend(schedule.host_placement());
    plan.estimate = Some(estimate(&schedule, &model, &costs, plan.host_activation_bytes));
    Buffers::new(&schedule, |shape| {
        activations += bytes_of(shape);
        Ok(())
    })?;

    // The check of the first batch evaluates programs of both lanes in f32, and so does a simulator.
    let scratch = scratch.into_iter().sum();
    plan.memory = parameter_memory(&schedule);
    plan.memory.extend([("activations", activations), ("scratch", scratch)]);
    Ok(plan)
}

/// A kernel in one form, with its programs.
struct Choice {
    spec: KernelSpec,
    lowered: Lowered,
    partition: Partition,
    modules: Vec<(String, Module)>,
}

impl Choice {
    fn new(spec: KernelSpec, form: Option<Form>) -> Self {
        let lowered = spec.lower();
        let partition = Partition::new(&spec, &lowered, form);
        Self { modules: partition.modules(&spec.name), spec, lowered, partition }
    }
}

/// The form that the self-check would reach if the hardware kept to its rules.
fn first_legal_form(engine: &Engine, spec: &KernelSpec, on_cpu: bool) -> Result<Choice> {
    let mut first_broken = None;
    for form in engine.options.form.ladder().filter(|_| !on_cpu) {
        let choice = Choice::new(spec.in_form(form), Some(form));
        match choice.modules.iter().try_for_each(|(_, module)| engine.check_rules(module)) {
            Ok(()) => return Ok(choice),
            Err(broken) => first_broken.get_or_insert(broken),
        };
    }
    match first_broken.filter(|_| engine.options.strict) {
        None => Ok(Choice::new(spec.clone(), None)),
        Some(broken) => Err(Error::Unsupported(format!(
            "program {} breaks a rule of {} in every form ({broken}). Without --strict it would \
             run on the CPU",
            spec.name,
            engine.machine()
        ))),
    }
}

/// The buffers that a kernel adds to its caller's. `tables` are those that others have added.
fn kernel_buffers(lowered: &Lowered, partition: &Partition, tables: &mut Vec<Table>) -> Vec<Shape> {
    let mut shapes = lowered.amax_shapes();
    shapes.extend(partition.own_surfaces().iter().map(|surface| surface.shape));
    shapes.extend(partition.subgraphs.iter().filter_map(|it| Some(it.packing.as_ref()?.shape)));
    shapes.extend(partition.subgraphs.iter().filter_map(|it| it.stacked_shape()));
    for input in &lowered.inputs {
        match &input.feed {
            Feed::Table(table) if !tables.contains(table) => {
                tables.push(table.clone());
                shapes.push(input.shape);
            }
            Feed::Factors => shapes.push(input.shape),
            Feed::Table(_) | Feed::Operand(_) => {}
        }
    }
    shapes
}

fn parameter_memory(schedule: &EngineSchedule) -> Vec<(&'static str, u64)> {
    let (program, optimizer) = (&schedule.program, schedule.workload.optimizer);
    let rotation = Rotation::of(schedule);
    let (mut halves, mut quantized, mut trained, mut state) =
        (rotation.shapes.into_iter().map(bytes_of).sum(), 0, 0, 0);
    for (id, param) in program.each_param() {
        if rotation.surfaces_of.contains_key(&id) {
            quantized += param.stored_bytes();
            continue;
        }
        let sharding = schedule.sharding(id);
        // A constant is in its loaded program, and in the graph that can rebuild that.
        let copies = if schedule.is_compiled_in(id) { 2 } else { 1 };
        halves += copies * sharding.count() as u64 * bytes_of(sharding.shape(param.ty));
        if let Some(optimizer) = optimizer.filter(|_| param.trainable) {
            let tensors = program.optimizer_of(id, optimizer).state_names().len();
            trained += 4 * param.elements() as u64;
            state += 4 * (tensors * param.elements()) as u64;
        }
    }
    let on_host = [("weights", trained), ("gradients", trained), ("optimizer", state)];
    let quantized = (quantized > 0).then_some(("quantised weights", quantized));
    quantized.into_iter().chain([("fp16 weights", halves)]).chain(on_host).collect()
}
