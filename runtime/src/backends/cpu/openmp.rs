//! Runs launches on the threads of a host program's OpenMP library, such as PyTorch's.
//!
//! Those threads spin for milliseconds after their own work, and would take the cores from any others. So a whole batch of
//! launches becomes one parallel region, in which OpenMP's threads fill the seats of a team.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::team::{self, Team, Work};
use crate::threads::thread_count;

/// The functions of an OpenMP library. LLVM's and Intel's libraries have GNU's `GOMP_parallel` too.
#[derive(Clone, Copy)]
pub struct OpenMp {
    /// `GOMP_parallel`, which takes the region, its argument, a number of threads or 0 for the default, and flags.
    pub parallel: unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint),
    /// `omp_get_max_threads`, or the host program's own function for that number.
    pub max_threads: unsafe extern "C" fn() -> c_int,
    /// `omp_get_thread_num`.
    pub thread_number: unsafe extern "C" fn() -> c_int,
}

static SHARED: OnceLock<OpenMp> = OnceLock::new();
/// GNU's OpenMP hangs in a forked child, which therefore goes back to rayon's threads.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// OpenMP gives each thread that starts a region workers of its own, so each such thread has its own team.
    static TEAM: Team = Team::new(thread_count());
}

impl OpenMp {
    /// From now on, kernels run on this library's threads. Only the first library that is shared counts.
    ///
    /// # Safety
    /// The functions must be those that their fields name, of one library that stays loaded.
    pub unsafe fn share_threads(self) {
        extern "C" fn note_fork() {
            IS_FORKED.store(true, Relaxed);
        }
        if SHARED.set(self).is_ok() {
            // SAFETY: the handler only stores to an atomic, which is allowed in the child of any process.
            unsafe { crate::os::around_fork(None, None, Some(note_fork)) };
        }
    }
}

/// Runs one launch, as [`team::run`] does.
type Run<'a> = dyn Fn(usize, &Work<'_>) + 'a;

/// Calls `launches` on this thread, with the means to run each launch. `most_tasks` are those of the largest launch.
pub(super) fn with_threads(most_tasks: usize, launches: &dyn Fn(&Run<'_>)) {
    match SHARED.get() {
        Some(openmp) if !IS_FORKED.load(Acquire) => in_region(openmp, most_tasks, launches),
        _ => launches(&team::run),
    }
}

fn in_region(openmp: &OpenMp, most_tasks: usize, launches: &dyn Fn(&Run<'_>)) {
    if most_tasks <= 1 {
        return launches(&team::run_alone);
    }
    // SAFETY: any thread may ask this of OpenMP.
    let threads = thread_count().min(most_tasks).min(unsafe { (openmp.max_threads)() } as usize);
    if threads <= 1 {
        return launches(&team::run_alone);
    }
    TEAM.with(|team| {
        let region = Region { openmp, team, threads, launches, is_over: AtomicBool::new(false) };
        // The region takes OpenMP's default number of threads, since GNU's library ends those that a region leaves out.
        // SAFETY: the call returns only when every thread has left the region.
        unsafe { (openmp.parallel)(enter, (&raw const region).cast_mut().cast(), 0, 0) };
    });
}

struct Region<'a> {
    openmp: &'a OpenMp,
    team: &'a Team,
    threads: usize,
    /// Only thread 0 touches this, and that is the thread which started the region.
    launches: &'a dyn Fn(&Run<'_>),
    is_over: AtomicBool,
}

/// What each of OpenMP's threads runs.
///
/// # Safety
/// `region` must point at a [`Region`] that outlives the call.
unsafe extern "C" fn enter(region: *mut c_void) {
    // SAFETY: the caller's promise, and any thread may ask OpenMP for its number.
    let (region, seat) = unsafe {
        let region = &*region.cast::<Region<'_>>();
        (region, (region.openmp.thread_number)() as usize)
    };
    if seat == 0 {
        (region.launches)(&|tasks, work| match tasks {
            0 | 1 => team::run_alone(tasks, work),
            // SAFETY: the team belongs to this thread.
            _ => unsafe { region.team.launch(tasks, region.threads, work, |_| {}) },
        });
        region.is_over.store(true, Release);
    } else if seat < region.threads {
        region.team.serve_until(seat, &region.is_over);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::io::Write;
    use std::sync::Mutex;

    use super::*;

    /// One more than a launch of two tasks has seats for.
    const THREADS: c_int = 3;

    thread_local!(static NUMBER: Cell<c_int> = const { Cell::new(0) });

    unsafe extern "C" fn parallel(region: unsafe extern "C" fn(*mut c_void), data: *mut c_void, _: c_uint, _: c_uint) {
        let data = data.expose_provenance();
        let enter_as = move |number| {
            NUMBER.set(number);
            // SAFETY: the data outlives the scope.
            unsafe { region(std::ptr::with_exposed_provenance_mut(data)) };
        };
        std::thread::scope(|scope| {
            for number in 1..THREADS {
                scope.spawn(move || enter_as(number));
            }
            enter_as(0);
        });
    }

    extern "C" fn max_threads() -> c_int {
        THREADS
    }

    extern "C" fn thread_number() -> c_int {
        NUMBER.get()
    }

    #[test]
    fn each_launch_of_a_region_runs_on_the_librarys_threads() {
        if thread_count() == 1 {
            return std::io::stderr().write_all(b"an OpenMP region: skipped, with one thread\n").unwrap();
        }
        in_region(&OpenMp { parallel, max_threads, thread_number }, 2, &|run| {
            for _ in 0..20 {
                let arrived = Mutex::new(Vec::new());
                // Neither task ends before both have begun, which takes two threads.
                run(2, &|_, seat| {
                    arrived.lock().unwrap().push((seat, thread_number()));
                    while arrived.lock().unwrap().len() < 2 {
                        std::thread::yield_now();
                    }
                });
                let mut arrived = arrived.into_inner().unwrap();
                arrived.sort_unstable();
                assert_eq!(arrived, [(0, 0), (1, 1)]);
            }
        });
    }
}
