//! `anetrain doctor`.

mod privacy;
mod report;
mod table;

use std::path::{Path, PathBuf};

use anetrain::diagnostics::{inner_device, over_driver, with_cost_model};
use anetrain::{Device, DeviceKind, DeviceOptions};
use anetrain_ane_sys::{Driver, apple};
use anetrain_probes::bench::Suite;
use anetrain_probes::training::Specimen;
use anetrain_probes::{Finding, Verdict};

use self::report::{Attempt, Engine, Gradients, Machine, Report, Speed};
use super::bench::engine;
use super::{Common, Failure, Outcome, output};

/// Test this machine, and print a report to paste into a bug report
///
/// It runs a probe for each hardware rule, marks where the Neural Engine differs from the
/// simulator, checks a small model's gradients, and times a few steps beside their estimate. The report holds no name,
/// path or serial number.
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  anetrain doctor --out report.json\n  anetrain doctor --device sim:m1 --json"
)]
pub struct Args {
    /// auto, ane, cpu, gpu, sim, or sim:m1 to sim:m6 [default: auto, the Neural Engine if there
    /// is one and else the CPU]
    #[arg(long, value_name = "D")]
    device: Option<DeviceKind>,
    /// Also run the benchmarks of the engine, and write the whole report to this JSON file
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

/// The tolerances of the conformance suite.
const FP16_TOLERANCE: f64 = 0.03;
const F32_TOLERANCE: f64 = 1e-4;

pub fn run(args: Args, common: &Common) -> Outcome {
    // The cache could hide a compiler that no longer works.
    let options = apple::Options { recompile: true, ..Default::default() };
    let real = options.open();
    if let Some(path) = &args.out {
        check_writable(path)?;
    }
    let kind = match args.device.unwrap_or_default() {
        DeviceKind::AUTO if real.is_ok() => DeviceKind::ANE,
        DeviceKind::AUTO => DeviceKind::CPU,
        kind => kind,
    };
    if let (DeviceKind::ANE, Ok(driver)) = (kind, &real) {
        driver
            .claim()
            .map_err(|holder| Failure::new(format!("{holder}; wait for it or stop it")))?;
    }
    // A fallback would pass the checks, and time the CPU under the engine's name.
    let strict = DeviceOptions { strict: true, ..Default::default() };
    let driver = match kind {
        DeviceKind::ANE => real.clone().ok(),
        DeviceKind::CPU | DeviceKind::GPU => None,
        _ => Some(anetrain::diagnostics::driver(kind)?),
    };
    // With one driver for all, nothing more is asked of an engine that has stalled (R53).
    let device = match &driver {
        Some(driver) => over_driver(driver.clone(), kind, &strict),
        None => Device::with_options(kind, &strict)?,
    };
    let cpu = Device::new(DeviceKind::CPU)?;

    output::note("Checking gradients...");
    let gradients = check_gradients(&device, &cpu, driver.is_some());
    // The time of wrong numbers means nothing, and larger programs would only fail too (R46).
    let cost_model = driver.as_deref().filter(|_| gradients.passed()).map(|driver| {
        output::note("Measuring the cost model's constants...");
        Attempt::from(anetrain_probes::measure_cost_model(driver))
    });
    let calibrated = match (&driver, &cost_model) {
        (Some(driver), Some(Attempt::Done(model))) => {
            Some(over_driver(driver.clone(), kind, &with_cost_model(*model)))
        }
        _ => None,
    };
    let speed = gradients.passed().then(|| {
        output::note("Timing a few steps...");
        time_steps(&device, &cpu, calibrated.as_ref()).into()
    });
    let probes: Vec<Finding> = driver.as_deref().map_or_else(Vec::new, |driver| {
        output::note("Running the probes...");
        anetrain_probes::examine(driver).collect()
    });
    // A probe that failed may have crashed the compiler, which is then left alone (R46).
    let has_failed = |finding: &Finding| finding.device.verdict == Verdict::Failed;
    let is_measured = args.out.is_some() && gradients.passed() && !probes.iter().any(has_failed);
    let benchmarks = driver.filter(|_| is_measured).map(|driver| run_benchmarks(&*driver, kind));

    let report = Report {
        anetrain: env!("CARGO_PKG_VERSION"),
        passed: gradients.passed()
            && !matches!(speed, Some(Attempt::Failed { .. }))
            && !probes.iter().any(Finding::is_problem),
        device: kind.to_string(),
        simulated: device.is_simulated(),
        machine: Machine::this_one(),
        neural_engine: Engine::new(&real, options.survey().ok()),
        differences: probes.iter().filter(|finding| finding.differs).count(),
        probes,
        gradients,
        cost_model,
        speed,
        benchmarks,
    };
    let (home, mut json) = (std::env::home_dir(), serde_json::to_value(&report)?);
    privacy::hide_paths(&mut json, home.as_deref());
    let text = privacy::without_paths(&table::render(&report), home.as_deref());
    common.show(&json, || output::line(text));
    if let Some(path) = &args.out {
        let text = serde_json::to_string_pretty(&json)? + "\n";
        anetrain_disk::replace_file(path, |file| file.put(text.as_bytes()))?;
        output::note(format_args!("Wrote {}, which you can attach to an issue.", path.display()));
    }
    if report.passed { Ok(()) } else { Err(Failure::Reported) }
}

/// Fails before the tests have taken their minutes, and rather than replace another kind of file.
fn check_writable(path: &Path) -> Outcome {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let problem = if folder.is_some_and(|folder| !folder.is_dir()) {
        "is in a folder that does not exist"
    } else if path.metadata().is_ok_and(|it| !it.is_file() || it.len() > 0) && !is_a_report(path) {
        "exists, and is not an earlier report"
    } else {
        return Ok(());
    };
    Err(Failure::new(format!("{} {problem}; give another --out", path.display())))
}

fn is_a_report(path: &Path) -> bool {
    let json = anetrain_disk::read_json::<serde_json::Value>(path);
    json.is_ok_and(|json| json["anetrain"].is_string() && json["probes"].is_array())
}

fn run_benchmarks(driver: &dyn Driver, kind: DeviceKind) -> Vec<engine::Report> {
    output::note("Running the benchmarks...");
    let mut reports: Vec<engine::Report> = Vec::new();
    for suite in [Suite::Dispatch, Suite::Peak, Suite::Sram, Suite::Int8] {
        if reports.iter().all(|report| !report.must_stop) {
            reports.push(engine::measure(suite, driver, kind, false));
        }
    }
    reports
}

/// The CPU answers to the f64 interpreter, and every other device to the CPU.
fn check_gradients(device: &Device, cpu: &Device, in_fp16: bool) -> Gradients {
    let (against, reference): (_, &dyn anetrain_ir::Device) = match device.kind() {
        DeviceKind::CPU => ("the f64 interpreter", &anetrain_ir::Reference),
        _ => ("cpu", inner_device(cpu)),
    };
    let tolerance = if in_fp16 { FP16_TOLERANCE } else { F32_TOLERANCE };
    // Two rows of an unaligned length, so that batching and padding are tested too.
    let check = Specimen::new("tiny", 2, 24)
        .and_then(|specimen| specimen.check_gradients(inner_device(device), reference, tolerance));
    Gradients { against, result: check.into() }
}

/// `calibrated` is `device` with the constants that were measured on it.
fn time_steps(
    device: &Device,
    cpu: &Device,
    calibrated: Option<&Device>,
) -> anetrain_ir::Result<Speed> {
    // Small models flatter the CPU, as each call of the Neural Engine has a fixed cost.
    let (model, batch, seq) = match device.kind() {
        DeviceKind::ANE => ("stories42m", 4, 256),
        DeviceKind::CPU => ("stories15m", 1, 256),
        _ => ("tiny", 2, 64),
    };
    let specimen = Specimen::new(model, batch, seq)?;
    let time = |device| specimen.time_steps(inner_device(device));
    let cpu_ms = time(cpu)?;
    let device_ms = if device.kind() == DeviceKind::CPU { None } else { Some(time(device)?) };
    let faster = device_ms
        .filter(|_| !device.is_simulated())
        .map(|ms| if ms < cpu_ms { device.kind() } else { DeviceKind::CPU }.to_string());
    let estimate = |device: Option<&Device>| {
        device.map_or(Ok(None), |device| specimen.estimate_step(inner_device(device)))
    };
    let (estimated_ms, estimated_m4_ms) = (estimate(calibrated)?, estimate(Some(device))?);
    Ok(Speed { model, batch, seq, cpu_ms, device_ms, estimated_ms, estimated_m4_ms, faster })
}
