//! Chooses the shape of a workload's calls: by the cost model, and on real hardware by the clock.

use std::collections::BTreeMap;
use std::sync::Arc;

use anetrain_cost::CostModel;
use anetrain_ir::{Heads, Op, Program, Result, Workload};

use super::estimate::{EngineTime, price, step_time};
use super::schedule::{CallShape, EngineSchedule};
use crate::engine::Engine;
use crate::form::Form;
use crate::graph::{ALIGN, MOST_ROWS, padded};
use crate::kernel_spec::KernelSpec;
use crate::lower::{Geometry, Rewrites};
use crate::partition::Partition;
use crate::self_check::time_of_call;
use crate::tables::Tables;

/// Scores beyond this size are two to four times slower (R56).
const MOST_SCORE_BYTES: usize = 64 << 20;
/// A long row has blocks of at least this many queries, and at most this many blocks. So up to their
/// product, attention's memory is linear in the row.
const SHORTEST_LONG_BLOCK: usize = 256;
const MOST_BLOCKS: usize = 64;
/// Tiles are added for speed only up to this many, since more branches compile slowly (R31).
const MOST_TILES: usize = 11;
/// Under this many tokens a call, products wait for their weights.
const FEWEST_TOKENS: usize = 512;
/// A choice that is estimated to gain less than this share is not worth its less proven form, or a trial.
const LEAST_GAIN: f64 = 0.002;

/// Reports disagree on how the engine treats memory, so a shape is judged under both views.
const BOTH_VIEWS: [CostModel; 2] = [CostModel::CENTRAL, CostModel::HARSH];

/// The schedule that the cost model expects to be fastest.
pub fn by_estimate(
    engine: &Engine,
    program: &Program,
    workload: &Workload,
) -> Result<EngineSchedule> {
    best_under(&BOTH_VIEWS, engine, program, workload)
}

/// The same on a simulator. A real engine times the layers of that schedule, and of those that would
/// be best if either view were right, and takes the fastest.
pub fn by_trial(
    engine: &Arc<Engine>,
    program: &Program,
    workload: &Workload,
) -> Result<EngineSchedule> {
    let mut candidates = vec![by_estimate(engine, program, workload)?];
    // Compiled-in weights are not at hand yet, and a model that only scores would not win the time back.
    if !engine.info.simulated && engine.options.form == Form::Fused && workload.optimizer.is_some()
    {
        for view in BOTH_VIEWS {
            let schedule = best_under(&[view], engine, program, workload)?;
            if candidates.iter().all(|known| known.shape != schedule.shape) {
                candidates.push(schedule);
            }
        }
    }
    if candidates.len() == 1 {
        return Ok(candidates.remove(0));
    }
    let (mut trials, mut fastest) = (Vec::new(), (f64::INFINITY, 0));
    for (index, schedule) in candidates.iter().enumerate() {
        let seconds = timed_step(engine, schedule, &mut trials)?;
        if seconds < fastest.0 {
            fastest = (seconds, index);
        }
    }
    Ok(candidates.swap_remove(fastest.1))
}

/// A kernel that has been timed, and its seconds a call.
type Trial = ((String, Geometry, Rewrites), f64);

/// A step's seconds, with the layers' kernels timed and the others estimated. It is infinite if the
/// engine refuses one.
fn timed_step(
    engine: &Arc<Engine>,
    schedule: &EngineSchedule,
    trials: &mut Vec<Trial>,
) -> Result<f64> {
    let (mut tables, mut seconds) = (Tables::new(schedule.geometry), Vec::new());
    for spec in schedule.kernels() {
        let key = (spec.name.clone(), spec.geometry, spec.rewrites);
        // The other kernels take no rewrites, and each trial spends one of the system's compiles (R10).
        let call = if !schedule.shape.rewrites.contains_key(&spec.name) {
            call_seconds(spec, &[CostModel::CENTRAL])
        } else if let Some((_, seconds)) = trials.iter().find(|(known, _)| *known == key) {
            *seconds
        } else {
            let time = time_of_call(engine, spec, &mut tables)?;
            trials.push((key, time.map_or(f64::INFINITY, |time| time.as_secs_f64())));
            trials[trials.len() - 1].1
        };
        seconds.push(call);
    }
    Ok(step_seconds(schedule, &seconds))
}

/// From the seconds of one call of each kernel.
fn step_seconds(schedule: &EngineSchedule, calls: &[f64]) -> f64 {
    let mut engine = EngineTime::default();
    for (index, (spec, seconds)) in schedule.kernels().zip(calls).enumerate() {
        let is_forward = schedule.is_forward(index);
        *(if is_forward { &mut engine.forward } else { &mut engine.backward }) +=
            seconds * spec.calls as f64;
    }
    let step = step_time(schedule, &CostModel::CENTRAL, engine, 0);
    // The host's sums take their share of the memory's speed even while they are hidden.
    let sums = step.host_passes.iter().filter(|(pass, _)| *pass == "gradient_sums");
    step.seconds + sums.map(|(_, seconds)| seconds).sum::<f64>()
}

