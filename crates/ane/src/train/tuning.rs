//! Chooses the shape of a workload's calls by the cost model.

use anetrain_cost::CostModel;
use anetrain_ir::{Function, Heads, Op, Program, Result, Workload};

use super::estimate::{EngineTime, price, step_time};
use super::schedule::{CallShape, EngineSchedule};
use crate::engine::Engine;
use crate::form::Form;
use crate::graph::{ALIGN, MOST_ROWS, padded};
use crate::kernel_spec::KernelSpec;
use crate::lower::{Geometry, MOST_PARTS, Rewrites, THIN, Tiling, is_short_row};
use crate::partition::Partition;

/// Scores beyond this size are two to four times slower (R56).
const MOST_SCORE_BYTES: usize = 64 << 20;
/// A long row has blocks of at least this many queries, and at most this many blocks. So up to their
/// product, attention's memory is linear in the row.
const SHORTEST_LONG_BLOCK: usize = 256;
const MOST_BLOCKS: usize = 64;
/// Under this many tokens a call, products wait for their weights.
const FEWEST_TOKENS: usize = 512;
/// A choice that is estimated to gain less than this share is not worth its less proven form.
const LEAST_GAIN: f64 = 0.002;

/// The fastest schedule, chiefly if nothing fuses and nothing stays on the chip. No timing of an M4 shows
/// that much does, so that view counts for a quarter, and only a trial may choose a shape that needs it.
pub fn by_estimate(
    engine: &Engine,
    program: &Program,
    workload: &Workload,
) -> Result<EngineSchedule> {
    let (harsh, central) = (CostModel::HARSH, CostModel::CENTRAL);
    best_under(&[harsh, harsh, harsh, central], engine, program, workload)
}

