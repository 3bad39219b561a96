//! Maps a function over a list on several threads.
//!
//! The threads are started for each map. A pool would be quicker to wake, but a forked process would wait in vain for the
//! threads of its parent's pool.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

use tracing::dispatcher::{self, Dispatch};

/// Returns `job(0)` to `job(count - 1)` in that order. Up to so many `threads` run them, the caller's among them.
pub fn parallel_map<T: Send>(threads: usize, count: usize, job: &(dyn Fn(usize) -> T + Sync)) -> Vec<T> {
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

    // The caller may be listening to the events of its thread alone.
    let listener = dispatcher::get_default(Dispatch::clone);
    let help = || dispatcher::with_default(&listener, work);

    let mut in_order: Vec<Option<T>> = (0..count).map(|_| None).collect();
    thread::scope(|scope| {
        // If the system refuses a thread, the others take its jobs.
        let helpers: Vec<_> =
            (1..threads).map_while(|_| thread::Builder::new().spawn_scoped(scope, help).ok()).collect();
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
        let squares = parallel_map(3, 30, &|number| {
            barrier.wait();
            number * number
        });
        assert_eq!(squares, (0..30).map(|number| number * number).collect::<Vec<_>>());
    }
}
