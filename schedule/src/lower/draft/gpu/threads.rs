//! The threads of a kernel's block. Along each of x, y and z there are as many as any stage of the kernel asks for.

use tenweft_abi::{Error, Limits, Result, Target, list};
use tenweft_te::ir::{Index, Var};

use crate::Schedule;
use crate::lower::draft::levels::as_count;
use crate::lower::draft::symbols::Variables;
use crate::lower::ir::Axis;
use crate::schedule::{LoopId, Placement, Scheduled, StageId};

/// The threads along x, y and z, where there are several. A CPU's kernel has none.
#[derive(Clone, Copy, Default)]
pub(crate) struct Threads(pub [Option<Axis>; 3]);

/// The threads that one loop asks for.
#[derive(Clone, Copy)]
struct Request<'a> {
    /// 0, 1 or 2, for x, y or z.
    axis: usize,
    count: usize,
    loop_name: &'a str,
}

impl Threads {
    /// The threads of the kernel of `root`. Each variable is named for the loop that asks for the most threads.
    pub fn of_root(schedule: &Schedule, root: StageId, target: &Target, vars: &mut Variables) -> Result<Self> {
        if !target.is_gpu() {
            return Ok(Self::default());
        }
        let mut widest: [Option<Request<'_>>; 3] = [None; 3];
        for id in schedule.nested_in(root) {
            for request in requests(&schedule[id], target) {
                if request.count > widest[request.axis].map_or(1, |so_far| so_far.count) {
                    widest[request.axis] = Some(request);
                }
            }
        }

        let shape = widest.map(|request| request.map_or(1, |request| request.count));
        if !target.limits().allow_block(shape) {
            let Limits { block_threads, block_shape, .. } = target.limits();
            let loops = list(widest.iter().flatten().map(|request| format!("`{}`", request.loop_name)));
            let message = format!(
                "bind: the kernel of `{}` has {shape:?} threads for {loops}, and a block has at most {block_threads}, \
                 within {block_shape:?}",
                schedule[root].name,
            );
            return Err(Error::invalid(message).help("split by smaller factors"));
        }

        let mut threads = Self::default();
        for Request { axis, count, loop_name } in widest.into_iter().flatten() {
            threads.0[axis] = Some(Axis { var: vars.add(loop_name, count.into()), count });
        }
        Ok(threads)
    }

    /// The variable along x, y or z.
    pub fn var(self, axis: usize) -> Option<Var> {
        self.0[axis].map(|threads| threads.var)
    }

    /// The number of threads along x, y or z.
    pub fn width(self, axis: usize) -> usize {
        self.0[axis].map_or(1, |threads| threads.count)
    }

    /// The variables along z, y and x.
    pub fn slowest_first(self) -> impl Iterator<Item = Var> {
        self.0.into_iter().rev().flatten().map(|threads| threads.var)
    }

    pub fn contains(self, var: Var) -> bool {
        self.slowest_first().any(|thread| thread == var)
    }

    /// Whether `index` differs between threads.
    pub fn are_used_by(self, index: &Index) -> bool {
        self.slowest_first().any(|thread| index.uses(thread))
    }
}

fn requests<'a>(stage: &'a Scheduled, target: &Target) -> Vec<Request<'a>> {
    let nest = &stage.nest;
    let extents = nest.extents(&stage.stage().extents());
    let mut requests = Vec::new();
    for (bound, binding) in nest.bindings() {
        if binding.is_thread() {
            let count = threads_for(stage, bound, as_count(&extents[bound.0]));
            requests.push(Request { axis: binding.axis(), count, loop_name: &nest[bound].name });
        }
    }
    if let Some([rows, ..]) = nest.tensorized() {
        // Without an instruction for these rows, `fragments` refuses the stage.
        let extent = as_count(&extents[rows.0]).unwrap_or(0);
        let instruction = target.matrix_instructions().find(|instruction| instruction.rows.allow(extent));
        let count = instruction.map_or(target.limits().warp, |instruction| instruction.team);
        requests.push(Request { axis: 0, count, loop_name: &nest[rows].name });
    }
    requests
}

fn threads_for(stage: &Scheduled, bound: LoopId, extent: Option<usize>) -> usize {
    match (stage.nest.factor_of(bound), extent) {
        // A short loop still gets a power of two, which shuffles need.
        (Some(factor), Some(extent)) => extent.next_power_of_two().min(factor),
        (Some(factor), None) => factor,
        (None, Some(extent)) if stage.placement == Placement::Root => extent,
        // An attached stage's extent depends on its region, so its loop takes the threads that are there.
        (None, _) => 1,
    }
}
