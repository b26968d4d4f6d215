//! `anetrain plan`.

use std::path::{Path, PathBuf};

use anetrain::{Device, DeviceKind, TrainOptions, internal};
use anetrain_events::size;
use anetrain_ir::{Placement, Plan};
use anetrain_train::{Prepared, Settings, memory};
use serde_json::{Map, Value, json};

use super::options::ModelArgs;
use super::training_options::TrainingArgs;
use super::{Common, Failure, Outcome, output};

/// Show a run's programs, where they run and the memory they need. It compiles and runs nothing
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
    /// Taken so that `plan` can stand in for `train` on any command line
    #[arg(long, hide = true)]
    out: Option<PathBuf>,
    #[command(flatten)]
    training: TrainingArgs,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    let options = args.training.options(common);
    let (model, settings) = settings(&args, &options)?;
    let device = device(&args.training)?;
    let device = internal::device(&device);
    let plan = device.plan(&settings.trainee(&model)?.program()?, &settings.workload())?;
    if let Some(folder) = &args.emit {
        emit(&plan, folder)?;
    }
    let limit = options.memory_limit.unwrap_or_else(memory::available);
    if let Err(advice) = memory::check_training(device, &model, &settings, 1, limit) {
        output::warn(advice);
    }
    if common.json {
        output::json(&as_json(&plan, &device.name(), &settings));
    } else {
        print(&plan, &device.name(), &settings);
    }
    Ok(())
}

fn settings(args: &Args, options: &TrainOptions) -> Outcome<(anetrain_formats::Model, Settings)> {
    let mut subject = internal::open(&args.model.model, 0, false)?;
    let data = args.data.as_deref().filter(|_| options.seq.is_none() || options.batch.is_none());
    if data.is_some() || args.model.tokenizer.is_some() {
        subject = internal::with_tokenizer(subject, args.model.tokenizer.as_deref())?;
    }
    let Some(data) = data else {
        let settings = Settings::new(options, &subject.model, None, 1)?;
        return Ok((subject.model, settings));
    };
    let Prepared { subject, settings, .. } = Prepared::new(&subject, data, options, 1)?;
    Ok((subject.model, settings))
}

fn device(training: &TrainingArgs) -> Outcome<Device> {
    let (mut kind, options) = (training.device.kind(), training.device_options());
    if matches!(kind, DeviceKind::AUTO | DeviceKind::ANE) && internal::driver(kind).is_err() {
        output::notice("There is no Neural Engine here, so this is the plan for an M4's.");
        kind = DeviceKind::SIM;
    }
    Ok(Device::with_options(kind, &options)?)
}

fn emit(plan: &Plan, folder: &Path) -> Outcome {
    if plan.sources.is_empty() {
        return Err(Failure::new(
            "this device has no MIL to emit; use --device ane or --device sim",
        ));
    }
    let write = || {
        std::fs::create_dir_all(folder)?;
        plan.sources.iter().try_for_each(|(name, text)| std::fs::write(folder.join(name), text))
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

fn total_flops(plan: &Plan) -> f64 {
    plan.placement.iter().map(|part| part.flops as f64).sum::<f64>().max(1.0)
}

fn as_json(plan: &Plan, device: &str, settings: &Settings) -> Value {
    let (programs, calls, share) = on_ane(plan);
    let part = |part: &Placement| {
        let Placement { name, unit, calls, flops } = part;
        json!({ "name": name, "unit": unit, "calls": calls, "flops": flops })
    };
    let memory: Map<_, _> =
        plan.memory.iter().map(|&(purpose, bytes)| (purpose.into(), bytes.into())).collect();
    json!({
        "programs": programs,
        "calls_per_micro_batch": calls,
        "ane_flop_share": share,
        "host_activation_bytes": plan.host_activation_bytes,
        "memory_bytes": plan.memory_bytes(),
        "device": device,
        "batch": settings.batch,
        "seq": settings.seq,
        "placement": plan.placement.iter().map(part).collect::<Vec<_>>(),
        "memory": memory,
    })
}

fn print(plan: &Plan, device: &str, settings: &Settings) {
    let Settings { batch, seq, .. } = settings;
    output::line(format_args!("A micro-batch of {batch} × {seq} tokens on {device}\n"));
    let names = plan.placement.iter().map(|part| part.name.len());
    let width =
        names.chain(plan.memory.iter().map(|(name, _)| name.len())).max().unwrap_or(0).max(6);
    output::line(format_args!("{:width$}  unit  calls     GFLOP   share", "part"));
    for Placement { name, unit, calls, flops } in &plan.placement {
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
    for (purpose, bytes) in plan.memory.iter().chain([&("total", plan.memory_bytes())]) {
        output::line(format_args!("{purpose:width$}  {:>10}", size(*bytes)));
    }
}