/// From the seconds of one call of each kernel.
pub fn step_seconds(schedule: &EngineSchedule, calls: &[f64]) -> f64 {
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
pub fn call_seconds(spec: &KernelSpec, models: &[CostModel]) -> f64 {
    if spec.calls == 0 {
        return 0.0;
    }
    let modules = Partition::new(spec, &spec.lower(), Some(Form::Fused)).modules(&spec.name);
    let costs = modules.iter().flat_map(|(_, module)| price(module, models));
    costs.map(|cost| cost.total()).sum::<f64>() / models.len() as f64
}

pub fn best_under(
    models: &[CostModel],
    engine: &Engine,
    program: &Program,
    workload: &Workload,
) -> Result<EngineSchedule> {
    let seq = padded(workload.seq).max(1);
    let schedule_of = |shape| EngineSchedule::new(engine, program, workload, shape);
    let (mut sequences, mut best) = (workload.batch.min(MOST_ROWS / seq).max(1), None);
    loop {
        let bare = schedule_of(CallShape { sequences, ..CallShape::default() })?;
        // The later forms take no rewrites and one row a call, and compiled-in weights are not at hand.
        let searches = engine.options.form == Form::Fused && !bare.has_constants;
        let mut tuned = with_best_rewrites(&bare, if searches { models } else { &[] }, None);
        for (function, tiling) in savable_weights(&bare).into_iter().filter(|_| searches) {
            let mut shape = tuned.shape.clone();
            shape.saved_weights.insert(function, tiling);
            let saving = with_best_rewrites(&schedule_of(shape)?, models, Some(&tuned));
            tuned = tuned.or_faster(saving);
        }
        let tuned = match best {
            Some(best) => Tuned::or_faster(best, tuned),
            None => tuned,
        };
        if sequences / 2 * seq < FEWEST_TOKENS || !searches {
            return schedule_of(tuned.shape);
        }
        (sequences, best) = (sequences.div_ceil(2), Some(tuned));
    }
}

/// A shape, and the estimated seconds of its step.
struct Tuned {
    shape: CallShape,
    seconds: f64,
    /// By kernel: its rewrites, and the seconds of a call.
    kernels: Vec<(Rewrites, f64)>,
}

impl Tuned {
    fn or_faster(self, other: Self) -> Self {
        if other.seconds < self.seconds * (1.0 - LEAST_GAIN) { other } else { self }
    }
}

/// An `earlier` result, for the same rows a call, spares the search. Only saved weights change it.
fn with_best_rewrites(
    schedule: &EngineSchedule,
    models: &[CostModel],
    earlier: Option<&Tuned>,
) -> Tuned {
    let (mut shape, mut kernels) = (schedule.shape.clone(), Vec::new());
    for (index, spec) in schedule.kernels().enumerate() {
        let work = spec.function_work();
        let (rewrites, seconds) =
            match (earlier.map(|it| it.kernels[index]), work.and_then(|it| it.tiling)) {
                (None, _) => best_rewrites(spec, models),
                (Some(earlier), None) => earlier,
                (Some((rewrites, _)), Some(tiling)) => {
                    let rewrites = Rewrites { tiling, ..rewrites };
                    (rewrites, call_seconds(&KernelSpec { rewrites, ..spec.clone() }, models))
                }
            };
        let is_of_a_layer = index < schedule.main.len() && spec.calls > schedule.groups;
        if is_of_a_layer && work.is_some() || rewrites != spec.rewrites {
            shape
                .rewrites
                .insert(spec.name.clone(), Rewrites { unraised_weights: false, ..rewrites });
        }
        kernels.push((rewrites, seconds));
    }
    let calls: Vec<f64> = kernels.iter().map(|&(_, seconds)| seconds).collect();
    Tuned { shape, seconds: step_seconds(schedule, &calls), kernels }
}

/// Each backward function that could be given attention's weights, with each tiling of them.
fn savable_weights(schedule: &EngineSchedule) -> Vec<(usize, Tiling)> {
    let EngineSchedule { ir, geometry, workload, .. } = schedule;
    let of_function = |(index, function): (usize, &Function)| {
        let heads = function.nodes().iter().filter_map(|node| match node.op {
            Op::AttentionGrad { heads, .. } => Some(heads),
            _ => None,
        });
        let is_short = heads.clone().all(|heads| is_short_row(geometry.seq, heads));
        let first = heads.take(1).filter(|_| is_short && !workload.recompute);
        first
            .flat_map(|heads| tilings(heads, *geometry))
            .map(|tiling| (index, tiling))
            .collect::<Vec<_>>()
    };
    ir.functions.iter().enumerate().flat_map(of_function).collect()
}

/// Tries each rewrite in turn, and keeps those that gain under the `models`, if there are any. Also
/// returns the seconds of a call.
fn best_rewrites(spec: &KernelSpec, models: &[CostModel]) -> (Rewrites, f64) {
    let work = spec.function_work();
    let ops = || work.into_iter().flat_map(|it| it.function.nodes()).map(|node| &node.op);
    let heads = ops().find_map(|op| match *op {
        Op::Attention { heads, .. } | Op::AttentionGrad { heads, .. } => Some(heads),
        _ => None,
    });
    let tilings = heads.map_or(vec![Tiling::default()], |heads| tilings(heads, spec.geometry));
    let first = Rewrites { tiling: tilings[0], ..spec.rewrites };
    if models.is_empty() {
        return (first, 0.0);
    }
    let seconds_of = |rewrites| call_seconds(&KernelSpec { rewrites, ..spec.clone() }, models);
    let mut best = (first, seconds_of(first));
    let mut consider = |change: &dyn Fn(&mut Rewrites)| {
        let mut rewrites = best.0;
        change(&mut rewrites);
        if rewrites != best.0 {
            let seconds = seconds_of(rewrites);
            if seconds < best.1 * (1.0 - LEAST_GAIN) {
                best = (rewrites, seconds);
            }
        }
    };
    let has = |is_it: fn(&Op) -> bool| ops().any(is_it);
    consider(&|it| it.joined_products = has(|op| matches!(op, Op::Add(..))));
    for most_rows in [THIN, MOST_ROWS] {
        consider(&|it| it.stacked_weights = work.map(|_| most_rows));
    }
    consider(&|it| it.rope_as_sum = has(|op| matches!(op, Op::Rope { .. })));
    let is_grouped = heads.is_some_and(|heads| heads.group() > 1);
    consider(&|it| it.shared_mask = is_grouped && spec.geometry.sequences == 1);
    tilings.iter().for_each(|&tiling| consider(&|it| it.tiling = tiling));
    best
}

/// The tilings that are worth a try. The first is the coarsest that memory allows.
fn tilings(heads: Heads, geometry: Geometry) -> Vec<Tiling> {
    let Geometry { sequences, seq } = geometry;
    let fitting = MOST_SCORE_BYTES / (2 * sequences * heads.query * seq) / ALIGN * ALIGN;
    let longest = fitting.max(SHORTEST_LONG_BLOCK).max(padded(seq.div_ceil(MOST_BLOCKS)));
    let fewest = seq.div_ceil(longest);
    let mut all = Vec::new();
    for blocks in [fewest].into_iter().chain([2, 3, 4, 6, 8].into_iter().filter(|&it| it > fewest))
    {
        let size = padded(seq.div_ceil(blocks));
        let parts = (1..=heads.key_value).filter(|&parts| heads.key_value.is_multiple_of(parts));
        for parts in parts.filter(|&parts| parts == 1 || parts * blocks <= MOST_PARTS) {
            // Small scores stay on the chip as they are.
            let is_needless = 2 * sequences * heads.query * seq * seq < 1 << 20 && !all.is_empty();
            let tiling = Tiling {
                query_block: (blocks > 1).then_some(size),
                head_block: (parts > 1).then_some(heads.key_value / parts),
            };
            if !is_needless && !all.contains(&tiling) {
                all.push(tiling);
            }
        }
    }
    all
}
