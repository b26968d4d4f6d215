//! Whatever a driver does wrong, the result is right or the run stops and says why.

use std::sync::Arc;

use anetrain_ane::{Ane, AneOptions};
use anetrain_ane_sim::{Fault, Faulty, Simulator};
use anetrain_ane_sys::Chip;
use anetrain_conformance::{Case, Llama};
use anetrain_ir::{Error, Executable, Result};

use crate::{accumulated, assert_right_gradients};

fn case() -> Case {
    Case::new("odd", Llama { hidden: 150, ..Llama::ODD }.program())
}

fn faulty(fault: Fault) -> Faulty {
    Faulty::new(Arc::new(Simulator::new(Chip::M2)), fault)
}

/// Also returns the names of the files that the device saved.
fn run(driver: &Faulty, case: &Case, strict: bool) -> (Result<Box<dyn Executable>>, Vec<String>) {
    let folder = tempfile::tempdir().unwrap();
    let options =
        AneOptions { strict, report_dir: Some(folder.path().into()), ..AneOptions::default() };
    let outcome = accumulated(&Ane::new(Arc::new(driver.clone()), options), case);
    let files = std::fs::read_dir(folder.path())
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    (outcome, files.collect())
}

/// Runs to the right gradients in spite of the fault, and returns the notices.
fn survive(driver: &Faulty) -> (Box<dyn Executable>, Vec<String>) {
    let mut executable = run(driver, &case(), false).0.unwrap();
    assert!(driver.injected() > 0);
    assert_right_gradients(&*executable, &case());
    let notices = executable.take_notices();
    assert_eq!(executable.take_notices(), [""; 0]);
    (executable, notices)
}

fn stop(driver: &Faulty, strict: bool) -> String {
    run(driver, &case(), strict).0.err().expect("the run should stop").to_string()
}

fn is_attention(text: &str) -> bool {
    text.contains("transpose(")
}

#[test]
fn refused_attention_moves_alone_to_the_cpu_and_is_named_with_chip_system_and_source() {
    let driver = faulty(Fault::Refuse).only(is_attention);
    let (executable, notices) = survive(&driver);
    assert_eq!(notices.len(), 2, "{notices:?}");
    let info = anetrain_ane_sys::Driver::info(&driver);
    for word in
        ["attention_forward", &info.chip_name, &info.os, "InvalidMILProgram", "on the CPU instead"]
    {
        assert!(notices[0].contains(word), "{}", notices[0]);
    }
    let placement = executable.placement();
    let unit = |name| placement.iter().find(|part| part.name == name).unwrap().unit;
    assert_eq!(
        ["attention_forward", "attention_backward", "mlp_forward"].map(unit),
        ["cpu", "cpu", "ane"]
    );
    assert_eq!(driver.injected(), 6, "each of two programs is tried once in each of three forms");
    assert!(run(&driver, &case(), false).1.contains(&"attention_forward.mil".into()));
}

#[test]
fn strict_stops_rather_than_use_the_cpu() {
    let message = stop(&faulty(Fault::Refuse).only(is_attention), true);
    assert!(message.contains("attention_forward") && message.contains("--strict"), "{message}");
}

#[test]
fn a_chip_without_the_less_attested_ops_gets_the_plain_form() {
    let rare = ["abs(", "reduce_max(", "maximum(", "minimum(", "exp(", "real_div("];
    let (_, notices) =
        survive(&faulty(Fault::Refuse).only(move |text| rare.iter().any(|op| text.contains(op))));
    assert!(notices.iter().all(|notice| notice.contains("runs in the plain form")), "{notices:?}");
}

#[test]
fn a_chip_that_takes_one_input_gets_the_packed_form() {
    let (_, notices) = survive(&faulty(Fault::Zeros).only(|text| text.contains("in001")));
    assert!(notices.iter().all(|notice| notice.contains("runs in the packed form")), "{notices:?}");
}

