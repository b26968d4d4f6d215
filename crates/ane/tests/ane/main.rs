//! The Neural Engine device, on simulated and faulty drivers.

mod conformance;

use std::sync::Arc;

use anetrain_ane::{Ane, AneOptions, Form};
use anetrain_ane_sim::Simulator;
use anetrain_ane_sys::Chip;

/// A device that fails rather than use the CPU, so that a test cannot pass on the fallback.
fn strict(chip: Chip, form: Form) -> Ane {
    Ane::new(Arc::new(Simulator::new(chip)), AneOptions { form, strict: true, ..AneOptions::default() })
}
