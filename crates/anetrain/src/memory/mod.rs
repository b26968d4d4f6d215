//! Whether a workload fits in memory, decided before anything is allocated.

mod machine;

use anetrain_events::size;
use anetrain_formats::StoredModel;
use anetrain_ir::{Device, Param, Program, Workload};

use machine::available;
pub use machine::peak_use;

use crate::options::Settings;
use crate::{BaseDtype, Error, Optimizer, Result};

/// The size of a parameter, or of its gradient, in f32.
pub(crate) fn f32_bytes(param: &Param) -> u64 {
    4 * param.elements() as u64
}

/// In the type that it is kept in.
fn largest_tensor(program: &Program) -> u64 {
    program.params.iter().map(Param::stored_bytes).max().unwrap_or(0)
}

/// The device's plan, and the one tensor that passes through the host in a load or a save.
fn needed(device: &dyn Device, program: &Program, workload: &Workload) -> Result<u64> {
    Ok(device.plan(program, workload)?.memory_bytes().saturating_add(largest_tensor(program)))
}

/// Fails unless an export fits: one tensor at a time in f32, beside `kept` bytes for every weight.
pub fn check_export(model: &StoredModel, kept: u64) -> Result<()> {
    let program = model.program()?;
    let weights: u64 = program.params.iter().map(|param| param.elements() as u64).sum();
    let needed = largest_tensor(&program) + kept * weights;
    check("this export", needed, "choose a smaller --model")
}

/// Fails unless `device` can score micro-batches of `workload` with `model`.
pub(crate) fn check_scoring(
    device: &dyn Device,
    model: &StoredModel,
    workload: &Workload,
) -> Result<()> {
    let needed = needed(device, &model.program()?, workload)?;
    check(
        "scoring",
        needed,
        "lower --batch or --seq, add --base-dtype int4, or choose a smaller --model",
    )
}

/// The same for a teacher, which `--base-dtype` does not apply to.
pub(crate) fn check_teacher(
    device: &dyn Device,
    model: &StoredModel,
    workload: &Workload,
    limit: Option<u64>,
) -> Result<()> {
    let remedy =
        "lower --batch or --seq, give a smaller or a quantised teacher, or see --memory-limit";
    check_within(
        limit.unwrap_or_else(available),
        "scoring",
        needed(device, &model.program()?, workload)?,
        remedy,
    )
}

/// The keys and values of one sequence in f32, which no device exceeds.
pub(crate) fn sequence_bytes(program: &Program, tokens: usize) -> u64 {
    (4 * program.cached_per_token() as u64).saturating_mul(tokens as u64)
}

/// How many sequences of so many tokens fit beside the weights.
pub(crate) fn sequences_that_fit(program: &Program, tokens: usize) -> usize {
    let weights: u64 = program.params.iter().map(Param::stored_bytes).sum();
    (available().saturating_sub(weights) / sequence_bytes(program, tokens).max(1)) as usize
}

fn check(work: &str, needed: u64, remedy: &str) -> Result<()> {
    check_within(available(), work, needed, remedy)
}

fn check_within(limit: u64, work: &str, needed: u64, remedy: &str) -> Result<()> {
    if needed <= limit {
        return Ok(());
    }
    let (needed, limit) = (size(needed), size(limit));
    Err(Error::memory(format!(
        "{work} needs about {needed} of memory, and there is {limit}; {remedy}"
    )))
}

/// The bytes of `limit`, or of the machine's memory, that each of `ranks` leaves free as it trains.
/// The error names options that would fit.
pub(crate) fn check_training(
    device: &dyn Device,
    model: &StoredModel,
    settings: &Settings,
    ranks: usize,
    limit: Option<u64>,
) -> Result<u64> {
    let limit = limit.unwrap_or_else(available);
    let bytes_for = |settings: &Settings| -> Result<u64> {
        let program = settings.trainee(model)?.program()?;
        // Summing across ranks passes one parameter at a time through the host.
        let summed = program.params.iter().filter(|param| param.trainable && ranks > 1);
        let summed = summed.map(f32_bytes).max().unwrap_or(0);
        Ok(needed(device, &program, &settings.workload())?.saturating_add(summed))
    };
    let bytes = bytes_for(settings)?;
    if bytes <= limit {
        return Ok(limit - bytes);
    }
    let mut ways = String::new();
    for start in ways_to_train(settings) {
        let with_bytes = |leaner: Settings| Some((bytes_for(&leaner).ok()?, leaner));
        let mut planned = std::iter::successors(Some(start), leaner).filter_map(with_bytes);
        if let Some((bytes, fitting)) = planned.find(|(bytes, _)| *bytes <= limit) {
            let options = options_between(settings, &fitting, ranks);
            ways += &format!("\n  {options} ({})", size(bytes));
        }
    }
    let remedy = match ways.as_str() {
        "" => {
            "No --batch, --seq, --recompute, --lora-rank or --base-dtype would fit; choose a smaller --model"
        }
        _ => "Any of these would fit:",
    };
    Err(Error::memory(format!(
        "this run needs about {} of memory on {}, and the limit is {} (see --memory-limit). \
         {remedy}{ways}",
        size(bytes),
        device.name(),
        size(limit)
    )))
}

/// The run as it is, and the other ways to train that keep less state.
fn ways_to_train(settings: &Settings) -> Vec<Settings> {
    let mut ways = vec![settings.clone()];
    if settings.lora_rank.is_none_or(|rank| rank > 8) {
        ways.push(Settings { lora_rank: Some(8), ..settings.clone() });
    }
    if settings.base_dtype != BaseDtype::Int4 {
        let lora_rank = settings.lora_rank.or(Some(8));
        ways.push(Settings { lora_rank, base_dtype: BaseDtype::Int4, ..settings.clone() });
    }
    if settings.lora_rank.is_none() && settings.optimizer != Optimizer::Sgd {
        ways.push(Settings { optimizer: Optimizer::Sgd, ..settings.clone() });
    }
    ways
}

/// The next saving in activations. Those that leave the result as it is come first.
fn leaner(settings: &Settings) -> Option<Settings> {
    let mut next = settings.clone();
    if let Some(parts) = (2..=next.batch).find(|&parts| next.batch.is_multiple_of(parts)) {
        (next.batch, next.accum) = (next.batch / parts, next.accum * parts);
    } else if !next.recompute {
        next.recompute = true;
    } else if next.seq > 32 {
        next.seq = next.seq.next_power_of_two() / 2;
    } else {
        return None;
    }
    Some(next)
}

fn options_between(old: &Settings, new: &Settings, ranks: usize) -> String {
    // Settings count the micro-batches of all ranks, and `--accum` those of one.
    let accum = new.accum.div_ceil(ranks);
    let options = [
        (new.lora_rank != old.lora_rank).then(|| "--lora-rank 8".into()),
        (new.base_dtype != old.base_dtype).then(|| "--base-dtype int4".into()),
        (new.optimizer != old.optimizer).then(|| "--optimizer sgd".into()),
        (new.batch != old.batch).then(|| format!("--batch {} --accum {accum}", new.batch)),
        (new.recompute != old.recompute).then(|| "--recompute".into()),
        (new.seq != old.seq).then(|| format!("--seq {}", new.seq)),
    ];
    options.into_iter().flatten().collect::<Vec<String>>().join(" ")
}
