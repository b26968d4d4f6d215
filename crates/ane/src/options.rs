//! What a user may choose about the device.

use std::path::PathBuf;

use anetrain_cost::CostModel;

use crate::form::Form;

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
    /// The constants of a plan's estimate. By default, the central ones for an M4.
    pub cost_model: Option<CostModel>,
}
