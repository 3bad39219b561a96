//! One stage over one region: a variable for each loop, and the conditions that cut off tails.

use tenweft_te::ir::{Body, Code, Combiner, Form, Index, Kind, Op, Read, Var};

use super::draft::Draft;
use super::ir::{Access, LoopKind};
use super::region::Span;
use crate::schedule::{LoopId, Mode, StageId};

/// A vectorized loop of up to this many vectors is written out, so that a tile can stay in registers.
const MAX_UNROLLED_VECTORS: usize = 8;
/// Without a tile, it is written out only while the copies cost less than this many instructions.
const MAX_UNROLLED_COST: usize = 64;

/// One loop. A vectorized loop is two: one over vectors, and one over lanes.
#[derive(Clone)]
pub(super) struct Level {
    /// `None` for a loop of one iteration.
    pub var: Option<Var>,
    /// `None` for a parallel loop, whose variable the task's number sets.
    pub kind: Option<LoopKind>,
    pub reduces: bool,
    /// The schedule's loop, at which things may be computed or cached.
    pub source: Option<LoopId>,
}

pub(super) struct Instance<'a> {
    pub stage: StageId,
    pub owner: usize,
    pub levels: Vec<Level>,
    /// The element that an iteration computes.
    pub element: Vec<Index>,
    /// An iteration runs where each of these is at least 0.
    pub conditions: Vec<Index>,
    pub code: Code<Access>,
    pub combiner: Option<&'a Combiner>,
    /// The stage sums products, which are not rounded first.
    pub sums_products: bool,
    /// The positions in `levels` before which an accumulator starts, in order.
    pub accumulators: Vec<usize>,
}

/// How many lanes make a vector of the widest value that `body` computes with.
pub(crate) fn lane_count(body: &Body, vector_bytes: usize) -> usize {
    vector_bytes / body.nodes.iter().map(|node| node.dtype.bytes()).fold(4, usize::max)
}

impl<'a> Instance<'a> {
    pub fn new(draft: &mut Draft<'a>, id: StageId, region: &[Span], body: &Body) -> Self {
        let scheduled = &draft.schedule[id];
        let (nest, stage) = (&scheduled.nest, scheduled.stage());
        let reduced = &stage.extents()[region.len()..];
        let limits = nest.extents(&region.iter().map(|span| &span.limit).chain(reduced).cloned().collect::<Vec<_>>());
        let (mut levels, mut values, mut conditions) = (Vec::new(), vec![Index::default(); limits.len()], Vec::new());
        let lanes = lane_count(body, draft.target.vector_bytes());
        let is_tiled = !scheduled.accumulators.is_empty() || !reduced.is_empty();
        for &own in &nest.order {
            let (info, limit) = (&nest[own], &limits[own.0]);
            let mut level = |suffix: &str, limit: Index, kind, source| {
                let var = (!limit.is(1)).then(|| draft.var(&format!("{}{suffix}", info.name), limit));
                levels.push(Level { var, kind, reduces: info.reduces, source });
                var.map_or_else(Index::default, Index::from)
            };
            let count = |limit: &Index| limit.as_constant().and_then(|count| usize::try_from(count).ok());
            let is_plain_copy = scheduled.scope.is_some() && nest.is_plain() && scheduled.attached.is_empty();
            let mode = if is_plain_copy && !is_tiled && own == nest.innermost() { Mode::Vectorized } else { info.mode };
            values[own.0] = match mode {
                Mode::Vectorized if !limit.is(1) => {
                    let vectors = limit.ceil_div(lanes);
                    let is_short = |&count: &usize| {
                        count <= MAX_UNROLLED_VECTORS && (is_tiled || count * body.cost() <= MAX_UNROLLED_COST)
                    };
                    let kind = count(&vectors).filter(is_short).map_or(LoopKind::Serial, LoopKind::Unrolled);
                    let is_even = &vectors * lanes == *limit;
                    let value = level("", vectors, Some(kind), None) * lanes
                        + level("_lane", lanes.into(), Some(LoopKind::Lanes(lanes)), None);
                    conditions.extend((!is_even).then(|| limit - 1 - &value));
                    value
                }
                Mode::Parallel => level("", limit.clone(), None, Some(own)),
                Mode::Unrolled => {
                    level("", limit.clone(), Some(count(limit).map_or(LoopKind::Serial, LoopKind::Unrolled)), Some(own))
                }
                _ => level("", limit.clone(), Some(LoopKind::Serial), Some(own)),
            };
        }
        conditions.extend(nest.derive_axes(&mut values, &limits));
        draft.tails.extend(conditions.iter().cloned());
        for (span, value) in region.iter().zip(&mut values) {
            let extent = &span.end - &span.start;
            conditions.extend((extent != span.limit).then(|| extent - 1 - &*value));
            *value = &*value + &span.start;
        }
        let place = |indices: &[Index]| indices.iter().map(|index| index.at(&values)).collect();
        let mut load = |read: &Read| {
            Kind::Read(Access {
                buffer: draft.whole(&read.tensor),
                indices: place(&read.indices),
                checks: place(&read.checks),
            })
        };
        let code = body.map(|leaf| leaf.map_leaf(|index| index.at(&values), &mut load));

        let starts_accumulator = |level: &Level| level.source.is_some_and(|id| scheduled.accumulators.contains(&id));
        let accumulators =
            (1..).zip(&levels).filter(|(_, level)| starts_accumulator(level)).map(|(after, _)| after).collect();
        let is_product = |body: &Body| matches!(body.nodes[body.results[0].0].kind, Kind::Apply(Op::Mul, _));
        let (combiner, sums_products) = match &stage.form {
            Form::Reduce { body, combiner, .. } => {
                (Some(combiner), combiner.is_sum() && stage.dtypes[0].is_float() && is_product(body))
            }
            _ => (None, false),
        };
        draft.owners += 1;
        values.truncate(region.len());
        let conditions = conditions.iter().flat_map(Index::conjuncts).collect();
        let mut instance = Self {
            stage: id,
            owner: draft.owners,
            levels,
            element: values,
            conditions,
            code,
            combiner,
            sums_products,
            accumulators,
        };
        if instance.reduces_lanes() && instance.accumulators.is_empty() {
            instance
                .accumulators
                .push(instance.levels.iter().rposition(|level| !level.reduces).map_or(0, |last| last + 1));
        }
        instance
    }

