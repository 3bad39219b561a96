//! Chooses, from the outputs back, which stages are inlined, which are grouped, and which are stored alone.

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Body, Form, Index, Stage};

use crate::Schedule;
use crate::estimate::{elements, points};
use crate::hoisting::Hoisting;
use crate::schedule::StageId;

/// Fusion stops at this many instructions in a body, since the C compiler's time grows faster than the code.
pub(super) const MAX_COST: usize = 400;
/// About what storing a value and loading it again costs, in instructions.
const STORE_COST: usize = 4;
/// The same for a row of a reduction on a GPU, which would go through the device's memory.
const GPU_STORE_COST: usize = 64;
/// Every use is carried back through each inlined stage, so this bounds the time for a long chain of views.
const MAX_USES: usize = 1024;
/// Inlined pieces are told apart by cutting loops, which copies the loop's body for each.
const MAX_PIECES: usize = 4;
/// A read under one guard is not shared with the same read under another, so nested guards multiply the code.
const MAX_GUARDS: usize = 3;
/// Each stage of a group is a stream of stores, and a processor follows only so many.
const MAX_SIBLINGS: usize = 6;
/// A stage that is too large to store is computed up to this many times by each reader.
const MAX_RECOMPUTATIONS: usize = 16;
/// Chains of reshapes nest divisions; past this many terms an index costs more than a copy.
const MAX_INDEX_WEIGHT: usize = 48;

/// A read of a stage from a stage that has loops, through any inlined ones.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Use {
    pub host: StageId,
    /// Over the host's axes.
    pub indices: Vec<Index>,
}

/// What the choice found out, for each stage.
pub(super) struct Fusion {
    pub uses: Vec<IndexSet<Use, FxBuildHasher>>,
    /// The instructions in its body, inlined stages included.
    pub cost: Vec<usize>,
    /// `bind` computes it: it is made from params and nothing else, and is no larger than they are.
    pub is_weight: Vec<bool>,
}

fn own_cost(stage: &Stage) -> usize {
    stage.form.bodies().iter().map(|body| body.cost()).sum()
}

/// What `bodies` of the stage add to a kernel, with a load for each operand after the first.
fn cost_with_reads(stage: &Stage, bodies: &[&Body]) -> usize {
    bodies.iter().map(|body| body.cost()).sum::<usize>() + stage.inputs.len().saturating_sub(1)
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
    let mut reads = stage.form.bodies().into_iter().flat_map(|body| body.reads());
    matches!(stage.form, Form::Pieces { .. }) || reads.any(|read| !read.checks.is_empty())
}

/// A stage's own element, with 0 along axes of size 1, as broadcasting reads it.
pub(super) fn identity(stage: &Stage) -> Vec<Index> {
    let extents = stage.extents();
    Index::axes(extents.len())
        .into_iter()
        .zip(extents)
        .map(|(axis, extent)| if extent.is(1) { 0.into() } else { axis })
        .collect()
}

pub(super) fn choose(schedule: &mut Schedule, target: &Target, recomputed: &FxHashSet<StageId>) -> Result<Fusion> {
    let count = schedule.stages.len();
    let hoisting = Hoisting::assumed(schedule);
    let mut fusion = Fusion {
        uses: vec![IndexSet::default(); count],
        cost: vec![0; count],
        is_weight: schedule.ids().map(|id| hoisting.is_weight(id)).collect(),
    };
    // What recomputing an element costs, counting the element-wise stages behind it.
    let mut depth: Vec<usize> = vec![0; count];
    let order = schedule.ids_in_order();
    for &id in &order {
        let (stage, size) = (schedule[id].stage(), elements(&schedule[id].tensor));
        let inputs = || stage.inputs.iter().map(|input| schedule.id_of(input).0);
        let full = inputs().filter(|&input| elements(&schedule.stages[input].tensor) >= size);
        let own = full.map(|input| depth[input]).fold(own_cost(stage), usize::saturating_add);
        depth[id.0] = if matches!(stage.form, Form::Reduce { .. }) { 0 } else { own };
    }
    // The most inlined stages with guards between a stage and a host.
    let mut guards: Vec<usize> = vec![0; count];
    for &id in order.iter().rev() {
        let tensor = schedule[id].tensor.clone();
        if !tensor.stage().has_loops() {
            continue;
        }
        let nested = guards[id.0] + usize::from(has_guards(tensor.stage()));
        let stage = schedule[id].stage();
        let written_out = if recomputed.contains(&id) { stage.written_out() } else { None };
        let bodies = written_out.as_ref().map_or_else(|| stage.form.bodies(), |body| vec![body]);
        let is_inlined = nested <= MAX_GUARDS
            && (written_out.is_some() || is_elementwise(stage))
            && fusion.can_inline(schedule, id, &bodies)
            && (recomputed.contains(&id) && fusion.is_read_few_times(schedule, id)
                || fusion.pays_to_inline(schedule, id, depth[id.0], target));
        let places = if is_inlined {
            schedule.compute_inline(&tensor)?;
            for input in tensor.stage().inputs.iter().map(|input| schedule.id_of(input).0) {
                guards[input] = guards[input].max(nested);
            }
            fusion.uses[id.0].iter().cloned().collect()
        } else {
            let host = fusion.join_group(schedule, id).or_else(|| fusion.join_sibling(schedule, id)).unwrap_or(id);
            vec![Use { host, indices: identity(schedule[id].stage()) }]
        };
        let stage = schedule[id].stage();
        let bodies = written_out.as_ref().filter(|_| is_inlined).map_or_else(|| stage.form.bodies(), |body| vec![body]);
        for place in places {
            fusion.cost[place.host.0] += cost_with_reads(stage, &bodies);
            for read in bodies.iter().flat_map(|body| body.reads()) {
                let read_use = Use {
                    host: place.host,
                    indices: read.indices.iter().map(|index| index.at(&place.indices)).collect(),
                };
                fusion.uses[schedule.id_of(&read.tensor).0].insert(read_use);
            }
        }
    }
    Ok(fusion)
}

