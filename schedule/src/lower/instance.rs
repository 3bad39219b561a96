//! One stage over one region: a variable for each loop, and the conditions that cut off tails.

use tenweft_abi::Scalar;
use tenweft_te::ir::{Body, Builder, Code, Combiner, Dependence, Form, Index, Kind, Op, Read, Var};

use super::attach::inside;
use super::draft::Draft;
use super::ir::{Access, BufferId, LoopKind, Teamwork};
use super::levels::{Level, Levels};
use super::region::Span;
use crate::Scope;
use crate::schedule::{LoopId, Placement, StageId};

/// A variable whose value is read from data.
pub(super) struct Control {
    pub var: Var,
    pub code: Code<Access>,
    /// The level before which it is computed.
    pub position: usize,
}

pub(super) struct Instance<'a> {
    pub stage: StageId,
    pub owner: usize,
    pub levels: Vec<Level>,
    pub grid: Vec<Var>,
    /// The block's threads, if they run it together.
    threads: [Option<Var>; 3],
    /// The levels before this one hold barriers, so all threads of a block must run them alike.
    pub converged: usize,
    /// The element that an iteration computes.
    pub element: Vec<Index>,
    /// An iteration runs where each of these is at least 0.
    pub conditions: Vec<Index>,
    pub code: Code<Access>,
    pub control: Option<Control>,
    pub combiner: Option<&'a Combiner>,
    /// The stage sums products, which are not rounded first.
    pub sums_products: bool,
    /// The positions in `levels` before which an accumulator starts, in order.
    pub accumulators: Vec<(usize, Scope)>,
    /// Within an accumulator it computes whole tiles: it reads only whole shared ones, and the write-back drops the rest.
    pub is_unguarded: bool,
    /// How its threads run the block that computes an element.
    pub teamwork: Teamwork,
    /// Its loops stay within its region's buffer, even past a tail.
    pub fits_buffer: bool,
}

/// Which of an instance's conditions a piece of code tests.
#[derive(Clone, Copy)]
pub(super) enum Tested {
    All,
    /// Those on the reduction's loops.
    Reduction,
    /// The rest.
    Spatial,
}

/// A control is computed outside some loops, where the proofs that they made possible may not hold.
fn checked_everywhere(control: &Body) -> Body {
    let checked = |read: &Read| {
        Kind::Read(Read { checks: inside(&read.indices, &read.tensor.extents()).collect(), ..read.clone() })
    };
    control.map(|leaf| leaf.map_leaf(Index::clone, checked))
}

