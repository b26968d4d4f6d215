//! Counts a blueprint's programs, calls and memory, with no driver involved.

use anetrain_ir::{Error, Optimizer, Plan, Program, Result, Workload};
use anetrain_mil::Module;

use super::blueprint::Blueprint;
use super::buffers::Buffers;
use crate::WeightGrads;
use crate::buffer::bytes_of;
use crate::engine::Engine;
use crate::graph::Shape;
use crate::layout::Layout;
use crate::lower::{Feed, Lowered, Table};
use crate::parameters::Sharding;
use crate::recipe::Recipe;

pub fn plan(engine: &Engine, program: &Program, workload: &Workload) -> Result<Plan> {
    let blueprint = Blueprint::new(program, workload, engine.info.chip)?;
    let (mut plan, mut tables) = (Plan::default(), Vec::new());
    let (mut activations, mut largest) = (0, 0);
    let side_on_cpu = engine.options.weight_grads == WeightGrads::Cpu;
    let chain = blueprint.chain.iter().map(|recipe| (recipe, false));
    for (recipe, on_cpu) in chain.chain(blueprint.side.iter().map(|recipe| (recipe, side_on_cpu))) {
        let lowered = recipe.lower();
        let (layout, modules) = first_legal_layout(engine, recipe, &lowered, on_cpu)?;
        plan.placement.extend(layout.placement(recipe));
        plan.host_activation_bytes += layout.copied_activation_bytes() * recipe.calls as u64;
        let sources = modules.into_iter().map(|(file, module)| (file, module.program.to_string()));
        plan.sources.extend(sources);

        let buffers = kernel_buffers(&lowered, &layout, &mut tables);
        activations += buffers.into_iter().map(bytes_of).sum::<u64>();
        largest =
            lowered.graph.nodes.iter().map(|node| bytes_of(node.shape)).fold(largest, u64::max);
    }
    plan.placement.extend(blueprint.host_placement());
    Buffers::new(&blueprint, |shape| {
        activations += bytes_of(shape);
        Ok(())
    })?;

    // An estimate. The self-check holds several of a program's tensors in f32, and so does a
    // simulator.
    let scratch = largest * if engine.info.simulated { 20 } else { 10 };
    plan.memory = parameter_memory(&blueprint);
    plan.memory.extend([("activations", activations), ("scratch", scratch)]);
    Ok(plan)
}

/// The rung that the self-check would reach if the hardware kept to its rules, and its programs.
fn first_legal_layout(
    engine: &Engine,
    recipe: &Recipe,
    lowered: &Lowered,
    on_cpu: bool,
) -> Result<(Layout, Vec<(String, Module)>)> {
    let mut first_broken = None;
    for form in engine.options.form.ladder().filter(|_| !on_cpu) {
        let layout = Layout::new(recipe, lowered, Some(form));
        let modules = layout.modules(&recipe.name);
        match modules.iter().try_for_each(|(_, module)| engine.check_rules(module)) {
            Ok(()) => return Ok((layout, modules)),
            Err(broken) => first_broken.get_or_insert(broken),
        };
    }
    match first_broken.filter(|_| engine.options.strict) {
        None => Ok((Layout::new(recipe, lowered, None), Vec::new())),
        Some(broken) => Err(Error::Unsupported(format!(
            "program {} breaks a rule of {} in every form ({broken}). Without --strict it would \
             run on the CPU",
            recipe.name,
            engine.machine()
        ))),
    }
}

/// The buffers that a kernel adds to its caller's. `tables` are those that others have added.
fn kernel_buffers(lowered: &Lowered, layout: &Layout, tables: &mut Vec<Table>) -> Vec<Shape> {
    let mut shapes = lowered.gauge_shapes();
    shapes.extend(layout.own_buffers().into_values());
    shapes.extend(layout.stages.iter().filter_map(|stage| Some(stage.packing.as_ref()?.shape)));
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

fn parameter_memory(blueprint: &Blueprint) -> Vec<(&'static str, u64)> {
    let (program, optimizer) = (&blueprint.program, blueprint.workload.optimizer);
    let (mut halves, mut trained) = (0, 0);
    for (id, param) in program.each_param() {
        let sharding = Sharding::of(program, id);
        // A constant is in its loaded program, and in the graph that can rebuild that.
        let copies = if blueprint.is_compiled_in(id) { 2 } else { 1 };
        halves += copies * sharding.count() as u64 * bytes_of(sharding.shape(param.ty));
        if param.trainable && optimizer.is_some() {
            trained += 4 * param.elements() as u64;
        }
    }
    let moments = if let Some(Optimizer::AdamW { .. }) = optimizer { 2 * trained } else { 0 };
    vec![
        ("fp16 weights", halves),
        ("weights", trained),
        ("gradients", trained),
        ("optimizer", moments),
    ]
}