impl Fusion {
    /// Whether the stage's readers have room for its `bodies`.
    fn can_inline(&self, schedule: &Schedule, id: StageId, bodies: &[&Body]) -> bool {
        let uses = &self.uses[id.0];
        if schedule[id].is_output || schedule[id].is_pinned || uses.len() > MAX_USES {
            return false;
        }
        let cost = cost_with_reads(schedule[id].stage(), bodies);
        let mut copies: FxHashMap<StageId, usize> = FxHashMap::default();
        uses.iter().for_each(|own| *copies.entry(own.host).or_default() += 1);
        let fits = |own: &Use| {
            let reads = bodies.iter().flat_map(|body| body.reads());
            let mut indices = reads.flat_map(|read| &read.indices).map(|index| index.at(&own.indices));
            self.cost[own.host.0] + copies[&own.host] * cost <= MAX_COST
                && indices.all(|index| index.weight() <= MAX_INDEX_WEIGHT && !index.has_many_minima())
        };
        uses.iter().all(fits)
    }

    /// Whether no reader is a product that would compute each element again for each of many columns.
    fn is_read_few_times(&self, schedule: &Schedule, id: StageId) -> bool {
        let most = elements(&schedule[id].tensor).saturating_mul(MAX_RECOMPUTATIONS);
        self.uses[id.0].iter().all(|read| points(schedule[read.host].stage()) <= most)
    }

    /// `depth` is what recomputing an element costs.
    fn pays_to_inline(&self, schedule: &Schedule, id: StageId, depth: usize, target: &Target) -> bool {
        let (stage, uses) = (schedule[id].stage(), &self.uses[id.0]);
        if !is_elementwise(stage) {
            return false;
        }
        if own_cost(stage) == 0 {
            return true;
        }
        if self.is_weight[id.0] && uses.iter().any(|it| !self.is_weight[it.host.0]) {
            return false;
        }
        let evaluations: f64 = uses.iter().map(|it| points(schedule[it.host].stage()) as f64).sum();
        let repeats = evaluations / elements(&schedule[id].tensor).max(1) as f64 - 1.0;
        // A product reads each operand many times, in a loop that must stay small.
        let is_reduced = |own: &Use| matches!(schedule[own.host].stage().form, Form::Reduce { .. });
        let is_operand =
            |own: &Use| is_reduced(own) && points(schedule[own.host].stage()) > elements(&schedule[id].tensor);
        let recomputed = if uses.len() > 1 { depth } else { own_cost(stage) };
        let store_cost = if target.is_gpu() && uses.iter().any(is_reduced) { GPU_STORE_COST } else { STORE_COST };
        repeats * recomputed as f64 <= store_cost as f64 && !uses.iter().any(is_operand)
    }

    /// Whether no kernel could take the stage in: all of it is stored anyway, or a product and several others read it.
    fn stays_whole(&self, schedule: &Schedule, id: StageId) -> bool {
        let is_reused = |own: &Use| points(schedule[own.host].stage()) > elements(&schedule[id].tensor);
        let is_spread = schedule[id].consumers.len() > 2 && self.uses[id.0].iter().any(is_reused);
        schedule[id].is_output || !schedule[id].followers.is_empty() || is_spread
    }

    /// Stores the stage from the loops of another that reads the same large input, so that it is read once.
    fn join_sibling(&self, schedule: &mut Schedule, id: StageId) -> Option<StageId> {
        let own = schedule[id].tensor.clone();
        let large = own.stage().inputs.iter().filter(|input| elements(input) >= elements(&own));
        let hosts = large.flat_map(|input| self.uses[schedule.id_of(input).0].iter().rev().take(MAX_SIBLINGS));
        let suits = |&host: &StageId| {
            let has_room = self.cost[host.0] + own_cost(own.stage()) <= MAX_COST / 2
                && schedule[host].followers.len() < MAX_SIBLINGS;
            let is_alike =
                schedule[host].tensor.shape() == own.shape() && self.is_weight[id.0] == self.is_weight[host.0];
            has_room
                && is_alike
                && matches!(schedule[host].stage().form, Form::Map(_))
                && self.stays_whole(schedule, host)
        };
        let host = hosts.map(|it| it.host).find(suits).filter(|_| self.stays_whole(schedule, id))?;
        schedule.group([schedule[host].tensor.clone(), own]).is_ok().then_some(host)
    }

    /// Stores the stage from the loops of its first reader, if that reads it element for element.
    fn join_group(&self, schedule: &mut Schedule, id: StageId) -> Option<StageId> {
        let host = self.uses[id.0].iter().map(|it| it.host).min()?;
        let (own, leader) = (schedule[id].tensor.clone(), schedule[host].tensor.clone());
        let is_direct = self.uses[id.0].iter().all(|it| it.host != host || it.indices == identity(leader.stage()));
        let fits =
            self.cost[host.0] + own_cost(own.stage()) <= MAX_COST / 2 && self.is_weight[id.0] == self.is_weight[host.0];
        // A group has a kernel of its own, and a row's statistic belongs in that of the row.
        let is_broadcast = |it: &Use| {
            matches!(schedule[it.host].stage().form, Form::Map(_))
                && elements(&schedule[it.host].tensor) > elements(&own)
        };
        let is_statistic = !schedule[id].is_output && self.uses[id.0].iter().any(is_broadcast);
        // `group` refuses other forms, other shapes, and cycles.
        (is_direct && fits && !is_statistic && schedule.group([leader, own]).is_ok()).then_some(host)
    }
}
