//! The Neural Engine device.
//!
//! Each IR function becomes a `recipe`. That is lowered (`lower`) to an fp16 `graph`, cut by a `form`
//! into the stages of a `layout`, printed as MIL (`emit`) and loaded as a `route`. The `self_check`
//! picks the first form that gives the CPU's numbers, and a `kernel` calls it with the factors that
//! `scaling` chooses. `train` and `decode` put kernels in order.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod buffer;
mod core_ml;
mod decode;
mod emit;
mod engine;
mod form;
mod graph;
mod host_passes;
mod inline;
mod kernel;
mod layout;
mod lower;
mod parameters;
mod recipe;
mod route;
mod scaling;
mod self_check;
mod tables;
mod train;

use std::path::PathBuf;
use std::sync::Arc;

use anetrain_ane_sys::Driver;
use anetrain_ir::{
    Decoder, Device, Executable, Plan, Program, Result, Weights, WithTokenRows, Workload,
};

pub use core_ml::core_ml_module;
use engine::Engine;
pub use form::Form;
pub use host_passes::{HostPasses, time_host_passes};

/// Where the gradients of the weights are computed. Either way they run beside the rest of the
/// backward pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WeightGrads {
    /// Wherever the self-check's times say is faster. On a simulator, the engine.
    #[default]
    Auto,
    /// On the engine.
    Ane,
    /// On the CPU's threads.
    Cpu,
}

/// Settings of the [`Ane`] device.
#[derive(Clone, Debug, Default)]
pub struct AneOptions {
    /// The first form that the self-check tries.
    pub form: Form,
    /// Fails rather than move a program to the CPU.
    pub strict: bool,
    /// Where weight gradients run.
    pub weight_grads: WeightGrads,
    /// Where the MIL of rejected programs is saved. By default, a new temporary folder.
    pub report_dir: Option<PathBuf>,
}

/// Runs programs as fp16 MIL on a driver, Apple's or a simulated one.
pub struct Ane {
    driver: Arc<dyn Driver>,
    options: AneOptions,
}

impl Ane {
    /// A device on this driver.
    pub fn new(driver: Arc<dyn Driver>, options: AneOptions) -> Self {
        Self { driver, options }
    }

    fn engine(&self) -> Arc<Engine> {
        Engine::new(self.driver.clone(), self.options.clone())
    }
}

impl Device for Ane {
    fn name(&self) -> String {
        let info = self.driver.info();
        if info.simulated { format!("sim:{}", info.chip) } else { "ane".into() }
    }

    fn plan(&self, program: &Program, workload: &Workload) -> Result<Plan> {
        train::plan(&self.engine(), program, workload)
    }

    fn load(
        &self,
        program: &Program,
        workload: &Workload,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Executable>> {
        Ok(Box::new(train::Trainer::load(self.engine(), program, workload, weights)?))
    }

    fn load_decoder(
        &self,
        program: &Program,
        capacity: usize,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Decoder>> {
        let weights = WithTokenRows(program, weights);
        Ok(Box::new(decode::Generator::load(self.engine(), program, capacity, &weights)?))
    }
}