#[test]
fn zeros_and_swapped_ports_are_caught_before_the_first_step() {
    for fault in [Fault::Zeros, Fault::SwapPorts] {
        let (_, notices) = survive(&faulty(fault));
        assert!(
            notices.iter().any(|notice| notice.contains("differs from the CPU")),
            "{notices:?}"
        );
    }
}

#[test]
fn unaligned_sizes_never_reach_the_driver() {
    let case = Case::new("unaligned", Llama { width: 72, hidden: 72, ..Llama::ODD }.program())
        .shaped(1, 50);
    for size in [72, 50] {
        let driver = faulty(Fault::ZerosAtSize(size));
        assert_right_gradients(&*run(&driver, &case, true).0.unwrap(), &case);
        assert_eq!(driver.injected(), 0);
    }
}

#[test]
fn a_failed_call_is_rebuilt_once_and_redone() {
    // The self-check makes the first twelve calls. These fall in both passes and both lanes.
    for call in (13..40).step_by(5) {
        let (_, notices) = survive(&faulty(Fault::FailOnce(call)));
        assert!(matches!(&notices[..], [notice] if notice.contains("rebuilt")), "{notices:?}");
    }
}

#[test]
fn calls_that_keep_failing_stop_the_run() {
    for call in (13..40).step_by(5) {
        let message = stop(&faulty(Fault::FailFrom(call)), false);
        assert!(message.contains("again when rebuilt"), "{message}");
    }
}

#[test]
fn a_crashing_compiler_is_left_alone() {
    let driver = faulty(Fault::CompilerCrash);
    survive(&driver);
    assert_eq!(driver.injected(), 2);
}

#[test]
fn a_null_surface_or_a_missing_class_stops_with_its_cause() {
    for surface in [1, 40, 200] {
        let message = stop(&faulty(Fault::NullSurfaceFrom(surface)), false);
        assert!(message.contains("no surface") && message.contains("--device cpu"), "{message}");
    }
    let message = stop(&faulty(Fault::MissingClass), false);
    assert!(message.contains("class"), "{message}");
}

#[test]
fn a_program_that_is_right_on_probes_but_wrong_on_the_first_batch_moves_to_the_cpu() {
    // Each fault spares the calls of the probes: one for each program that it applies to.
    let is_mlp = |text: &str| text.contains("[1, 160, 1, 64]");
    let simulator = Simulator::new(Chip::M2);
    let driver = Faulty::new(Arc::new(simulator.clone()), Fault::HalvesFrom(4)).only(is_mlp);
    let (mut executable, notices) = survive(&driver);
    assert_eq!((notices.len(), simulator.counters().purges), (3, 3), "{notices:?}");
    assert!(notices[0].contains("first batch, program mlp_forward differs from the CPU by 50%"));
    assert!(executable.take_checked_error().is_some_and(|error| error > 0.0 && error < 0.01));
    let on_engine = executable.placement().into_iter().filter(|part| part.unit == "ane");
    assert!(on_engine.map(|part| part.name).all(|name| !name.starts_with("mlp")));

    let mut resumed = run(&faulty(Fault::FailOnce(0)), &case(), false).0.unwrap();
    resumed.restore_state(&executable.save_state()).unwrap();
    assert_eq!(resumed.placement(), executable.placement());
    let message = stop(&faulty(Fault::HalvesFrom(4)).only(is_mlp), true);
    assert!(message.contains("first batch") && message.contains("--strict"), "{message}");
}

#[test]
fn a_wrong_program_is_purged_from_the_systems_cache() {
    let simulator = Simulator::new(Chip::M2);
    survive(&Faulty::new(Arc::new(simulator.clone()), Fault::Zeros).only(is_attention));
    assert!(simulator.counters().purges >= 6);
}

#[test]
fn a_stalled_engine_is_never_tried_again() {
    // In the probes, and then in both passes and both lanes.
    for call in (3..48).step_by(4) {
        let driver = faulty(Fault::StallFrom(call));
        assert!(matches!(run(&driver, &case(), false).0, Err(Error::Stalled(_))), "call {call}");
        assert!(driver.injected() <= 2, "each lane may have a call under way");
    }
}
