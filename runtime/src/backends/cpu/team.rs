//! Runs a launch's tasks on the caller and on rayon's workers.
//!
//! Waking a worker takes longer than many kernels run. So workers join a *team*, spin between launches, and return to
//! the pool when no launch comes. A *seat* is one thread's place in the team, and the caller has seat 0.
//!
//! Each seat is dealt the same share of the tasks every time, which keeps its data in its core's cache. Whoever is done
//! takes from the others, so a worker that is late or busy elsewhere holds nobody up.

use std::cell::UnsafeCell;
use std::hint::spin_loop;
use std::ops::{Deref, Range};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::time::{Duration, Instant};

use super::float_mode::FloatMode;
use super::share::{End, MAX_UNITS, Share};
use crate::threads::{Workers, thread_count};

/// How long a worker waits for the next launch: several times what it costs to wake a worker, and too short to matter to an idle machine.
const SPIN_TIME: Duration = Duration::from_micros(200);
/// How often an idle worker looks at its share between two readings of the clock.
const LOOKS_PER_READING: usize = 64;
/// How often the caller looks for the end of a launch before it offers its core to other threads.
const LOOKS_PER_YIELD: usize = 4096;

/// Runs some tasks, on the seat with this number.
pub(super) type Work<'a> = dyn Fn(Range<usize>, usize) + Sync + 'a;

/// The team of this process. It is null until the first parallel launch, and again in a forked child. No team is freed.
static TEAM: AtomicPtr<Team> = AtomicPtr::new(ptr::null_mut());

/// Runs `work` over `0..tasks`, in the caller's floating-point mode.
///
/// No two calls of `work` run at once with the same seat. A seat is below both `tasks` and [`thread_count`].
/// `work` must not panic, and must leave arithmetic on floats to the kernels.
pub(super) fn run(tasks: usize, work: &Work<'_>) {
    if tasks <= 1 || thread_count() == 1 {
        return run_alone(tasks, work);
    }
    let team = Team::of_this_process();
    if team.is_taken.swap(true, Acquire) {
        // Another caller has the team, so this caller works alone.
        return run_alone(tasks, work);
    }
    // SAFETY: the team is ours.
    unsafe { team.launch(tasks, team.workers.threads_for_caller(), work, |seat| team.fill(seat)) };
    team.is_taken.store(false, Release);
}

/// Like [`run`], on the calling thread alone.
pub(super) fn run_alone(tasks: usize, work: &Work<'_>) {
    if tasks > 0 {
        // SAFETY: `work` neither panics nor computes with floats.
        unsafe { FloatMode::of_kernels().during(|| work(0..tasks, 0)) };
    }
}

/// Whether `is_ready` held at one of so many `looks`.
fn spin_until(looks: usize, is_ready: impl Fn() -> bool) -> bool {
    for _ in 0..looks {
        if is_ready() {
            return true;
        }
        spin_loop();
    }
    false
}

/// Keeps a value off its neighbours' cache lines, which are fetched in pairs.
#[derive(Default)]
#[repr(align(128))]
struct CacheLine<T>(T);

impl<T> Deref for CacheLine<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

#[derive(Default)]
struct Seat {
    share: Share,
    /// A worker sits here, or has been asked to.
    is_filled: AtomicBool,
}

#[derive(Clone, Copy)]
struct Job {
    work: *const Work<'static>,
    tasks: usize,
    /// The tasks in a unit: more than 1 only if there are more tasks than a share can count.
    tasks_per_unit: usize,
    float_mode: FloatMode,
}

pub(super) struct Team {
    workers: Workers,
    /// The caller has the first seat.
    seats: Vec<CacheLine<Seat>>,
    is_taken: CacheLine<AtomicBool>,
    job: CacheLine<UnsafeCell<Job>>,
    /// The units that are done.
    finished: CacheLine<AtomicUsize>,
}

// SAFETY: `job` is written only by the caller that took the team, while no unit is unfinished, and is read only by
// holders of an unfinished unit. The work that it points to is `Sync`.
unsafe impl Sync for Team {}

