//! Puts producers and caches into the loops that they are computed at, and points reads at their buffers.

use indexmap::IndexMap;
use tenweft_abi::{DType, Scalar};
use tenweft_te::Tensor;
use tenweft_te::ir::{Body, Builder, Facts, Form, Index, Kind, Op, Read};

use super::draft::{Draft, Task};
use super::instance::Instance;
use super::ir::{Access, BufferId, Stmt};
use super::layout::Layout;
use super::prefetch::Prefetch;
use super::region::{Footprint, Readers, Span};
use super::shared;
use crate::Scope;
use crate::schedule::{LoopId, Placement, StageId};

impl<'a> Draft<'a> {
    /// An instance for each piece of a stage that lies in `region`.
    pub fn instances(&mut self, id: StageId, region: &[Span], bodies: &[Body]) -> Vec<Instance<'a>> {
        let shape = self.schedule[id].tensor.shape();
        let regions = match &self.schedule[id].stage().form {
            Form::Pieces { axis, pieces } => {
                let part = |start: &Index, end: &Index| {
                    let (mut region, own) = (region.to_vec(), &region[*axis]);
                    // No proof sees into a derived size, so a piece of the whole axis is not compared with its ends.
                    let (start, end) = if own.start.is(0) && own.end == *shape[*axis].index() {
                        (start.clone(), end.clone())
                    } else {
                        (self.facts.simplify(&own.start.greater(start)), self.facts.simplify(&own.end.lesser(end)))
                    };
                    let is_fixed = start.vars().is_empty() && end.vars().is_empty();
                    region[*axis] = if is_fixed { Span::fixed(start, end) } else { Span { start, end, ..own.clone() } };
                    region
                };
                pieces.iter().map(|piece| part(&piece.start, &piece.end)).collect()
            }
            _ => vec![region.to_vec()],
        };
        let parts = regions.iter().zip(bodies).filter(|(region, _)| !region.iter().any(|span| span.limit.is(0)));
        parts.map(|(region, body)| Instance::new(self, id, region, body)).collect()
    }

    /// `body`, after all that is computed at the loop `at` of `host`, but for what `prefetch` takes to fill ahead.
    pub fn attach(
        &mut self,
        host: StageId,
        at: LoopId,
        mut body: Vec<Stmt>,
        prefetch: &mut Option<Prefetch>,
    ) -> Vec<Stmt> {
        // Consumers first, so that each producer sees every read of it.
        for producer in self.schedule.attached_at(host, at).into_iter().rev() {
            let tensor = &self.schedule[producer].tensor;
            let wholes: Vec<BufferId> = tensor.siblings().iter().map(|tensor| self.whole(tensor)).collect();
            let mut reads: IndexMap<Vec<Index>, Option<usize>> = IndexMap::new();
            for block in Stmt::blocks(&body) {
                for load in block.code.reads().filter(|load| wholes.contains(&load.buffer)) {
                    reads
                        .entry(load.indices.clone())
                        .or_insert(Some(block.owner))
                        .take_if(|owner| *owner != block.owner);
                }
            }
            let bodies = self.schedule.resolved(producer);
            let scheduled = &self.schedule[producer];
            let readers = match scheduled.scope {
                Some(Scope::Shared) if self.unguarded.contains(&host) => Readers::Unguarded,
                Some(Scope::Global) => Readers::AllThreads,
                _ if scheduled.is_shared() => Readers::AllThreads,
                _ => Readers::OneThread,
            };
            // Around all loops of a kernel, a global cache is one copy for all of its tasks.
            let is_outermost =
                self.schedule[host].placement == Placement::Root && self.schedule[host].nest.order[0] == at;
            let known = if is_outermost && scheduled.scope == Some(Scope::Global) {
                Facts::default()
            } else {
                self.facts.clone()
            };
            let footprints = self.knowing(known, |draft| draft.footprints(reads, &tensor.extents(), readers));
            for footprint in footprints.iter().rev() {
                let prefetch = prefetch.as_mut().filter(|_| scheduled.slots > 1);
                body = self.provide(producer, &bodies, &wholes, (footprint, readers), body, prefetch);
            }
        }
        body
    }

    /// `body`, with the reads in one footprint served by a new instance of `producer`.
    fn provide(
        &mut self,
        producer: StageId,
        bodies: &[Body],
        wholes: &[BufferId],
        (footprint, readers): (&Footprint, Readers),
        mut body: Vec<Stmt>,
        prefetch: Option<&mut Prefetch>,
    ) -> Vec<Stmt> {
        let scheduled = &self.schedule[producer];
        let is_global = scheduled.scope == Some(Scope::Global);
        // A global cache is filled even when the loops around its reader have no iterations.
        let known = if is_global { Facts::default() } else { self.facts.clone() };
        let shape = scheduled.tensor.extents();
        // Unguarded readers get a whole tile, with zeros outside the tensor, or else checks of their own.
        let whole = footprint.whole().filter(|_| readers == Readers::Unguarded);
        let is_checked = readers == Readers::Unguarded && whole.is_none();
        let padded = whole.is_some().then(|| [zero_outside(&bodies[0], &shape)]);
        let bodies = padded.as_ref().map_or(bodies, |padded| padded);
        let region = whole.unwrap_or_else(|| self.region(footprint, &shape, &known));
        let layout = Layout::new(self, scheduled, &region, &bodies[0], prefetch.as_ref().map(|it| (it.var, it.slots)));
        let allocate =
            |tensor: &Tensor| self.buffer(tensor.name().to_owned(), tensor.dtype(), layout.shape.clone(), false);
        let buffers: Vec<BufferId> = scheduled.tensor.siblings().iter().map(allocate).collect();

        let served = |access: &Access| {
            wholes.iter().position(|&it| it == access.buffer).filter(|_| footprint.reads.contains(&access.indices))
        };
        Stmt::edit_blocks(&mut body, &mut |block| {
            if block.code.reads().any(|load| served(load).is_some()) {
                *block = block.map(Index::clone, |access| match served(access) {
                    Some(output) => Access {
                        buffer: buffers[output],
                        indices: layout.locate(&access.indices),
                        checks: (access.checks.iter().cloned())
                            .chain(Index::inside(&access.indices, &shape).into_iter().filter(|_| is_checked))
                            .collect(),
                    },
                    None => access.clone(),
                });
            }
        });

        let mut grid = layout.copies.clone();
        let mut fill = |draft: &mut Self| -> Vec<Stmt> {
            let instances = draft.instances(producer, &region, bodies);
            grid.extend(instances.iter().flat_map(|instance| &instance.grid));
            let stores = |instance: &Instance<'_>| {
                buffers.iter().map(|&buffer| Access::new(buffer, layout.locate(&instance.element))).collect()
            };
            instances.iter().flat_map(|instance| draft.loops(instance, stores(instance))).collect()
        };
        if is_global {
            let (first_fill, threads) = (self.fills.len(), std::mem::take(&mut self.threads));
            let nest = self.knowing(known, |draft| draft.within(&layout.copies, fill));
            self.threads = threads;
            // Those that were added just now are inside this one, so it reads them.
            self.fills.insert(first_fill, Task { stage: producer, grid, threads: [None; 3], body: nest });
            return body;
        }
        let is_shared = scheduled.is_shared() && self.target.is_gpu();
        buffers.iter().for_each(|buffer| self.buffers[buffer.0].is_shared = is_shared);
        if let Some(prefetch) = prefetch {
            buffers.iter().for_each(|buffer| self.buffers[buffer.0].prefetched = true);
            prefetch.fill.splice(..0, fill(self));
            prefetch.buffers.extend(buffers);
            return body;
        }
        let body =
            if is_shared { shared::synchronized(fill(self), &buffers, body) } else { [fill(self), body].concat() };
        vec![Stmt::Allocate { buffers, body }]
    }
}

/// A map's body that may also run outside its shape, and gives 0 there.
fn zero_outside(body: &Body, shape: &[Index]) -> Body {
    let conditions = Index::inside(&Index::axes(shape.len()), shape);
    let checked = |read: &Read| Kind::Read(Read { checks: [&read.checks[..], &conditions].concat(), ..read.clone() });
    let mut builder = Builder::default();
    let mut value =
        builder.splice(body, |builder, node| builder.push(node.dtype, node.kind.map_leaf(Index::clone, checked)))[0];
    let dtype = builder.node(value).dtype;
    // A read that fails its checks is 0 already.
    for condition in conditions.iter().filter(|_| body.nodes.len() > 1 || body.reads().next().is_none()) {
        let choice = [
            builder.push(DType::Bool, Kind::Holds(condition.clone())),
            value,
            builder.push(dtype, Kind::Constant(Scalar::Int(0))),
        ];
        value = builder.apply(Op::Select, dtype, &choice);
    }
    builder.finish(vec![value])
}
