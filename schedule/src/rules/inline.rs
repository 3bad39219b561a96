//! Chooses, from the outputs back, which stages are inlined and which are stored.
//!
//! ```text
//! for i: t[i] = x[i] * 2          for i: y[i] = exp(x[i] * 2)
//! for i: y[i] = exp(t[i])
//! ```
//!
//! A stage is inlined if its readers have room for it, and computing it again costs less than storing it. A stage that is stored
//! joins a [group](super::groups) if it can. Going backward means that all uses of a stage are known when its turn comes.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::{Result, Target};
use tenweft_te::Tensor;
use tenweft_te::ir::{Body, Form, Index, Read, Stage};

use super::fusion::{Fusion, MAX_BODY_COST, Use, arithmetic_cost, cost_with_loads, identity_indices};
use super::groups;
use crate::Schedule;
use crate::estimate::{elements, points, var};
use crate::schedule::{Placement, StageId};

/// About what storing a value and loading it again costs, in instructions.
const STORE_COST: usize = 4;
/// The same for a row of a reduction on a GPU, which would go through the device's memory.
const GPU_STORE_COST: usize = 64;
/// Every use is carried back through each inlined stage, so this bounds the time for a long chain of views.
const MAX_USES: usize = 1024;
/// Inlined pieces are told apart by cutting loops, which copies the loop's body for each piece.
pub(super) const MAX_PIECES: usize = 4;
/// A read under one guard is not shared with the same read under another, so nested guards multiply the code.
const MAX_GUARD_DEPTH: usize = 3;
/// A stage that is too large to store is computed up to this many times by each reader.
const MAX_RECOMPUTATIONS: usize = 16;
/// A smaller operand of a product gains little from being packed.
const MIN_PACKED_ELEMENTS: usize = 1 << 16;
/// Chains of reshapes nest divisions. Past this many terms an index costs more than a copy.
const MAX_INDEX_WEIGHT: usize = 48;

/// Inlines and groups the schedule's stages. Those in `recomputed` are inlined even where that repeats their work.
pub(super) fn choose(schedule: &mut Schedule, target: &Target, recomputed: &FxHashSet<StageId>) -> Result<Fusion> {
    let order = schedule.ids_in_order();
    let mut inliner = Inliner {
        target,
        recomputed,
        chain_costs: chain_costs(schedule, &order),
        guard_depths: vec![0; order.len()],
        fusion: Fusion::new(schedule),
    };
    for &id in order.iter().rev() {
        if schedule[id].stage().has_loops() {
            inliner.place(schedule, id)?;
        }
    }
    Ok(inliner.fusion)
}

/// For each stage, what computing an element again costs, counting the element-wise stages behind it that are at least as large.
fn chain_costs(schedule: &Schedule, order: &[StageId]) -> Vec<usize> {
    let mut costs = vec![0_usize; order.len()];
    for &id in order {
        let stage = schedule[id].stage();
        if matches!(stage.form, Form::Reduce { .. }) {
            continue;
        }
        let size = elements(&schedule[id].tensor);
        let mut cost = arithmetic_cost(stage);
        for input in &stage.inputs {
            if elements(input) >= size {
                cost = cost.saturating_add(costs[schedule.id_of(input).0]);
            }
        }
        costs[id.0] = cost;
    }
    costs
}

struct Inliner<'a> {
    target: &'a Target,
    recomputed: &'a FxHashSet<StageId>,
    /// See [`chain_costs`].
    chain_costs: Vec<usize>,
    /// For each stage, the most inlined stages with guards that lie between it and a host.
    guard_depths: Vec<usize>,
    fusion: Fusion,
}

