//! A phase with its formulas evaluated for one call's sizes, and cut wherever the host has something to do.
//!
//! ```text
//! phase:    launch 0, launch 1 (checks indices), launch 2 (no tasks), all_reduce, a loop around launch 3
//! actions:  Launches [0, 1], Assertion of 1, Exchange 0, Loop [Launches [3]]
//! ```

use std::ops::Range;

use tenweft_abi::plan::{Argument, Formula, Kernel, Phase, Storage};
use tenweft_abi::{Error, Result};

use crate::device::{Launcher, SizedLaunch};

/// What is walked: some launches of a phase, with the sizes of a call.
pub(crate) struct Route<'a> {
    /// The plan's kernels.
    pub kernels: &'a [Kernel],
    pub phase: &'a Phase,
    /// The positions of the launches. They must be a whole segment of a phase that has exchanges or loops.
    pub launches: Range<usize>,
    pub sizes: &'a [i64],
}

pub(super) enum Action {
    /// Runs these of the layout's `launches`, of which there is at least one.
    Launches(Range<usize>),
    /// Reads what the phase's launch at this position has reported. On a GPU that waits for the launch.
    Assertion(usize),
    /// Runs the phase's exchange at this position.
    Exchange(usize),
    /// Takes the `body` once for each of the `steps` of the phase's loop at `position`.
    Loop { position: usize, steps: usize, body: Vec<Action> },
}

pub(super) struct SizedArgument {
    pub storage: Storage,
    /// The bytes from the start of the buffer, in the first step of each loop.
    pub offset: i64,
    /// Where the argument's strides are in the layout's `strides`.
    pub strides: Range<usize>,
}

pub(super) struct SizedStride {
    pub of_loop: usize,
    pub bytes: i64,
}

#[derive(Default)]
pub(super) struct Layout {
    pub actions: Vec<Action>,
    /// The launches that have tasks. Their `arguments` are ranges of the list here.
    pub launches: Vec<SizedLaunch>,
    pub arguments: Vec<SizedArgument>,
    pub strides: Vec<SizedStride>,
    /// The position of the first loop that has no action yet.
    next_loop: usize,
}

impl Layout {
    /// Lays out `route` in place of what was laid out before, whose lists it reuses.
    pub fn fill(&mut self, route: &Route<'_>, launcher: &dyn Launcher) -> Result<()> {
        let mut actions = std::mem::take(&mut self.actions);
        actions.clear();
        self.launches.clear();
        self.arguments.clear();
        self.strides.clear();
        self.next_loop = route.phase.loops.partition_point(|repeated| repeated.launches.start < route.launches.start);
        let mut start = route.launches.start;
        for (number, exchange) in route.phase.exchanges.iter().enumerate() {
            self.add_checked(route, start..exchange.position, &mut actions)?;
            actions.push(Action::Exchange(number));
            start = exchange.position;
        }
        // No exchange comes after a state has changed.
        if let Some(position) =
            route.phase.first_overwrite.filter(|position| (start + 1..route.launches.end).contains(position))
        {
            self.add_checked(route, start..position, &mut actions)?;
            start = position;
        }
        self.add_checked(route, start..route.launches.end, &mut actions)?;
        self.actions = actions;
        self.check_tasks(route, launcher.max_tasks())
    }

    fn check_tasks(&self, route: &Route<'_>, max_tasks: usize) -> Result<()> {
        let Some(launch) = self.launches.iter().find(|launch| launch.tasks > max_tasks) else { return Ok(()) };
        let symbol = &route.kernels[launch.kernel].symbol;
        let message = format!("{symbol} needs {} blocks, and a GPU's grid has at most {max_tasks}", launch.tasks);
        Err(Error::invalid(message).help("give each block more of the work"))
    }

    /// Adds the actions of some launches, and after those an action for each of their assertions.
    ///
    /// Launches are safe to run after an assertion has failed, so a GPU is not made to wait between them. But a rank must
    /// know of its failure before it enters an exchange, and a call before it changes a state.
    fn add_checked(&mut self, route: &Route<'_>, positions: Range<usize>, actions: &mut Vec<Action>) -> Result<()> {
        self.add_with_loops(route, positions.clone(), actions)?;
        for position in positions {
            if route.phase.launches[position].assertion.is_some() {
                actions.push(Action::Assertion(position));
            }
        }
        Ok(())
    }

    fn add_with_loops(&mut self, route: &Route<'_>, positions: Range<usize>, actions: &mut Vec<Action>) -> Result<()> {
        let mut start = positions.start;
        while let Some(repeated) = route.phase.loops.get(self.next_loop)
            && positions.contains(&repeated.launches.start)
        {
            self.add_launches(route, start..repeated.launches.start, actions)?;
            let position = self.next_loop;
            self.next_loop += 1;
            let mut body = Vec::new();
            self.add_with_loops(route, repeated.launches.clone(), &mut body)?;
            if !body.is_empty() {
                actions.push(Action::Loop { position, steps: repeated.steps.count(route.sizes)?, body });
            }
            start = repeated.launches.end;
        }
        self.add_launches(route, start..positions.end, actions)
    }

    fn add_launches(&mut self, route: &Route<'_>, positions: Range<usize>, actions: &mut Vec<Action>) -> Result<()> {
        let first = self.launches.len();
        for position in positions {
            self.add_launch(route, position)?;
        }
        if self.launches.len() > first {
            actions.push(Action::Launches(first..self.launches.len()));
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
        let first_argument = self.arguments.len();
        for argument in &launch.arguments {
            let first_stride = self.strides.len();
            for stride in &argument.strides {
                self.strides.push(SizedStride { of_loop: stride.of_loop, bytes: bytes(&stride.bytes, route.sizes)? });
            }
            let offset = offset(argument, route.sizes)?;
            let strides = first_stride..self.strides.len();
            self.arguments.push(SizedArgument { storage: argument.storage, offset, strides });
        }
        self.launches.push(SizedLaunch {
            position,
            kernel: launch.kernel,
            tasks,
            task_bytes: kernel.scratch.count(route.sizes)?,
            arguments: first_argument..self.arguments.len(),
        });
        Ok(())
    }
}

/// The bytes from the start of an argument's buffer to where the argument points.
pub(super) fn offset(argument: &Argument, sizes: &[i64]) -> Result<i64> {
    let Some(formula) = &argument.sized_offset else { return Ok(argument.offset) };
    Ok(argument.offset.wrapping_add(bytes(formula, sizes)?))
}

fn bytes(formula: &Formula, sizes: &[i64]) -> Result<i64> {
    formula.evaluate(sizes).ok_or_else(|| Error::system("with these sizes, an index overflows"))
}
