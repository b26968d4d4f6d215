//! What `doctor` and `bench` measure with. Both look inside devices, so nothing here is stable.

use std::path::Path;

use anetrain_cost::CostModel;
use anetrain_events::Step;
use anetrain_ir::Batch;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub use crate::checkpoint::Checkpoint;
pub use crate::device::{automatic, driver, over_driver};
pub use crate::generate::Rates;
use crate::run::step;
use crate::session::Trace;
use crate::{Device, DeviceOptions, Model, Ranks, Result, Session, TrainOptions};

/// The device as the internal crates know it.
pub fn inner_device(device: &Device) -> &dyn anetrain_ir::Device {
    &*device.inner
}

/// Options whose plans estimate with these constants.
pub fn with_cost_model(model: CostModel) -> DeviceOptions {
    DeviceOptions { cost_model: Some(model), ..DeviceOptions::default() }
}

/// A session that takes the same steps as a run does, on random tokens.
pub struct Bench {
    /// The loaded model.
    pub session: Session,
}

impl Bench {
    /// Loads the model, with any `sizes` changed in its config by key and random weights if so.
    pub fn new(
        mut model: Model,
        sizes: &[(&str, usize)],
        device: &Device,
        options: &TrainOptions,
    ) -> Result<Self> {
        if !sizes.is_empty() {
            model.reshape(sizes)?;
        }
        let endless = TrainOptions { steps: None, ..options.clone() };
        Ok(Self { session: Session::with_options(&model, device, &endless)? })
    }

    /// Writes a Chrome trace of the next few steps.
    pub fn trace(&mut self, path: &Path, device: &Device) -> Result<()> {
        self.session.trace = Some(Trace::create(path, device)?);
        Ok(())
    }

    /// The useful multiplies and adds of one micro-batch.
    pub fn flops(&self) -> u64 {
        let (batch, seq) = self.session.shape();
        self.session.program.training_flops(batch, seq)
    }

    /// Takes one step.
    pub fn step(&mut self) -> Result<Step> {
        let Session { settings, program, steps, .. } = &self.session;
        let (seed, first_stream) = (settings.seed, (steps + 1) * settings.accum as u64);
        let ((batch, seq), vocabulary) = (self.session.shape(), program.vocabulary() as u32);
        let micro_batch = |index: usize| {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            random.set_stream(first_stream + index as u64);
            let mut ids = || (0..batch * seq).map(|_| random.random_range(0..vocabulary)).collect();
            let positions = (0..batch * seq).map(|token| (token % seq) as u32).collect();
            Ok(Batch { tokens: ids(), targets: ids(), positions })
        };
        step::take(&mut self.session, &micro_batch, &mut Ranks::alone())
    }
}
