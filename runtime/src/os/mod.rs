//! What the runtime needs of the operating system. What differs between Linux, macOS and Windows is in this folder,
//! apart from the names of vendors' libraries, which are their backends' concern.
//!
//! | file | holds |
//! |---|---|
//! | `unix.rs`, `windows.rs` | the same functions, for each family of systems |
//! | `linux/`, `not_linux.rs` | what only Linux offers, and how the others do without it |
//! | `platform.rs` | how each system names and links libraries, which matters to a cross-compiler too |
//! | `dynamic.rs`, `mapping.rs` | vendors' libraries and mapped files, on any system |

pub(crate) mod dynamic;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod family;
#[cfg_attr(not(target_os = "linux"), path = "not_linux.rs")]
mod linux;
pub(crate) mod mapping;
mod platform;

use std::ffi::OsString;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use family::*;
pub use linux::processor_model;
pub(crate) use linux::{is_noexec, lease, on_all_cores, release_freed_memory};
pub use platform::Platform;

/// Locks a mutex even if a thread has panicked while holding it, so that one panic does not fail every later call.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The value of an environment variable. An empty value counts as none.
pub(crate) fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}
