//! `anetrain bench peak`, `dispatch`, `sram` and `int8`: MIL programs on a driver.

use std::sync::Arc;

use anetrain::{DeviceKind, DeviceOptions};
use anetrain_ane_sys::{Driver, ErrorKind};
use anetrain_mil_eval::HostDriver;
use anetrain_probes::bench::{Case, Failure as Miss, Suite, Timing};
use serde::Serialize;

use crate::cli::options::open_device;
use crate::cli::{Common, Failure, Outcome, output};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// auto, ane, cpu, sim, or sim:m1 to sim:m6. Only the Neural Engine gets the full sizes
    /// [default: auto]
    #[arg(long, value_name = "D")]
    device: Option<DeviceKind>,
}

#[derive(Serialize)]
pub struct Report {
    bench: String,
    device: String,
    chip: Option<String>,
    os: Option<String>,
    /// Whether the times are the simulator's.
    simulated: bool,
    note: Option<&'static str>,
    /// Whether something ran, and all that ran gave the right output.
    passed: bool,
    results: Vec<Row>,
    /// Whether another request would harm a service that the whole machine shares (R46, R53).
    #[serde(skip)]
    pub must_stop: bool,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    case: Case,
    #[serde(flatten)]
    timing: Option<Timing>,
    /// Whether the output was checked and right.
    checked: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

const SIMULATED: &str = "These times are the simulator's, at small sizes, and not the hardware's.";
const ON_THE_CPU: &str =
    "These times are the CPU's, running the Neural Engine's programs at small sizes.";

pub fn run(suite: Suite, args: Args, common: &Common) -> Outcome {
    let kind = match args.device.unwrap_or_default() {
        DeviceKind::AUTO => open_device(DeviceKind::AUTO, &DeviceOptions::default())?.kind(),
        kind => kind,
    };
    let driver: Arc<dyn Driver> = match kind {
        DeviceKind::CPU => Arc::new(HostDriver::new()),
        _ => anetrain::diagnostics::driver(kind)?,
    };
    let report = measure(suite, &*driver, kind, !common.json);
    if common.json {
        output::json(&report);
    } else if let (Suite::Int8, [Row { timing: Some(fp16), .. }, Row { timing: Some(w8a8), .. }]) =
        (suite, &report.results[..])
    {
        let ratio = fp16.ms / w8a8.ms;
        output::line(format_args!("W8A8 runs at {ratio:.2} times the speed of fp16."));
    }
    let message = "the device did not give the right output; run `anetrain doctor` to learn why";
    if report.passed { Ok(()) } else { Err(Failure::new(message)) }
}

/// Times each program of `suite` on the driver of the device `kind`. A table is printed as it
/// goes, if asked for.
pub fn measure(suite: Suite, driver: &dyn Driver, kind: DeviceKind, prints_table: bool) -> Report {
    let (info, real) = (driver.info(), kind == DeviceKind::ANE);
    let simulated = !real && kind != DeviceKind::CPU;
    let mut report = Report {
        bench: format!("{suite:?}").to_lowercase(),
        device: kind.to_string(),
        chip: real.then_some(info.chip_name),
        os: real.then_some(info.os),
        simulated,
        note: (!real).then_some(if simulated { SIMULATED } else { ON_THE_CPU }),
        passed: false,
        results: Vec::new(),
        must_stop: false,
    };
    if prints_table {
        print_heading(&report);
    }
    let mut wrong = false;
    for case in suite.cases(real) {
        let result = case.measure(driver);
        wrong |= matches!(result, Err(Miss::Wrong(_)));
        report.must_stop = matches!(&result, Err(Miss::Driver(it)) if matches!(it.kind, ErrorKind::CompilerCrashed | ErrorKind::Stalled));
        let error = result.as_ref().err().map(ToString::to_string);
        let row = Row { case, checked: result.is_ok(), timing: result.ok(), error };
        if prints_table {
            print_row(&row);
        }
        report.results.push(row);
        if report.must_stop || output::is_closed() {
            break;
        }
    }
    report.passed = !wrong && report.results.iter().any(|row| row.checked);
    report
}

fn print_heading(report: &Report) {
    let machine = report.chip.as_ref().zip(report.os.as_ref());
    let machine = machine.map(|(chip, os)| format!(": {chip}, {os}")).unwrap_or_default();
    output::line(format_args!("bench {} on {}{machine}", report.bench, report.device));
    report.note.into_iter().for_each(output::line);
    output::line(format_args!(
        "\n{:<25} {:>8} {:>6} {:>5} {:>9} {:>9} {:>9} {:>8}  power",
        "program", "channels", "tokens", "depth", "ms a call", "best ms", "GFLOPS", "error"
    ));
}

fn print_row(Row { case, timing, error, .. }: &Row) {
    let Case { name, channels, tokens, depth, .. } = case;
    let result = match timing {
        Some(Timing { ms, best_ms, gflops, relative_error, power, .. }) => {
            let power = anetrain_views::power(*power);
            format!("{ms:>9.3} {best_ms:>9.3} {gflops:>9.1} {relative_error:>8.1e}  {power}")
        }
        None => error.clone().unwrap_or_default(),
    };
    output::line(format_args!("{name:<25} {channels:>8} {tokens:>6} {depth:>5} {result}"));
}
