//! `anetrain plan`.

use std::path::{Path, PathBuf};

use anetrain::events::Placement;
use anetrain::{Device, DeviceKind, Estimate, Model, Plan};
use anetrain_events::size;
use serde_json::{Map, Value, json};

use super::options::{ModelArgs, TrainingArgs};
use super::{Common, Failure, Outcome, output};

/// Show a run's programs, where they run, their memory and their estimated time. It compiles and runs nothing
#[derive(Debug, clap::Args)]
#[command(after_help = "With no Neural Engine, `auto` and `ane` plan for an M4.\n\nExample:\n  \
                        anetrain plan --model stories110m --batch 8 --seq 256 --emit mil")]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The run's data, which decides the default --seq and --batch
    #[arg(long, value_name = "P")]
    data: Option<PathBuf>,
    /// Write each program's MIL into this folder
    #[arg(long, value_name = "DIR")]
    emit: Option<PathBuf>,
    /// With --emit, also write what each stage of the lowering gives
    #[arg(long, requires = "emit")]
    stages: bool,
    /// Taken so that `plan` can stand in for `train` on any command line
    #[arg(long, hide = true)]
    out: Option<PathBuf>,
    #[command(flatten)]
    training: TrainingArgs,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    let options = args.training.options(common.seed);
    let data = args.data.as_deref().filter(|_| options.seq.is_none() || options.batch.is_none());
    let mut load = common.load_options(args.model.tokenizer);
    load.skip_weights = true;
    load.skip_tokenizer = data.is_none() && load.tokenizer.is_none();
    let model = Model::load_with(&args.model.model, &load)?;
    let (mut kind, device_options) = args.training.device(None);
    if matches!(kind, DeviceKind::AUTO | DeviceKind::ANE) && kind.chip().is_none() {
        output::notice("There is no Neural Engine here, so this is the plan for an M4's.");
        kind = DeviceKind::SIM;
    }
    let device = Device::with_options(kind, &device_options)?;
    let plan = model.plan(&device, data, &options)?;
    if let Some(folder) = &args.emit {
        emit(&plan, args.stages, folder)?;
    }
    plan.warning.iter().for_each(output::warn);
    let device = device.kind().to_string();
    common.show(&as_json(&plan, &device), || print(&plan, &device));
    Ok(())
}

fn emit(plan: &Plan, stages: bool, folder: &Path) -> Outcome {
    if plan.sources.is_empty() {
        let message = "this device has no MIL to emit; use --device ane or --device sim";
        return Err(Failure::new(message));
    }
    let write = || {
        std::fs::create_dir_all(folder)?;
        let mut files = plan.sources.iter().chain(plan.stages.iter().filter(|_| stages));
        files.try_for_each(|(name, text)| std::fs::write(folder.join(name), text))
    };
    let folder = folder.display();
    write().map_err(|cause| {
        Failure::new(format!("cannot write into {folder}: {cause}; give --emit another folder"))
    })?;
    output::note(format_args!("Wrote {} programs to {folder}.", plan.sources.len()));
    Ok(())
}

/// The programs, calls and share of the arithmetic on the Neural Engine.
fn on_ane(plan: &Plan) -> (usize, usize, f64) {
    let parts = || plan.placement.iter().filter(|part| part.unit == "ane");
    let flops = parts().map(|part| u128::from(part.flops)).sum::<u128>() as f64;
    (parts().count(), parts().map(|part| part.calls).sum(), flops / total_flops(plan))
}

fn total_memory(plan: &Plan) -> u64 {
    plan.memory.iter().map(|(_, bytes)| bytes).sum()
}

fn total_flops(plan: &Plan) -> f64 {
    plan.placement.iter().map(|part| part.flops as f64).sum::<f64>().max(1.0)
}

