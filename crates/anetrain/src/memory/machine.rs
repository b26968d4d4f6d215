//! The memory that the machine has, and that this process has used.

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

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
