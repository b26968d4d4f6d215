//! `anetrain bench train`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anetrain::diagnostics::{Bench, driver};
use anetrain::events::{Power, Step};
use anetrain::{Device, DeviceKind};
use anetrain_kernels::peak::measure_flops;
use anetrain_power::Meter;
use serde::Serialize;

use super::{SIMULATED, load_model, median};
use crate::cli::options::{MODEL_HELP, TrainingArgs, open_device, positive};
use crate::cli::{Common, Outcome, output};

const DEFAULT_STEPS: u64 = 5;

/// Time whole training steps on random tokens: forward, backward, clipping and optimizer
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  anetrain bench train --model stories110m --batch 1 --seq 256

  # One layer at dim 768 and sequence 512, with a classifier too small to count
  anetrain bench train --model stories110m --layers 1 --vocab 32 --batch 1 --seq 512")]
pub struct Args {
    #[arg(long, value_name = "M", help = MODEL_HELP)]
    model: PathBuf,
    /// Steps to take before the timed ones
    #[arg(long, value_name = "N", default_value_t = 1)]
    warmup_steps: usize,
    /// Time the model's shape with this many layers, and random weights
    #[arg(long, value_name = "N", value_parser = positive)]
    layers: Option<usize>,
    /// Time the model's shape with this vocabulary, and random weights
    #[arg(long, value_name = "N", value_parser = positive)]
    vocab: Option<usize>,
    /// Taken so that `bench train` can stand in for `train` on any command line
    #[arg(long, hide = true, aliases = ["data", "out"])]
    tokenizer: Vec<PathBuf>,
    #[command(flatten)]
    training: TrainingArgs,
}

/// The result, as `--json` prints it.
#[derive(Debug, Serialize)]
struct Report {
    /// The median.
    ms_per_step: f64,
    tokens_per_s: f64,
    gflops: f64,
    peak_rss_mib: Option<f64>,
    device: String,
    /// If so, no time here is the hardware's.
    simulated: bool,
    threads: usize,
    batch: usize,
    seq: usize,
    accum: usize,
    step_ms: Vec<f64>,
    /// The median of each phase.
    phase_ms: BTreeMap<String, f64>,
    peak_gflops: Option<f64>,
    share_of_peak: Option<f64>,
    power: Option<Power>,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    let options = args.training.options(common.seed);
    let model = load_model(&args.model, common)?;
    let sizes = [("num_hidden_layers", args.layers), ("vocab_size", args.vocab)];
    let sizes: Vec<_> = sizes.into_iter().filter_map(|(key, size)| Some((key, size?))).collect();
    let (kind, device_options) = args.training.device(None);
    let device = open_device(kind, &device_options)?;
    let (name, simulated) = (device.kind().to_string(), device.is_simulated());
    let mut bench = Bench::new(model, &sizes, &device, &options)?;
    let ((batch, seq), accum) = (bench.session.shape(), options.accum.unwrap_or(1));
    (0..args.warmup_steps).try_for_each(|_| bench.step().map(drop))?;
    if let Some(path) = &options.trace {
        bench.trace(path, &device)?;
    }
    let meter = Meter::start(&name);
    let timed = (0..options.steps.unwrap_or(DEFAULT_STEPS)).map(|_| bench.step());
    let steps = timed.collect::<Result<Vec<Step>, _>>();
    bench.session.take_notices().iter().for_each(output::warn);
    let steps = steps?;

    let step_ms: Vec<f64> = steps.iter().map(|step| step.ms).collect();
    let ms_per_step = median(step_ms.iter().copied());
    let tokens_per_s = (batch * seq * accum) as f64 * 1e3 / ms_per_step;
    let gflops = bench.flops() as f64 * accum as f64 / ms_per_step / 1e6;
    let power = meter.mean(tokens_per_s);
    let peak_rss_mib =
        steps[steps.len() - 1].memory_bytes.map(|bytes| bytes as f64 / f64::from(1 << 20));
    drop(bench);
    let peak_gflops = peak_gflops(&device);
    let report = Report {
        ms_per_step,
        tokens_per_s,
        gflops,
        peak_rss_mib,
        device: name,
        simulated,
        threads: rayon::current_num_threads(),
        batch,
        seq,
        accum,
        step_ms,
        phase_ms: median_phases(&steps),
        peak_gflops,
        share_of_peak: peak_gflops.map(|peak| gflops / peak),
        power,
    };
    common.show(&report, || print(&report));
    Ok(())
}

/// The simulator has no peak worth knowing, and nothing measures a GPU's.
fn peak_gflops(device: &Device) -> Option<f64> {
    let measure = || -> Result<Option<f64>, Box<dyn std::error::Error>> {
        Ok(match device.kind() {
            DeviceKind::CPU => Some(measure_flops(rayon::current_num_threads())? / 1e9),
            DeviceKind::ANE => Some(anetrain_probes::peak_gflops(&*driver(DeviceKind::ANE)?)?),
            _ => None,
        })
    };
    let warn = |cause| output::warn(format!("the device's peak could not be measured: {cause}"));
    measure().map_err(warn).unwrap_or_default()
}

fn median_phases(steps: &[Step]) -> BTreeMap<String, f64> {
    let of = |phase: &String| {
        median(steps.iter().map(|step| step.phase_ms.get(phase).copied().unwrap_or(0.0)))
    };
    steps[0].phase_ms.keys().map(|phase| (phase.clone(), of(phase))).collect()
}

fn print(report: &Report) {
    let Report { device, threads, batch, seq, accum, ms_per_step, .. } = report;
    let row = |name: &str, value: String| output::line(format_args!("{name:<22} {value}"));
    output::line(format_args!(
        "{} steps of {accum} × {batch} × {seq} tokens on {device}, with --threads {threads}",
        report.step_ms.len()
    ));
    if report.simulated {
        output::line(SIMULATED);
    }
    row("median step", format!("{ms_per_step:.1} ms"));
    let mut phases: Vec<_> = report.phase_ms.iter().collect();
    phases.sort_by(|a, b| b.1.total_cmp(a.1));
    for (phase, ms) in phases {
        row(&format!("  {phase}"), format!("{ms:.1} ms ({:.0}%)", ms / ms_per_step * 100.0));
    }
    row("tokens/s", format!("{:.0}", report.tokens_per_s));
    let of_peak = report.peak_gflops.map(|peak| {
        format!(", {:.0}% of the measured peak of {peak:.0}", report.gflops / peak * 100.0)
    });
    row("GFLOPS", format!("{:.1}{}", report.gflops, of_peak.unwrap_or_default()));
    let memory = report.peak_rss_mib.map(|mib| format!("{mib:.0} MiB"));
    row("peak memory", memory.unwrap_or("unavailable".into()));
    row("power", anetrain_views::power(report.power));
}
