//! An instance: one stage over one region, with its code written in terms of the variables of its loops.
//!
//! This file only describes an instance. `loops` builds its statements.

use tenweft_abi::Result;
use tenweft_te::ir::{Body, Code, Combiner, Form, Index, Kind, Product, Read, Stage, Var};

use super::gpu::teamwork;
use super::levels::{Level, Levels};
use super::nest::LoopNest;
use super::region::{Span, Tail};
use super::relevance::Relevance;
use super::{Draft, Site};
use crate::Scope;
use crate::lower::ir::{Access, LoopKind, Teamwork};
use crate::schedule::StageId;

#[derive(Clone)]
pub(super) struct Instance<'a> {
    pub stage: StageId,
    /// The number that the instance's blocks carry.
    pub owner: usize,
    pub nest: LoopNest,
    /// The element that an iteration computes.
    pub element: Vec<Index>,
    /// The value of the element, or in a reduction of one term.
    pub code: Code<Access>,
    /// The code without its padding guards, if it has any and a CPU runs it.
    pub code_without_guards: Option<Code<Access>>,
    pub control: Option<Control>,
    /// A GPU runs all iterations, whether they matter or not.
    pub relevance: Relevance,
    /// Set for a reduction.
    pub combiner: Option<&'a Combiner>,
    /// The stage sums products, which are not rounded first.
    pub sums_products: bool,
    /// Outermost first.
    pub accumulators: Vec<Accumulator>,
    /// Within an accumulator the instance computes whole tiles. It reads only whole shared tiles, and the write-back drops
    /// what lies past a tail.
    pub is_unguarded: bool,
    /// How the threads run the block that computes an element.
    pub teamwork: Teamwork,
    /// The loops stay within the region's buffer, even past a tail.
    pub fits_buffer: bool,
}

/// A variable whose value is read from data.
#[derive(Clone)]
pub(super) struct Control {
    pub var: Var,
    pub code: Code<Access>,
    /// The value is computed before the level at this position.
    pub position: usize,
}

/// A fresh buffer in which the results of the levels from `position` on gather.
#[derive(Clone, Copy)]
pub(super) struct Accumulator {
    pub position: usize,
    pub scope: Scope,
}

/// An instance for each piece of a stage that lies in `region`. Most stages are one piece. `bodies` has each piece's code.
pub(super) fn of_pieces<'a>(
    draft: &mut Draft<'a>,
    site: &Site,
    id: StageId,
    region: &[Span],
    bodies: &[Body],
) -> Result<Vec<Instance<'a>>> {
    let scheduled = &draft.schedule[id];
    let mut instances = Vec::new();
    for (number, body) in bodies.iter().enumerate() {
        let mut part = region.to_vec();
        if let Form::Pieces { axis, pieces } = &scheduled.stage().form {
            let size = scheduled.tensor.shape()[*axis].index();
            part[*axis] = region[*axis].cut_to(&pieces[number].start, &pieces[number].end, size, &site.facts);
        }
        if !part.iter().any(|span| span.limit.is(0)) {
            instances.push(Instance::new(draft, site, id, &part, body)?);
        }
    }
    Ok(instances)
}

impl<'a> Instance<'a> {
    fn new(draft: &mut Draft<'a>, site: &Site, id: StageId, region: &[Span], body: &Body) -> Result<Self> {
        let scheduled = &draft.schedule[id];
        let stage = scheduled.stage();
        let Iteration { nest, axes, split_tails } = Iteration::new(draft, site, id, region, body);

        // Whole tiles have zeros outside their tensors, which take the place of guards.
        let is_unguarded = draft.target.is_gpu() && teamwork::computes_whole_tiles(draft.schedule, id, body);
        let bare_product = if is_unguarded { stage.without_bounds_guards(body) } else { None };
        let code = place(draft, bare_product.as_ref().unwrap_or(body), &axes);
        // A control is computed outside some loops, where the proofs that those loops made possible may not hold.
        let control = stage.control.as_ref().map(|control| place(draft, &control.checked_everywhere(), &axes));
        let mut code_without_guards = None;
        if !draft.target.is_gpu()
            && let Some(unguarded) = stage.without_padding_guards(body)
        {
            code_without_guards = Some(place(draft, &unguarded, &axes));
        }

        let mut accumulators = Vec::new();
        for (position, level) in nest.levels.iter().enumerate() {
            if let Some(accumulator) = level.source.and_then(|source| scheduled.accumulator_at(source)) {
                accumulators.push(Accumulator { position: position + 1, scope: accumulator.scope });
            }
        }
        let element = match &stage.form {
            Form::Update { target, .. } => target.iter().map(|index| index.at(&axes)).collect(),
            _ => axes[..region.len()].to_vec(),
        };
        let combiner = match &stage.form {
            Form::Reduce { combiner, .. } => Some(combiner),
            _ => None,
        };
        let fits_buffer = region.iter().all(|span| span.start == span.origin)
            && split_tails.iter().all(|tail| nest.is_of_reduction(tail));

        let relevance = if draft.target.is_gpu() { Relevance::default() } else { Relevance::new(stage, &axes) };

        draft.readers.count += 1;
        let mut instance = Self {
            stage: id,
            owner: draft.readers.count,
            nest,
            element,
            code,
            code_without_guards,
            control: None,
            relevance,
            combiner,
            sums_products: sums_products(stage) || bare_product.is_some(),
            accumulators,
            is_unguarded,
            teamwork: Teamwork::None,
            fits_buffer,
        };
        if draft.target.is_gpu() {
            teamwork::arrange(draft, site.threads, &mut instance)?;
        }
        instance.inform_producers(draft, site, split_tails);
        if let Some(control) = control {
            instance.add_control(draft, control, axes.get(region.len()));
        }
        if instance.nest.reduces_lanes() && scheduled.accumulators.is_empty() {
            // Each lane needs a partial result of its own.
            let position = instance.nest.position_after_last(|level| !level.reduces);
            instance.accumulators.push(Accumulator { position, scope: Scope::Local });
        }
        Ok(instance)
    }

