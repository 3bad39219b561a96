//! Which threads the runtime may use, for kernels and for compilers, and on which cores.

#[cfg_attr(not(target_os = "linux"), path = "cores_elsewhere.rs")]
mod cores;
mod recruits;
mod workers;

pub(crate) use cores::on_all_cores;
pub use workers::thread_count;
pub(crate) use workers::{MAX_THREADS, Workers};
