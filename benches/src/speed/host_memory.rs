//! How much memory the host can spare, and the size of its pages.

use std::fs;

/// The bytes that could be filled without swapping, where the system says. Linux grants any
/// allocation, and kills the process later.
pub(super) fn available_bytes() -> Option<u64> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let line = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let kibibytes: u64 = line.split_whitespace().next()?.parse().ok()?;
    let container_limits = ["memory.max", "memory/memory.limit_in_bytes"]
        .map(|file| fs::read_to_string(format!("/sys/fs/cgroup/{file}")).ok()?.trim().parse().ok());
    container_limits.into_iter().flatten().chain([kibibytes * 1024]).min()
}

/// Keeps the rest of this process's memory out of huge pages, as most libraries' tensors are.
///
/// Heedful asks for huge pages on Linux alone, so this does nothing elsewhere.
pub fn disable_huge_pages() -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::thread::disable_transparent_huge_pages(true)?;
    Ok(())
}

/// Whether large host tensors ask for huge pages, and this process is allowed them.
pub fn asks_for_huge_pages() -> bool {
    #[cfg(target_os = "linux")]
    return rustix::thread::transparent_huge_pages_are_disabled() == Ok(false);
    #[cfg(not(target_os = "linux"))]
    false
}
