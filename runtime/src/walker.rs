//! The one walker of a plan's phases, for every backend.
//!
//! It works in two steps. [`Walker::lay_out`] evaluates a phase's formulas for some sizes, and cuts the phase wherever
//! the host has something to do. That is needed again only when the sizes change. For example:
//!
//! ```text
//! phase:  launch 0, launch 1 (checks indices), launch 2 (no tasks), all_reduce, launch 3
//! steps:  Launches [0, 1], Assertion of 1, Exchange 0, Launches [3]
//! ```
//!
//! [`Walker::walk`] then takes the steps for one call. It fills in the addresses of each run of launches, and gives the
//! run to the backend's [`Launcher`] as one [`Batch`]. A backend sees nothing else of the phase. So a new kind of control
//! flow, such as a loop, is a new [`Step`] that submits batches, and needs no change to any backend.
//!
//! A walker keeps its lists from call to call, so a warm call allocates nothing here.

use std::ops::Range;
use std::time::Duration;

use tenweft_abi::plan::{Argument, Exchange, Kernel, Launch, Phase, Storage};
use tenweft_abi::{Error, Result};

use crate::collective::{Agenda, Request};
use crate::device::{Batch, Launcher, Location, SizedLaunch};

/// What is walked: some launches of a phase, with the sizes of a call.
pub(crate) struct Route<'a> {
    /// The plan's kernels.
    pub kernels: &'a [Kernel],
    pub phase: &'a Phase,
    /// The positions of the launches. They must be all of a phase that has exchanges.
    pub launches: Range<usize>,
    pub sizes: &'a [i64],
}

/// The memory of one walk.
pub(crate) struct Buffers<'a> {
    /// Gives the address of each buffer.
    pub locate: &'a dyn Fn(Storage) -> usize,
    /// The address of as many bytes as [`Walker::lay_out`] asked for.
    pub scratch: usize,
}

enum Step {
    /// Runs these of the walker's `launches`, of which there is at least one.
    Launches(Range<usize>),
    /// Reads what the phase's launch at this position has reported. On a GPU that waits for the launch.
    Assertion(usize),
    /// Runs the phase's exchange at this position.
    Exchange(usize),
}

/// Walks one phase of one plan, for one call at a time.
pub(crate) struct Walker {
    launcher: Box<dyn Launcher>,
    location: Location,
    steps: Vec<Step>,
    /// The launches that have tasks.
    launches: Vec<SizedLaunch>,
    /// The storage of each argument of `launches`. `offsets` and `addresses` are in the same order.
    storages: Vec<Storage>,
    offsets: Vec<i64>,
    /// Unlike the other lists, these are found anew in each walk.
    addresses: Vec<usize>,
}

impl Walker {
    pub fn new(launcher: Box<dyn Launcher>, location: Location) -> Self {
        Self {
            launcher,
            location,
            steps: Vec::new(),
            launches: Vec::new(),
            storages: Vec::new(),
            offsets: Vec::new(),
            addresses: Vec::new(),
        }
    }

    /// Works out the steps of `route`, and gives the bytes of scratch that its launches need.
    pub fn lay_out(&mut self, route: &Route<'_>) -> Result<usize> {
        self.steps.clear();
        self.launches.clear();
        self.storages.clear();
        self.offsets.clear();
        let mut start = route.launches.start;
        for (number, exchange) in route.phase.exchanges.iter().enumerate() {
            self.add_launches(route, start..exchange.position)?;
            self.steps.push(Step::Exchange(number));
            start = exchange.position;
        }
        self.add_launches(route, start..route.launches.end)?;
        self.addresses.resize(self.offsets.len(), 0);
        Ok(self.launches.iter().map(|launch| self.launcher.scratch_bytes(launch)).max().unwrap_or(0))
    }

    /// Adds one step for the launches, and after it a step for each of their assertions.
    ///
    /// Launches are safe to run after an assertion has failed, so a GPU is not made to wait between them. But a rank must
    /// know of its failure before it enters an exchange.
    fn add_launches(&mut self, route: &Route<'_>, positions: Range<usize>) -> Result<()> {
        let first = self.launches.len();
        for position in positions.clone() {
            self.add_launch(route, position)?;
        }
        if self.launches.len() > first {
            self.steps.push(Step::Launches(first..self.launches.len()));
        }
        for position in positions {
            if route.phase.launches[position].assertion.is_some() {
                self.steps.push(Step::Assertion(position));
            }
        }
        Ok(())
    }

