//! The probes and benchmarks on sound drivers, and on drivers with faults.

use std::sync::Arc;

use anetrain_ane_sim::{Fault, Faulty, Simulator};
use anetrain_ane_sys::{Chip, CompiledProgram, Driver, DriverError, DriverInfo, Surface};
use anetrain_cpu::Cpu;
use anetrain_ir::Reference;
use anetrain_mil_eval::HostDriver;
use anetrain_probes::bench::{Failure, Suite};
use anetrain_probes::training::Specimen;
use anetrain_probes::{Finding, Verdict, examine, measure_cost_model, peak_gflops};

const SUITES: [Suite; 4] = [Suite::Peak, Suite::Dispatch, Suite::Sram, Suite::Int8];

fn faulty(fault: Fault) -> Faulty {
    Faulty::new(Arc::new(Simulator::new(Chip::M4)), fault)
}

fn those(findings: &[Finding], picks: impl Fn(&Finding) -> bool) -> Vec<String> {
    let name = |it: &Finding| format!("{} {}: {:?}", it.rule, it.name, it.device.detail);
    findings.iter().filter(|it| picks(it)).map(name).collect()
}

fn rules(findings: &[Finding], picks: impl Fn(&Finding) -> bool) -> Vec<&str> {
    let mut rules: Vec<_> = findings.iter().filter(|it| picks(it)).map(|it| it.rule).collect();
    rules.dedup();
    rules
}

#[test]
fn every_probe_is_right_in_exact_arithmetic() {
    let findings: Vec<_> = examine(&HostDriver::new()).collect();
    // This one needs an overflow, and fp32 has none there.
    let wrong = those(&findings, |it| it.device.verdict != Verdict::Right && it.rule != "R39");
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn each_simulated_chip_gives_what_we_rely_on_and_shows_its_own_traps() {
    for (chip, traps) in [
        (Chip::M1, &["R35", "R36", "R52", "R37", "R39", "R40", "R19"][..]),
        (Chip::M2, &["R35", "R52", "R37", "R38", "R40", "R19"]),
        (Chip::M4, &["R35", "R52", "R38", "R40", "R19"]),
    ] {
        let findings: Vec<_> = examine(&Simulator::new(chip)).collect();
        let bad = those(&findings, |it| {
            it.differs || it.relied_on && it.device.verdict != Verdict::Right
        });
        assert!(bad.is_empty(), "{chip}: {bad:#?}");
        assert_eq!(rules(&findings, |it| it.device.verdict == Verdict::Wrong), traps, "{chip}");
    }
}

/// An M1 that says that it is an M4.
struct Impostor(Simulator);

impl Driver for Impostor {
    fn info(&self) -> DriverInfo {
        DriverInfo { chip: Chip::M4, ..self.0.info() }
    }

    fn load(
        &self,
        text: &str,
        blob: Option<&[u8]>,
    ) -> Result<Box<dyn CompiledProgram>, DriverError> {
        self.0.load(text, blob)
    }

    fn surface(&self, bytes: usize) -> Result<Arc<dyn Surface>, DriverError> {
        self.0.surface(bytes)
    }
}

#[test]
fn hardware_that_is_not_as_the_simulator_says_is_marked_rule_by_rule() {
    let findings: Vec<_> = examine(&Impostor(Simulator::new(Chip::M1))).collect();
    assert_eq!(rules(&findings, |it| it.differs), ["R36", "R37", "R38", "R39", "R11"]);
    assert!(!findings.iter().any(Finding::is_problem));
}

#[test]
fn no_probe_passes_on_a_driver_that_returns_zeros() {
    let findings: Vec<_> = examine(&faulty(Fault::Zeros)).collect();
    let passed = those(&findings, |it| it.device.verdict == Verdict::Right);
    assert!(passed.is_empty(), "{passed:#?}");
}

#[test]
fn swapped_ports_fail_the_probe_of_port_order() {
    let driver = faulty(Fault::SwapPorts);
    assert!(examine(&driver).find(|it| it.rule == "R5").unwrap().is_problem());
}

#[test]
fn compiling_stops_after_six_refusals_or_one_crash() {
    for (fault, compiles) in [(Fault::Refuse, 6), (Fault::CompilerCrash, 1)] {
        let driver = faulty(fault);
        let findings: Vec<_> = examine(&driver).take(12).collect();
        assert_eq!(driver.injected(), compiles);
        assert!(findings[..compiles].iter().all(|it| it.is_problem() && it.differs));
        assert!(findings[compiles..].iter().all(|it| it.device.verdict == Verdict::Skipped));
    }
}

#[test]
fn every_benchmark_gives_the_right_output_on_the_oldest_and_the_newest_chip() {
    for simulator in [Chip::M1, Chip::NEWEST].map(Simulator::new) {
        for case in SUITES.into_iter().flat_map(|suite| suite.cases(false)) {
            let timing = case.measure(&simulator).unwrap_or_else(|e| panic!("{}: {e}", case.name));
            assert!(timing.relative_error > 0.0, "{} was not rounded", case.name);
        }
    }
}

#[test]
fn a_wrong_output_gets_no_time() {
    for case in SUITES.into_iter().flat_map(|suite| suite.cases(false)) {
        assert!(matches!(case.measure(&faulty(Fault::Zeros)), Err(Failure::Wrong(_))));
    }
    let run_time_weights = &Suite::Peak.cases(false)[2];
    assert!(matches!(run_time_weights.measure(&faulty(Fault::SwapPorts)), Err(Failure::Wrong(_))));
    assert!(matches!(
        run_time_weights.measure(&faulty(Fault::FailOnce(3))),
        Err(Failure::Driver(_))
    ));
    assert!(peak_gflops(&faulty(Fault::Zeros)).is_err());
}

#[test]
fn the_cost_model_is_measured_on_the_oldest_and_the_newest_chip() {
    for simulator in [Chip::M1, Chip::NEWEST].map(Simulator::new) {
        measure_cost_model(&simulator).unwrap();
    }
}

#[test]
fn an_output_that_is_or_becomes_wrong_gives_no_cost_model() {
    for fault in [Fault::Zeros, Fault::HalvesFrom(2)] {
        assert!(matches!(measure_cost_model(&faulty(fault)), Err(Failure::Wrong(_))), "{fault:?}");
    }
}

#[test]
fn the_gradient_check_passes_within_its_tolerance_and_names_the_worst_past_it() {
    let specimen = Specimen::new("tiny", 1, 3).unwrap();
    let check = |tolerance| specimen.check_gradients(&Cpu::new(1), &Reference, tolerance).unwrap();
    assert!(check(1e-4).passed);
    let strict = check(1e-9);
    assert!(!strict.passed && strict.worst.starts_with("model."), "{strict:?}");
}
