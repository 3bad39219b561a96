//! Puts producers and caches into the loops that they are computed at, and points their readers at their buffers.
//!
//! The body of a loop is built first, with loads of whole tensors. Then, for each producer at that loop:
//!
//! ```text
//! for ii in 0..8:                                 with square:
//!   y[8 * io + ii] = square[8 * io + ii + 2]        for i in 0..8: square[i] = ...
//!                                                   for ii in 0..8: y[8 * io + ii] = square[ii]
//! ```
//!
//! A global cache is filled by a kernel of its own instead, and a cache with several slots by its loop's [`Prefetch`].

use tenweft_abi::Result;
use tenweft_te::ir::{Body, Builder, Facts, Index, Kind, Read, Var};

use super::gpu::{Prefetch, barriers};
use super::layout::Layout;
use super::region::{Audience, Footprint, Inference, Reads, Span};
use super::{Draft, DraftKernel, Site, instance, loops};
use crate::Scope;
use crate::lower::ir::{Access, BufferId, Stmt};
use crate::schedule::{LoopId, Placement, Scheduled, StageId};

/// Returns `body`, after all that is computed at the loop `at` of `host`. What `prefetch` fills ahead is handed to it instead.
pub(super) fn producers(
    draft: &mut Draft<'_>,
    site: &Site,
    host: StageId,
    at: LoopId,
    mut body: Vec<Stmt>,
    mut prefetch: Option<&mut Prefetch>,
) -> Result<Vec<Stmt>> {
    let schedule = draft.schedule;
    let is_outermost = schedule[host].placement == Placement::Root && schedule[host].nest.order[0] == at;
    // Consumers go first, so that each producer sees every read of it.
    for id in schedule.attached_at(host, at).into_iter().rev() {
        let producer = Producer::new(draft, id, host);
        for footprint in producer.footprints(draft, site, &body, is_outermost).iter().rev() {
            let prefetch = if producer.scheduled.slots > 1 { prefetch.as_deref_mut() } else { None };
            body = producer.provide(draft, site, footprint, body, prefetch)?;
        }
    }
    Ok(body)
}

/// A stage that is computed at a loop of another.
struct Producer<'a> {
    id: StageId,
    scheduled: &'a Scheduled,
    shape: Vec<Index>,
    /// The code of each of its pieces.
    bodies: Vec<Body>,
    /// For each of its tensors, the buffer that loads name until they are redirected.
    wholes: Vec<BufferId>,
    audience: Audience,
}

/// The buffers that hold one region of a producer.
struct Provision<'a> {
    stage: StageId,
    region: Vec<Span>,
    bodies: &'a [Body],
    layout: Layout<'a>,
    /// There is a buffer for each of the producer's tensors.
    buffers: Vec<BufferId>,
}

/// The loops that fill a provision.
struct Fill {
    /// The variables that a task's number sets. Only a global cache has any.
    grid: Vec<Var>,
    body: Vec<Stmt>,
}

impl<'a> Producer<'a> {
    fn new(draft: &mut Draft<'a>, id: StageId, host: StageId) -> Self {
        let schedule = draft.schedule;
        let scheduled = &schedule[id];
        let audience = match scheduled.scope {
            Some(Scope::Shared) if draft.readers.unguarded.contains(&host) => Audience::Unguarded,
            Some(Scope::Global) => Audience::AllThreads,
            _ if scheduled.is_shared() => Audience::AllThreads,
            _ => Audience::OneThread,
        };
        Self {
            id,
            scheduled,
            shape: scheduled.tensor.extents(),
            bodies: schedule.resolved(id),
            wholes: scheduled.tensor.siblings().iter().map(|tensor| draft.buffers.whole(schedule, tensor)).collect(),
            audience,
        }
    }

    fn is_global(&self) -> bool {
        self.scheduled.scope == Some(Scope::Global)
    }

    /// The boxes of the producer that `body` reads. `is_outermost` says that the body is all of its kernel.
    fn footprints(&self, draft: &Draft<'_>, site: &Site, body: &[Stmt], is_outermost: bool) -> Vec<Footprint> {
        let mut reads = Reads::new();
        for block in Stmt::blocks(body) {
            for load in block.code.reads().filter(|load| self.wholes.contains(&load.buffer)) {
                let owner = reads.entry(load.indices.clone()).or_insert(Some(block.owner));
                if *owner != Some(block.owner) {
                    *owner = None;
                }
            }
        }
        // Around all loops of a kernel, a global cache is one copy for all of the kernel's tasks.
        let outside_tasks = Site { facts: Facts::default(), threads: site.threads };
        let site = if is_outermost && self.is_global() { &outside_tasks } else { site };
        let inference = Inference { site, vars: &draft.vars, tails: &draft.readers.tails, audience: self.audience };
        inference.footprints(reads, &self.shape)
    }