    /// The variable over lanes, and their number.
    pub fn lanes(&self) -> Option<(Var, usize)> {
        match self.levels.last()? {
            Level { var: Some(var), kind: Some(LoopKind::Lanes(count)), .. } => Some((*var, *count)),
            _ => None,
        }
    }

    /// Whether the vectorized loop is one of the reduction.
    pub fn reduces_lanes(&self) -> bool {
        self.lanes().is_some() && self.levels.last().is_some_and(|level| level.reduces)
    }

    /// The variables of the parallel loops.
    pub fn grid(&self) -> Vec<Var> {
        self.levels.iter().filter(|level| level.kind.is_none()).filter_map(|level| level.var).collect()
    }

    /// The conditions that use none of the variables of the loops that are made.
    pub fn outer_conditions(&self) -> Vec<Index> {
        self.conditions.iter().filter(|condition| self.loop_vars(0).all(|var| !condition.uses(var))).cloned().collect()
    }

    fn loop_vars(&self, from: usize) -> impl Iterator<Item = Var> {
        self.levels[from..].iter().filter(|level| level.kind.is_some()).filter_map(|level| level.var)
    }

    /// Where the loop over `var` at `position` ends, and the conditions that are left for its body to test.
    pub fn bounds(&self, position: usize, var: Var, limit: &Index) -> (Index, Vec<Index>) {
        let falling = |condition: &Index, var| condition.stride(var)?.as_constant().filter(|&stride| stride < 0);
        let (mut end, mut guards) = (limit.clone(), Vec::new());
        for condition in self.conditions.iter().filter(|condition| condition.uses(var)) {
            let inner: Vec<Var> = self.loop_vars(position + 1).filter(|&inner| condition.uses(inner)).collect();
            match falling(condition, var) {
                // If the first iteration of the inner loops fails the condition, so do the rest.
                Some(stride) if inner.iter().all(|&inner| falling(condition, inner).is_some()) => {
                    let first =
                        condition.substitute(|other| (other == var || inner.contains(&other)).then(Index::default));
                    end = end.lesser(first.floor_div(-stride) + 1);
                }
                _ if inner.is_empty() => guards.push(condition.clone()),
                _ => {}
            }
        }
        (end, guards)
    }
}
