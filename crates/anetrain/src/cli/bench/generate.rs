//! `anetrain bench generate`.

use std::path::PathBuf;
use std::time::Duration;

use anetrain::events::Power;
use anetrain::{DeviceKind, GenerateOptions};
use anetrain_kernels::peak::measure_memory_bandwidth;
use serde::Serialize;

use super::{SIMULATED, load_model, median};
use crate::cli::options::{BaseArgs, DeviceArgs, MODEL_HELP, UnusedBatch, positive};
use crate::cli::{Common, Outcome, output};

/// Time prefill and decode on made-up tokens, and compare decode with the memory's bandwidth
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  anetrain bench generate --model smollm2-135m")]
pub struct Args {
    #[arg(long, value_name = "M", help = MODEL_HELP, default_value = "stories110m")]
    model: PathBuf,
    /// The length of the prompt [default: 256, or half of a shorter context]
    #[arg(long, value_name = "N", value_parser = positive, alias = "seq")]
    prompt_tokens: Option<usize>,
    /// Tokens to decode after it [default: 64, or what the context leaves]
    #[arg(long, value_name = "N", value_parser = positive)]
    max_tokens: Option<usize>,
    /// Timed repetitions, after a warm-up
    #[arg(long, value_name = "N", value_parser = positive, default_value_t = 3)]
    repeats: usize,
    /// Read the prompt on this device, such as gpu, and hand its cache to --device
    #[arg(long, value_name = "D")]
    prefill_device: Option<DeviceKind>,
    /// Taken so that `bench generate` can stand in for `generate`; no text is involved
    #[arg(long, hide = true)]
    tokenizer: Option<PathBuf>,
    #[command(flatten)]
    base: BaseArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    _batch: UnusedBatch,
}

/// The result, as `--json` prints it. Times are medians.
#[derive(Debug, Serialize)]
struct Report {
    time_to_first_token_ms: f64,
    prefill_tokens_per_s: f64,
    /// Of decode.
    tokens_per_s: f64,
    /// The weights that decode reads, and what these threads can read at most. Only on the CPU.
    weights_gb_per_s: Option<f64>,
    memory_gb_per_s: Option<f64>,
    share_of_bandwidth: Option<f64>,
    prompt_tokens: usize,
    new_tokens: usize,
    device: String,
    prefill_device: String,
    /// If so, no time here is the hardware's.
    simulated: bool,
    threads: usize,
    power: Option<Power>,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    let model = load_model(&args.model, common)?.with_base_dtype(args.base.base_dtype)?;
    model.notices().iter().for_each(output::notice);
    let device = args.device.open_to_generate(&model)?;
    let other = args.prefill_device.map(|kind| args.device.open_as(kind)).transpose()?;
    let prefill_device = other.as_ref().unwrap_or(&device);
    let generator =
        model.generator(&device, &GenerateOptions::default())?.prefill_on(prefill_device);
    let context = generator.context();
    let prompt_tokens = args.prompt_tokens.unwrap_or((context / 2).clamp(1, 256));
    let new_tokens = args.max_tokens.unwrap_or(context.saturating_sub(prompt_tokens).clamp(1, 64));
    let rates = generator.bench(prompt_tokens, new_tokens, args.repeats)?;
    rates.notices.iter().for_each(output::warn);

    let seconds = |times: &[Duration]| median(times.iter().map(Duration::as_secs_f64));
    let (prefill_s, threads) = (seconds(&rates.prefill), rayon::current_num_threads());
    let tokens_per_s = new_tokens as f64 / seconds(&rates.decode);
    let on_cpu = device.kind() == DeviceKind::CPU;
    let memory = on_cpu.then(|| measure_memory_bandwidth(threads)).transpose()?;
    let weights = rates.bytes_per_token as f64 * tokens_per_s;
    let report = Report {
        time_to_first_token_ms: prefill_s * 1e3,
        prefill_tokens_per_s: prompt_tokens as f64 / prefill_s,
        tokens_per_s,
        weights_gb_per_s: on_cpu.then_some(weights / 1e9),
        memory_gb_per_s: memory.map(|memory| memory / 1e9),
        share_of_bandwidth: memory.map(|memory| weights / memory),
        prompt_tokens,
        new_tokens,
        device: device.kind().to_string(),
        prefill_device: prefill_device.kind().to_string(),
        simulated: device.is_simulated() || prefill_device.is_simulated(),
        threads,
        power: rates.power,
    };
    common.show(&report, || print(&report));
    Ok(())
}

fn print(report: &Report) {
    let Report { device, prefill_device, prompt_tokens, new_tokens, tokens_per_s, .. } = report;
    if report.simulated {
        output::line(SIMULATED);
    }
    output::line(format_args!(
        "prefill  {prompt_tokens} tokens on {prefill_device}: {:.1} tokens/s, {:.1} ms to first token",
        report.prefill_tokens_per_s, report.time_to_first_token_ms
    ));
    output::line(format_args!(
        "decode   {new_tokens} tokens on {device}: {tokens_per_s:.1} tokens/s, {:.2} ms a token",
        1e3 / tokens_per_s
    ));
    if let (Some(weights), Some(memory)) = (report.weights_gb_per_s, report.memory_gb_per_s) {
        output::line(format_args!(
            "memory   decode reads {weights:.1} GB/s of weights, {:.0}% of the {memory:.1} GB/s \
             measured with --threads {}",
            weights / memory * 100.0,
            report.threads
        ));
    }
    output::line(format_args!("power    {}", anetrain_views::power(report.power)));
}
