//! Timing whole steps on random tokens.

use std::path::Path;
use std::time::Instant;

use anetrain_events::Step;
use anetrain_formats::Model;
use anetrain_ir::{Activity, Batch, Device, Executable, Program};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::trace::Trace;
use crate::{Alone, Result, Settings, memory, step};

/// A loaded model that takes the same steps as a run does, with no data and no folder.
pub struct Bench {
    settings: Settings,
    program: Program,
    executable: Box<dyn Executable>,
    activity: Vec<Activity>,
    trace: Option<Trace>,
    steps: u64,
}

impl Bench {
    /// Loads the model, unless it cannot fit in `memory_limit`.
    pub fn new(
        model: &Model,
        device: &dyn Device,
        mut settings: Settings,
        memory_limit: Option<u64>,
    ) -> Result<Self> {
        let limit = memory_limit.unwrap_or_else(memory::available);
        memory::check_training(device, model, &settings, 1, limit)?;
        let model = settings.trainee(model)?;
        let program = model.program()?;
        let executable = device.load(&program, &settings.workload(), &model.weights(&program))?;
        settings.steps = u64::MAX;
        Ok(Self { settings, program, executable, activity: Vec::new(), trace: None, steps: 0 })
    }

    /// Writes a Chrome trace of the next few steps.
    pub fn trace(&mut self, path: &Path, device: &str, simulated: bool) -> Result<()> {
        self.trace = Some(Trace::create(path, device, simulated)?);
        Ok(())
    }

    /// The useful multiplies and adds of one step.
    pub fn flops_per_step(&self) -> f64 {
        let Settings { batch, seq, accum, .. } = self.settings;
        self.program.training_flops(batch, seq) as f64 * accum as f64
    }

    /// Takes one step.
    pub fn step(&mut self) -> Result<Step> {
        self.steps += 1;
        let Self { settings, program, executable, activity, trace, steps } = self;
        let micro_batch = |index: usize| {
            let mut random = ChaCha8Rng::seed_from_u64(settings.seed);
            random.set_stream(*steps * settings.accum as u64 + index as u64);
            let (tokens, vocabulary) = (settings.batch * settings.seq, program.vocabulary() as u32);
            let mut ids = || (0..tokens).map(|_| random.random_range(0..vocabulary)).collect();
            let positions = (0..tokens).map(|token| (token % settings.seq) as u32).collect();
            Ok(Batch { tokens: ids(), targets: ids(), positions })
        };
        let start = Instant::now();
        let step =
            step::take(*steps, settings, &micro_batch, &mut **executable, &mut Alone, activity)?;
        if let Some(trace) = trace {
            trace.record(*steps, start, activity)?;
        }
        Ok(step)
    }

    /// What the device has to tell the user.
    pub fn take_notices(&mut self) -> Vec<String> {
        self.executable.take_notices()
    }
}
