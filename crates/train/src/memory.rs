//! Whether a workload fits in memory, decided before anything is allocated.

use anetrain_formats::Model;
use anetrain_ir::{Device, Program, Workload};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::{Error, Optimizer, Result, Settings};

/// What the machine has, or the least limit that a cgroup puts on this process.
pub fn available() -> u64 {
    let memory = MemoryRefreshKind::nothing().with_ram();
    let machine = System::new_with_specifics(RefreshKind::nothing().with_memory(memory));
    let known = Some(machine.total_memory()).filter(|&bytes| bytes > 0);
    known.into_iter().chain(cgroup_limits()).min().unwrap_or(u64::MAX)
}

/// The limits of this process's cgroup and of those above it. `sysinfo` reads only the root's,
/// which misses the limits of systemd and Slurm.
fn cgroup_limits() -> Vec<u64> {
    let own = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let mut limits = Vec::new();
    for line in own.lines() {
        let (root, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        for group in std::path::Path::new(group).ancestors() {
            let limit = std::fs::read_to_string(format!("{root}{}/{file}", group.display()));
            limits.extend(limit.ok().and_then(|limit| limit.trim().parse::<u64>().ok()));
        }
    }
    limits
}

/// The most that this process has had resident, in bytes.
#[cfg(target_os = "linux")]
pub fn peak_resident() -> Option<u64> {
    // Not `getrusage`, whose figure starts at that of the parent process.
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

/// The most that this process has had resident, in bytes.
#[cfg(not(target_os = "linux"))]
pub fn peak_resident() -> Option<u64> {
    let mut usage = std::mem::MaybeUninit::<libc::rusage>::uninit();
    // SAFETY: `usage` has room for the struct, and the call fills it when it returns 0.
    let usage = unsafe {
        (libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr()) == 0).then(|| usage.assume_init())
    };
    u64::try_from(usage?.ru_maxrss).ok()
}

/// Such as `612 MiB` or `9.4 GiB`.
pub fn show(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mebibytes @ ..10.0 => format!("{mebibytes:.1} MiB"),
        mebibytes @ ..1024.0 => format!("{mebibytes:.0} MiB"),
        mebibytes => format!("{:.1} GiB", mebibytes / 1024.0),
    }
}

/// The device's plan, and the one tensor that passes through the host in a load or a save.
pub(crate) fn needed(device: &dyn Device, program: &Program, workload: &Workload) -> Result<u64> {
    let largest = program.params.iter().map(|param| 4 * param.elements() as u64).max();
    Ok(device.plan(program, workload)?.memory_bytes().saturating_add(largest.unwrap_or(0)))
}

/// Fails unless an export fits: one tensor at a time in f32, beside `kept` bytes for every weight.
pub fn check_export(model: &Model, kept: u64) -> Result<()> {
    let program = model.program()?;
    let sizes = || program.params.iter().map(|param| param.elements() as u64);
    let (needed, limit) =
        (4 * sizes().max().unwrap_or(0) + kept * sizes().sum::<u64>(), available());
    if needed > limit {
        return Err(Error(format!(
            "this export needs at least {} of memory, and there is {}; choose a smaller --model",
            show(needed),
            show(limit)
        )));
    }
    Ok(())
}

/// The bytes that training needs, or an error that gives options which fit in `limit`.
pub fn check_training(
    device: &dyn Device,
    model: &Model,
    settings: &Settings,
    limit: u64,
) -> Result<u64> {
    let bytes_for = |settings: &Settings| {
        needed(device, &settings.trainee(model)?.program()?, &settings.workload())
    };
    let bytes = bytes_for(settings)?;
    if bytes <= limit {
        return Ok(bytes);
    }
    let mut ways = Vec::new();
    for start in ways_to_train(settings) {
        let with_bytes = |leaner: Settings| Some((bytes_for(&leaner).ok()?, leaner));
        let mut planned = std::iter::successors(Some(start), leaner).filter_map(with_bytes);
        if let Some((bytes, fitting)) = planned.find(|(bytes, _)| *bytes <= limit) {
            ways.push(format!("\n  {} ({})", options_between(settings, &fitting), show(bytes)));
        }
    }
    let remedy = match ways.concat() {
        ways if ways.is_empty() => {
            "No --batch, --seq, --recompute or --lora-rank would fit; choose a smaller --model"
                .into()
        }
        ways => format!("Any of these would fit:{ways}"),
    };
    Err(Error(format!(
        "this run needs about {} of memory on {}, and the limit is {} (see --memory-limit). \
         {remedy}",
        show(bytes),
        device.name(),
        show(limit)
    )))
}

/// The run as it is, and the other ways to train that keep less state.
fn ways_to_train(settings: &Settings) -> Vec<Settings> {
    let mut ways = vec![settings.clone()];
    if settings.lora_rank.is_none_or(|rank| rank > 8) {
        ways.push(Settings { lora_rank: Some(8), ..settings.clone() });
    }
    if settings.lora_rank.is_none() && settings.optimizer == Optimizer::AdamW {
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

fn options_between(old: &Settings, new: &Settings) -> String {
    let options = [
        (new.lora_rank != old.lora_rank).then(|| "--lora-rank 8".into()),
        (new.optimizer != old.optimizer).then(|| "--optimizer sgd".into()),
        (new.batch != old.batch).then(|| format!("--batch {} --accum {}", new.batch, new.accum)),
        (new.recompute != old.recompute).then(|| "--recompute".into()),
        (new.seq != old.seq).then(|| format!("--seq {}", new.seq)),
    ];
    options.into_iter().flatten().collect::<Vec<String>>().join(" ")
}