/// The mean over the `models` of one call in the fused form.
fn call_seconds(spec: &KernelSpec, models: &[CostModel]) -> f64 {
    if spec.calls == 0 {
        return 0.0;
    }
    let modules = Partition::new(spec, &spec.lower(), Some(Form::Fused)).modules(&spec.name);
    let costs = modules.iter().flat_map(|(_, module)| price(module, models));
    costs.map(|cost| cost.total()).sum::<f64>() / models.len() as f64
}

fn best_under(
    models: &[CostModel],
    engine: &Engine,
    program: &Program,
    workload: &Workload,
) -> Result<EngineSchedule> {
    let seq = padded(workload.seq).max(1);
    let (mut sequences, mut best) = (workload.batch.min(MOST_ROWS / seq).max(1), None);
    loop {
        let bare = CallShape { sequences, rewrites: BTreeMap::new() };
        let bare = EngineSchedule::new(engine, program, workload, bare)?;
        let (mut shape, mut calls) = (bare.shape.clone(), Vec::new());
        for (index, spec) in bare.kernels().enumerate() {
            let is_of_a_layer = index < bare.main.len()
                && spec.calls > bare.groups
                && spec.function_work().is_some();
            let (rewrites, seconds) = best_rewrites(spec, models, !bare.has_constants);
            if is_of_a_layer || rewrites != spec.rewrites {
                shape
                    .rewrites
                    .insert(spec.name.clone(), Rewrites { unraised_weights: false, ..rewrites });
            }
            calls.push(seconds);
        }
        let seconds = step_seconds(&bare, &calls);
        if best.as_ref().is_none_or(|(least, _)| seconds < least * (1.0 - LEAST_GAIN)) {
            best = Some((seconds, shape));
        }
        // The later forms take one row a call in any case.
        if sequences / 2 * seq < FEWEST_TOKENS
            || engine.options.form != Form::Fused
            || bare.has_constants
        {
            let (_, shape) = best.expect("one shape was tried");
            return EngineSchedule::new(engine, program, workload, shape);
        }
        sequences = sequences.div_ceil(2);
    }
}

/// Tries each rewrite in turn, and keeps those that gain. Also returns the seconds of a call.
fn best_rewrites(spec: &KernelSpec, models: &[CostModel], searches: bool) -> (Rewrites, f64) {
    let ops =
        || spec.function_work().into_iter().flat_map(|it| it.function.nodes()).map(|node| &node.op);
    let heads = ops().find_map(|op| match *op {
        Op::Attention { heads, .. } | Op::AttentionGrad { heads, .. } => Some(heads),
        _ => None,
    });
    let tilings = heads.map_or(Vec::new(), |heads| tilings(heads, spec.geometry));
    let (query_block, head_block) = tilings.first().copied().unwrap_or_default();
    let first = Rewrites { query_block, head_block, ..spec.rewrites };
    if !searches {
        return (first, 0.0);
    }
    let seconds_of = |rewrites| call_seconds(&KernelSpec { rewrites, ..spec.clone() }, models);
    let mut best = (first, seconds_of(first));
    let mut consider = |change: &dyn Fn(&mut Rewrites)| {
        let mut rewrites = best.0;
        change(&mut rewrites);
        let seconds = seconds_of(rewrites);
        if seconds < best.1 * (1.0 - LEAST_GAIN) {
            best = (rewrites, seconds);
        }
    };
    if ops().any(|op| matches!(op, Op::Add(..))) {
        consider(&|it| it.joined_products = true);
    }
    if ops().any(|op| matches!(op, Op::Rope { .. })) {
        consider(&|it| it.rope_as_sum = true);
    }
    if heads.is_some_and(|heads| heads.group() > 1) && spec.geometry.sequences == 1 {
        consider(&|it| it.shared_mask = true);
    }
    for &tiling in tilings.iter().skip(1) {
        consider(&|it| (it.query_block, it.head_block) = tiling);
    }
    best
}

/// Sizes for the blocks of queries and of heads. The first pair is the coarsest that memory allows.
fn tilings(heads: Heads, geometry: Geometry) -> Vec<(Option<usize>, Option<usize>)> {
    let Geometry { sequences, seq } = geometry;
    let fitting = MOST_SCORE_BYTES / (2 * sequences * heads.query * seq) / ALIGN * ALIGN;
    let longest = fitting.max(SHORTEST_LONG_BLOCK).max(padded(seq.div_ceil(MOST_BLOCKS)));
    let fewest = seq.div_ceil(longest);
    let mut all = Vec::new();
    for blocks in [fewest].into_iter().chain([2, 3, 4, 6, 8].into_iter().filter(|&it| it > fewest))
    {
        let size = padded(seq.div_ceil(blocks));
        let parts = (1..=heads.key_value).filter(|&parts| heads.key_value.is_multiple_of(parts));
        for parts in parts.filter(|&parts| parts == 1 || parts * blocks <= MOST_TILES) {
            // Small scores stay on the chip as they are.
            let is_needless = 2 * sequences * heads.query * seq * seq < 1 << 20 && !all.is_empty();
            let tiling =
                ((blocks > 1).then_some(size), (parts > 1).then_some(heads.key_value / parts));
            if !is_needless && !all.contains(&tiling) {
                all.push(tiling);
            }
        }
    }
    all
}