impl Inliner<'_> {
    /// Inlines or stores one stage, whose readers are all placed.
    fn place(&mut self, schedule: &mut Schedule, id: StageId) -> Result<()> {
        let tensor = schedule[id].tensor.clone();
        // The stages of a stream's kernel have their places already.
        let is_inlined_already = schedule[id].placement == Placement::Inline;
        if schedule[id].placement.host().is_some() || !schedule[id].attached.is_empty() {
            self.note_own_loops(schedule, id, id);
            return Ok(());
        }
        let mut guard_depth = self.guard_depths[id.0];
        if has_guards(tensor.stage()) {
            guard_depth += 1;
        }
        // A short reduction that must be recomputed is inlined with its terms written out.
        let written_out = if self.recomputed.contains(&id) { schedule[id].stage().written_out() } else { None };
        if !is_inlined_already {
            if guard_depth > MAX_GUARD_DEPTH || !self.should_inline(schedule, id, written_out.as_ref()) {
                let host = groups::join(schedule, &self.fusion, id).unwrap_or(id);
                self.note_own_loops(schedule, id, host);
                return Ok(());
            }
            schedule.compute_inline(&tensor)?;
        }
        for input in &tensor.stage().inputs {
            let depth = &mut self.guard_depths[schedule.id_of(input).0];
            *depth = guard_depth.max(*depth);
        }
        let bodies = inlined_bodies(schedule[id].stage(), written_out.as_ref());
        let places: Vec<Use> = self.fusion.uses(id).iter().cloned().collect();
        for place in &places {
            self.fusion.note_computed(schedule, id, &bodies, place);
        }
        Ok(())
    }

    /// Notes that the loops of `host` compute each element of the stage `id` once.
    fn note_own_loops(&mut self, schedule: &Schedule, id: StageId, host: StageId) {
        let stage = schedule[id].stage();
        self.fusion.note_computed(schedule, id, &stage.form.bodies(), &Use { host, indices: identity_indices(stage) });
    }

    fn should_inline(&self, schedule: &Schedule, id: StageId, written_out: Option<&Body>) -> bool {
        let stage = schedule[id].stage();
        if schedule[id].is_output
            || schedule[id].is_pinned
            || stage.is_layout
            || (written_out.is_none() && !is_elementwise(stage))
        {
            return false;
        }
        let must_recompute = self.recomputed.contains(&id) && self.is_read_few_times(schedule, id);
        (must_recompute || self.pays_to_inline(schedule, id))
            && self.readers_have_room(schedule, id, &inlined_bodies(stage, written_out))
    }

    /// Whether each host that reads the stage has room for a copy of `bodies` at each use, and the indices stay simple.
    fn readers_have_room(&self, schedule: &Schedule, id: StageId, bodies: &[&Body]) -> bool {
        let uses = self.fusion.uses(id);
        if uses.len() > MAX_USES {
            return false;
        }
        let cost = cost_with_loads(schedule[id].stage(), bodies);
        let mut host_costs: FxHashMap<StageId, usize> = FxHashMap::default();
        for place in uses {
            let host_cost = host_costs.entry(place.host).or_insert(self.fusion.cost(place.host));
            *host_cost += cost;
            if *host_cost > MAX_BODY_COST {
                return false;
            }
            for index in bodies.iter().flat_map(|body| body.reads()).flat_map(|read| &read.indices) {
                let inlined = index.at(&place.indices);
                if inlined.weight() > MAX_INDEX_WEIGHT || inlined.has_many_minima() {
                    return false;
                }
            }
        }
        true
    }

    /// Whether no reader is a product that would compute each element again for each of many columns.
    fn is_read_few_times(&self, schedule: &Schedule, id: StageId) -> bool {
        let most_points = elements(&schedule[id].tensor).saturating_mul(MAX_RECOMPUTATIONS);
        self.fusion.uses(id).iter().all(|read| points(schedule[read.host].stage()) <= most_points)
    }

    /// Whether a product would lose more by reading through the view than one copy of the view costs.
    fn would_slow_a_product(&self, schedule: &Schedule, id: StageId) -> bool {
        let view = &schedule[id].tensor;
        let Form::Map(body) = &view.stage().form else { return false };
        if self.target.is_gpu() || self.fusion.is_weight(id) {
            return false;
        }
        self.fusion.uses(id).iter().any(|place| {
            let host = schedule[place.host].stage();
            // A tensor that is read as both operands cannot be packed for either.
            let is_other_operand = |read: &Read| {
                elements(view) >= MIN_PACKED_ELEMENTS
                    && elements(view) == elements(&read.tensor)
                    && matches!(host.form, Form::Reduce { .. })
                    && self.fusion.is_read_by(schedule.id_of(&read.tensor), place.host)
            };
            let is_slow = |read: &Read| is_other_operand(read) || would_divide(host, view, &place.indices, read);
            points(host) / MAX_RECOMPUTATIONS >= elements(view) && body.reads().any(is_slow)
        })
    }

    /// Whether a reader has merged axes of run-time sizes, and would have to take them apart again for each element.
    ///
    /// That is so where a norm sums over the pixels of an image to which a bias was added by channel.
    fn would_divide_by_sizes(&self, schedule: &Schedule, id: StageId) -> bool {
        let tensor = &schedule[id].tensor;
        let reads: Vec<&Read> = tensor.stage().form.reads().collect();
        for place in self.fusion.uses(id) {
            for axis in innermost_axes(schedule[place.host].stage()) {
                if !place.indices.iter().any(|index| index.divides_by_size(var(axis))) {
                    continue;
                }
                let divides = |indices: &[Index], tensor: &Tensor| {
                    Index::offset(indices, &tensor.extents()).divides_by_size(var(axis))
                };
                let divides_if_inlined = |read: &&Read| {
                    let inlined: Vec<Index> = read.indices.iter().map(|index| index.at(&place.indices)).collect();
                    divides(&inlined, &read.tensor)
                };
                if !divides(&place.indices, tensor) && reads.iter().any(divides_if_inlined) {
                    return true;
                }
            }
        }
        false
    }

    /// Whether computing the stage at each use costs less than storing it.
    fn pays_to_inline(&self, schedule: &Schedule, id: StageId) -> bool {
        let stage = schedule[id].stage();
        if !is_elementwise(stage) || (!self.target.is_gpu() && self.would_divide_by_sizes(schedule, id)) {
            return false;
        }
        if arithmetic_cost(stage) == 0 {
            return !self.would_slow_a_product(schedule, id);
        }
        let uses = self.fusion.uses(id);
        if self.fusion.is_weight(id) && uses.iter().any(|read| !self.fusion.is_weight(read.host)) {
            return false;
        }

        let size = elements(&schedule[id].tensor);
        let mut evaluations = 0.0;
        let mut store_cost = STORE_COST;
        for read in uses {
            let host = schedule[read.host].stage();
            let host_points = points(host);
            evaluations += host_points as f64;
            if matches!(host.form, Form::Reduce { .. }) {
                // A product reads each operand many times, in a loop that must stay small.
                if host_points > size {
                    return false;
                }
                if self.target.is_gpu() {
                    store_cost = GPU_STORE_COST;
                }
            }
        }
        let repeats = evaluations / size.max(1) as f64 - 1.0;
        let repeated_cost = if uses.len() > 1 { self.chain_costs[id.0] } else { arithmetic_cost(stage) };
        repeats * repeated_cost as f64 <= store_cost as f64
    }
}

