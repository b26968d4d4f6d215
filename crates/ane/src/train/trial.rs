//! On real hardware, the clock chooses among the shapes that the cost model favours.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anetrain_cost::CostModel;
use anetrain_ir::{Program, Result, Workload};

use super::schedule::EngineSchedule;
use super::tuning::{best_under, by_estimate, call_seconds, step_seconds};
use crate::engine::Engine;
use crate::form::Form;
use crate::self_check::time_of_call;
use crate::tables::Tables;

/// A simulator gets the schedule that is estimated to be fastest. A real engine times the layers of that
/// one, and of those that are best if tensors may or do stay on the chip, and takes the fastest.
pub fn by_trial(
    engine: &Arc<Engine>,
    program: &Program,
    workload: &Workload,
) -> Result<EngineSchedule> {
    let mut candidates = vec![by_estimate(engine, program, workload)?];
    // Compiled-in weights are not at hand yet, and a model that only scores would not win the time back.
    if !engine.info.simulated && engine.options.form == Form::Fused && workload.optimizer.is_some()
    {
        for views in [&[CostModel::CENTRAL, CostModel::HARSH][..], &[CostModel::CENTRAL]] {
            let schedule = best_under(views, engine, program, workload)?;
            if candidates.iter().all(|known| known.shape != schedule.shape) {
                candidates.push(schedule);
            }
        }
    }
    if candidates.len() == 1 {
        return Ok(candidates.remove(0));
    }
    let (mut trials, mut fastest) = (Trials::new(), (f64::INFINITY, 0));
    for (index, schedule) in candidates.iter().enumerate() {
        let seconds = timed_step(engine, schedule, &mut trials)?;
        if seconds < fastest.0 {
            fastest = (seconds, index);
        }
    }
    Ok(candidates.swap_remove(fastest.1))
}

/// By the text of a kernel's lowered graph: the seconds of a call.
type Trials = HashMap<String, f64>;

/// A step's seconds, with the layers' kernels timed and the others estimated. It is infinite if the
/// engine refuses one.
fn timed_step(engine: &Arc<Engine>, schedule: &EngineSchedule, trials: &mut Trials) -> Result<f64> {
    let (mut tables, mut seconds) = (Tables::new(schedule.geometry), Vec::new());
    for spec in schedule.kernels() {
        // The other kernels take no rewrites, and each trial spends one of the system's compiles (R10).
        if !schedule.shape.rewrites.contains_key(&spec.name) {
            seconds.push(call_seconds(spec, &[CostModel::CENTRAL]));
            continue;
        }
        let call = match trials.entry(spec.lower().graph.to_string()) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let time = time_of_call(engine, spec, &mut tables)?;
                *new.insert(time.map_or(f64::INFINITY, |time| time.as_secs_f64()))
            }
        };
        seconds.push(call);
    }
    Ok(step_seconds(schedule, &seconds))
}
