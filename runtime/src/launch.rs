//! Lays out one phase of a plan for given sizes, and runs its launches.

use tenweft_abi::plan::{Formula, Phase, Storage};
use tenweft_abi::{DType, Error, HostArray, Plan, Result};

use crate::library::Function;
use crate::team;

/// Threads' scratch areas are this far apart at least, so that none prefetches another's.
const PAGE: usize = 4096;

/// The memory of one run of a phase. Kept from call to call, so that a call allocates nothing.
#[derive(Default)]
pub(crate) struct Workspace {
    /// What it is laid out for.
    sizes: Option<Vec<i64>>,
    pub arena: Arena,
    scratch: Arena,
    /// For each kernel that the phase launches.
    tasks: Vec<usize>,
    arguments: Vec<usize>,
}

/// One allocation, cut into slots.
#[derive(Default)]
pub(crate) struct Arena {
    memory: Option<HostArray>,
    offsets: Vec<usize>,
}

impl Arena {
    fn lay_out(&mut self, slots: impl Iterator<Item = Result<usize>>) -> Result<()> {
        self.offsets.clear();
        let mut total = 0_usize;
        for bytes in slots {
            self.offsets.push(total);
            total = total.saturating_add(bytes?);
        }
        if self.memory.as_ref().is_none_or(|memory| memory.bytes().len() < total) {
            self.memory = None;
            self.memory =
                Some(HostArray::zeros(&[total], DType::U8).map_err(|error| error.context("temporary arrays"))?);
        }
        Ok(())
    }

    /// For reading only.
    pub fn slot(&self, slot: usize) -> *mut u8 {
        self.memory
            .as_ref()
            .map_or(std::ptr::null(), |memory| memory.bytes().as_ptr())
            .wrapping_add(self.offsets[slot])
            .cast_mut()
    }

    fn slot_mut(&mut self, slot: usize) -> *mut u8 {
        self.memory
            .as_mut()
            .map_or(std::ptr::null_mut(), |memory| memory.bytes_mut().as_mut_ptr())
            .wrapping_add(self.offsets[slot])
    }
}

impl Workspace {
    fn prepare(&mut self, plan: &Plan, phase: &Phase, sizes: &[i64]) -> Result<()> {
        let count = |formula: &Formula| {
            let value = formula.evaluate(sizes).and_then(|value| usize::try_from(value.max(0)).ok());
            value.ok_or_else(|| {
                Error::system("with these sizes, a temporary array or a number of tasks is larger than any memory")
            })
        };
        let mut known = self.sizes.take().unwrap_or_default();
        self.arena.lay_out(phase.slots.iter().map(count))?;
        self.tasks.resize(plan.kernels.len(), 0);
        let mut scratch = 0;
        for launch in &phase.launches {
            let kernel = &plan.kernels[launch.kernel];
            self.tasks[launch.kernel] = count(&kernel.tasks)?;
            scratch = count(&kernel.scratch)?.next_multiple_of(PAGE).max(scratch);
        }
        self.scratch.lay_out((0..team::thread_count()).map(|_| Ok(scratch)))?;
        sizes.clone_into(&mut known);
        self.sizes = Some(known);
        Ok(())
    }

    /// Runs `phase`. `locate` gives the buffers that are not in its arena.
    ///
    /// # Safety
    /// `functions` must be the plan's kernels. `sizes` must have passed the plan's checks, and each buffer
    /// must have the dtype and shape that they imply. An output must not be in use elsewhere.
    pub unsafe fn run(
        &mut self,
        (plan, functions): (&Plan, &[Function]),
        phase: &Phase,
        sizes: &[i64],
        mut locate: impl FnMut(Storage) -> Option<*mut u8>,
    ) -> Result<()> {
        if self.sizes.as_deref() != Some(sizes) {
            self.prepare(plan, phase, sizes)?;
        }
        let arena = if phase.slots.is_empty() { std::ptr::null_mut() } else { self.arena.slot_mut(0) };
        let scratch = self.scratch.slot_mut(0).expose_provenance();
        for launch in &phase.launches {
            self.arguments.clear();
            for argument in &launch.arguments {
                let start = match (locate(argument.storage), argument.storage) {
                    (Some(start), _) => start,
                    (None, Storage::Bound(slot) | Storage::Temporary(slot)) => {
                        arena.wrapping_add(self.arena.offsets[slot])
                    }
                    (None, other) => unreachable!("{other:?} is not available in this phase"),
                };
                self.arguments.push(start.wrapping_offset(argument.offset as isize).expose_provenance());
            }
            let (function, arguments, seats) =
                (functions[launch.kernel], &self.arguments[..], &self.scratch.offsets[..]);
            team::run(self.tasks[launch.kernel], &|tasks, seat| {
                let scratch = std::ptr::with_exposed_provenance_mut(scratch + seats[seat]);
                for task in tasks {
                    // SAFETY: the compiler proved the kernel's accesses in bounds for these sizes, tasks write
                    // different elements, and the seat's scratch is used by nobody else.
                    unsafe { function(arguments.as_ptr().cast(), sizes.as_ptr(), task as i64, scratch) };
                }
            });
            if let Some((position, failure)) = &launch.assertion {
                // SAFETY: the argument points at the one byte that the launch has just finished writing.
                if unsafe { *std::ptr::with_exposed_provenance::<u8>(arguments[*position]) } != 0 {
                    return Err(Error::invalid(failure));
                }
            }
        }
        Ok(())
    }
}