/// Whether `host` walks the element of `view` at `place` evenly along its reduced axes, but would have to divide at each step
/// to make the view's `read`. That is so where heads are transposed and then joined.
fn would_divide(host: &Stage, view: &Tensor, place: &[Index], read: &Read) -> bool {
    let walks_evenly = |indices: &[Index], tensor: &Tensor| {
        let offset = Index::offset(indices, &tensor.extents());
        (host.spatial_rank()..host.extents().len()).all(|axis| offset.stride(var(axis)).is_some())
    };
    let inlined: Vec<Index> = read.indices.iter().map(|index| index.at(place)).collect();
    walks_evenly(place, view) && !walks_evenly(&inlined, &read.tensor)
}

/// The last spatial axis and the last reduced axis that have several iterations. A kernel's vectors lie along one of them.
fn innermost_axes(stage: &Stage) -> impl Iterator<Item = usize> {
    let extents = stage.extents();
    let last_of = |mut axes: Range<usize>| axes.rfind(|&axis| !extents[axis].is(1));
    [last_of(0..stage.spatial_rank()), last_of(stage.spatial_rank()..extents.len())].into_iter().flatten()
}

/// The code that a reader gets if the stage is inlined.
fn inlined_bodies<'a>(stage: &'a Stage, written_out: Option<&'a Body>) -> Vec<&'a Body> {
    match written_out {
        Some(body) => vec![body],
        None => stage.form.bodies(),
    }
}

fn is_elementwise(stage: &Stage) -> bool {
    match &stage.form {
        Form::Map(_) => true,
        Form::Pieces { pieces, .. } => pieces.len() <= MAX_PIECES,
        _ => false,
    }
}

/// Whether some read is in bounds only under a condition.
fn has_guards(stage: &Stage) -> bool {
    let mut reads = stage.form.reads();
    matches!(stage.form, Form::Pieces { .. }) || reads.any(|read| !read.checks.is_empty())
}
