//! The one walker of a plan's phases, for every backend.
//!
//! It works in two steps. [`Walker::lay_out`] evaluates a phase's formulas for some sizes, which is needed again only when
//! the sizes change. [`Walker::walk`] then takes the [`layout`]'s actions for one call. It queues launches with their
//! addresses filled in, those of a loop once for each step. When the host has something to do, the queue goes to the
//! backend's [`Launcher`] as one [`Batch`]. A backend sees nothing else of the phase.
//!
//! A walker keeps its lists from call to call, so a warm call allocates nothing here.

mod layout;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::time::Duration;

pub(crate) use layout::Route;
use layout::{Action, Layout, SizedArgument, offset};
use tenweft_abi::Result;
use tenweft_abi::plan::{Exchange, Launch, Measurement, Phase, Storage};

use crate::collective::{Agenda, Request};
use crate::device::{Batch, Launcher, Location, Repetition, SizedLaunch};

/// A loop submits the queue once it holds this many launches, so that memory does not grow with the number of steps.
const MAX_QUEUED_LAUNCHES: usize = 2048;

/// The host must wait to learn whether a loop on a GPU has stopped, so it asks only once in this many steps.
const GPU_STEPS_BETWEEN_LOOKS: usize = 16;

/// The memory of one walk.
pub(crate) struct Buffers<'a> {
    /// Gives the address of each buffer.
    pub locate: &'a dyn Fn(Storage) -> usize,
    /// The address of as many bytes as [`Walker::lay_out`] asked for.
    pub scratch: usize,
}

/// How often one launch of a phase ran in a call, and for how long in all.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timing {
    pub runs: usize,
    pub time: Duration,
}

/// Walks one phase of one plan, for one call at a time.
pub(crate) struct Walker {
    launcher: Box<dyn Launcher>,
    location: Location,
    layout: Layout,
    queue: Queue,
    progress: Progress,
}

/// The launches that have not been submitted yet. The fields are as in [`Batch`] and [`Repetition`].
#[derive(Default)]
struct Queue {
    launches: Vec<SizedLaunch>,
    addresses: Vec<usize>,
    offsets: Vec<i64>,
    odd_addresses: Vec<usize>,
    strides: Vec<i64>,
}

/// How far the loops have come.
#[derive(Default)]
struct Progress {
    /// The steps that each loop has taken.
    steps: Vec<i64>,
    /// For each temporary slot, the slot whose memory it has. This is empty for a phase without loops.
    slots: Vec<usize>,
}

impl Walker {
    pub fn new(launcher: Box<dyn Launcher>, location: Location) -> Self {
        Self { launcher, location, layout: Layout::default(), queue: Queue::default(), progress: Progress::default() }
    }

    /// Works out the actions of `route`, and gives the bytes of scratch that its launches need.
    pub fn lay_out(&mut self, route: &Route<'_>) -> Result<usize> {
        self.layout.fill(route, &*self.launcher)?;
        Ok(self.layout.launches.iter().map(|launch| self.launcher.scratch_bytes(launch)).max().unwrap_or(0))
    }

    /// Takes the actions. With `timings`, which has a place for each launch of the phase, each launch is timed by itself.
    ///
    /// # Safety
    /// `route` must be what was last laid out, and the rest of [`Launcher::run`]'s conditions must hold for `buffers`.
    pub unsafe fn walk(
        &mut self,
        route: &Route<'_>,
        buffers: &Buffers<'_>,
        agenda: &mut Agenda<'_>,
        timings: Option<&mut [Timing]>,
    ) -> Result<()> {
        let Self { launcher, location, layout, queue, progress } = self;
        queue.clear();
        // A later segment finds each state in the slot where an earlier segment's loop has left it.
        if route.launches.start == 0 {
            progress.restart(route.phase);
        }
        let mut walk =
            Walk { launcher: &mut **launcher, location: *location, layout, queue, progress, route, buffers, timings };
        // SAFETY: the caller's promises are passed on.
        unsafe {
            walk.take(&layout.actions, agenda)?;
            walk.submit()
        }
    }