    /// Returns `body`, with the reads in one footprint served by a new instance of the producer.
    fn provide(
        &self,
        draft: &mut Draft<'_>,
        site: &Site,
        footprint: &Footprint,
        mut body: Vec<Stmt>,
        prefetch: Option<&mut Prefetch>,
    ) -> Result<Vec<Stmt>> {
        // A global cache is filled even when the loops around its reader have no iterations, and without the reader's threads.
        let own_kernel = Site::default();
        let site = if self.is_global() { &own_kernel } else { site };

        // Unguarded readers get a whole tile, with zeros outside the tensor, or else checks of their own.
        let whole_tile = if self.audience == Audience::Unguarded { footprint.uncut_region() } else { None };
        let needs_checks = self.audience == Audience::Unguarded && whole_tile.is_none();
        let zero_padded;
        let (region, bodies) = match whole_tile {
            Some(region) => {
                zero_padded =
                    [zero_unless(&self.bodies[0], &Index::inside(&Index::axes(self.shape.len()), &self.shape))];
                (region, &zero_padded[..])
            }
            None => (footprint.region(&self.shape, &site.facts, draft.target), &self.bodies[..]),
        };

        let layout = Layout::new(draft, self.scheduled, &region, &bodies[0], prefetch.as_deref());
        let is_shared = self.scheduled.is_shared() && draft.target.is_gpu() && !self.is_global();
        let mut buffers = Vec::new();
        for tensor in self.scheduled.tensor.siblings() {
            let buffer = draft.buffers.add(tensor.name(), tensor.dtype(), layout.shape.clone());
            draft.buffers[buffer].is_shared = is_shared;
            draft.buffers[buffer].prefetched = prefetch.is_some() && !self.is_global();
            buffers.push(buffer);
        }
        let provision = Provision { stage: self.id, region, bodies, layout, buffers };
        self.redirect(&mut body, footprint, &provision, needs_checks);

        if self.is_global() {
            provision.fill_in_own_kernel(draft)?;
            return Ok(body);
        }
        let mut fill = provision.fill(draft, site)?.body;
        if let Some(prefetch) = prefetch {
            prefetch.take_over(provision.buffers, fill);
            return Ok(body);
        }
        if is_shared {
            fill = barriers::fill_then_read(fill, &provision.buffers, body);
        } else {
            fill.extend(body);
        }
        Ok(vec![Stmt::allocate(provision.buffers, fill)])
    }

    /// Points the loads in `body` that lie within `footprint` at the provision's buffers.
    fn redirect(&self, body: &mut [Stmt], footprint: &Footprint, provision: &Provision<'_>, needs_checks: bool) {
        let served_output = |access: &Access| {
            let output = self.wholes.iter().position(|&whole| whole == access.buffer)?;
            footprint.reads.contains(&access.indices).then_some(output)
        };
        let redirected = |access: &Access| {
            let Some(output) = served_output(access) else { return access.clone() };
            let mut checks = access.checks.clone();
            if needs_checks {
                checks.extend(Index::inside(&access.indices, &self.shape));
            }
            Access { buffer: provision.buffers[output], indices: provision.layout.locate(&access.indices), checks }
        };
        Stmt::walk_mut(body, &mut |stmt| {
            if let Stmt::Block(block) = stmt
                && block.code.reads().any(|load| served_output(load).is_some())
            {
                *block = block.map(Index::clone, redirected);
            }
        });
    }
}

impl Provision<'_> {
    fn fill(&self, draft: &mut Draft<'_>, site: &Site) -> Result<Fill> {
        let mut fill = Fill { grid: self.layout.copies.clone(), body: Vec::new() };
        for instance in instance::of_pieces(draft, site, self.stage, &self.region, self.bodies)? {
            let indices = self.layout.locate(&instance.element);
            let stores = self.buffers.iter().map(|&buffer| Access::new(buffer, indices.clone())).collect();
            fill.body.extend(loops::build(draft, site, &instance, stores)?);
            fill.grid.extend(instance.nest.grid);
        }
        Ok(fill)
    }

    /// Adds a kernel with tasks for each copy of a global cache.
    fn fill_in_own_kernel(&self, draft: &mut Draft<'_>) -> Result<()> {
        let position = draft.fills.len();
        let site = Site::default().inside(&self.layout.copies, &draft.vars);
        let Fill { grid, body } = self.fill(draft, &site)?;
        // Any fills that were added meanwhile are for caches inside this one, so this one reads them.
        draft.fills.insert(position, DraftKernel { stage: self.stage, grid, threads: [None; 3], body });
        Ok(())
    }
}

/// A map's body that may also run where one of the `conditions` fails, and gives 0 there.
pub(super) fn zero_unless(body: &Body, conditions: &[Index]) -> Body {
    let checked = |read: &Read| Kind::Read(Read { checks: [&read.checks[..], conditions].concat(), ..read.clone() });
    let mut builder = Builder::default();
    let results =
        builder.splice(body, |builder, leaf| builder.push(leaf.dtype, leaf.kind.map_leaf(Index::clone, checked)));
    let checked_body = builder.finish(vec![results[0]]);

    // A read that fails its checks is 0 already.
    let is_plain_copy = body.nodes.len() == 1 && body.reads().next().is_some();
    if is_plain_copy { checked_body } else { checked_body.guarded(conditions) }
}
