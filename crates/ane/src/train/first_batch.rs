//! The self-check on real values.
//!
//! Random inputs have no outliers, so a program can pass on them and still be wrong on a model.
//! Before its first pass, the trainer rehearses that batch and adds nothing to the gradients. A few
//! calls of each kernel are then repeated on the CPU, from the very same inputs.

use anetrain_ir::{Error, Result};

use super::schedule::EngineSchedule;
use crate::engine::Engine;
use crate::kernel::{Kernel, Sample};

/// The relative error allowed in one call's result. SmolLM2's worst is 0.3%.
const TOLERANCE: f64 = 0.05;

/// Marks the first, the middle and the last layer of each function, and the classifier's first and
/// last shard.
pub fn choose_samples(schedule: &EngineSchedule, main: &mut [Kernel], side: &mut [Kernel]) {
    let shards = [0, schedule.vocabulary.count() - 1];
    main.iter_mut().chain(&mut *side).for_each(|kernel| kernel.sites_to_sample = shards.into());
    for (&function, &index) in &schedule.kernel_of {
        let steps: Vec<_> = schedule.ir.calls_of(function).collect();
        let kernel = if steps[0].trains() { &mut side[index] } else { &mut main[index] };
        let sampled = [0, steps.len() / 2, steps.len() - 1].map(|at| steps[at].callee());
        kernel.sites_to_sample = sampled.into_iter().flatten().map(|callee| callee.call).collect();
    }
}

/// What the samples showed.
#[derive(Default)]
pub struct Verdict {
    /// The worst error of a kernel that stays on the engine, if any was sampled.
    pub worst_error: Option<f64>,
    pub moved_a_kernel: bool,
}

/// Takes the kernels' samples, and moves each kernel that was wrong to the CPU.
pub fn judge(
    engine: &Engine,
    schedule: &EngineSchedule,
    main: &mut [Kernel],
    side: &mut [Kernel],
) -> Result<Verdict> {
    let mut verdict = Verdict::default();
    for (index, kernel) in main.iter_mut().chain(side).enumerate() {
        // Every token's activations matter alike, but a token with a small gradient matters little.
        let error_of = |sample: &Sample| match schedule.is_forward(index) {
            true => sample.error.max(sample.typical_token_error),
            false => sample.error,
        };
        kernel.sites_to_sample.clear();
        let samples = std::mem::take(&mut kernel.samples).into_iter();
        let Some(worst) = samples.max_by(|a, b| error_of(a).total_cmp(&error_of(b))) else {
            continue;
        };
        let error = error_of(&worst);
        if error <= TOLERANCE {
            verdict.worst_error = Some(error.max(verdict.worst_error.unwrap_or(0.0)));
        } else {
            move_to_cpu(engine, kernel, &worst.site, error)?;
            verdict.moved_a_kernel = true;
        }
    }
    Ok(verdict)
}

fn move_to_cpu(engine: &Engine, kernel: &mut Kernel, site: &str, error: f64) -> Result<()> {
    let name = &kernel.spec.name;
    let failed = format!(
        "on the first batch, program {name} differs from the CPU by {:.0}% in {site}, on {}",
        100.0 * error,
        engine.machine()
    );
    let saved = engine.save_sources(name, [&kernel.runner.partition].into_iter());
    if engine.options.strict {
        kernel.runner.purge();
        return Err(Error::Device(format!(
            "{failed}. {saved}. Without --strict it would run on the CPU"
        )));
    }
    engine.notify(format!("{failed}. It runs on the CPU instead. {saved}"));
    kernel.reject();
    Ok(())
}