impl<'a> Instance<'a> {
    pub fn new(draft: &mut Draft<'a>, id: StageId, region: &[Span], body: &Body) -> Self {
        let scheduled = &draft.schedule[id];
        let (nest, stage) = (&scheduled.nest, scheduled.stage());
        let reduced = &stage.extents()[region.len()..];
        let limits = nest.extents(&region.iter().map(|span| &span.limit).chain(reduced).cloned().collect::<Vec<_>>());
        let Levels { levels, grid, mut values, tails: mut conditions } = Levels::new(draft, scheduled, &limits, body);
        conditions.extend(nest.derive_axes(&mut values, &limits));
        draft.tails.extend(conditions.iter().cloned());
        let splits_tails = conditions.clone();
        let threads = if scheduled.is_cooperative() { draft.threads } else { [None; 3] };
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
        let mut placed = |body: &Body| body.map(|leaf| leaf.map_leaf(|index| index.at(&values), &mut load));
        let (code, control) =
            (placed(body), stage.control.as_ref().map(|control| placed(&checked_everywhere(control))));

        let scope = |level: &Level| Some(scheduled.accumulator_at(level.source?)?.scope);
        let accumulators = (1..).zip(&levels).filter_map(|(after, level)| Some((after, scope(level)?))).collect();
        let is_product = |body: &Body| matches!(body.nodes[body.results[0].0].kind, Kind::Apply(Op::Mul, _));
        let (combiner, sums_products) = match &stage.form {
            Form::Reduce { body, combiner, .. } => {
                (Some(combiner), combiner.is_sum() && stage.dtypes[0].is_float() && is_product(body))
            }
            _ => (None, false),
        };
        draft.owners += 1;
        let first_reduced = values.get(region.len()).cloned();
        let element = match &stage.form {
            Form::Update { target, .. } => target.iter().map(|index| index.at(&values)).collect(),
            _ => values[..region.len()].to_vec(),
        };
        // Along an axis that the stage does not bind, one thread does the work.
        let is_bound = |axis: usize| {
            nest.bindings().any(|(_, binding)| binding.is_thread() && binding.axis() == axis)
                || axis == 0 && nest.tensorized().is_some()
        };
        conditions.extend((0..3).filter(|&axis| !is_bound(axis)).filter_map(|axis| Some(-Index::from(threads[axis]?))));
        let is_own_tile = |read: &Read| {
            let source = &draft.schedule[draft.schedule.id_of(&read.tensor)];
            source.scope == Some(Scope::Shared) && matches!(source.placement, Placement::At(host, _) if host == id)
        };
        let is_unguarded = draft.target.is_gpu()
            && !scheduled.accumulators.is_empty()
            && stage.control.is_none()
            && body.reads().all(is_own_tile);
        draft.unguarded.extend(is_unguarded.then_some(id));
        let has_barriers =
            |at: LoopId| draft.schedule.attached_at(id, at).iter().any(|&it| draft.schedule[it].is_shared());
        let converged =
            levels.iter().rposition(|level| level.source.is_some_and(has_barriers)).map_or(0, |last| last + 1);
        let conditions = conditions.iter().flat_map(Index::conjuncts).collect();
        let owner = draft.owners;
        let mut instance = Self {
            stage: id,
            owner,
            levels,
            grid,
            threads,
            converged,
            element,
            conditions,
            code,
            control: None,
            combiner,
            sums_products,
            accumulators,
            is_unguarded,
            teamwork: Teamwork::None,
            fits_buffer: false,
        };
        instance.fits_buffer = region.iter().all(|span| span.start == span.origin)
            && splits_tails.iter().all(|tail| instance.is_of_reduction(tail));
        if instance.reducing_threads().next().is_some() {
            // The threads' partial results meet in an accumulator of their own, which all of them must reach.
            let first = instance.levels.iter().position(|level| level.reduces).unwrap_or_default();
            let start = instance.accumulators.first().map_or(first, |&(start, _)| start.min(first));
            instance.accumulators.insert(0, (start, Scope::Local));
            instance.converged = instance.converged.max(start + 1);
        }
        let collides = nest.bindings().any(|(own, _)| nest[own].dependence == Dependence::Collision);
        if let Some(base) = scheduled.read_base().filter(|_| collides) {
            instance.add_atomically(draft.whole(base));
        }
        if nest.tensorized().is_some() {
            draft.take_matrix(&mut instance);
        }
        if let Some(control) = control {
            instance.take_control(draft, control, first_reduced);
        }
        if instance.reduces_lanes() && scheduled.accumulators.is_empty() {
            let start = instance.levels.iter().rposition(|level| !level.reduces).map_or(0, |last| last + 1);
            instance.accumulators.push((start, Scope::Local));
        }
        instance
    }

    /// Offsets an update's element, or stops a reduction early if its loops allow. `reduced` is its axis.
    fn take_control(&mut self, draft: &mut Draft<'_>, code: Code<Access>, reduced: Option<Index>) {
        let indices: Vec<&Index> =
            code.reads().flat_map(|load| load.indices.iter().chain(&load.checks)).chain(code.index_values()).collect();
        let is_used = |level: &Level| {
            level.kind.is_some() && level.var.is_some_and(|var| indices.iter().any(|index| index.uses(var)))
        };
        let mut position = self.levels.iter().rposition(is_used).map_or(0, |last| last + 1);
        let var = draft.var("from_data", 0.into());
        if self.combiner.is_none() {
            self.element.last_mut().into_iter().for_each(|last| *last = &*last + var);
        } else {
            let first = self.levels.iter().position(|level| level.reduces && level.var.is_some());
            let Some((first, reduced)) = first.filter(|&first| first >= position.max(self.converged)).zip(reduced)
            else {
                return;
            };
            self.conditions.push(-reduced - 1 + var);
            position = first;
        }
        self.control = Some(Control { var, code, position });
    }

