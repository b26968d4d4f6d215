//! `anetrain doctor`.

mod privacy;
mod report;
mod table;

use anetrain::diagnostics::inner_device;
use anetrain::{Device, DeviceKind, DeviceOptions};
use anetrain_ane_sys::apple;
use anetrain_probes::Finding;
use anetrain_probes::training::Specimen;

use self::report::{Attempt, Engine, Gradients, Machine, Report, Speed};
use super::{Common, Failure, Outcome, output};

/// Test this machine, and print a report to paste into a bug report
///
/// It runs a probe for each hardware rule, marks where the Neural Engine differs from the
/// simulator, checks a small model's gradients, and times a few steps. The report holds no name,
/// path or serial number.
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  anetrain doctor\n  anetrain doctor --device sim:m1 --json")]
pub struct Args {
    /// auto, ane, cpu, gpu, sim, or sim:m1 to sim:m5 [default: auto, the Neural Engine if there
    /// is one and else the CPU]
    #[arg(long, value_name = "D")]
    device: Option<DeviceKind>,
}

/// The tolerances of the conformance suite.
const FP16_TOLERANCE: f64 = 0.03;
const F32_TOLERANCE: f64 = 1e-4;

pub fn run(args: Args, common: &Common) -> Outcome {
    // The cache could hide a compiler that no longer works.
    let options = apple::Options { recompile: true, ..Default::default() };
    let real = options.open();
    let kind = match args.device.unwrap_or_default() {
        DeviceKind::AUTO if real.is_ok() => DeviceKind::ANE,
        DeviceKind::AUTO => DeviceKind::CPU,
        kind => kind,
    };
    // A fallback would pass the checks, and time the CPU under the engine's name.
    let mut strict = DeviceOptions::default();
    strict.strict = true;
    let device = Device::with_options(kind, &strict)?;
    let driver = match kind {
        DeviceKind::ANE => real.clone().ok(),
        DeviceKind::CPU | DeviceKind::GPU => None,
        _ => Some(anetrain::diagnostics::driver(kind)?),
    };
    let cpu = Device::new(DeviceKind::CPU)?;

    output::note("Checking gradients...");
    let gradients = check_gradients(&device, &cpu, driver.is_some());
    // The time of wrong numbers means nothing, and larger programs would only fail too (R46).
    let speed = gradients.passed().then(|| {
        output::note("Timing a few steps...");
        time_steps(&device, &cpu).into()
    });
    let probes: Vec<Finding> = driver.map_or_else(Vec::new, |driver| {
        output::note("Running the probes...");
        anetrain_probes::examine(&*driver).collect()
    });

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
        speed,
    };
    let (home, mut json) = (std::env::home_dir(), serde_json::to_value(&report)?);
    privacy::hide_paths(&mut json, home.as_deref());
    let text = privacy::without_paths(&table::render(&report), home.as_deref());
    common.show(&json, || output::line(text));
    if report.passed { Ok(()) } else { Err(Failure::Reported) }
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

fn time_steps(device: &Device, cpu: &Device) -> anetrain_ir::Result<Speed> {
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
    Ok(Speed { model, batch, seq, cpu_ms, device_ms, faster })
}
