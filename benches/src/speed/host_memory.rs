//! How much memory the host can spare, and the size of its pages.

use std::fs;

/// The bytes that could be filled without swapping or passing a limit, where the system says.
///
/// Linux may grant an allocation and kill the process later, and a small one that fails aborts it.
pub(super) fn available_bytes() -> Option<u64> {
    let container = ["memory.max", "memory/memory.limit_in_bytes"].map(|file| {
        let limit = number_after(&format!("/sys/fs/cgroup/{file}"), "")?;
        Some(limit.saturating_sub(1024 * number_after("/proc/self/status", "VmRSS:")?))
    });
    let process =
        [("Max address space", "VmSize:"), ("Max data size", "VmData:")].map(|(limit, used)| {
            let limit = number_after("/proc/self/limits", limit)?;
            Some(limit.saturating_sub(1024 * number_after("/proc/self/status", used)?))
        });
    let free = 1024 * number_after("/proc/meminfo", "MemAvailable:")?;
    container.into_iter().chain(process).flatten().chain([free]).min()
}

fn number_after(file: &str, label: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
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
