//! Where the workers that run kernels come from, and how many there are.
//!
//! They are those of the rayon pool that the caller is in, or else of rayon's global pool. A forked child has the
//! threads of neither, and so gets a pool of its own.

use std::num::NonZero;
use std::sync::{LazyLock, OnceLock};
use std::{env, process, thread};

use rayon::ThreadPool;

use super::recruits::Recruits;
use crate::os::on_all_cores;

/// The most threads that the CPU's team can count, in the 16 bits that it has for them.
pub(crate) const MAX_THREADS: usize = u16::MAX as usize;

/// What the first use of threads found. A forked child inherits it.
static FIRST_USE: LazyLock<FirstUse> = LazyLock::new(|| on_all_cores(FirstUse::new));

struct FirstUse {
    process: u32,
    threads: usize,
    global_pool: GlobalPool,
}

#[derive(Clone, Copy, PartialEq)]
enum GlobalPool {
    /// The program had made the pool, and so has chosen the number of threads.
    Found,
    /// The pool was made here.
    Made,
    /// The system refused the pool's threads. Rayon would panic if the pool were used.
    Refused,
}

/// The most threads that run a kernel: rayon's number, which `RAYON_NUM_THREADS` sets. It never changes.
pub fn thread_count() -> usize {
    FIRST_USE.threads.min(MAX_THREADS)
}

impl FirstUse {
    /// Rayon would make its global pool by itself, but would panic if the system refused a thread.
    fn new() -> Self {
        let wanted = default_threads();
        let recruits = Recruits::start(wanted);
        let (global_pool, threads) = match Self::join_global_pool(recruits) {
            Some(joined) => joined,
            None => (GlobalPool::Refused, threads_of_callers_pool().unwrap_or(1)),
        };
        if global_pool != GlobalPool::Found && threads < wanted {
            tenweft_abi::warn(&format!(
                "the system refused a thread, so kernels use {threads} of {wanted}: \
                raise the limit on processes, or set RAYON_NUM_THREADS"
            ));
        }
        Self { process: process::id(), threads, global_pool }
    }

    /// Where the global pool came from, and its number of threads. `None` if there can be no such pool.
    fn join_global_pool(recruits: Recruits) -> Option<(GlobalPool, usize)> {
        let granted = recruits.count();
        if granted == 0 {
            return None;
        }
        if recruits.form_global_pool() {
            return Some((GlobalPool::Made, granted));
        }
        Some((GlobalPool::Found, threads_of_global_pool()?))
    }
}

/// The number of threads that rayon gives a pool by default, if the calling thread makes it.
fn default_threads() -> usize {
    let variable = |name: &str| env::var(name).ok()?.parse::<usize>().ok();
    let chosen = variable("RAYON_NUM_THREADS").or_else(|| variable("RAYON_RS_NUM_CPUS")).and_then(NonZero::new);
    let threads = chosen.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZero::get);
    threads.min(rayon::max_num_threads())
}

fn threads_of_callers_pool() -> Option<usize> {
    if rayon::current_thread_index().is_some() { Some(rayon::current_num_threads()) } else { None }
}

/// The pool must have been made, or have failed to be. Rayon tells of it only to a thread that is in no other pool.
fn threads_of_global_pool() -> Option<usize> {
    thread::Builder::new().spawn(rayon::current_num_threads).ok()?.join().ok()
}

/// The workers of one process.
#[derive(Default)]
pub(crate) struct Workers(OnceLock<Source>);

enum Source {
    /// The pool that the caller is in, or else the global one.
    Rayon,
    /// The pool of a forked child, or `None` if the system refused its threads.
    AfterFork(Option<ThreadPool>),
}

impl Workers {
    fn source(&self) -> &Source {
        self.0.get_or_init(|| {
            if process::id() == FIRST_USE.process {
                Source::Rayon
            } else {
                Source::AfterFork(on_all_cores(childs_pool))
            }
        })
    }

    /// How many threads may run a launch from the calling thread, which is one of them.
    pub fn threads_for_caller(&self) -> usize {
        match (self.source(), threads_of_callers_pool()) {
            (Source::Rayon, Some(threads)) => threads,
            (Source::Rayon, None) if FIRST_USE.global_pool == GlobalPool::Refused => 1,
            (Source::Rayon, None) => FIRST_USE.threads,
            (Source::AfterFork(Some(pool)), limit) => pool.current_num_threads().min(limit.unwrap_or(usize::MAX)),
            (Source::AfterFork(None), _) => 1,
        }
    }

    /// Has a worker run `job`. [`Self::threads_for_caller`] must be more than 1.
    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        match self.source() {
            Source::AfterFork(Some(pool)) => pool.spawn(job),
            _ => rayon::spawn(job),
        }
    }
}

/// A child may have been given fewer cores than its parent, but a number of threads that the program chose stands.
fn childs_pool() -> Option<ThreadPool> {
    let threads = match FIRST_USE.global_pool {
        GlobalPool::Found => thread_count(),
        GlobalPool::Made | GlobalPool::Refused => thread_count().min(default_threads()),
    };
    Recruits::start(threads).form_pool()
}
