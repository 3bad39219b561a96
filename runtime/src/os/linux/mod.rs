//! What only Linux offers. `not_linux.rs` defines the same names.

mod cores;
pub(crate) mod lease;

use std::fs;
use std::path::Path;

pub(crate) use cores::on_all_cores;
use rustix::fs::{StatVfsMountFlags, statvfs};
use tenweft_abi::list;

/// Whether the file system of `path` forbids running code from its files.
pub(crate) fn is_noexec(path: &Path) -> bool {
    statvfs(path).is_ok_and(|status| status.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

/// Gives the memory that the process has freed back to the system. glibc would keep it, in pieces too small for large arrays.
pub(crate) fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes the allocator's own locks, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// The processor's name and model numbers. The numbers are needed because a virtual machine's processor name omits them.
///
/// Stored tuning records are found by this text, so it must not change.
pub fn processor_model() -> String {
    let report = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut details = Vec::new();
    // The first paragraph describes the first core.
    for line in report.lines().take_while(|line| !line.is_empty()) {
        let Some((key, value)) = line.split_once(':') else { continue };
        let key = key.trim();
        match key {
            "model name" => details.push(value.trim().to_owned()),
            "cpu family" | "model" | "CPU part" => details.push(format!("{key} {}", value.trim())),
            _ => {}
        }
    }
    list(details)
}
