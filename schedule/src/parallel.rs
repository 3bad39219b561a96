//! Maps a function over a list on several threads.
//!
//! The threads are started for each map. A pool would be quicker to wake, but a forked process would wait in vain for the
//! threads of its parent's pool.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

use tenweft_abi::Target;

/// A small kernel is lowered in about the time that a thread takes to start, so a thread should have several.
const MIN_JOBS_PER_THREAD: usize = 2;

static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

/// Returns `job(0)` to `job(count - 1)` in that order, whichever threads ran them.
///
/// A CPU target that is limited to fewer threads than this machine has is compiled with no more than those.
pub(crate) fn map<T: Send>(count: usize, target: &Target, job: &(dyn Fn(usize) -> T + Sync)) -> Vec<T> {
    let allowed = if target.is_gpu() { *CORES } else { target.threads().min(*CORES) };
    map_on(allowed.min(count / MIN_JOBS_PER_THREAD), count, job)
}

fn map_on<T: Send>(threads: usize, count: usize, job: &(dyn Fn(usize) -> T + Sync)) -> Vec<T> {
    if threads <= 1 {
        return (0..count).map(job).collect();
    }
    let next = AtomicUsize::new(0);
    let work = || {
        let mut results = Vec::new();
        loop {
            let number = next.fetch_add(1, Ordering::Relaxed);
            if number >= count {
                return results;
            }
            results.push((number, job(number)));
        }
    };

    let mut in_order: Vec<Option<T>> = (0..count).map(|_| None).collect();
    thread::scope(|scope| {
        // If the system refuses a thread, the others take its jobs.
        let helpers: Vec<_> =
            (1..threads).map_while(|_| thread::Builder::new().spawn_scoped(scope, work).ok()).collect();
        let mut results = work();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|payload| panic::resume_unwind(payload)));
        }
        for (number, result) in results {
            in_order[number] = Some(result);
        }
    });
    in_order.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn results_keep_their_order_when_threads_take_turns() {
        // No job ends before all three threads have one, so each thread runs every third job.
        let barrier = Barrier::new(3);
        let squares = map_on(3, 30, &|number| {
            barrier.wait();
            number * number
        });
        assert_eq!(squares, (0..30).map(|number| number * number).collect::<Vec<_>>());
    }
}
