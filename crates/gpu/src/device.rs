//! The GPU as a [`Device`].

use std::sync::Arc;

use anetrain_ir::{
    Decoder, Device, Error, Executable, Plan, Program, Result, Weights, Workload, whole_decoder,
};

use crate::context::{Context, GpuOptions};
use crate::decoder::GpuDecoder;
use crate::engine::{Engine, Output};
use crate::evaluator::{Evaluator, cannot_train};
use crate::sizes::{MAX_PASS_TOKENS, Sizes};

/// The machine's fastest adapter. It is a software one only if there is no other.
pub struct Gpu {
    context: Arc<Context>,
}

impl Gpu {
    /// Opens the adapter, or says that there is none.
    pub fn new() -> Result<Self> {
        Self::with_options(&GpuOptions::default())
    }

    /// Opens the adapter within `options`.
    pub fn with_options(options: &GpuOptions) -> Result<Self> {
        Ok(Self { context: Arc::new(Context::open(options)?) })
    }

    /// The adapter's own name, such as `Apple M4`.
    pub fn adapter(&self) -> &str {
        &self.context.info.name
    }

    /// Whether the adapter is a program on the CPU, such as lavapipe. Such an adapter is far
    /// slower than the CPU device, so it must never be chosen on the user's behalf.
    pub fn is_software(&self) -> bool {
        self.context.info.device_type == wgpu::DeviceType::Cpu
    }

    /// The caches hold as many whole rows as make one pass, and at least one.
    fn evaluation_sizes(&self, program: &Program, workload: &Workload) -> Result<Sizes> {
        if workload.optimizer.is_some() {
            return Err(cannot_train());
        }
        if workload.tokens() == 0 {
            return Err(Error::Input("a batch needs at least one token".into()));
        }
        let capacity = (MAX_PASS_TOKENS / workload.seq).clamp(1, workload.batch) * workload.seq;
        Sizes::new(program, &self.context.limits, capacity, capacity)
    }
}

impl Device for Gpu {
    fn name(&self) -> String {
        "gpu".into()
    }

    fn plan(&self, program: &Program, workload: &Workload) -> Result<Plan> {
        let sizes = self.evaluation_sizes(program, workload)?;
        Ok(sizes.plan(program, &self.context.limits, workload.batch, workload.seq))
    }

    fn load(
        &self,
        program: &Program,
        workload: &Workload,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Executable>> {
        let (context, sizes) = (&self.context, self.evaluation_sizes(program, workload)?);
        let engine =
            context.guarded(|| Engine::load(context, program, sizes, Output::Losses, weights))?;
        Ok(Box::new(Evaluator::new(engine, *workload, weights)?))
    }

    fn load_decoder(
        &self,
        program: &Program,
        capacity: usize,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Decoder>> {
        let context = &self.context;
        let sizes = Sizes::new(program, &context.limits, capacity, 1)?;
        let load = || Engine::load(context, program, sizes, Output::Logits, weights);
        Ok(whole_decoder(program, context.guarded(|| load().map(GpuDecoder::new))?))
    }
}
