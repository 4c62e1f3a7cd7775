//! How much memory the host can spare. Linux grants any allocation, and kills the process later.

use std::fs;

/// The bytes that could be filled without swapping, where the system says.
pub(super) fn available_bytes() -> Option<u64> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let line = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let kibibytes: u64 = line.split_whitespace().next()?.parse().ok()?;
    let container_limits = ["memory.max", "memory/memory.limit_in_bytes"]
        .map(|file| fs::read_to_string(format!("/sys/fs/cgroup/{file}")).ok()?.trim().parse().ok());
    container_limits.into_iter().flatten().chain([kibibytes * 1024]).min()
}
