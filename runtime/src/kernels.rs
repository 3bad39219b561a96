//! What each kind of device does for a module, and what they share in doing it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tenweft_abi::plan::{Argument, Formula, Kernel, Launch, Phase, Storage};
use tenweft_abi::{Error, Plan, Result};

use crate::gpu::Memory;

/// A plan's kernels, loaded on a device.
pub trait Kernels: Send + Sync {
    fn workspace(self: Arc<Self>) -> Box<dyn Workspace>;
}

/// The memory of one run of a phase. Kept from call to call, so that a call allocates nothing.
pub trait Workspace: Send + Sync {
    /// Runs some `launches` of `phase`, or on a GPU queues them. `locate` gives the addresses of the buffers that are not in its slots.
    ///
    /// # Safety
    /// `plan` must be that of the kernels, and `phase` the same each time. `sizes` must have passed the plan's checks, and
    /// each buffer must be on the device, with the dtype and shape that they imply. An output must not be in use elsewhere.
    unsafe fn run(
        &mut self,
        plan: &Plan,
        phase: &Phase,
        launches: Range<usize>,
        sizes: &[i64],
        locate: &mut Locate<'_>,
        times: Times<'_>,
    ) -> Result<()>;

    /// The address of a slot, after a run of any of its launches.
    fn slot(&self, slot: usize) -> usize;
}

pub(crate) type Locate<'a> = dyn FnMut(Storage) -> Option<usize> + 'a;

/// If given, each launch is timed by itself, and has a place here.
pub(crate) type Times<'a> = Option<&'a mut [Duration]>;

/// A number of bytes or of tasks.
pub(crate) fn count(formula: &Formula, sizes: &[i64]) -> Result<usize> {
    let value = formula.evaluate(sizes).and_then(|value| usize::try_from(value.max(0)).ok());
    value.ok_or_else(|| {
        Error::system("with these sizes, a temporary array or a number of tasks is larger than any memory")
    })
}

/// The blocks of a launch on a GPU.
pub(crate) fn blocks(kernel: &Kernel, sizes: &[i64]) -> Result<usize> {
    let (blocks, most) = (count(&kernel.tasks, sizes)?, i32::MAX as usize);
    if blocks > most {
        let message = format!("{} needs {blocks} blocks, and a GPU's grid has at most {most}", kernel.symbol);
        return Err(Error::invalid(message).help("give each block more of the work"));
    }
    Ok(blocks)
}

/// Makes a GPU's `slots` large enough for a phase. They are kept from call to call.
pub(crate) fn grow_slots<M: Memory>(
    slots: &mut Vec<M>,
    phase: &Phase,
    sizes: &[i64],
    allocate: impl Fn(usize) -> Result<M>,
) -> Result<()> {
    for (number, bytes) in phase.slots.iter().enumerate() {
        let bytes = count(bytes, sizes)?;
        if slots.get(number).is_none_or(|slot| slot.bytes() < bytes) {
            slots.truncate(number);
            slots.push(allocate(bytes).map_err(|error| error.context("temporary arrays"))?);
        }
    }
    Ok(())
}

/// If the launches have assertions, waits for the GPU, and gives the first that failed.
pub(crate) fn check_assertions<'a>(launches: &[Launch], slot: impl Fn(usize) -> &'a dyn Memory) -> Result<()> {
    for launch in launches {
        let Some((position, message)) = &launch.assertion else { continue };
        let (Storage::Bound(number) | Storage::Temporary(number)) = launch.arguments[*position].storage else {
            unreachable!("an assertion is never an output")
        };
        let mut has_failed = [0];
        slot(number).read(&mut has_failed)?;
        if has_failed != [0] {
            return Err(Error::invalid(message));
        }
    }
    Ok(())
}

/// The address that a kernel is given. `slot` gives those of the running phase's own slots.
pub(crate) fn address(argument: &Argument, locate: &mut Locate<'_>, slot: impl FnOnce(usize) -> usize) -> usize {
    let start = match (locate(argument.storage), argument.storage) {
        (Some(start), _) => start,
        (None, Storage::Bound(number) | Storage::Temporary(number)) => slot(number),
        (None, other) => unreachable!("{other:?} is not available in this phase"),
    };
    start.wrapping_add_signed(argument.offset as isize)
}
