//! What a cost model expects a step to take, on the engine and on the host.

use anetrain_cost::{Cost, CostModel};
use anetrain_ir::{Call, Estimate};
use anetrain_mil::Module;
use anetrain_mil::graph::Graph;

use super::rotation::Rotation;
use super::schedule::EngineSchedule;

/// What the host's passes take, as multiples of one copy of their data in f32. They were measured by
/// the `host_passes` example.
const LOOKUP_COPIES: f64 = 9.3;
const SCATTER_COPIES: f64 = 4.8;
const SUM_COPIES: f64 = 1.5;
const UPDATE_COPIES: f64 = 3.4;
const UNPACK_COPIES: f64 = 1.8;

pub fn resolved(module: &Module) -> Graph {
    anetrain_mil::resolve(&module.program).expect("an emitted program is well typed")
}

/// The cost of one call of a program, under each of the `models`.
pub fn price(module: &Module, models: &[CostModel]) -> Vec<Cost> {
    let graph = resolved(module);
    models.iter().map(|model| model.price(&graph)).collect()
}

/// The seconds that a step of one micro-batch spends on the engine.
#[derive(Clone, Copy, Default)]
pub struct EngineTime {
    pub forward: f64,
    pub backward: f64,
}

/// The host's passes in such a step, and the whole step.
pub struct StepTime {
    pub host_passes: Vec<(&'static str, f64)>,
    pub seconds: f64,
}

/// `copied_bytes` are the activations that the host copies between programs.
pub fn step_time(
    schedule: &EngineSchedule,
    model: &CostModel,
    engine: EngineTime,
    copied_bytes: u64,
) -> StepTime {
    let EngineSchedule { program, workload, groups, geometry, .. } = schedule;
    // A copy reads and writes four bytes an element.
    let copy = |elements: usize| 8.0 * elements as f64 / model.host_bytes_per_second;
    let (trains, embedding) = (workload.optimizer.is_some(), program.param(program.embedding));
    // The rows of the tokens and of the targets, and the gradient of the first.
    let lookups = LOOKUP_COPIES * if trains { 2.0 } else { 1.0 };
    let scatter = if trains && embedding.trainable { SCATTER_COPIES } else { 0.0 };
    let further_tables = program.calls.iter().flat_map(Call::tables).map(|table| {
        let (table, scatter) = (program.param(table), trains && program.param(table).trainable);
        (LOOKUP_COPIES + if scatter { SCATTER_COPIES } else { 0.0 }) * table.ty.width() as f64
    });
    let per_token = (lookups + scatter) * program.width() as f64 + further_tables.sum::<f64>();
    let lookups = per_token * copy(groups * geometry.tokens());
    let copies = 2.0 * copied_bytes as f64 / model.host_bytes_per_second;
    let sums = SUM_COPIES * copy(groups * schedule.trained_elements());
    let update = UPDATE_COPIES * copy(schedule.trained_elements());
    // The first lookup waits for the embedding's update. The rest of it runs beside the forward pass
    // of the first group, and the sums run beside the backward passes.
    let first = if trains && embedding.trainable {
        UPDATE_COPIES * copy(embedding.elements())
    } else {
        0.0
    };
    let late_update = (update - first - engine.forward / *groups as f64).max(0.0);
    // Quantised weights are unpacked beside each pass.
    let unpack = UNPACK_COPIES * copy(groups * Rotation::of(schedule).elements(program));
    let unpack_again = if trains { unpack } else { 0.0 };
    let both_passes = engine.forward.max(unpack) + engine.backward.max(sums + unpack_again);
    let seconds = first + late_update + both_passes + lookups + copies;
    let passes = [
        ("lookups", lookups),
        ("copies", copies),
        ("gradient_sums", sums),
        ("update", update),
        ("unpacking", unpack + unpack_again),
    ];
    StepTime { host_passes: passes.into_iter().filter(|(_, time)| *time > 0.0).collect(), seconds }
}

/// One program's calls in a micro-batch.
pub struct ProgramCost {
    pub name: String,
    pub is_forward: bool,
    pub cost: Cost,
}

pub fn estimate(
    schedule: &EngineSchedule,
    model: &CostModel,
    programs: &[ProgramCost],
    copied_bytes: u64,
) -> Estimate {
    let total = |is_forward: bool| {
        programs.iter().filter(|it| it.is_forward == is_forward).map(|it| it.cost.total()).sum()
    };
    let engine = EngineTime { forward: total(true), backward: total(false) };
    let step = step_time(schedule, model, engine, copied_bytes);
    let all: Cost = programs.iter().map(|it| it.cost).sum();
    Estimate {
        engine_ms: 1e3 * all.total(),
        ms_by_program: programs.iter().map(|it| (it.name.clone(), 1e3 * it.cost.total())).collect(),
        ms_by_kind: all.by_kind().map(|(kind, seconds)| (kind.name(), 1e3 * seconds)).collect(),
        host_ms_by_pass: step.host_passes.into_iter().map(|(pass, it)| (pass, 1e3 * it)).collect(),
        step_ms: 1e3 * step.seconds,
    }
}
