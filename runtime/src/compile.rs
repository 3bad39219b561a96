//! Runs compilers side by side.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use tenweft_abi::Result;

use crate::thread_count;

/// The result of `compile` for each unit. It does not use rayon's pool, which a forked process would wait for in vain.
pub fn compile_all<U: Sync, T: Send>(units: &[U], compile: impl Fn(&U) -> Result<T> + Sync) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let work = || -> Vec<(usize, Result<T>)> {
        let claimed = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        claimed.map_while(|number| Some((number, compile(units.get(number)?)))).collect()
    };
    let mut results = thread::scope(|scope| {
        // If the system refuses a thread, the others take its units.
        let helpers =
            (1..thread_count().min(units.len())).filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok());
        let (helpers, mut results) = (helpers.collect::<Vec<_>>(), work());
        results.extend(
            helpers.into_iter().flat_map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
        );
        results
    });
    results.sort_by_key(|(number, _)| *number);
    results.into_iter().map(|(_, result)| result).collect()
}