    /// The value that the last launch of a segment has measured.
    ///
    /// # Safety
    /// The segment must have been walked just now, with this `route` and these `buffers`.
    pub unsafe fn read(&self, measurement: Measurement, route: &Route<'_>, buffers: &Buffers<'_>) -> Result<i64> {
        let argument = &route.phase.launches[measurement.launch].arguments[measurement.argument];
        let address = (buffers.locate)(argument.storage).wrapping_add_signed(offset(argument, route.sizes)? as isize);
        let mut value = [0; size_of::<i64>()];
        // SAFETY: the argument points at the value that the launch wrote, and is no state's, so its slot has not moved.
        unsafe { self.location.read(address, &mut value) }?;
        Ok(i64::from_ne_bytes(value))
    }
}

impl Queue {
    fn clear(&mut self) {
        self.launches.clear();
        self.addresses.clear();
        self.offsets.clear();
        self.odd_addresses.clear();
        self.strides.clear();
    }

    fn batch<'a>(&'a self, route: &Route<'a>, buffers: &Buffers<'_>) -> Batch<'a> {
        Batch {
            kernels: route.kernels,
            sizes: route.sizes,
            launches: &self.launches,
            addresses: &self.addresses,
            offsets: &self.offsets,
            scratch: buffers.scratch,
        }
    }
}

impl Progress {
    fn restart(&mut self, phase: &Phase) {
        if !phase.loops.is_empty() {
            self.steps.resize(phase.loops.len(), 0);
            self.slots.clear();
            self.slots.extend(0..phase.slots.len());
        }
    }

    fn swap(&mut self, pairs: &[[usize; 2]]) {
        for &[first, second] in pairs {
            self.slots.swap(first, second);
        }
    }
}

/// One call's walk. For each of its unsafe methods, the conditions are those of [`Walker::walk`].
struct Walk<'a> {
    launcher: &'a mut dyn Launcher,
    location: Location,
    layout: &'a Layout,
    queue: &'a mut Queue,
    progress: &'a mut Progress,
    route: &'a Route<'a>,
    buffers: &'a Buffers<'a>,
    timings: Option<&'a mut [Timing]>,
}

