//! The CPU as a device.

use anetrain_ir::{
    Decoder, Device, Executable, Plan, Program, Result, Weights, Workload, whole_decoder,
};
use anetrain_kernels::optimizer::OptimizerState;
use anetrain_kernels::simd::Isa;

use crate::decoder::CachedDecoder;
use crate::model::{LoadedModel, WeightOffsets};
use crate::trainer::{Schedules, Trainer};

/// Trains, evaluates and generates in fp32. Whatever it loads has threads of its own.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    pub(crate) threads: usize,
    pub(crate) isa: Isa,
}

impl Cpu {
    /// A device with the widest vectors of this processor. It has at least one thread.
    pub fn new(threads: usize) -> Self {
        Self { threads: threads.max(1), isa: Isa::best() }
    }
}

impl Device for Cpu {
    fn name(&self) -> String {
        "cpu".into()
    }

    fn plan(&self, program: &Program, workload: &Workload) -> Result<Plan> {
        plan(self.threads, self.isa.lanes(), program, workload)
    }

    fn load(
        &self,
        program: &Program,
        workload: &Workload,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Trainer::load(self.isa, self.threads, program, workload, weights)?))
    }

    fn load_decoder(
        &self,
        program: &Program,
        capacity: usize,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Decoder>> {
        program.verify()?;
        let model = LoadedModel::load(self.isa, self.threads, program, weights)?;
        Ok(whole_decoder(program, CachedDecoder::new(Box::new(model), capacity)?))
    }
}

/// The cost of a workload with vectors of `lanes` floats, which this processor need not have.
pub(crate) fn plan(
    threads: usize,
    lanes: usize,
    program: &Program,
    workload: &Workload,
) -> Result<Plan> {
    let schedules = Schedules::new(threads, lanes, program, workload)?;
    let offsets = WeightOffsets::new(program, lanes);
    let [gradients, state] = workload
        .optimizer
        .map_or([0; 2], |optimizer| OptimizerState::floats(optimizer, offsets.trained));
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