    /// Records how far this instance's reads go, for the regions of the producers that are computed inside it.
    fn inform_producers(&self, draft: &mut Draft<'_>, site: &Site, split_tails: Vec<Index>) {
        if self.is_unguarded {
            draft.readers.unguarded.insert(self.stage);
            return;
        }
        for condition in split_tails {
            let owner = site.threads.are_used_by(&condition).then_some(self.owner);
            draft.readers.tails.push(Tail { condition, owner });
        }
    }

    /// Uses a value from data to offset an update's element, or to stop a reduction early if its loops allow that.
    fn add_control(&mut self, draft: &mut Draft<'_>, code: Code<Access>, first_reduced_axis: Option<&Index>) {
        let indices: Vec<&Index> =
            code.reads().flat_map(Access::indices_and_checks).chain(code.index_values()).collect();
        let is_used = |var: Var| indices.iter().any(|index| index.uses(var));
        let earliest = self.nest.position_after_last(|level| level.loop_var().is_some_and(is_used));
        let var = draft.vars.add("from_data", 0.into());

        if self.combiner.is_none() {
            if let Some(last) = self.element.last_mut() {
                *last = &*last + var;
            }
            self.control = Some(Control { var, code, position: earliest });
        } else if let Some(position) = self.nest.levels.iter().position(|level| level.reduces && level.var.is_some())
            && position >= earliest.max(self.nest.converged)
            && let Some(axis) = first_reduced_axis
        {
            self.nest.conditions.push(-axis - 1 + var);
            self.control = Some(Control { var, code, position });
        }
    }

    /// Whether the instance's matrix products go on after their instruction, until they are waited for.
    pub fn is_asynchronous(&self) -> bool {
        self.teamwork.matrix().is_some_and(|matrix| matrix.instruction.is_asynchronous)
    }
}

/// How a stage's loops run over a region.
struct Iteration {
    nest: LoopNest,
    /// The value of each of the stage's axes: first those of its shape, then those that it reduces.
    axes: Vec<Index>,
    /// Those of the nest's conditions that cut off the tails of splits, whatever the region is.
    split_tails: Vec<Index>,
}

impl Iteration {
    fn new(draft: &mut Draft<'_>, site: &Site, id: StageId, region: &[Span], body: &Body) -> Self {
        let scheduled = &draft.schedule[id];
        let mut axis_limits = scheduled.stage().extents();
        for (limit, span) in axis_limits.iter_mut().zip(region) {
            *limit = span.limit.clone();
        }
        let limits = scheduled.nest.extents(&axis_limits);
        let Levels { levels, grid, values: mut axes, tails: mut split_tails } =
            Levels::new(scheduled, body, &limits, site.threads, draft.target, &mut draft.vars);
        // A stage's axes are the first of its loops, so from here on the loops' values serve as those of the axes.
        split_tails.extend(scheduled.nest.derive_axes(&mut axes, &limits));

        let mut conditions = split_tails.clone();
        for (span, value) in region.iter().zip(&mut axes) {
            let extent = &span.end - &span.start;
            if extent != span.limit {
                conditions.push(extent - 1 - &*value);
            }
            *value = &*value + &span.start;
        }
        let mut conditions: Vec<Index> = conditions.iter().flat_map(Index::conjuncts).collect();
        if let Some(Level { var: Some(lane), kind: Some(LoopKind::Lanes(_)), .. }) = levels.last() {
            // The tail of a vector that spans several rows is then a range of its lanes.
            conditions = conditions.iter().map(|condition| condition.without_division_of(*lane)).collect();
        }
        Self { nest: LoopNest::new(levels, grid, conditions), axes, split_tails }
    }
}

/// Rewrites `body` for these values of its axes, with loads of whole tensors in place of its reads.
pub(super) fn place(draft: &mut Draft<'_>, body: &Body, axes: &[Index]) -> Code<Access> {
    let mut load = |read: &Read| {
        Kind::Read(Access {
            buffer: draft.buffers.whole(draft.schedule, &read.tensor),
            indices: read.indices.iter().map(|index| index.at(axes)).collect(),
            checks: read.checks.iter().map(|check| check.at(axes)).collect(),
        })
    };
    body.map(|leaf| leaf.map_leaf(|index| index.at(axes), &mut load))
}

/// Whether each term of the stage's own definition ends in a float multiplication, which is fused into the sum.
pub(crate) fn sums_products(stage: &Stage) -> bool {
    stage.dtypes[0].is_float() && Product::of(stage).is_some_and(|product| product.sums_products())
}
