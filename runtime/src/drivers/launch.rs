//! Turns a phase into a driver's commands. Nothing waits between them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use tenweft_abi::plan::{Argument, Phase};
use tenweft_abi::{Plan, Result};

use super::queue::{Allocation, Queue};
use super::{Command, Driver, Launch};
use crate::compile::compile_all;
use crate::gpu::{Gpu, Memory};
use crate::kernels::{Kernels, Run, Times, Workspace, blocks, count};

/// wgpu binds a buffer from a multiple of 256 bytes on.
const ROW_WORDS: usize = 32;

/// A plan's kernels.
pub(super) struct Program<D: Driver> {
    queue: &'static Queue<D>,
    kernels: Vec<D::Kernel>,
}

impl<D: Driver> Program<D> {
    pub fn load(plan: &Plan, queue: &'static Queue<D>) -> Result<Self> {
        let mut members = vec![Vec::new(); plan.units.len()];
        plan.kernels.iter().for_each(|kernel| members[kernel.unit].push(kernel));
        let units: Vec<_> = plan.units.iter().zip(members).collect();
        let mut compiled = compile_all(&units, |(unit, kernels)| Ok(queue.driver.compile(unit, kernels)?.into_iter()))?;
        Ok(Self { queue, kernels: plan.kernels.iter().filter_map(|kernel| compiled[kernel.unit].next()).collect() })
    }
}

impl<D: Driver> Kernels for Program<D> {
    fn workspace(self: Arc<Self>) -> Box<dyn Workspace> {
        Box::new(Launcher { program: self, tables: HashMap::new() })
    }
}

struct Launcher<D: Driver> {
    program: Arc<Program<D>>,

    /// By the first launch of each run between collectives: what its table holds, which changes only with the sizes, and that.
    tables: HashMap<usize, (Vec<i64>, Allocation<D>)>,
}

/// A launch that has tasks.
struct Step<'a, D: Driver> {
    /// Its position in the phase.
    launch: usize,
    tasks: usize,
    shared_bytes: usize,
    row: Range<usize>,
    /// The arrays in each binding.
    bindings: Vec<Vec<&'a Allocation<D>>>,
    /// Where those of a binding with several are copied to.
    pack: Option<Allocation<D>>,
}

impl<D: Driver> Step<'_, D> {
    fn commands<'a>(
        &'a self,
        plan: &Plan,
        phase: &Phase,
        program: &'a Program<D>,
        table: &'a D::Buffer,
    ) -> Vec<Command<'a, D>> {
        let (mut commands, mut buffers) = (Vec::new(), Vec::new());
        for arrays in &self.bindings {
            let (Some(pack), [_, _, ..]) = (&self.pack, &arrays[..]) else {
                buffers.push(arrays[0].buffer());
                continue;
            };
            let mut offset = 0;
            for array in arrays {
                commands.push(Command::Copy { from: array.buffer(), to: pack.buffer(), offset, bytes: array.bytes });
                offset += array.bytes;
            }
            buffers.push(pack.buffer());
        }
        let number = phase.launches[self.launch].kernel;
        let (kernel, threads) = (&program.kernels[number], plan.kernels[number].threads);
        let Self { tasks, shared_bytes, .. } = *self;
        commands.push(Command::Launch(Launch {
            kernel,
            tasks,
            threads,
            shared_bytes,
            table,
            row: self.row.clone(),
            buffers,
        }));
        commands
    }
}

/// The steps, and their table.
fn lay_out<'a, D: Driver>(
    queue: &'static Queue<D>,
    run: &Run<'_>,
    mut array: impl FnMut(&Argument) -> &'a Allocation<D>,
) -> Result<(Vec<Step<'a, D>>, Vec<i64>)> {
    let Run { plan, sizes, .. } = *run;
    let (mut steps, mut words) = (Vec::new(), Vec::new());
    for (position, launch) in run.launches() {
        let (kernel, first) = (&plan.kernels[launch.kernel], words.len());
        let tasks = blocks(kernel, sizes)?;
        if tasks == 0 {
            continue;
        }
        words.push(tasks as i64);
        for argument in &launch.arguments {
            words.push(run.offset(argument)?);
        }
        words.extend(kernel.sizes.iter().map(|&size| sizes[size]));
        let (mut bindings, mut pack) = (Vec::new(), None);
        for binding in &kernel.bindings {
            let arrays: Vec<_> = binding.arguments.iter().map(|&own| array(&launch.arguments[own])).collect();
            let mut bytes = 0;
            for (&own, array) in binding.arguments.iter().zip(&arrays) {
                words[first + 1 + own] = words[first + 1 + own].wrapping_add(bytes as i64);
                bytes += array.bytes;
            }
            if arrays.len() > 1 {
                let context = format!("the arrays of `{}` that share a buffer", kernel.name);
                pack = Some(queue.allocation(bytes).map_err(|error| error.context(context))?);
            }
            bindings.push(arrays);
        }
        let (row, shared_bytes) = (first..words.len(), count(&kernel.scratch, sizes)?);
        steps.push(Step { launch: position, tasks, shared_bytes, row, bindings, pack });
        words.resize(words.len().next_multiple_of(ROW_WORDS), 0);
    }
    Ok((steps, words))
}

impl<D: Driver> Workspace for Launcher<D> {
    unsafe fn run(&mut self, run: &Run<'_>, times: Times<'_>) -> Result<()> {
        let Run { plan, phase, ref launches, .. } = *run;
        let queue = self.program.queue;

        let (steps, words) = lay_out(queue, run, |argument| {
            // SAFETY: the array is on this device, where an address is that of an allocation, and outlives the call.
            unsafe { Allocation::at((run.locate)(argument.storage)) }
        })?;
        if self.tables.get(&launches.start).is_none_or(|(known, _)| *known != words) {
            let mut table = queue.allocation(8 * words.len())?;
            table.write(&words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>())?;
            self.tables.insert(launches.start, (words, table));
        }
        let table = &self.tables[&launches.start].1;
        let submit = |steps: &[Step<'_, D>]| {
            let commands = steps.iter().flat_map(|step| step.commands(plan, phase, &self.program, table.buffer()));
            // SAFETY: the compiler proved the kernels' accesses in bounds for these sizes, and a pack has room for its arrays.
            unsafe { queue.driver.submit(&commands.collect::<Vec<_>>()) }
        };
        match times {
            None => submit(&steps)?,
            Some(times) => {
                for step in steps.chunks(1) {
                    times[step[0].launch] = queue.time(Box::new(|| submit(step)))?;
                }
            }
        }
        Ok(())
    }
}
