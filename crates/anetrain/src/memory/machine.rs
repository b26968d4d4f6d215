//! The memory that the machine has, and that this process has used.

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// What a run may take of a machine's memory. The rest, a quarter and at most 4 GiB, is for the
/// system and other programs, or the machine would swap.
fn usable(total: u64) -> u64 {
    total - (total / 4).min(4 << 30)
}

/// What the machine can spare, or the least limit that a cgroup puts on this process.
pub fn available() -> u64 {
    let memory = MemoryRefreshKind::nothing().with_ram();
    let machine = System::new_with_specifics(RefreshKind::nothing().with_memory(memory));
    let known = Some(usable(machine.total_memory())).filter(|&bytes| bytes > 0);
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

/// The most bytes that this process has held, as far as the system tells.
#[derive(Default)]
pub struct PeakUse {
    pub process: Option<u64>,
    /// What a Mac's Neural Engine has held for it.
    pub neural_engine: Option<u64>,
}

#[cfg(not(target_os = "macos"))]
pub fn peak_use() -> PeakUse {
    // Not `getrusage`, whose figure starts at that of the parent process.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
    PeakUse { process: kibibytes.map(|count| count * 1024), ..PeakUse::default() }
}

/// The footprints, which Activity Monitor shows too. The resident size misses surfaces, and what
/// the engine holds.
#[cfg(target_os = "macos")]
pub fn peak_use() -> PeakUse {
    const RUSAGE_INFO_V6: libc::c_int = 6;
    /// `rusage_info_v6`, which `libc` lacks.
    #[repr(C)]
    struct Usage {
        v4: libc::rusage_info_v4,
        /// From `ri_flags` to `ri_secure_ptime_in_system`.
        _times: [u64; 9],
        _ri_neural_footprint: u64,
        ri_lifetime_max_neural_footprint: u64,
        _rest: [u64; 10],
    }
    const _: () = assert!(size_of::<Usage>() == 464);
    // SAFETY: the struct holds only integers, and is as large as this flavour's.
    let usage = unsafe {
        let mut usage: Usage = std::mem::zeroed();
        let status = libc::proc_pid_rusage(libc::getpid(), RUSAGE_INFO_V6, (&raw mut usage).cast());
        (status == 0).then_some(usage)
    };
    usage.map_or_else(PeakUse::default, |usage| PeakUse {
        process: Some(usage.v4.ri_lifetime_max_phys_footprint),
        neural_engine: Some(usage.ri_lifetime_max_neural_footprint).filter(|&bytes| bytes > 0),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn room_is_left_for_the_system() {
        assert_eq!([8, 16, 128].map(|gib| super::usable(gib << 30) >> 30), [6, 12, 124]);
    }
}
