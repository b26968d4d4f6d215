//! The `save` pass: forward kernels pass on what later ones would otherwise compute again.
//!
//! The IR's functions stay as they are. A step gains operands and results after its function's own,
//! and an activation that no kernel reads any more gets no buffer.

use std::collections::{BTreeMap, HashSet};

use anetrain_ir::{Schedule, Step, Value, ValueId};

use super::schedule::CallShape;
use crate::form::{Endpoint, Subgraph};
use crate::lower::{FunctionWork, Geometry, Rewrites, Saved};

/// A step's operands and then its results, before this pass, which is how a [`Saved`] counts them.
fn ports(step: &Step) -> Vec<ValueId> {
    [&step.operands[..], &step.results].concat()
}

/// `works` has one entry for each function of the schedule. Rows have `seq` tokens.
pub fn save(schedule: &mut Schedule, works: &mut [FunctionWork], shape: &CallShape, seq: usize) {
    let before = schedule.clone();
    let forward_calls = before.forward_calls();
    let forward_index = |step: &Step| forward_calls[step.callee().expect("a call").call];
    // By the index of the forward step and the place among its saves.
    let mut values: BTreeMap<(usize, usize), ValueId> = BTreeMap::new();
    let mut sources: Vec<Vec<usize>> = vec![Vec::new(); works.len()];
    for (index, function) in before.functions.iter().enumerate() {
        let calls: Vec<&Step> = before.calls_of(index).collect();
        let Some(&first) = calls.first().filter(|step| before.halves().1.contains(step)) else {
            continue;
        };
        let forward_step = &before.steps[forward_index(first)];
        let forward = forward_step.callee().expect("a call").function;
        let forward_port = |input: usize| {
            let holds_it = |port: &usize| {
                let holds = |step: &&Step| {
                    ports(&before.steps[forward_index(step)]).get(*port) == step.operands.get(input)
                };
                calls.iter().all(holds)
            };
            (0..ports(forward_step).len()).find(holds_it)
        };
        let as_input = |value: Value| function.inputs().iter().position(|&input| input == value);
        let tiling = shape.saved_weights.get(&index).copied();
        if tiling.is_some() {
            (works[index].tiling, works[forward].tiling) = (tiling, tiling);
        }
        let weights =
            |op| tiling.into_iter().flat_map(move |tiling| Saved::weights_of(op, tiling, seq));
        let useful = function.nodes().iter().flat_map(|node| {
            Saved::useful_to(function, &node.op).into_iter().chain(weights(&node.op))
        });
        // Weight gradients stay on the engine even if their layer moves to the host.
        for saved in useful.filter(|saved| !first.trains() || saved.kind.is_activation()) {
            let Some(given) = saved.try_map(as_input) else { continue };
            let Some(source) = given.try_map(forward_port) else { continue };
            if !works[index].given.contains(&given) {
                works[index].given.push(given);
                sources[index].push(place_of(&mut works[forward].saves, source));
            }
        }
    }
    for (index, step) in schedule.steps.iter_mut().enumerate() {
        let Some(function) = step.callee().map(|callee| callee.function) else { continue };
        for (place, saved) in works[function].saves.iter().enumerate() {
            values.insert((index, place), schedule.types.len());
            step.results.push(schedule.types.len());
            schedule.types.push(saved.kind.room(works[function].width_of(saved), seq));
        }
        let forward = forward_index(step);
        step.operands.extend(sources[function].iter().map(|&place| values[&(forward, place)]));
    }
}

fn place_of<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

/// Drops from `works` each output that no kernel reads. Returns the schedule with only the operands
/// and results that the kernels really use, which tells how long each activation lives.
pub fn prune(schedule: &Schedule, works: &mut [FunctionWork], seq: usize) -> Schedule {
    let operands_read = |work: &FunctionWork| {
        // No rewrite changes what a kernel reads.
        let lowered = work.lower(Geometry { sequences: 1, seq }, Rewrites::default());
        Subgraph::whole(&lowered.graph, false).inputs
    };
    let read: Vec<Vec<Endpoint>> = works.iter().map(operands_read).collect();
    let mut pruned = schedule.clone();
    for step in &mut pruned.steps {
        let Some(function) = step.callee().map(|callee| callee.function) else { continue };
        let mut indices = 0..;
        step.operands.retain(|_| {
            indices.next().is_some_and(|it| read[function].contains(&Endpoint::Input(it)))
        });
    }
    let all_read: HashSet<ValueId> =
        pruned.steps.iter().flat_map(|step| step.operands.clone()).collect();
    for (index, work) in works.iter_mut().enumerate().filter(|(_, work)| !work.saves.is_empty()) {
        let is_read = |output: usize| {
            schedule.calls_of(index).any(|step| all_read.contains(&step.results[output]))
        };
        work.outputs.retain(|&output| output == 0 || is_read(output));
    }
    for step in &mut pruned.steps {
        if let Some(work) = step.callee().filter(|_| !step.trains()).map(|it| &works[it.function]) {
            step.results = kernel_results(step, work);
        }
    }
    pruned
}

/// Those of a step's results that its kernel writes.
pub fn kernel_results(step: &Step, work: &FunctionWork) -> Vec<ValueId> {
    let saved = &step.results[step.results.len() - work.saves.len()..];
    work.outputs.iter().map(|&output| step.results[output]).chain(saved.iter().copied()).collect()
}