fn as_json(plan: &Plan, device: &str) -> Value {
    let (programs, calls, share) = on_ane(plan);
    let memory: Map<_, _> =
        plan.memory.iter().map(|&(purpose, bytes)| (purpose.into(), bytes.into())).collect();
    json!({
        "programs": programs,
        "calls_per_micro_batch": calls,
        "ane_flop_share": share,
        "host_activation_bytes": plan.host_activation_bytes,
        "memory_bytes": total_memory(plan),
        "device": device,
        "batch": plan.batch,
        "seq": plan.seq,
        "placement": plan.placement,
        "memory": memory,
        "estimated_ms": plan.estimate.as_ref().map(|estimate| estimate.engine_ms),
        "estimate": plan.estimate.as_ref().map(estimate_as_json),
    })
}

fn estimate_as_json(estimate: &Estimate) -> Value {
    fn object(rows: &[(impl AsRef<str>, f64)]) -> Map<String, Value> {
        rows.iter().map(|(name, ms)| (name.as_ref().into(), (*ms).into())).collect()
    }
    json!({
        "chip": "m4",
        "ms_by_program": object(&estimate.ms_by_program),
        "ms_by_kind": object(&estimate.ms_by_kind),
        "host_ms_by_pass": object(&estimate.host_ms_by_pass),
        "step_ms": estimate.step_ms,
    })
}

/// `width` is that of the column of names.
fn print_estimate(estimate: &Estimate, tokens: usize, width: usize) {
    fn table(title: &str, rows: &[(impl AsRef<str>, f64)], total: f64, width: usize) {
        output::line(format_args!("\n{title:width$}  estimated ms   share"));
        for (name, ms) in rows.iter().filter(|(_, ms)| *ms > 0.0) {
            let (name, share) = (name.as_ref(), 100.0 * ms / total);
            output::line(format_args!("{name:width$}  {ms:12.1}  {share:5.1}%"));
        }
    }
    let Estimate { engine_ms, step_ms, .. } = *estimate;
    output::line("\nThe times below are a cost model's estimate for an M4. None was measured.");
    table("program", &estimate.ms_by_program, engine_ms, width);
    table("kind of op", &estimate.ms_by_kind, engine_ms, width);
    table("host's pass", &estimate.host_ms_by_pass, step_ms, width);
    let rate = |ms: f64| tokens as f64 / ms * 1e3;
    output::line(format_args!(
        "\nEstimated: {engine_ms:.1} ms on the engine, or {:.0} tokens/s.\n\
         With the host's work that does not overlap, a step takes {step_ms:.1} ms, or {:.0} tokens/s.",
        rate(engine_ms),
        rate(step_ms)
    ));
}

fn print(plan: &Plan, device: &str) {
    let Plan { batch, seq, .. } = plan;
    output::line(format_args!("A micro-batch of {batch} × {seq} tokens on {device}\n"));
    let names = plan.placement.iter().map(|part| part.name.len());
    let width =
        names.chain(plan.memory.iter().map(|(name, _)| name.len())).max().unwrap_or(0).max(6);
    output::line(format_args!("{:width$}  unit  calls     GFLOP   share", "part"));
    for Placement { name, unit, calls, flops, .. } in &plan.placement {
        let (giga, share) = (*flops as f64 / 1e9, *flops as f64 / total_flops(plan) * 100.0);
        output::line(format_args!("{name:width$}  {unit:4}  {calls:5}  {giga:8.2}  {share:5.1}%"));
    }
    if let (programs @ 1.., calls, share) = on_ane(plan) {
        output::line(format_args!(
            "\nOn the Neural Engine: {programs} programs, {calls} calls, {:.1}% of the FLOPs.\n\
             Activations that the host copies between them: {} bytes.",
            (share * 1000.0).floor() / 10.0,
            plan.host_activation_bytes
        ));
    }
    output::line("\nmemory");
    for (purpose, bytes) in plan.memory.iter().chain([&("total", total_memory(plan))]) {
        output::line(format_args!("{purpose:width$}  {:>10}", size(*bytes)));
    }
    plan.estimate.iter().for_each(|estimate| print_estimate(estimate, batch * seq, width));
}
