//! One stage over one region: a variable for each loop, and the conditions that cut off tails.

use tenweft_te::ir::{Body, Code, Combiner, Form, Index, Kind, Op, Read, Var};

use super::draft::Draft;
use super::ir::{Access, LoopKind, Teamwork};
use super::levels::{Level, Levels};
use super::region::Span;
use crate::Scope;
use crate::schedule::StageId;

/// A variable whose value is read from data.
#[derive(Clone)]
pub(super) struct Control {
    pub var: Var,
    pub code: Code<Access>,
    /// The level before which it is computed.
    pub position: usize,
}

#[derive(Clone)]
pub(super) struct Instance<'a> {
    pub stage: StageId,
    pub owner: usize,
    pub levels: Vec<Level>,
    pub grid: Vec<Var>,
    /// The block's threads, if they run it together.
    pub threads: [Option<Var>; 3],
    /// The levels before this one hold barriers, so all threads of a block must run them alike.
    pub converged: usize,
    /// The element that an iteration computes.
    pub element: Vec<Index>,
    /// An iteration runs where each of these is at least 0.
    pub conditions: Vec<Index>,
    pub code: Code<Access>,
    /// The code without its padding guards, if it has any and a CPU runs it.
    pub unguarded_code: Option<Code<Access>>,
    pub control: Option<Control>,
    pub combiner: Option<&'a Combiner>,
    /// The stage sums products, which are not rounded first.
    pub sums_products: bool,
    /// The positions in `levels` before which an accumulator starts, in order.
    pub accumulators: Vec<(usize, Scope)>,
    /// Within an accumulator it computes whole tiles: it reads only whole shared ones, and the write-back drops the rest.
    pub is_unguarded: bool,
    /// Conditions that cut off terms which are 0 anyway, so that an unrolled loop need not test them.
    pub harmless: Vec<Index>,
    /// How its threads run the block that computes an element.
    pub teamwork: Teamwork,
    /// Its loops stay within its region's buffer, even past a tail.
    pub fits_buffer: bool,
}

impl<'a> Instance<'a> {
    pub fn new(draft: &mut Draft<'a>, id: StageId, region: &[Span], body: &Body) -> Self {
        let scheduled = &draft.schedule[id];
        let (nest, stage) = (&scheduled.nest, scheduled.stage());
        let reduced = &stage.extents()[region.len()..];
        let limits = nest.extents(&region.iter().map(|span| &span.limit).chain(reduced).cloned().collect::<Vec<_>>());
        let Levels { levels, grid, mut values, tails: mut conditions } = Levels::new(draft, scheduled, &limits, body);
        conditions.extend(nest.derive_axes(&mut values, &limits));
        draft.owners += 1;
        let splits_tails = conditions.clone();
        for (span, value) in region.iter().zip(&mut values) {
            let extent = &span.end - &span.start;
            conditions.extend((extent != span.limit).then(|| extent - 1 - &*value));
            *value = &*value + &span.start;
        }
        let is_gpu = draft.target.is_gpu();
        let place = |indices: &[Index]| indices.iter().map(|index| index.at(&values)).collect();
        let mut load = |read: &Read| {
            Kind::Read(Access {
                buffer: draft.whole(&read.tensor),
                indices: place(&read.indices),
                checks: place(&read.checks),
            })
        };
        let mut placed = |body: &Body| body.map(|leaf| leaf.map_leaf(|index| index.at(&values), &mut load));
        // A control is computed outside some loops, where the proofs that they made possible may not hold.
        let (code, control) =
            (placed(body), stage.control.as_ref().map(|control| placed(&control.checked_everywhere())));

        let unguarded_code = stage.without_padding_guards(body).filter(|_| !is_gpu).map(|body| placed(&body));
        let scope = |level: &Level| Some(scheduled.accumulator_at(level.source?)?.scope);
        let accumulators = (1..).zip(&levels).filter_map(|(after, level)| Some((after, scope(level)?))).collect();
        let is_product = |body: &Body| matches!(body.nodes[body.results[0].0].kind, Kind::Apply(Op::Mul, _));
        let (combiner, sums_products) = match &stage.form {
            Form::Reduce { body, combiner, .. } => {
                let term = stage.without_padding_guards(body);
                let is_product = is_product(term.as_ref().unwrap_or(body));
                (Some(combiner), combiner.is_sum() && stage.dtypes[0].is_float() && is_product)
            }
            _ => (None, false),
        };
        let first_reduced = values.get(region.len()).cloned();
        let element = match &stage.form {
            Form::Update { target, .. } => target.iter().map(|index| index.at(&values)).collect(),
            _ => values[..region.len()].to_vec(),
        };
        let conditions = conditions.iter().flat_map(Index::conjuncts).collect();
        let mut instance = Self {
            stage: id,
            owner: draft.owners,
            levels,
            grid,
            threads: [None; 3],
            converged: 0,
            element,
            conditions,
            code,
            unguarded_code,
            control: None,
            combiner,
            sums_products,
            accumulators,
            is_unguarded: false,
            harmless: Vec::new(),
            teamwork: Teamwork::None,
            fits_buffer: false,
        };
        instance.fits_buffer = region.iter().all(|span| span.start == span.origin)
            && splits_tails.iter().all(|tail| instance.is_of_reduction(tail));
        if is_gpu {
            instance.join_threads(draft, body);
        }
        if !instance.is_unguarded {
            let threads = draft.threads;
            let owner =
                |tail: &Index| threads.iter().flatten().any(|&thread| tail.uses(thread)).then_some(instance.owner);
            draft.tails.extend(splits_tails.iter().map(|tail| (tail.clone(), owner(tail))));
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
}
