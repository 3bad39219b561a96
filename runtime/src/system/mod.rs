//! What the runtime needs of the operating system: vendors' libraries, mapped files, and leases on them.

pub(crate) mod dynamic;
pub(crate) mod lease;
pub(crate) mod mapping;

use std::ffi::OsString;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex even if a thread has panicked while holding it, so that one panic does not fail every later call.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The value of an environment variable. An empty value counts as none.
pub(crate) fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// Gives the memory that the process has freed back to the system. glibc would keep it, in pieces too small for large arrays.
pub(crate) fn release_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the call takes the allocator's own locks, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0)
    };
}
