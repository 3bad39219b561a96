//! Decides how many threads lower kernels.

use std::sync::LazyLock;
use std::thread;

use tenweft_abi::{Target, parallel_map};

/// A small kernel is lowered in about the time that a thread takes to start, so a thread should have several.
const MIN_JOBS_PER_THREAD: usize = 2;

static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

/// Returns `job(0)` to `job(count - 1)` in that order, whichever threads ran them.
///
/// A CPU target that is limited to fewer threads than this machine has is compiled with no more than those.
pub(crate) fn map<T: Send>(count: usize, target: &Target, job: &(dyn Fn(usize) -> T + Sync)) -> Vec<T> {
    let allowed = if target.is_gpu() { *CORES } else { target.threads().min(*CORES) };
    parallel_map(allowed.min(count / MIN_JOBS_PER_THREAD), count, job)
}
