//! What each kind of device does for a module, and what they share in doing it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tenweft_abi::plan::{Argument, Formula, Kernel, Launch, Phase, Storage};
use tenweft_abi::{Error, Plan, Result};

use crate::Location;

/// A plan's kernels, loaded on a device.
pub trait Kernels: Send + Sync {
    fn workspace(self: Arc<Self>) -> Box<dyn Workspace>;

    /// The memory that the threads of these launches need for themselves. A GPU's have their own.
    fn scratch_bytes(&self, _plan: &Plan, _launches: &[Launch], _sizes: &[i64]) -> Result<usize> {
        Ok(0)
    }
}

/// What a device has worked out for one phase. It is kept from call to call, so that a call allocates nothing.
pub trait Workspace: Send + Sync {
    /// Runs the launches, or on a GPU queues them.
    ///
    /// # Safety
    /// The plan must be that of the kernels, and the phase the same each time. The sizes must have passed the plan's checks,
    /// and each buffer must be on the device, with the dtype and shape that they imply. What is written must not be in use elsewhere.
    unsafe fn run(&mut self, run: &Run<'_>, times: Times<'_>) -> Result<()>;
}

/// Some launches of a phase, and their memory.
pub struct Run<'a> {
    pub plan: &'a Plan,
    pub phase: &'a Phase,
    pub launches: Range<usize>,
    pub sizes: &'a [i64],
    /// Gives the address of each buffer.
    pub locate: &'a dyn Fn(Storage) -> usize,
    /// The address of [`Kernels::scratch_bytes`] bytes.
    pub scratch: usize,
}

impl Run<'_> {
    /// Each launch, with its position in the phase.
    pub fn launches(&self) -> impl Iterator<Item = (usize, &Launch)> {
        self.launches.clone().zip(&self.phase.launches[self.launches.clone()])
    }

    /// The bytes from the start of an argument's buffer to what the kernel is given.
    pub fn offset(&self, argument: &Argument) -> Result<i64> {
        let Some(formula) = &argument.sized_offset else { return Ok(argument.offset) };
        let bytes =
            formula.evaluate(self.sizes).ok_or_else(|| Error::system("with these sizes, an index overflows"))?;
        Ok(argument.offset.wrapping_add(bytes))
    }

    /// The address that a kernel is given.
    pub fn address(&self, argument: &Argument) -> Result<usize> {
        Ok((self.locate)(argument.storage).wrapping_add_signed(self.offset(argument)? as isize))
    }
}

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

/// Gives the first of the launches' assertions that failed. If there are any, it waits for a GPU.
///
/// # Safety
/// The launches must have been run or queued at `location`, and their memory must still be there.
pub(crate) unsafe fn check_assertions(run: &Run<'_>, location: Location) -> Result<()> {
    for (_, launch) in run.launches() {
        if let Some(assertion) = &launch.assertion {
            let address = run.address(&launch.arguments[assertion.argument()])?;
            // SAFETY: the argument points at the value that the launch wrote.
            assertion.check(|value| unsafe { location.read(address, value) })?;
        }
    }
    Ok(())
}