    /// Makes a scatter-add compute only what it adds to `base`.
    fn add_atomically(&mut self, base: BufferId) {
        let (mut builder, mut values) = (Builder::default(), Vec::new());
        for node in &self.code.nodes {
            values.push(match &node.kind {
                // Adding -0 changes no value.
                Kind::Read(old) | Kind::Lookup(old, _) if old.buffer == base => {
                    builder.push(node.dtype, Kind::Constant(Scalar::Float(-0.0)))
                }
                _ => builder.copy(node, &values, |builder, leaf| builder.push(leaf.dtype, leaf.kind.clone())),
            });
        }
        (self.code, self.teamwork) = (builder.finish(vec![values[self.code.results[0].0]]), Teamwork::Atomic);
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

    /// The threads that share a loop of the reduction.
    pub fn reducing_threads(&self) -> impl Iterator<Item = Var> {
        self.levels.iter().filter(|level| level.reduces).filter_map(|level| level.thread)
    }

    pub fn is_of_reduction(&self, condition: &Index) -> bool {
        let reducing = self.levels.iter().filter(|level| level.reduces);
        reducing.flat_map(|level| [level.var, level.thread]).flatten().any(|var| condition.uses(var))
    }

    /// Leaves out those on a matrix instruction's variables, which it cannot test.
    fn tested(&self, tested: Tested) -> impl Iterator<Item = &Index> {
        let matrix = if let Teamwork::Matrix(axes) = &self.teamwork { &axes[..] } else { &[] };
        self.conditions.iter().filter(move |condition| {
            matrix.iter().all(|&(var, _)| !condition.uses(var))
                && match tested {
                    Tested::All => true,
                    Tested::Reduction => self.is_of_reduction(condition),
                    Tested::Spatial => !self.is_of_reduction(condition),
                }
        })
    }

    /// The conditions that can be tested outside all loops.
    pub fn outer_conditions(&self) -> Vec<Index> {
        let is_outer =
            |condition: &&Index| !self.diverges(condition, 0) && self.loop_vars(0).all(|var| !condition.uses(var));
        self.tested(Tested::All).filter(is_outer).cloned().collect()
    }

    /// The conditions that differ between threads, and had to wait for the last barrier.
    pub fn postponed_conditions(&self, tested: Tested) -> Vec<Index> {
        let is_postponed = |condition: &&Index| {
            self.diverges(condition, 0) && self.loop_vars(self.converged).all(|var| !condition.uses(var))
        };
        self.tested(tested).filter(is_postponed).cloned().collect()
    }

    /// Whether testing `condition` at `position` could keep some threads from a barrier.
    fn diverges(&self, condition: &Index, position: usize) -> bool {
        position < self.converged && self.threads.iter().flatten().any(|&thread| condition.uses(thread))
    }

    fn loop_vars(&self, from: usize) -> impl Iterator<Item = Var> {
        self.levels[from..].iter().filter(|level| level.kind.is_some()).filter_map(|level| level.var)
    }

    /// Where the loop over `var` at `position` ends, and the conditions that are left for its body to test.
    pub fn bounds(&self, position: usize, var: Var, limit: &Index, tested: Tested) -> (Index, Vec<Index>) {
        let falling = |condition: &Index, var| condition.stride(var)?.as_constant().filter(|&stride| stride < 0);
        let (mut end, mut guards) = (limit.clone(), Vec::new());
        for condition in
            self.tested(tested).filter(|condition| condition.uses(var) && !self.diverges(condition, position))
        {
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
