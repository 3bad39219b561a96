//! Runs a launch's tasks on the caller and on rayon's workers.
//!
//! Waking a worker takes longer than many kernels run. So workers join a team, spin between launches, and return to
//! the pool when none comes. Each seat is dealt the same share of the tasks every time, which keeps its data in
//! its cache. Whoever is done takes from the others, so a worker that is late or busy elsewhere holds nobody up.

use std::cell::UnsafeCell;
use std::hint::spin_loop;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

/// Several times what it costs to wake a worker, and too short to matter to an idle machine.
const SPIN_TIME: Duration = Duration::from_micros(200);

/// Runs some tasks, on the seat with this number.
type Work<'a> = dyn Fn(Range<usize>, usize) + Sync + 'a;

static TEAM: LazyLock<Team> = LazyLock::new(|| Team {
    seats: (0..global_threads()).map(|_| Line::default()).collect(),
    is_taken: Line::default(),
    job: Line(UnsafeCell::new(Job { work: &|_, _| {}, tasks: 0, per_unit: 1 })),
    finished: Line::default(),
});

/// Those of rayon's global pool, even if the first call comes from inside another.
fn global_threads() -> usize {
    let from_outside = || std::thread::Builder::new().spawn(rayon::current_num_threads).ok()?.join().ok();
    rayon::current_thread_index().and_then(|_| from_outside()).unwrap_or_else(rayon::current_num_threads)
}

/// The most threads that run a kernel: rayon's number, which `RAYON_NUM_THREADS` sets.
pub fn thread_count() -> usize {
    TEAM.seats.len()
}

/// Keeps a value off its neighbours' cache lines, which are fetched in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Line<T>(T);

#[derive(Default)]
struct Seat {
    /// The units that nobody has claimed: the first in the high half, and the end in the low half.
    share: AtomicU64,
    /// A worker sits here, or has been asked to.
    is_filled: AtomicBool,
}

#[derive(Clone, Copy)]
struct Job {
    work: *const Work<'static>,
    tasks: usize,
    /// Tasks in a unit. More than 1 only if their number does not fit half a share.
    per_unit: usize,
}

struct Team {
    /// The caller has the first.
    seats: Vec<Line<Seat>>,
    is_taken: Line<AtomicBool>,
    job: Line<UnsafeCell<Job>>,
    /// The units that are done.
    finished: Line<AtomicUsize>,
}

// SAFETY: `job` is written only by the caller that took the team, while no unit is unfinished, and is read only by
// holders of an unfinished unit. The work that it points to is `Sync`.
unsafe impl Sync for Team {}
// SAFETY: as above.
unsafe impl Send for Team {}

/// Runs `work` over `0..tasks`. No two calls of it run at once with the same seat, which is below [`thread_count`].
pub(crate) fn run(tasks: usize, work: &Work<'_>) {
    let team = &*TEAM;
    if tasks < 2 || team.seats.len() < 2 || team.is_taken.0.swap(true, Acquire) {
        return work(0..tasks, 0);
    }
    let per_unit = tasks.div_ceil(u32::MAX as usize);
    let units = tasks.div_ceil(per_unit);
    // SAFETY: the team is ours and no unit is unfinished. This function returns only when all are finished again,
    // so `work` outlives every use of the pointer.
    unsafe {
        *team.job.0.get() = Job { work: std::mem::transmute::<&Work<'_>, *const Work<'static>>(work), tasks, per_unit }
    };
    team.finished.0.store(0, Relaxed);
    // Helpers come from the caller's pool, which may be smaller.
    let seats = team.seats.len().min(units).min(rayon::current_num_threads());
    for (number, Line(seat)) in team.seats[..seats].iter().enumerate().rev() {
        let edge = |number: usize| (units as u64 * number as u64).div_ceil(seats as u64);
        seat.share.store(edge(number) << 32 | edge(number + 1), Release);
        if number > 0 && !seat.is_filled.load(Relaxed) {
            seat.is_filled.store(true, Relaxed);
            rayon::spawn(move || TEAM.serve(number));
        }
    }
    team.work(0);
    while !(0..1 << 12).any(|_| or_pause(team.finished.0.load(Acquire) == units)) {
        // The thread that we wait for may need this core.
        std::thread::yield_now();
    }
    team.is_taken.0.store(false, Release);
}

/// One step of a spin: whether `is_ready`, pausing if not.
fn or_pause(is_ready: bool) -> bool {
    if !is_ready {
        spin_loop();
    }
    is_ready
}

impl Seat {
    /// Takes part of what is left: from the front for the seat's own thread, and from the back for others.
    fn claim(&self, is_own: bool) -> Option<Range<usize>> {
        let mut claimed = 0..0;
        let take = |share: u64| {
            let (first, end) = (share >> 32, share & u64::from(u32::MAX));
            let count = (end - first).div_ceil(4);
            claimed = if is_own { first..first + count } else { end - count..end };
            (count > 0).then(|| if is_own { share + (count << 32) } else { share - count })
        };
        self.share.fetch_update(AcqRel, Relaxed, take).ok()?;
        Some(claimed.start as usize..claimed.end as usize)
    }
}

impl Team {
    /// Runs the seat's share, and then what is left of the others'.
    fn work(&self, own: usize) {
        for number in (own..self.seats.len()).chain(0..own) {
            let mut done = 0;
            while let Some(units) = self.seats[number].0.claim(number == own) {
                // SAFETY: these units are unfinished, so the job stays as it is, and its work is alive.
                let (work, Job { tasks, per_unit, .. }) = unsafe { (&*(*self.job.0.get()).work, *self.job.0.get()) };
                work(units.start * per_unit..tasks.min(units.end * per_unit), own);
                done += units.len();
            }
            if done > 0 {
                self.finished.0.fetch_add(done, Release);
            }
        }
    }

    fn serve(&self, number: usize) {
        let seat = &self.seats[number].0;
        let has_share = || {
            let share = seat.share.load(Relaxed);
            share >> 32 != share & u64::from(u32::MAX)
        };
        let mut idle_since = Instant::now();
        while idle_since.elapsed() < SPIN_TIME {
            if (0..64).any(|_| or_pause(has_share())) {
                self.work(number);
                idle_since = Instant::now();
            }
        }
        seat.is_filled.store(false, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_with_callers_at_once() {
        let caller = || {
            for tasks in (0..200).cycle().take(3000) {
                let counts: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                let seats: Vec<AtomicBool> = (0..thread_count()).map(|_| AtomicBool::new(false)).collect();
                let clashes = AtomicUsize::new(0);
                run(tasks, &|range, seat| {
                    clashes.fetch_add(seats[seat].swap(true, AcqRel).into(), Relaxed);
                    range.for_each(|task| _ = counts[task].fetch_add(1, Relaxed));
                    seats[seat].store(false, Release);
                });
                assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
                assert_eq!(clashes.load(Relaxed), 0);
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(caller)));
    }
}
