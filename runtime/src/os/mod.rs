//! What the runtime needs of the operating system. What differs between Linux, macOS and Windows is in this folder,
//! apart from the names of vendors' libraries, which are their backends' concern.
//!
//! | file | holds |
//! |---|---|
//! | `unix.rs`, `windows.rs` | the same functions, for each family of systems |
//! | `linux/`, `not_linux.rs` | what only Linux offers, and how the others do without it |
//! | `platform.rs` | how each system names and links libraries, which matters to a cross-compiler too |
//! | `windows_math.h` | the routines that kernels for Windows have in place of its C libraries' |
//! | `dynamic.rs`, `mapping.rs` | vendors' libraries and mapped files, on any system |

pub(crate) mod dynamic;
#[cfg(target_os = "linux")]
mod linux;
pub(crate) mod mapping;
#[cfg(not(target_os = "linux"))]
mod not_linux;
mod platform;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use std::ffi::OsString;
use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(target_os = "linux")]
pub use linux::*;
#[cfg(not(target_os = "linux"))]
pub use not_linux::*;
pub use platform::Platform;
pub(crate) use platform::WINDOWS_PRELUDE;
#[cfg(unix)]
pub(crate) use unix::*;
#[cfg(windows)]
pub(crate) use windows::*;

/// Locks a mutex even if a thread has panicked while holding it, so that one panic does not fail every later call.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The value of an environment variable. An empty value counts as none.
pub(crate) fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}
