//! The Neural Engine device.
//!
//! Each function of the IR's schedule becomes a `kernel_spec`, which is lowered in five stages:
//! decompose, rewrite and insert scales (`lower`), cut into a `partition` by a `form`, and `emit` as
//! MIL. The `self_check` picks the first form that gives the CPU's numbers, a `runner` holds its
//! compiled programs, and a `kernel` calls them with the factors that `scaling` chooses. `train` and
//! `decode` run kernels in order.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod buffer;
mod compare;
mod constants;
mod core_ml;
mod decode;
mod emit;
mod engine;
mod form;
mod graph;
mod host;
mod host_passes;
mod kernel;
mod kernel_spec;
mod lower;
mod options;
mod parameters;
mod partition;
mod runner;
mod scaling;
mod self_check;
mod sharding;
mod tables;
mod train;

use std::sync::Arc;

use anetrain_ane_sys::Driver;
use anetrain_ir::{
    Decoder, Device, Executable, Plan, Program, Result, Weights, WithTokenRows, Workload,
};

pub use core_ml::core_ml_module;
use engine::Engine;
pub use form::Form;
pub use host_passes::{HostPasses, time_host_passes};
pub use options::{AneOptions, WeightGrads};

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
        Ok(anetrain_ir::whole_decoder(
            program,
            decode::Generator::load(self.engine(), program, capacity, &weights)?,
        ))
    }
}
