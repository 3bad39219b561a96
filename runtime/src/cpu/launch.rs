//! Lays out one phase of a plan for given sizes, and runs its launches.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use tenweft_abi::plan::Phase;
use tenweft_abi::{DType, Error, HostArray, Plan, Result};

use super::library::{Function, Library};
use super::{Compiler, team};
use crate::compile::compile_all;
use crate::kernels::{Kernels, Locate, Times, Workspace, address, count};

/// Threads' scratch areas are this far apart at least, so that none prefetches another's.
const PAGE: usize = 4096;

/// A plan's kernels.
pub(crate) struct Functions {
    functions: Vec<Function>,
    _libraries: Vec<Library>,
}

impl Functions {
    pub fn load(plan: &Plan, compiler: &Compiler) -> Result<Self> {
        let libraries = compile_all(&plan.units, |unit| Library::of(unit, compiler))?;
        let functions = plan.kernels.iter().map(|kernel| libraries[kernel.unit].function(&kernel.symbol));
        Ok(Self { functions: functions.collect::<Result<_>>()?, _libraries: libraries })
    }

    /// Those in the `table` of the exported library at `path`, which holds `bytes`.
    pub fn exported(plan: &Plan, path: &Path, bytes: &[u8], table: &str) -> Result<Self> {
        let library = Library::of_copy(path, bytes)?;
        Ok(Self { functions: library.functions(table, plan.kernels.len())?, _libraries: vec![library] })
    }
}

impl Kernels for Functions {
    fn workspace(self: Arc<Self>) -> Box<dyn Workspace> {
        let (sizes, arena, scratch, tasks, arguments) = Default::default();
        Box::new(Launcher { kernels: self, sizes, arena, scratch, tasks, arguments })
    }
}

struct Launcher {
    kernels: Arc<Functions>,
    /// What it is laid out for.
    sizes: Option<Vec<i64>>,
    arena: Arena,
    scratch: Arena,
    /// For each kernel that the phase launches.
    tasks: Vec<usize>,
    arguments: Vec<usize>,
}

/// One allocation, cut into slots.
#[derive(Default)]
struct Arena {
    memory: Option<HostArray>,
    /// The address of `memory`.
    start: usize,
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
            let memory = HostArray::zeros(&[total], DType::U8).map_err(|error| error.context("temporary arrays"))?;
            self.start = self.memory.insert(memory).bytes_mut().as_mut_ptr().expose_provenance();
        }
        Ok(())
    }

    fn slot(&self, slot: usize) -> usize {
        self.start + self.offsets[slot]
    }
}

impl Launcher {
    fn prepare(&mut self, plan: &Plan, phase: &Phase, sizes: &[i64]) -> Result<()> {
        let count = |formula| count(formula, sizes);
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
}

impl Workspace for Launcher {
    fn slot(&self, slot: usize) -> usize {
        self.arena.slot(slot)
    }

    unsafe fn run(
        &mut self,
        plan: &Plan,
        phase: &Phase,
        launches: Range<usize>,
        sizes: &[i64],
        locate: &mut Locate<'_>,
        mut times: Times<'_>,
    ) -> Result<()> {
        if self.sizes.as_deref() != Some(sizes) {
            self.prepare(plan, phase, sizes)?;
        }
        for (number, launch) in launches.clone().zip(&phase.launches[launches]) {
            let start = times.is_some().then(Instant::now);
            self.arguments.clear();
            self.arguments.extend(launch.arguments.iter().map(|it| address(it, locate, |slot| self.arena.slot(slot))));
            let (function, arguments, seats) =
                (self.kernels.functions[launch.kernel], &self.arguments[..], &self.scratch);
            team::run(self.tasks[launch.kernel], &|tasks, seat| {
                let scratch = std::ptr::with_exposed_provenance_mut(seats.slot(seat));
                for task in tasks {
                    // SAFETY: the compiler proved the kernel's accesses in bounds for these sizes, tasks write
                    // different elements, and the seat's scratch is used by nobody else.
                    unsafe { function(arguments.as_ptr().cast(), sizes.as_ptr(), task as i64, scratch) };
                }
            });
            times.iter_mut().zip(start).for_each(|(times, start)| times[number] = start.elapsed());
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
