//! Short training runs that check and time a whole device.

use std::time::Instant;

use anetrain_ir::{
    Batch, Device, Error, Executable, Optimizer, Program, Result, Slot, Update, Workload,
};
use anetrain_models::{Architecture, Init};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use crate::bench::milliseconds;
use crate::tensor::relative_error;

/// A preset with random weights, and one batch of random tokens.
pub struct Specimen {
    program: Program,
    weights: Vec<Vec<f32>>,
    workload: Workload,
    batch: Batch,
}

/// How one device's gradients compare with another's.
#[derive(Clone, Debug, Serialize)]
pub struct GradientCheck {
    /// Whether the loss and every gradient are within the tolerance.
    pub passed: bool,
    /// The largest relative error that passes.
    pub tolerance: f64,
    /// The largest relative error, in norm.
    pub worst_error: f64,
    /// The parameter whose gradient has it, or `loss`.
    pub worst: String,
    /// The device's share of the multiplies and adds that ran on the Neural Engine.
    pub ane_flop_share: f64,
    /// What the device had to say, such as a fallback.
    pub notices: Vec<String>,
}

impl Specimen {
    /// The preset of this name, on `batch` rows of `seq` tokens.
    pub fn new(preset: &str, batch: usize, seq: usize) -> Result<Self> {
        let config = anetrain_models::preset(preset).expect("the caller names a preset");
        let (program, inits) =
            Architecture::new(config).build().map_err(|error| Error::Invalid(error.to_string()))?;
        let draw = |(param, init): (&anetrain_ir::Param, Init)| {
            let mut values = vec![0.0; param.elements()];
            if let Init::Constant(centre) = init {
                // A gain of exactly 1 would hide a gradient that forgets it.
                Init::Random(0.2).fill(&param.name, 0, &mut values);
                values.iter_mut().for_each(|value| *value += centre);
            } else {
                init.fill(&param.name, 0, &mut values);
            }
            values
        };
        let weights = program
            .params
            .iter()
            .zip(inits.iter().map(|declared| declared.init))
            .map(draw)
            .collect();
        let optimizer = Some(Optimizer::AdamW { betas: [0.9, 0.95], epsilon: 1e-8 });
        let workload = Workload { batch, seq, optimizer, recompute: false };
        let (mut random, vocabulary) = (ChaCha8Rng::seed_from_u64(0), program.vocabulary() as u32);
        let mut ids = || (0..batch * seq).map(|_| random.random_range(0..vocabulary)).collect();
        let positions = (0..batch * seq).map(|token| (token % seq) as u32).collect();
        let batch = Batch { tokens: ids(), targets: ids(), positions };
        Ok(Self { program, weights, workload, batch })
    }

    fn load(&self, device: &dyn Device) -> Result<Box<dyn Executable>> {
        device.load(&self.program, &self.workload, &self.weights)
    }

    fn accumulate(&self, executable: &mut dyn Executable) -> Result<f64> {
        executable.accumulate(&self.batch, 1.0 / self.workload.tokens() as f32, None)
    }

    /// Compares the loss and every parameter's gradient on two devices.
    pub fn check_gradients(
        &self,
        device: &dyn Device,
        reference: &dyn Device,
        tolerance: f64,
    ) -> Result<GradientCheck> {
        let (mut actual, mut expected) = (self.load(device)?, self.load(reference)?);
        let losses = [self.accumulate(&mut *actual)?, self.accumulate(&mut *expected)?];
        let mut worst = (relative_error(&[losses[0] as f32], &[losses[1] as f32]), "loss");
        for (id, param) in self.program.each_param() {
            let mut gradients = [(); 2].map(|()| vec![0.0; param.elements()]);
            actual.read(Slot::Gradient(id), &mut gradients[0])?;
            expected.read(Slot::Gradient(id), &mut gradients[1])?;
            let error = relative_error(&gradients[0], &gradients[1]);
            if error > worst.0 {
                worst = (error, &param.name);
            }
        }
        let placement = actual.placement();
        let on_ane: u64 = placement.iter().filter(|it| it.unit == "ane").map(|it| it.flops).sum();
        let all: u64 = placement.iter().map(|it| it.flops).sum();
        Ok(GradientCheck {
            passed: worst.0 <= tolerance,
            tolerance,
            worst_error: worst.0,
            worst: worst.1.into(),
            ane_flop_share: on_ane as f64 / all.max(1) as f64,
            notices: actual.take_notices(),
        })
    }

    /// The milliseconds that the device's cost model expects a step to take, if it has one.
    pub fn estimate_step(&self, device: &dyn Device) -> Result<Option<f64>> {
        Ok(device.plan(&self.program, &self.workload)?.estimate.map(|estimate| estimate.step_ms))
    }

    /// The median milliseconds of three whole steps, after one to warm up.
    pub fn time_steps(&self, device: &dyn Device) -> Result<f64> {
        let mut executable = self.load(device)?;
        let mut times = Vec::new();
        for step in 1..=4 {
            let start = Instant::now();
            self.accumulate(&mut *executable)?;
            let gradient_scale = (1.0 / executable.gradient_norm()? as f32).min(1.0);
            let update = Update { step, learning_rate: 1e-4, weight_decay: 0.1, gradient_scale };
            executable.update(&update)?;
            times.push(milliseconds(start.elapsed()));
        }
        times[1..].sort_by(f64::total_cmp);
        Ok(times[2])
    }
}
