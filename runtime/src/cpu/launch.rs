//! Runs a plan's launches on the CPU.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use tenweft_abi::plan::{Kernel, Launch};
use tenweft_abi::{Plan, Result};

use super::library::{Function, Library};
use super::{Compiler, team};
use crate::compile::compile_all;
use crate::kernels::{Kernels, Run, Times, Workspace, count};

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
        Box::new(Launcher { kernels: self, sizes: Vec::new(), extents: Vec::new(), arguments: Vec::new() })
    }

    fn scratch_bytes(&self, plan: &Plan, launches: &[Launch], sizes: &[i64]) -> Result<usize> {
        let mut most = 0;
        for launch in launches {
            let extent = Extent::of(&plan.kernels[launch.kernel], sizes)?;
            let seats = extent.tasks.min(team::thread_count());
            most = extent.seat_bytes.saturating_mul(seats).max(most);
        }
        Ok(most)
    }
}

/// How much there is of a kernel's launch.
#[derive(Clone, Copy)]
struct Extent {
    tasks: usize,
    /// The scratch of each thread that takes part.
    seat_bytes: usize,
}

impl Extent {
    fn of(kernel: &Kernel, sizes: &[i64]) -> Result<Self> {
        Ok(Self {
            tasks: count(&kernel.tasks, sizes)?,
            seat_bytes: count(&kernel.scratch, sizes)?.next_multiple_of(PAGE),
        })
    }
}

struct Launcher {
    kernels: Arc<Functions>,
    /// Those of the last run.
    sizes: Vec<i64>,
    /// For each kernel that has been launched with those sizes.
    extents: Vec<Option<Extent>>,
    arguments: Vec<usize>,
}

impl Workspace for Launcher {
    unsafe fn run(&mut self, run: &Run<'_>, mut times: Times<'_>) -> Result<()> {
        let Run { plan, sizes, scratch, .. } = *run;
        if self.sizes != sizes {
            sizes.clone_into(&mut self.sizes);
            self.extents.clear();
        }
        self.extents.resize(plan.kernels.len(), None);
        for (position, launch) in run.launches() {
            let start = times.is_some().then(Instant::now);
            let extent = match &mut self.extents[launch.kernel] {
                Some(extent) => *extent,
                unknown => *unknown.insert(Extent::of(&plan.kernels[launch.kernel], sizes)?),
            };
            self.arguments.clear();
            for argument in &launch.arguments {
                self.arguments.push(run.address(argument)?);
            }
            let function = self.kernels.functions[launch.kernel];
            let arguments = &self.arguments[..];
            team::run(extent.tasks, &|tasks, seat| {
                let scratch = std::ptr::with_exposed_provenance_mut(scratch + seat * extent.seat_bytes);
                for task in tasks {
                    // SAFETY: the compiler proved the kernel's accesses in bounds for these sizes, tasks write
                    // different elements, and the seat's scratch is used by nobody else.
                    unsafe { function(arguments.as_ptr().cast(), sizes.as_ptr(), task as i64, scratch) };
                }
            });
            if let (Some(times), Some(start)) = (&mut times, start) {
                times[position] = start.elapsed();
            }
        }
        Ok(())
    }
}
