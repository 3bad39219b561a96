//! From a schedule to kernels and the launches that run them.

mod accumulate;
mod attach;
mod combine_threads;
mod conditions;
mod draft;
mod flatten;
mod fragments;
mod gpu;
mod instance;
mod interleave;
pub mod ir;
mod launches;
mod layout;
mod levels;
mod limits;
mod loops;
mod matrix;
mod memory;
mod prefetch;
mod preparations;
mod print;
mod region;
mod shared;
mod specialize;
mod speculate;
mod teamwork;
mod versions;
mod work;

pub(crate) use levels::lane_count;

use tenweft_abi::plan::{Phase, Preparation};
use tenweft_abi::{Result, Target};
use tenweft_te::Tensor;
use tenweft_te::ir::Graph;

use crate::Schedule;

/// The elements in a row of a warpgroup's operand. The rules still use this in place of the table of matrix instructions.
pub(crate) const PANEL: usize = 64;

/// How many threads run an instruction with this many rows. The rules still use this in place of the table.
pub(crate) fn team_size(rows: usize) -> usize {
    if rows == 64 { 128 } else { 32 }
}

/// A lowered schedule: a plan, but for the source.
pub struct Program {
    /// What it takes and gives.
    pub graph: Graph,
    /// The distinct kernels.
    pub kernels: Vec<ir::Kernel>,
    /// What runs once, when params are bound.
    pub bind: Phase,
    /// The independent parts of that.
    pub preparations: Vec<Preparation>,
    /// What runs on each call.
    pub call: Phase,
}

/// Makes the loops that `schedule` describes. `inputs` are in the order that calls give them in.
pub fn lower(schedule: &Schedule, inputs: &[Tensor], target: &Target) -> Result<Program> {
    let graph = Graph::new(inputs, schedule.outputs())?;
    gpu::check_bindings(schedule, target)?;
    // Loop nests, with producers inside them; then flat buffers; then equal kernels made one.
    let (mut kernels, launches) = launches::collect(schedule, &graph, target)?;
    kernels.iter_mut().filter(|_| target.is_gpu()).try_for_each(|kernel| shared::place(kernel, target))?;
    // Tails and guards peeled, loops unrolled, lanes made vectors.
    let kernels: Vec<ir::Kernel> = kernels.into_iter().map(|kernel| specialize::kernel(kernel, target)).collect();
    kernels.iter().try_for_each(matrix::check)?;
    let (bind, preparations, call) = memory::plan(&graph, &kernels, &launches, target);
    tracing::debug!(kernels = kernels.len(), bind = bind.launches.len(), call = call.launches.len(), "lowered");
    let program = Program { graph, kernels, bind, preparations, call };
    limits::check(&program, target).map(|()| program)
}
