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
