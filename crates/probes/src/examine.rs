//! Runs every probe on a driver and on the simulator of its chip, and compares the two.

use std::time::Duration;

use anetrain_ane_sim::Simulator;
use anetrain_ane_sys::{Driver, ErrorKind};
use serde::Serialize;

use crate::catalog::{self, Probe};
use crate::trial::{Draft, Outputs, Trial, worst_error};

/// Failed compiles in quick succession can stall the compiler for the whole machine (R46).
const MOST_REFUSALS: usize = 6;
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(2);

/// What became of a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The numbers are those of exact arithmetic, up to rounding.
    Right,
    /// It ran, and gave other numbers with no error.
    Wrong,
    /// It did not compile.
    Refused,
    /// It compiled, and something later failed.
    Failed,
    /// It was not sent to the driver.
    Skipped,
}

/// A probe's result on one driver.
#[derive(Clone, Debug, Serialize)]
pub struct Observation {
    /// The kind of result.
    pub verdict: Verdict,
    /// The first wrong number, the driver's error, or why it was skipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// How far the worst output is from exact arithmetic, if the probe ran and that is finite.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub relative_error: Option<f64>,
    #[serde(skip)]
    outputs: Outputs,
}

/// A probe's results on the device and on the simulator.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// The hardware rule that it bears on, such as `R35`; empty for an op with no rule.
    pub rule: &'static str,
    /// What it tries.
    pub name: &'static str,
    /// Whether our programs need it to be right. The others try what we avoid.
    pub relied_on: bool,
    /// The result on the driver under test.
    pub device: Observation,
    /// The result that the simulator predicts.
    pub simulator: Observation,
    /// Whether the simulator is mistaken about this device.
    pub differs: bool,
}

impl Finding {
    /// Whether something that we rely on was tried and did not work.
    pub fn is_problem(&self) -> bool {
        self.relied_on && !matches!(self.device.verdict, Verdict::Right | Verdict::Skipped)
    }
}

impl Observation {
    fn without_outputs(verdict: Verdict, detail: impl Into<String>) -> Self {
        Self { verdict, detail: Some(detail.into()), relative_error: None, outputs: Vec::new() }
    }

    fn of(trial: &Trial, outputs: Outputs) -> Self {
        let error = trial.error(&outputs);
        let relative_error = error.is_finite().then_some(error);
        if error <= trial.tolerance {
            return Self { verdict: Verdict::Right, detail: None, relative_error, outputs };
        }
        let expected = trial.expected.iter().flat_map(|tensor| &tensor.data);
        let gap =
            |(a, e): &(&f32, &f32)| if a.total_cmp(e).is_eq() { 0.0 } else { (*a - *e).abs() };
        let worst = outputs.iter().flatten().zip(expected).max_by(|a, b| gap(a).total_cmp(&gap(b)));
        let overall = relative_error
            .map(|error| format!("; {:.2}% off in all", 100.0 * error))
            .unwrap_or_default();
        let detail =
            worst.map(|(actual, expected)| format!("gave {actual}, not {expected}{overall}"));
        Self { verdict: Verdict::Wrong, detail, relative_error, outputs }
    }
}

/// A driver, and how much more failure it may be asked to bear.
struct Subject<'a> {
    driver: &'a dyn Driver,
    refusals: usize,
    crashed: bool,
}

impl<'a> Subject<'a> {
    fn new(driver: &'a dyn Driver) -> Self {
        Self { driver, refusals: 0, crashed: false }
    }

    fn observe(&mut self, trial: &Trial) -> Observation {
        let info = self.driver.info();
        if let Some(error) = trial.refusal(info.chip) {
            let reason = format!("this chip is known to refuse it: {}", error.message);
            return Observation::without_outputs(Verdict::Skipped, reason);
        }
        if self.crashed || self.refusals >= MOST_REFUSALS {
            let reason = "more failed compiles could stall the system's compiler";
            return Observation::without_outputs(Verdict::Skipped, reason);
        }
        let error = match (trial.procedure)(self.driver, trial) {
            Ok(outputs) => return Observation::of(trial, outputs),
            Err(error) => error,
        };
        self.crashed = matches!(
            error.kind,
            ErrorKind::CompilerCrashed | ErrorKind::OutOfResources | ErrorKind::Stalled
        );
        if error.kind != ErrorKind::Refused {
            return Observation::without_outputs(Verdict::Failed, error.message);
        }
        self.refusals += 1;
        if !info.simulated {
            std::thread::sleep(PAUSE_AFTER_REFUSAL);
        }
        Observation::without_outputs(Verdict::Refused, error.message)
    }
}

/// Runs the probes one at a time, as the iterator is consumed. What we rely on comes first, so
/// that it is tried before any program that a report says is refused.
pub fn examine(driver: &dyn Driver) -> impl Iterator<Item = Finding> {
    let simulator = Simulator::new(driver.info().chip);
    let mut subject = Subject::new(driver);
    catalog::probes().map(move |(Probe { rule, name, write }, relied_on)| {
        let mut draft = Draft::new();
        write(&mut draft);
        let trial = draft.finish();
        let (device, simulator) =
            (subject.observe(&trial), Subject::new(&simulator).observe(&trial));
        let differs = match (device.verdict, simulator.verdict) {
            (Verdict::Skipped, _) => false,
            (Verdict::Wrong, Verdict::Wrong) => {
                worst_error(&device.outputs, &simulator.outputs) > trial.tolerance
            }
            (device, simulator) => device != simulator,
        };
        Finding { rule, name, relied_on, device, simulator, differs }
    })
}