impl Team {
    pub fn new(seats: usize) -> Self {
        let job = Job { work: &|_, _| {}, tasks: 0, tasks_per_unit: 1, float_mode: FloatMode::default() };
        Self {
            workers: Workers::default(),
            seats: (0..seats).map(|_| CacheLine::default()).collect(),
            is_taken: CacheLine::default(),
            job: CacheLine(UnsafeCell::new(job)),
            finished: CacheLine::default(),
        }
    }

    fn of_this_process() -> &'static Self {
        /// A forked child has none of the threads that filled its parent's seats, or that had taken the team.
        extern "C" fn forget_team() {
            TEAM.store(ptr::null_mut(), Relaxed);
        }
        if TEAM.load(Relaxed).is_null() {
            // SAFETY: the handler only stores to an atomic, which is allowed in the child of any process.
            unsafe { crate::os::around_fork(None, None, Some(forget_team)) };
            let new = Box::into_raw(Box::new(Self::new(thread_count())));
            if TEAM.compare_exchange(ptr::null_mut(), new, AcqRel, Relaxed).is_err() {
                // SAFETY: another thread was first, so nothing else knows of this team.
                drop(unsafe { Box::from_raw(new) });
            }
        }
        // SAFETY: the pointer is not null now, and no team that it has pointed to is ever freed.
        unsafe { &*TEAM.load(Acquire) }
    }

    /// Like [`run`], on up to so many `threads`. `invite` is told of each seat that has tasks and is not the caller's.
    ///
    /// # Safety
    /// No other thread may launch on this team meanwhile.
    pub unsafe fn launch(&self, tasks: usize, threads: usize, work: &Work<'_>, invite: impl Fn(usize)) {
        let seats = self.seats.len().min(tasks).min(threads);
        // SAFETY: the team is the caller's, and this function returns only when all units are finished.
        let units = unsafe { self.deal(tasks, seats, work) };
        for seat in 1..seats {
            invite(seat);
        }
        self.work(0);
        while !spin_until(LOOKS_PER_YIELD, || self.finished.load(Acquire) == units) {
            // The thread that we wait for may need this core.
            std::thread::yield_now();
        }
    }

    /// Shares the tasks out among the first `seats` seats, and gives the number of units.
    ///
    /// # Safety
    /// The caller must have taken the team, and `work` must live until all units are finished.
    unsafe fn deal(&self, tasks: usize, seats: usize, work: &Work<'_>) -> usize {
        let tasks_per_unit = tasks.div_ceil(MAX_UNITS);
        let units = tasks.div_ceil(tasks_per_unit);
        // SAFETY: no unit is unfinished, so nothing reads the job. The caller answers for the lifetime.
        unsafe {
            let work = std::mem::transmute::<&Work<'_>, *const Work<'static>>(work);
            *self.job.get() = Job { work, tasks, tasks_per_unit, float_mode: FloatMode::of_kernels() };
        }
        self.finished.store(0, Relaxed);
        let edge = |seat: usize| (units as u64 * seat as u64).div_ceil(seats as u64) as usize;
        for seat in (0..seats).rev() {
            self.seats[seat].share.deal(edge(seat)..edge(seat + 1), seats);
        }
        units
    }

    /// Asks for a worker, unless the seat has one.
    fn fill(&'static self, seat: usize) {
        let is_filled = &self.seats[seat].is_filled;
        if !is_filled.load(Relaxed) {
            is_filled.store(true, Relaxed);
            self.workers.spawn(move || self.serve(seat));
        }
    }

    /// Runs the seat's share, and then what is left of the others'.
    fn work(&self, seat: usize) {
        for owner in (seat..self.seats.len()).chain(0..seat) {
            let end = if owner == seat { End::Front } else { End::Back };
            let mut done = 0;
            while let Some(units) = self.seats[owner].share.claim(seat, end) {
                // SAFETY: these units are unfinished, so the job stays as it is, and its work is alive. The work only
                // calls kernels.
                unsafe {
                    let job = *self.job.get();
                    let tasks = units.start * job.tasks_per_unit..job.tasks.min(units.end * job.tasks_per_unit);
                    job.float_mode.during(|| (*job.work)(tasks, seat));
                }
                done += units.len();
            }
            if done > 0 {
                self.finished.fetch_add(done, Release);
            }
        }
    }

    /// Works in the seat until no launch has come for [`SPIN_TIME`].
    fn serve(&self, seat: usize) {
        let Seat { share, is_filled } = &*self.seats[seat];
        let mut idle_since = Instant::now();
        while idle_since.elapsed() < SPIN_TIME {
            if spin_until(LOOKS_PER_READING, || !share.is_empty()) {
                self.work(seat);
                idle_since = Instant::now();
            }
        }
        is_filled.store(false, Relaxed);
    }

    /// Works in the seat, which no other thread may have, until `is_over` is set.
    pub fn serve_until(&self, seat: usize, is_over: &AtomicBool) {
        let share = &self.seats[seat].share;
        while !is_over.load(Acquire) {
            if spin_until(LOOKS_PER_YIELD, || !share.is_empty() || is_over.load(Relaxed)) {
                self.work(seat);
            } else {
                std::thread::yield_now();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    fn check_launch(tasks: usize) {
        let counts: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        let is_in_use: Vec<AtomicBool> = (0..thread_count()).map(|_| AtomicBool::new(false)).collect();
        let wrong_seats = AtomicUsize::new(0);
        run(tasks, &|range, seat| {
            if is_in_use[seat].swap(true, AcqRel) || seat >= tasks {
                wrong_seats.fetch_add(1, Relaxed);
            }
            for task in range {
                counts[task].fetch_add(1, Relaxed);
            }
            is_in_use[seat].store(false, Release);
        });
        assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
        assert_eq!(wrong_seats.load(Relaxed), 0);
    }

    #[test]
    fn every_task_runs_once_with_callers_at_once() {
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for tasks in (0..200).cycle().take(3000) {
                        check_launch(tasks);
                    }
                });
            }
        });
    }

    #[test]
    fn a_worker_that_is_late_from_a_wider_launch_takes_nothing() {
        let team = Team::new(4);
        let used_seats = Mutex::new(Vec::new());
        let work = |_, seat| used_seats.lock().unwrap().push(seat);
        // SAFETY: nothing else has this team, and `work` outlives its use.
        unsafe { team.deal(2, 2, &work) };
        for seat in [3, 2, 1] {
            team.work(seat);
        }
        assert_eq!(*used_seats.lock().unwrap(), [1, 1]);
    }

    #[test]
    fn more_tasks_than_a_share_counts_all_run() {
        let tasks = 3 * MAX_UNITS + 2;
        let done = AtomicUsize::new(0);
        run(tasks, &|range, _| _ = done.fetch_add(range.len(), Relaxed));
        assert_eq!(done.into_inner(), tasks);
    }

    #[test]
    #[cfg(unix)]
    fn a_forked_child_has_workers() {
        use std::io::Write;

        if thread_count() == 1 {
            return std::io::stderr().write_all(b"a forked child's workers: skipped, with one thread\n").unwrap();
        }
        check_launch(100);
        let arrived = AtomicUsize::new(0);
        // Neither task ends before both have begun, which takes two threads.
        let meet = |_, _| {
            arrived.fetch_add(1, Relaxed);
            while arrived.load(Relaxed) < 2 {
                std::thread::yield_now();
            }
        };
        let mut status = -1;
        // SAFETY: the child ends without returning to the test harness, by the alarm if no worker comes.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(120);
                run(2, &meet);
                libc::_exit(0);
            }
            libc::waitpid(child, &raw mut status, 0);
        }
        assert_eq!(status, 0);
    }

    #[test]
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    fn a_worker_takes_the_callers_float_mode_and_gets_its_own_back() {
        let team = Team::new(2);
        let usual = FloatMode::current();
        let seen = Mutex::new(Vec::new());
        let work = |_, _| seen.lock().unwrap().push(FloatMode::current());
        // SAFETY: nothing else has this team, `work` outlives its use, and no float is computed.
        unsafe { usual.flushing().during(|| _ = team.deal(2, 2, &work)) };
        team.work(1);
        assert_eq!(*seen.lock().unwrap(), [usual.flushing(); 2]);
        assert_eq!(FloatMode::current(), usual);
    }
}
