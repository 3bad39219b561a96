//! Which threads the runtime may use, for kernels and for compilers.

mod recruits;
mod workers;

pub use workers::thread_count;
pub(crate) use workers::{MAX_THREADS, Workers};
