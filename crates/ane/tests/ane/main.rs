//! The Neural Engine device, on simulated and faulty drivers.

mod conformance;
mod deployment;
mod families;
mod faults;
mod long_axes;
mod planning;
mod range;
mod rewrites;
mod scores;
mod snapshots;
mod strides;
mod token_rows;

use std::sync::{Arc, Mutex};

use anetrain_ane::{Ane, AneOptions, Form};
use anetrain_ane_sim::{Fault, Faulty, Simulator};
use anetrain_ane_sys::Chip;
use anetrain_conformance::{ADAMW, Case, read_slot, relative_error};
use anetrain_ir::{Device, Executable, Reference, Result, Slot};

/// A device that fails rather than use the CPU, so that a test cannot pass on the fallback.
fn strict(chip: Chip, form: Form) -> Ane {
    Ane::new(
        Arc::new(Simulator::new(chip)),
        AneOptions { form, strict: true, ..AneOptions::default() },
    )
}

/// A driver, its simulator, and the text of every program that it has compiled.
fn recording_driver() -> (Faulty, Simulator, Arc<Mutex<Vec<String>>>) {
    let (simulator, texts) = (Simulator::new(Chip::M4), Arc::new(Mutex::new(Vec::new())));
    let log = Arc::clone(&texts);
    let driver = Faulty::new(Arc::new(simulator.clone()), Fault::Refuse).only(move |text| {
        log.lock().unwrap().push(text.to_owned());
        false
    });
    (driver, simulator, texts)
}

/// Loads a case and takes the gradients of one batch.
fn accumulated(device: &dyn Device, case: &Case) -> Result<Box<dyn Executable>> {
    let mut executable = device.load(&case.program, &case.workload(Some(ADAMW)), &case.weights)?;
    executable.accumulate(&case.batch(1), 1.0, None)?;
    Ok(executable)
}

/// Checks what [`accumulated`] gave against the interpreter.
#[track_caller]
fn assert_right_gradients(actual: &dyn Executable, case: &Case) {
    assert_same_gradients(actual, &*accumulated(&Reference, case).unwrap(), case);
}

#[track_caller]
fn assert_same_gradients(actual: &dyn Executable, expected: &dyn Executable, case: &Case) {
    for (id, param) in case.program.each_param().filter(|(_, param)| param.trainable) {
        let [actual, expected] = [actual, expected]
            .map(|executable| read_slot(executable, &case.program, Slot::Gradient(id)).unwrap());
        let error = relative_error(&actual, &expected);
        assert!(error < anetrain_conformance::FP16_TOLERANCE, "{} is off by {error}", param.name);
    }
}
