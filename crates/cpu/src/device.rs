//! The CPU as a device.

use anetrain_ir::{
    Decoder, Device, Executable, Plan, Program, Result, Weights, Workload, whole_decoder,
};
use anetrain_kernels::simd::Isa;
use anetrain_kernels::{Bf16Unit, Layout, Precision};

use crate::decoder::CachedDecoder;
use crate::model::LoadedModel;
use crate::offsets::WeightOffsets;
use crate::state::State;
use crate::trainer::{Schedules, Trainer};

/// Trains, evaluates and generates. Whatever it loads has threads of its own.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    pub(crate) threads: usize,
    pub(crate) isa: Isa,
    pub(crate) precision: Precision,
}

impl Cpu {
    /// A device in f32, with the widest vectors of this processor. It has at least one thread.
    pub fn new(threads: usize) -> Self {
        Self { threads: threads.max(1), isa: Isa::best(), precision: Precision::F32 }
    }

    /// The same, with the operands of its large products rounded to bf16.
    pub fn in_bf16(self) -> Self {
        Self { precision: Precision::Bf16(Bf16Unit::best()), ..self }
    }
}

impl Device for Cpu {
    fn name(&self) -> String {
        "cpu".into()
    }

    fn plan(&self, program: &Program, workload: &Workload) -> Result<Plan> {
        plan(self.threads, self.isa.layout(), program, workload)
    }

    fn load(
        &self,
        program: &Program,
        workload: &Workload,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Trainer::load(self, program, workload, weights)?))
    }

    fn load_decoder(
        &self,
        program: &Program,
        capacity: usize,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Decoder>> {
        program.verify()?;
        let model = LoadedModel::load(self, program, weights)?;
        Ok(whole_decoder(program, CachedDecoder::new(Box::new(model), capacity)?))
    }
}

/// The cost of a workload in a `layout` that this processor need not have.
pub(crate) fn plan(
    threads: usize,
    layout: Layout,
    program: &Program,
    workload: &Workload,
) -> Result<Plan> {
    let schedules = Schedules::new(threads, layout, program, workload)?;
    let offsets = WeightOffsets::new(program, layout);
    let [gradients, state] =
        workload.optimizer.map_or([0; 2], |optimizer| State::floats(&offsets, optimizer));
    let floats = [
        ("weights", offsets.all),
        ("gradients", gradients),
        ("optimizer", state),
        ("activations", schedules.arena_floats()),
    ];
    let used = floats.into_iter().filter(|&(_, floats)| floats > 0);
    let memory = used.map(|(purpose, floats)| (purpose, 4 * floats as u64)).collect();
    Ok(Plan { placement: schedules.placement, memory, ..Plan::default() })
}
