//! What `doctor` found, in the shape of its JSON.

use std::sync::Arc;

use anetrain_ane_sys::apple::{Selector, Survey};
use anetrain_ane_sys::{Driver, DriverError};
use anetrain_cost::CostModel;
use anetrain_probes::Finding;
use anetrain_probes::training::GradientCheck;
use serde::Serialize;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

#[derive(Serialize)]
pub struct Report {
    pub anetrain: &'static str,
    /// Whether the device can be trusted to train.
    pub passed: bool,
    pub device: String,
    pub simulated: bool,
    pub machine: Machine,
    pub neural_engine: Engine,
    /// The number of probes on which the simulator is mistaken.
    pub differences: usize,
    pub probes: Vec<Finding>,
    pub gradients: Gradients,
    /// The constants of this engine. `None` on another device, or after a failed gradient check.
    pub cost_model: Option<Attempt<CostModel>>,
    /// `None` after a failed gradient check.
    pub speed: Option<Attempt<Speed>>,
    /// Only in a report for a file, and unless the gradient check or a probe failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub benchmarks: Option<Vec<crate::cli::bench::engine::Report>>,
}

#[derive(Serialize)]
pub struct Machine {
    pub chip: String,
    pub architecture: &'static str,
    pub os: String,
    pub cores: usize,
    pub threads: usize,
    pub memory_bytes: u64,
}

impl Machine {
    pub fn this_one() -> Self {
        let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(memory.with_cpu(CpuRefreshKind::nothing()));
        Self {
            chip: system.cpus().first().map_or("unknown", |cpu| cpu.brand().trim()).into(),
            architecture: std::env::consts::ARCH,
            os: System::long_os_version().unwrap_or_else(|| std::env::consts::OS.into()),
            cores: system.cpus().len(),
            threads: rayon::current_num_threads(),
            memory_bytes: system.total_memory(),
        }
    }
}

/// The machine's own engine, whichever device is under test.
#[derive(Serialize)]
pub struct Engine {
    pub available: bool,
    /// Why it is not.
    pub reason: Option<String>,
    /// The chip whose rules apply.
    pub rules: Option<String>,
    pub device_info: serde_json::Map<String, serde_json::Value>,
    pub selectors: Vec<Selector>,
}

impl Engine {
    pub fn new(driver: &Result<Arc<dyn Driver>, DriverError>, survey: Option<Survey>) -> Self {
        let (selectors, facts) = survey.map(|it| (it.selectors, it.device)).unwrap_or_default();
        let facts = facts.into_iter().map(|(name, value)| (name.into(), value.into()));
        Self {
            available: driver.is_ok(),
            reason: driver.as_ref().err().map(ToString::to_string),
            rules: driver.as_ref().ok().map(|driver| driver.info().chip.to_string()),
            device_info: facts.collect(),
            selectors,
        }
    }
}

/// A failure is a finding, so it does not end the report.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Attempt<T> {
    Done(T),
    Failed { error: String },
}

impl<T, E: ToString> From<Result<T, E>> for Attempt<T> {
    fn from(result: Result<T, E>) -> Self {
        result.map_or_else(|error| Self::Failed { error: error.to_string() }, Self::Done)
    }
}

#[derive(Serialize)]
pub struct Gradients {
    pub against: &'static str,
    #[serde(flatten)]
    pub result: Attempt<GradientCheck>,
}

impl Gradients {
    pub fn passed(&self) -> bool {
        matches!(&self.result, Attempt::Done(check) if check.passed)
    }
}

/// The median time of a step.
#[derive(Serialize)]
pub struct Speed {
    pub model: &'static str,
    pub batch: usize,
    pub seq: usize,
    pub cpu_ms: f64,
    /// `None` if the device is the CPU.
    pub device_ms: Option<f64>,
    /// What the cost model expects with the measured constants, and with its own for an M4.
    pub estimated_ms: Option<f64>,
    pub estimated_m4_ms: Option<f64>,
    /// `None` too for the simulator, whose time is not the hardware's.
    pub faster: Option<String>,
}
