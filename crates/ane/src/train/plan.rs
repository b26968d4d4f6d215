//! Counts a blueprint's programs, calls and memory, with no driver involved.

use anetrain_ir::{Error, Optimizer, Plan, Program, Result, Workload};

use super::blueprint::Blueprint;
use crate::WeightGrads;
use crate::buffer::bytes_of;
use crate::engine::Engine;
use crate::lower::Feed;
use crate::recipe::{Layout, Recipe};

pub fn plan(engine: &Engine, program: &Program, workload: &Workload) -> Result<Plan> {
    let blueprint = Blueprint::new(program, workload, engine.info.chip)?;
    let (mut plan, mut activations, mut tables, mut largest) = (Plan::default(), 0, Vec::new(), 0);
    let side_on_cpu = engine.options.weight_grads == WeightGrads::Cpu;
    let chain = blueprint.chain.iter().map(|recipe| (recipe, false));
    for (recipe, on_cpu) in chain.chain(blueprint.side.iter().map(|recipe| (recipe, side_on_cpu))) {
        let layout = first_legal_layout(engine, recipe, on_cpu)?;
        plan.placement.extend(layout.placement(recipe));
        plan.host_activation_bytes += layout.copied_activation_bytes() * recipe.calls as u64;
        plan.sources.extend(
            layout
                .modules(&recipe.name)
                .into_iter()
                .map(|(file, module)| (file, module.program.to_string())),
        );

        let packed = layout.stages.iter().filter_map(|stage| Some(stage.packing.as_ref()?.shape));
        activations += layout.own_buffers().into_values().chain(packed).map(bytes_of).sum::<u64>();
        let lowered = recipe.lower();
        for input in &lowered.inputs {
            if matches!(input.feed, Feed::Table(_)) && !tables.contains(&input.feed) {
                tables.push(input.feed.clone());
                activations += bytes_of(input.shape);
            } else if input.feed == Feed::Factors {
                activations += bytes_of(input.shape);
            }
        }
        activations += lowered
            .output_shapes()
            .into_iter()
            .skip(lowered.result_count())
            .map(bytes_of)
            .sum::<u64>();
        largest =
            lowered.graph.nodes.iter().map(|node| bytes_of(node.shape)).fold(largest, u64::max);
    }
    plan.placement.extend(blueprint.host_placement());
    blueprint.buffers(|shape| {
        activations += bytes_of(shape);
        Ok(())
    })?;

    let (mut surfaces, mut trained) = (0, 0);
    for (id, param) in program.each_param() {
        let sharding = blueprint.sharding(id);
        surfaces += sharding.count() as u64 * bytes_of(sharding.shape(param.ty));
        trained += if param.trainable && workload.optimizer.is_some() {
            4 * param.elements() as u64
        } else {
            0
        };
    }
    plan.memory = vec![
        ("fp16 weights", if blueprint.has_constants { 2 * surfaces } else { surfaces }),
        ("weights", trained),
        ("gradients", trained),
        (
            "optimizer",
            if let Some(Optimizer::AdamW { .. }) = workload.optimizer { 2 * trained } else { 0 },
        ),
        ("activations", activations),
        // An estimate. The self-check holds several of a program's tensors in f32, and so does a
        // simulator.
        ("scratch", largest * if engine.info.simulated { 20 } else { 10 }),
    ];
    Ok(plan)
}

/// The rung that the self-check would reach if the hardware kept to its rules.
fn first_legal_layout(engine: &Engine, recipe: &Recipe, on_cpu: bool) -> Result<Layout> {
    let (lowered, mut first_broken) = (recipe.lower(), None);
    for form in engine.options.form.ladder().filter(|_| !on_cpu) {
        let layout = recipe.layout(&lowered, Some(form));
        let modules = layout.modules(&recipe.name);
        match modules.iter().try_for_each(|(_, module)| engine.check_rules(module)) {
            Ok(()) => return Ok(layout),
            Err(broken) => first_broken.get_or_insert(broken),
        };
    }
    match first_broken.filter(|_| engine.options.strict) {
        None => Ok(recipe.layout(&lowered, None)),
        Some(broken) => Err(Error::Unsupported(format!(
            "program {} breaks a rule of {} in every form ({broken}). Without --strict it would \
             run on the CPU",
            recipe.name,
            engine.machine()
        ))),
    }
}
