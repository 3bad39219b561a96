//! Runs a batch on the CPU: each launch's tasks on the team, and the next launch when those are done.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use tenweft_abi::Result;

use super::library::{Function, Library};
use super::openmp::with_threads;
use crate::device::{Batch, Kernels, Launcher, Repetition, SizedLaunch};
use crate::threads::thread_count;

/// Threads' scratch areas are this far apart at least, so that no thread prefetches another's.
const PAGE_BYTES: usize = 4096;

/// A step whose launches have up to this many arguments in all is repeated without allocating.
const INLINE_ADDRESSES: usize = 256;

/// A plan's kernels.
pub(super) struct CpuKernels {
    functions: Vec<Function>,
    _libraries: Vec<Library>,
}

impl CpuKernels {
    /// `functions` has one function for each of the plan's kernels, and `libraries` are what holds their code.
    pub fn new(functions: Vec<Function>, libraries: Vec<Library>) -> Self {
        Self { functions, _libraries: libraries }
    }
}

impl Kernels for CpuKernels {
    fn launcher(self: Arc<Self>) -> Box<dyn Launcher> {
        Box::new(CpuLauncher { loaded: self })
    }
}

struct CpuLauncher {
    loaded: Arc<CpuKernels>,
}

/// The scratch of each thread that takes part in a launch.
fn seat_bytes(launch: &SizedLaunch) -> usize {
    launch.task_bytes.next_multiple_of(PAGE_BYTES)
}

impl Launcher for CpuLauncher {
    fn max_tasks(&self) -> usize {
        usize::MAX
    }

    fn scratch_bytes(&self, launch: &SizedLaunch) -> usize {
        let seats = launch.tasks.min(thread_count());
        seat_bytes(launch).saturating_mul(seats)
    }

    unsafe fn run(&mut self, batch: &Batch<'_>) -> Result<()> {
        let Batch { sizes, scratch, .. } = *batch;
        let most_tasks = batch.launches.iter().map(|launch| launch.tasks).max().unwrap_or(0);
        with_threads(most_tasks, &|run| {
            for launch in batch.launches {
                let function = self.loaded.functions[launch.kernel];
                let buffers = &batch.addresses[launch.arguments.clone()];
                let seat_bytes = seat_bytes(launch);
                run(launch.tasks, &|tasks, seat| {
                    let seat_scratch = std::ptr::with_exposed_provenance_mut(scratch + seat * seat_bytes);
                    for task in tasks {
                        // SAFETY: the compiler proved the kernel's accesses in bounds for these sizes, tasks write
                        // different elements, and the seat's scratch is used by nobody else.
                        unsafe { function(buffers.as_ptr().cast(), sizes.as_ptr(), task as i64, seat_scratch) };
                    }
                });
            }
        });
        Ok(())
    }

    fn can_repeat_tasks(&self) -> bool {
        true
    }

    unsafe fn repeat_tasks(&mut self, batch: &Batch<'_>, repetition: &Repetition<'_>) {
        let seat_bytes = batch.launches.iter().map(seat_bytes).max().unwrap_or(0);
        let take_steps = |tasks: Range<usize>, seat: usize| {
            let scratch = std::ptr::with_exposed_provenance_mut(batch.scratch + seat * seat_bytes);
            let mut addresses = SmallVec::<[usize; INLINE_ADDRESSES]>::from_slice(batch.addresses);
            for task in tasks {
                for step in 0..repetition.steps {
                    let starts = if step.is_multiple_of(2) { batch.addresses } else { repetition.odd_addresses };
                    for ((address, start), stride) in addresses.iter_mut().zip(starts).zip(repetition.strides) {
                        *address = start.wrapping_add_signed((*stride as isize).wrapping_mul(step as isize));
                    }
                    for launch in batch.launches {
                        let function = self.loaded.functions[launch.kernel];
                        let buffers = &addresses[launch.arguments.clone()];
                        // SAFETY: as in `run`, and no task needs what another task writes in any step.
                        unsafe { function(buffers.as_ptr().cast(), batch.sizes.as_ptr(), task as i64, scratch) };
                    }
                }
            }
        };
        let tasks = batch.launches[0].tasks;
        with_threads(tasks, &|run| run(tasks, &take_steps));
    }
}
