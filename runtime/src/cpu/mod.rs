//! Runs plans on the CPU: C through the system's compiler, on a team of threads.

mod compiler;
#[cfg(target_os = "linux")]
mod cores;
mod float_mode;
mod launch;
mod library;
mod programs;
mod recruits;
mod share;
mod team;
mod workers;

pub use compiler::Compiler;
#[cfg(target_os = "linux")]
pub(crate) use cores::on_all_cores;
pub(crate) use launch::Functions;
pub use library::is_in_c_library;
pub use team::thread_count;

/// Only on Linux does OpenMP narrow a thread's cores.
#[cfg(not(target_os = "linux"))]
pub(crate) fn on_all_cores<T>(work: impl FnOnce() -> T) -> T {
    work()
}
