//! Runs compilers side by side.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{panic, thread};

use tenweft_abi::Result;
use tracing::dispatcher::{self, Dispatch};

use crate::cpu::on_all_cores;
use crate::thread_count;

/// The result of `compile` for each unit.
pub fn compile_all<U: Sync, T: Send>(units: &[U], compile: impl Fn(&U) -> Result<T> + Sync) -> Result<Vec<T>> {
    let threads = thread_count().min(units.len());
    if threads < 2 {
        return units.iter().map(compile).collect();
    }
    let mut results = on_all_cores(|| side_by_side(units, threads, &compile));
    results.sort_by_key(|(number, _)| *number);
    // A compiler that was refused a process or memory beside the others may succeed alone.
    results.into_iter().map(|(number, result)| result.or_else(|_| compile(&units[number]))).collect()
}

/// Each result with the number of its unit. It does not use rayon's pool, which a forked process would wait for in vain.
fn side_by_side<U: Sync, T: Send>(units: &[U], threads: usize, compile: &(impl Fn(&U) -> T + Sync)) -> Vec<(usize, T)> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut results = Vec::new();
        loop {
            let number = next.fetch_add(1, Relaxed);
            let Some(unit) = units.get(number) else { return results };
            results.push((number, compile(unit)));
        }
    };
    // The caller may be listening to its own thread's events alone.
    let listener = dispatcher::get_default(Dispatch::clone);
    let help = || dispatcher::with_default(&listener, work);
    thread::scope(|scope| {
        // If the system refuses a thread, the others take its units.
        let helpers: Vec<_> =
            (1..threads).map_while(|_| thread::Builder::new().spawn_scoped(scope, help).ok()).collect();
        let mut results = work();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| panic::resume_unwind(panic)));
        }
        results
    })
}
