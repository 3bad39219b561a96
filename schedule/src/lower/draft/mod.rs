//! Drafting: builds the loop nests of one root, with everything that the schedule computes inside them.
//!
//! A *root* is a stage with a kernel of its own. An *instance* is a stage over a region: the root over its whole shape, or a
//! producer over the part that one iteration of its reader needs.
//!
//! ```text
//! y[i] = square[i] - square[i + 2]            for io in 0..4:
//! split(i, 8)                                   with square:
//! compute_at(square, io)                          for i in 0..10: square[i] = x[io * 8 + i] * x[io * 8 + i]
//!                                                 for ii in 0..8: y[io * 8 + ii] = square[ii] - square[ii + 2]
//! ```
//!
//! The work goes round these steps, from the root inwards:
//!
//! 1. [`instance`] gives each loop of a stage a variable ([`levels`]), and finds the conditions that cut off tails ([`nest`]).
//! 2. [`loops`] builds the instance's loops, with [`blocks`] innermost, and [`accumulate`] for each `cache_write`.
//! 3. At each loop, [`attach`] finds the regions that the body reads of a producer ([`region`]), gives each region a buffer
//!    ([`layout`]), and goes back to step 1 for the producer.
//!
//! [`gpu`] has what threads do together. In a draft, buffers have dimensions, and loops are not yet unrolled or vectorized.
//!
//! Roots that are alike are drafted once, so all that this folder reads of a stage must be in `collect/outline.rs` too.

mod accumulate;
mod attach;
mod blocks;
mod gpu;
mod instance;
mod layout;
mod levels;
mod loops;
mod nest;
mod region;
mod relevance;
mod speculate;
mod symbols;

use gpu::Threads;
pub(super) use gpu::check_bindings;
pub(super) use instance::sums_products;
pub(crate) use levels::lane_count;
use region::{Span, Tail};
use rustc_hash::FxHashSet;
use symbols::{Buffers, Variables};
use tenweft_abi::{Result, Target, list};
use tenweft_te::ir::{Facts, Var};

use super::ir::{Access, Axis, Buffer, BufferId, GridAxis, Kernel, Label, Place, Stmt};
use crate::Schedule;
use crate::schedule::StageId;

/// All that has been made so far for one root. What depends on the place in the nest is in [`Site`].
pub(super) struct Draft<'a> {
    pub schedule: &'a Schedule,
    pub target: &'a Target,
    pub vars: Variables,
    pub buffers: Buffers,
    /// The nests that fill global caches, each before those that it reads.
    fills: Vec<DraftKernel>,
    readers: Readers,
}

/// What region inference needs to know about the instances so far, which are the readers of the producers still to come.
#[derive(Default)]
struct Readers {
    count: usize,
    tails: Vec<Tail>,
    /// The stages that compute whole tiles, past any tail, and so need whole tiles of their caches.
    unguarded: FxHashSet<StageId>,
}

/// A loop nest that becomes one launch.
pub(super) struct DraftKernel {
    /// The stage that the nest computes or caches.
    pub stage: StageId,
    pub grid: Vec<Var>,
    pub threads: [Option<Axis>; 3],
    pub body: Vec<Stmt>,
}

/// What surrounds the code that is being built.
#[derive(Clone, Default)]
struct Site {
    /// The ranges of the enclosing loops. The threads' variables are not among them.
    facts: Facts,
    threads: Threads,
}

impl Site {
    /// The site inside loops over `loop_vars`.
    fn inside(&self, loop_vars: &[Var], vars: &Variables) -> Self {
        let mut site = self.clone();
        for &var in loop_vars {
            site.facts.declare(var, &0.into(), vars.limit(var));
        }
        site
    }
}

/// Drafts a root. The kernels come in the order in which they must run: the fills of global caches, then each piece of the root.
pub(super) fn draft_root<'a>(
    schedule: &'a Schedule,
    root: StageId,
    target: &'a Target,
) -> Result<(Draft<'a>, Vec<DraftKernel>)> {
    let mut draft = Draft {
        schedule,
        target,
        vars: Variables::default(),
        buffers: Buffers::default(),
        fills: Vec::new(),
        readers: Readers::default(),
    };
    if let Some((reduction, kernel)) = schedule.team_kernel(root) {
        let kernel = gpu::teams::build(&mut draft, root, reduction, kernel)?;
        return Ok((draft, vec![kernel]));
    }
    let site = Site { facts: Facts::default(), threads: Threads::of_root(schedule, root, target, &mut draft.vars)? };

    let stage = schedule[root].stage();
    let region: Vec<Span> = stage.extents().into_iter().take(stage.spatial_rank()).map(Span::whole).collect();
    let tensors = schedule.members(root).flat_map(|member| schedule[member].tensor.siblings());
    let outputs: Vec<BufferId> = tensors.map(|tensor| draft.buffers.whole(schedule, &tensor)).collect();

    let mut pieces = Vec::new();
    for instance in instance::of_pieces(&mut draft, &site, root, &region, &schedule.resolved(root))? {
        let stores = outputs.iter().map(|&buffer| Access::new(buffer, instance.element.clone())).collect();
        let body = loops::build(&mut draft, &site, &instance, stores)?;
        pieces.push(DraftKernel { stage: root, grid: instance.nest.grid, threads: site.threads.0, body });
    }
    let mut kernels = std::mem::take(&mut draft.fills);
    kernels.reverse();
    kernels.extend(pieces);
    Ok((draft, kernels))
}

impl DraftKernel {
    /// The names of the tensors that the nest computes.
    pub fn name(&self, schedule: &Schedule) -> Label {
        Label(list(schedule.members(self.stage).map(|member| schedule[member].tensor.name())))
    }

    /// The nest as a kernel that can be printed and verified. Its buffers have no real places yet, so it cannot be compiled.
    pub fn preview(&self, draft: &Draft<'_>) -> Kernel {
        let argument = Place::Argument { position: 0, written: true };
        let mut buffers: Vec<Buffer> = draft
            .buffers
            .iter()
            .map(|buffer| Buffer::new(buffer.name.clone(), buffer.dtype, argument.clone()))
            .collect();
        Stmt::walk(&self.body, &mut |stmt| {
            if let Stmt::Allocate(allocate) = stmt {
                for id in &allocate.buffers {
                    buffers[id.0].place = Place::Stack { elements: 0 };
                }
            }
        });
        Kernel {
            name: self.name(draft.schedule),
            vars: draft.vars.names(),
            grid: self.grid.iter().map(|&var| GridAxis { var, extent: draft.vars.limit(var).clone() }).collect(),
            threads: self.threads,
            buffers,
            scratch: 0.into(),
            body: self.body.clone(),
        }
    }
}