impl Walk<'_> {
    unsafe fn take(&mut self, actions: &[Action], agenda: &mut Agenda<'_>) -> Result<()> {
        let phase = self.route.phase;
        for action in actions {
            // SAFETY: the caller's promises are passed on, and the actions keep the phase's order.
            unsafe {
                match action {
                    Action::Launches(launches) => self.enqueue(launches.clone()),
                    Action::Assertion(position) => self.check(&phase.launches[*position])?,
                    Action::Exchange(position) => self.exchange(&phase.exchanges[*position], agenda)?,
                    Action::Loop { position, steps, body } => self.repeat(*position, *steps, body, agenda)?,
                }
            }
        }
        Ok(())
    }

    fn locate(&self, storage: Storage) -> usize {
        (self.buffers.locate)(match storage {
            Storage::Temporary(slot) if !self.progress.slots.is_empty() => {
                Storage::Temporary(self.progress.slots[slot])
            }
            other => other,
        })
    }

    /// The argument's offset in the steps that the loops have come to.
    fn offset(&self, argument: &SizedArgument) -> i64 {
        let mut offset = argument.offset;
        for stride in &self.layout.strides[argument.strides.clone()] {
            offset = offset.wrapping_add(stride.bytes.wrapping_mul(self.progress.steps[stride.of_loop]));
        }
        offset
    }

    fn enqueue(&mut self, launches: Range<usize>) {
        for launch in &self.layout.launches[launches] {
            let first_argument = self.queue.addresses.len();
            for argument in &self.layout.arguments[launch.arguments.clone()] {
                let offset = self.offset(argument);
                self.queue.addresses.push(self.locate(argument.storage).wrapping_add_signed(offset as isize));
                self.queue.offsets.push(offset);
            }
            self.queue.launches.push(SizedLaunch { arguments: first_argument..self.queue.addresses.len(), ..*launch });
        }
    }

    /// Hands the queue to the launcher, and empties it.
    unsafe fn submit(&mut self) -> Result<()> {
        let batch = self.queue.batch(self.route, self.buffers);
        if let Some(timings) = &mut self.timings {
            for launch in batch.launches {
                let alone = Batch { launches: std::slice::from_ref(launch), ..batch };
                let timing = &mut timings[launch.position];
                timing.runs += 1;
                // SAFETY: the caller's promises are passed on, and the launches keep their order.
                timing.time += self.location.time(&mut || unsafe { self.launcher.run(&alone) })?;
            }
        } else if !batch.launches.is_empty() {
            // SAFETY: the caller's promises are passed on.
            unsafe { self.launcher.run(&batch) }?;
        }
        self.queue.clear();
        Ok(())
    }

    /// Takes the `steps` of the phase's loop at `position`.
    unsafe fn repeat(&mut self, position: usize, steps: usize, body: &[Action], agenda: &mut Agenda<'_>) -> Result<()> {
        let repeated = &self.route.phase.loops[position];
        let steps_between_looks = if self.location == Location::Host { 1 } else { GPU_STEPS_BETWEEN_LOOKS };
        // SAFETY: the caller's promises are passed on, and the steps keep their order.
        unsafe {
            if let [Action::Launches(launches)] = body
                && repeated.has_independent_tasks
                && self.launcher.can_repeat_tasks()
                && self.timings.is_none()
            {
                return self.repeat_tasks(position, steps, launches.clone());
            }
            for step in 0..steps {
                if let Some(slot) = repeated.running
                    && (step + 1).is_multiple_of(steps_between_looks)
                    && !self.holds_true(slot)?
                {
                    break;
                }
                self.progress.steps[position] = step as i64;
                self.take(body, agenda)?;
                self.progress.swap(&repeated.swaps);
                if self.queue.launches.len() >= MAX_QUEUED_LAUNCHES {
                    self.submit()?;
                }
            }
        }
        Ok(())
    }

    /// Like [`Self::repeat`], for a loop with independent tasks, whose step is these `launches`.
    unsafe fn repeat_tasks(&mut self, position: usize, steps: usize, launches: Range<usize>) -> Result<()> {
        // SAFETY: the caller's promises are passed on.
        unsafe { self.submit() }?;
        let swaps = &self.route.phase.loops[position].swaps;
        self.progress.steps[position] = 0;
        self.enqueue(launches.clone());
        self.progress.swap(swaps);
        for launch in &self.layout.launches[launches] {
            for argument in &self.layout.arguments[launch.arguments.clone()] {
                let address = self.locate(argument.storage).wrapping_add_signed(self.offset(argument) as isize);
                let strides = &self.layout.strides[argument.strides.clone()];
                self.queue.odd_addresses.push(address);
                self.queue
                    .strides
                    .push(strides.iter().filter(|stride| stride.of_loop == position).map(|stride| stride.bytes).sum());
            }
        }
        if steps.is_multiple_of(2) {
            self.progress.swap(swaps);
        }
        let repetition = Repetition { steps, odd_addresses: &self.queue.odd_addresses, strides: &self.queue.strides };
        // SAFETY: the caller's promises are passed on, and the plan says that the tasks are independent.
        unsafe { self.launcher.repeat_tasks(&self.queue.batch(self.route, self.buffers), &repetition) };
        self.queue.clear();
        Ok(())
    }

    /// Reads the `bool` in a temporary slot, once all launches so far have run.
    unsafe fn holds_true(&mut self, slot: usize) -> Result<bool> {
        let mut value = [0];
        // SAFETY: the caller's promises are passed on, and a launch has written the slot.
        unsafe {
            self.submit()?;
            self.location.read(self.locate(Storage::Temporary(slot)), &mut value)?;
        }
        Ok(value != [0])
    }

    /// Gives the error that a launch has reported, if any.
    unsafe fn check(&mut self, launch: &Launch) -> Result<()> {
        let Some(assertion) = &launch.assertion else { return Ok(()) };
        let argument = &launch.arguments[assertion.argument()];
        let address = self.locate(argument.storage).wrapping_add_signed(offset(argument, self.route.sizes)? as isize);
        // SAFETY: the caller's promises are passed on, and the argument points at the value that the launch wrote.
        unsafe {
            self.submit()?;
            assertion.check(|value| self.location.read(address, value))
        }
    }

    unsafe fn exchange(&mut self, exchange: &Exchange, agenda: &mut Agenda<'_>) -> Result<()> {
        let addresses: Vec<usize> = exchange.arguments.iter().map(|argument| self.locate(argument.storage)).collect();
        let request = Request::of_exchange(exchange, self.location, self.route.sizes, &addresses)?;
        // SAFETY: the buffers have the shapes that the sizes imply, and nothing else uses the result.
        unsafe {
            self.submit()?;
            agenda.run(&request)
        }
    }
}
