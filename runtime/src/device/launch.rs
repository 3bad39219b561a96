//! How a backend loads a plan's kernels, and runs them.
//!
//! A backend never reads a plan's phases. The walker does that for every backend, and hands over batches in which each
//! formula and each storage has become a number.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use tenweft_abi::Result;
use tenweft_abi::plan::{Kernel, Unit};

use crate::compile::{Binary, Compiler};

/// A device with its compiler. It prints as the hardware and the compiler.
pub trait Loader: fmt::Display + Send + Sync {
    /// `None` if the driver takes source, and caches what it makes of that by itself.
    fn compiler(&self) -> Option<&dyn Compiler>;

    /// Loads a plan's kernels. Each kernel's `unit` is a position in `units`.
    fn load(&self, kernels: &[Kernel], units: &[Code<'_>]) -> Result<Arc<dyn Kernels>>;
}

/// The code of some kernels. A [`Loader`] is given binaries if it has a compiler, and source if it has none.
#[derive(Clone, Copy)]
pub enum Code<'a> {
    Source(&'a Unit),
    Binary(&'a Binary),
}

impl<'a> Code<'a> {
    pub fn source(self) -> &'a Unit {
        let Self::Source(unit) = self else { unreachable!("a loader with a compiler asked for source") };
        unit
    }

    pub fn binary(self) -> &'a Binary {
        let Self::Binary(binary) = self else { unreachable!("a loader without a compiler asked for a binary") };
        binary
    }
}

/// A plan's kernels, loaded on a device.
pub trait Kernels: Send + Sync {
    /// A new launcher, which keeps the kernels loaded.
    fn launcher(self: Arc<Self>) -> Box<dyn Launcher>;
}

/// Runs launches of one phase, for one call at a time.
///
/// A launcher is kept from call to call, so that it can reuse its buffers and what it has recorded. The defaults suit a GPU.
pub trait Launcher: Send + Sync {
    /// The most tasks of a launch. On a GPU those are the blocks of a grid.
    fn max_tasks(&self) -> usize {
        i32::MAX as usize
    }

    /// The bytes that `launch` needs at [`Batch::scratch`]. A GPU's tasks use shared memory instead.
    fn scratch_bytes(&self, _launch: &SizedLaunch) -> usize {
        0
    }

    /// Runs the launches in order, or on a GPU queues them. Nothing waits between them.
    ///
    /// # Safety
    /// The batch must come from the kernels' plan, with sizes that have passed the plan's checks. Each buffer must be on
    /// the device, with the dtype and shape that the sizes imply. What is written must not be in use elsewhere.
    unsafe fn run(&mut self, batch: &Batch<'_>) -> Result<()>;

    /// Whether the launcher has [`Self::repeat_tasks`].
    fn can_repeat_tasks(&self) -> bool {
        false
    }

    /// Runs the launches in each of many steps. A thread takes one task through all of that, and waits for no other.
    ///
    /// # Safety
    /// As for [`Self::run`], in every step. The launches must be those of a loop with independent tasks.
    unsafe fn repeat_tasks(&mut self, _batch: &Batch<'_>, _repetition: &Repetition<'_>) {
        unreachable!("this launcher cannot repeat tasks")
    }
}

/// How a batch's addresses change from step to step. Both lists are in the order of [`Batch::addresses`].
pub struct Repetition<'a> {
    pub steps: usize,
    /// What the addresses would be in the first step if that were an odd step, in which states have traded places.
    pub odd_addresses: &'a [usize],
    /// The bytes that each step adds.
    pub strides: &'a [i64],
}

/// One or more consecutive launches, between which the host has nothing to do.
pub struct Batch<'a> {
    /// The plan's kernels.
    pub kernels: &'a [Kernel],
    /// The call's run-time sizes.
    pub sizes: &'a [i64],
    /// Each launch has at least one task.
    pub launches: &'a [SizedLaunch],
    /// The address that each argument points at, which is its buffer's address plus its offset.
    pub addresses: &'a [usize],
    /// The bytes from the start of each argument's buffer to where the argument points.
    pub offsets: &'a [i64],
    /// The address of as many bytes as [`Launcher::scratch_bytes`] asks for any of the launches.
    pub scratch: usize,
}

/// A launch whose formulas have been evaluated for a call's sizes.
pub struct SizedLaunch {
    /// The launch's position in its phase.
    pub position: usize,
    /// An index into [`Batch::kernels`].
    pub kernel: usize,
    pub tasks: usize,
    /// The scratch that one task uses. On a GPU that is shared memory.
    pub task_bytes: usize,
    /// Where the launch's arguments are in [`Batch::addresses`] and [`Batch::offsets`].
    pub arguments: Range<usize>,
}

impl Batch<'_> {
    /// Tells the batches of a phase apart, so that a launcher can keep something for each from call to call.
    ///
    /// The batches of a long loop may share a key. A launch of a loop may occur several times in one batch.
    pub fn key(&self) -> usize {
        self.launches[0].position
    }

    /// The address of the buffer that an argument points into. `argument` is an index into [`Self::addresses`].
    pub fn buffer(&self, argument: usize) -> usize {
        self.addresses[argument].wrapping_sub(self.offsets[argument] as usize)
    }

    /// The values of the run-time sizes that a launch's kernel uses.
    pub fn sizes_of(&self, launch: &SizedLaunch) -> impl Iterator<Item = i64> {
        self.kernels[launch.kernel].sizes.iter().map(|&size| self.sizes[size])
    }
}