    fn add_launch(&mut self, route: &Route<'_>, position: usize) -> Result<()> {
        let launch = &route.phase.launches[position];
        let kernel = &route.kernels[launch.kernel];
        let tasks = kernel.tasks.count(route.sizes)?;
        if tasks == 0 {
            return Ok(());
        }
        let max_tasks = self.launcher.max_tasks();
        if tasks > max_tasks {
            let message = format!("{} needs {tasks} blocks, and a GPU's grid has at most {max_tasks}", kernel.symbol);
            return Err(Error::invalid(message).help("give each block more of the work"));
        }
        let first_argument = self.offsets.len();
        for argument in &launch.arguments {
            self.storages.push(argument.storage);
            self.offsets.push(offset(argument, route.sizes)?);
        }
        self.launches.push(SizedLaunch {
            position,
            kernel: launch.kernel,
            tasks,
            task_bytes: kernel.scratch.count(route.sizes)?,
            arguments: first_argument..self.offsets.len(),
        });
        Ok(())
    }

    /// Takes the steps. With `times`, which has a place for each launch of the phase, each launch is timed by itself.
    ///
    /// # Safety
    /// `route` must be what was last laid out, and the rest of [`Launcher::run`]'s conditions must hold for `buffers`.
    pub unsafe fn walk(
        &mut self,
        route: &Route<'_>,
        buffers: &Buffers<'_>,
        agenda: &mut Agenda<'_>,
        mut times: Option<&mut [Duration]>,
    ) -> Result<()> {
        for step in 0..self.steps.len() {
            // SAFETY: the caller's promises are passed on, and the steps keep the phase's order.
            unsafe {
                match self.steps[step] {
                    Step::Launches(ref launches) => {
                        self.submit(launches.clone(), route, buffers, times.as_deref_mut())?
                    }
                    Step::Assertion(position) => self.check(&route.phase.launches[position], route.sizes, buffers)?,
                    Step::Exchange(number) => {
                        self.exchange(&route.phase.exchanges[number], route.sizes, buffers, agenda)?
                    }
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::walk`].
    unsafe fn submit(
        &mut self,
        launches: Range<usize>,
        route: &Route<'_>,
        buffers: &Buffers<'_>,
        times: Option<&mut [Duration]>,
    ) -> Result<()> {
        let launches = &self.launches[launches];
        let arguments = launches[0].arguments.start..launches[launches.len() - 1].arguments.end;
        for argument in arguments {
            let buffer = (buffers.locate)(self.storages[argument]);
            self.addresses[argument] = buffer.wrapping_add_signed(self.offsets[argument] as isize);
        }
        let batch = Batch {
            kernels: route.kernels,
            sizes: route.sizes,
            launches,
            addresses: &self.addresses,
            offsets: &self.offsets,
            scratch: buffers.scratch,
        };
        let Some(times) = times else {
            // SAFETY: the caller's promises are passed on.
            return unsafe { self.launcher.run(&batch) };
        };
        for launch in launches {
            let alone = Batch { launches: std::slice::from_ref(launch), ..batch };
            // SAFETY: as above, and the launches keep their order.
            times[launch.position] = self.location.time(&mut || unsafe { self.launcher.run(&alone) })?;
        }
        Ok(())
    }

    /// Gives the error that a launch has reported, if any.
    ///
    /// # Safety
    /// The launch must have been run or queued with these buffers.
    unsafe fn check(&self, launch: &Launch, sizes: &[i64], buffers: &Buffers<'_>) -> Result<()> {
        let Some(assertion) = &launch.assertion else { return Ok(()) };
        let argument = &launch.arguments[assertion.argument()];
        let address = (buffers.locate)(argument.storage).wrapping_add_signed(offset(argument, sizes)? as isize);
        // SAFETY: the argument points at the value that the launch wrote.
        assertion.check(|value| unsafe { self.location.read(address, value) })
    }

    /// # Safety
    /// As for [`Self::walk`], and the launches before the exchange must have been run or queued.
    unsafe fn exchange(
        &self,
        exchange: &Exchange,
        sizes: &[i64],
        buffers: &Buffers<'_>,
        agenda: &mut Agenda<'_>,
    ) -> Result<()> {
        let addresses: Vec<usize> =
            exchange.arguments.iter().map(|argument| (buffers.locate)(argument.storage)).collect();
        let request = Request::of_exchange(exchange, self.location, sizes, &addresses)?;
        // SAFETY: the buffers have the shapes that the sizes imply, and nothing else uses the result.
        unsafe { agenda.run(&request) }
    }
}

/// The bytes from the start of an argument's buffer to where the argument points.
fn offset(argument: &Argument, sizes: &[i64]) -> Result<i64> {
    let Some(formula) = &argument.sized_offset else { return Ok(argument.offset) };
    let bytes = formula.evaluate(sizes).ok_or_else(|| Error::system("with these sizes, an index overflows"))?;
    Ok(argument.offset.wrapping_add(bytes))
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use tenweft_abi::plan::{Assertion, Failures, Formula};

    use super::*;

    /// Describes each batch, and runs nothing.
    struct Recorder(Arc<Mutex<Vec<String>>>);

    impl Launcher for Recorder {
        fn scratch_bytes(&self, launch: &SizedLaunch) -> usize {
            launch.tasks * launch.task_bytes
        }

        unsafe fn run(&mut self, batch: &Batch<'_>) -> Result<()> {
            let launches = batch.launches.iter().map(|launch| {
                let argument = launch.arguments.start;
                let offset = batch.addresses[argument] - batch.buffer(argument);
                format!("#{} x{} +{offset}", launch.position, launch.tasks)
            });
            self.0.lock().unwrap().push(tenweft_abi::list(launches));
            Ok(())
        }
    }

    fn kernel(tasks: Formula) -> Kernel {
        Kernel {
            name: "k".into(),
            symbol: "k".into(),
            unit: 0,
            tasks,
            scratch: Formula::Constant(10),
            threads: [1; 3],
            sizes: Vec::new(),
            span: 0..0,
            key: None,
            bindings: Vec::new(),
        }
    }

    fn launch(kernel: usize, sized_offset: Option<Formula>, assertion: Option<Assertion>) -> Launch {
        let arguments = vec![Argument { storage: Storage::Temporary(0), offset: 0, sized_offset }];
        Launch { kernel, arguments, assertion, operations: Formula::Constant(0), bytes: Formula::Constant(0) }
    }

    /// The outcome and the batches of three launches: an assertion that finds `code`, `size` tasks, and an offset of `size`.
    fn walk(size: i64, code: i64, is_timed: bool) -> (Result<usize>, Vec<String>) {
        let kernels = [kernel(Formula::Constant(1)), kernel(Formula::Size(0))];
        let assertion = Assertion::Code { argument: 0, failures: Failures(vec!["the index is".into()]) };
        let launches =
            vec![launch(0, None, Some(assertion)), launch(1, None, None), launch(0, Some(Formula::Size(0)), None)];
        let phase = Phase { launches, ..Phase::default() };
        let route = Route { kernels: &kernels, phase: &phase, launches: 0..3, sizes: &[size] };
        let buffers = Buffers { locate: &|_| std::ptr::from_ref(&code).expose_provenance(), scratch: 0 };
        let mut times = [Duration::ZERO; 3];
        let times = if is_timed { Some(&mut times[..]) } else { None };

        let batches = Arc::new(Mutex::new(Vec::new()));
        let mut walker = Walker::new(Box::new(Recorder(batches.clone())), Location::Host);
        let outcome = walker.lay_out(&route).and_then(|scratch_bytes| {
            // SAFETY: the recorder touches no memory, and the assertion reads `code`.
            unsafe { walker.walk(&route, &buffers, &mut Agenda::empty(), times) }?;
            Ok(scratch_bytes)
        });
        (outcome, batches.lock().unwrap().clone())
    }

    #[test]
    fn launches_go_in_one_batch_with_their_formulas_evaluated() {
        let (scratch_bytes, batches) = walk(8, Failures::NONE, false);
        assert_eq!(scratch_bytes.unwrap(), 80);
        assert_eq!(batches, ["#0 x1 +0, #1 x8 +0, #2 x1 +8"]);
    }

    #[test]
    fn a_launch_without_tasks_is_left_out() {
        assert_eq!(walk(0, Failures::NONE, false).1, ["#0 x1 +0, #2 x1 +0"]);
    }

    #[test]
    fn timed_launches_go_one_by_one() {
        assert_eq!(walk(8, Failures::NONE, true).1, ["#0 x1 +0", "#1 x8 +0", "#2 x1 +8"]);
    }

    #[test]
    fn an_assertion_is_read_after_its_whole_batch() {
        let (outcome, batches) = walk(8, 70, false);
        assert_eq!(outcome.unwrap_err().to_string(), "the index is 70");
        assert_eq!(batches, ["#0 x1 +0, #1 x8 +0, #2 x1 +8"]);
    }

    #[test]
    fn too_many_tasks_are_refused_before_any_launch() {
        let (outcome, batches) = walk(1 << 31, Failures::NONE, false);
        assert!(outcome.unwrap_err().to_string().contains("k needs 2147483648 blocks"));
        assert!(batches.is_empty());
    }
}
