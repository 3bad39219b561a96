//! Proves that reads are in bounds, under the guards around them.

use std::cell::OnceCell;
use std::rc::Rc;

use tenweft_abi::{DType, Error, Result};

use crate::compute::Axis;
use crate::expr::ExprKind;
use crate::index::{Atom, Facts, Index};
use crate::op::Op;
use crate::size::Requirement;
use crate::{Expr, Tensor};

/// Past these, guards are weakened, which can refuse a right program and cannot admit a wrong one.
const MAX_CASES: usize = 64;
const MAX_CONDITIONS: usize = 64;

/// What is known where a value is used: one of the cases holds, and in it every index is at least 0.
#[derive(Clone)]
pub(crate) struct Guards(Rc<[Vec<Index>]>);

impl Guards {
    pub fn none() -> Self {
        Self([Vec::new()].into())
    }

    /// What follows about indices when `condition` is `truth`.
    pub fn of(condition: &Expr, truth: bool) -> Self {
        Self::within_budget(condition, truth, &mut (4 * MAX_CONDITIONS))
    }

    fn within_budget(condition: &Expr, truth: bool, budget: &mut usize) -> Self {
        if *budget == 0 || condition.dtype() != DType::Bool {
            return Self::none();
        }
        *budget -= 1;
        let mut operand = |position: usize, truth| Self::within_budget(&condition.0.operands[position], truth, budget);
        match &condition.0.kind {
            ExprKind::Constant(value) if value.is_true() != truth => Self([].into()),
            ExprKind::Holds(index) => Self([vec![if truth { index.clone() } else { index.negated() }]].into()),
            ExprKind::Apply(Op::Not) => operand(0, !truth),
            ExprKind::Apply(op @ (Op::And | Op::Or)) if (*op == Op::And) == truth => {
                operand(0, truth).and(&operand(1, truth))
            }
            ExprKind::Apply(Op::And | Op::Or) => operand(0, truth).or(&operand(1, truth)),
            _ => Self::none(),
        }
    }

    pub fn and(&self, other: &Self) -> Self {
        let both =
            |ours: &Vec<Index>, theirs: &Vec<Index>| theirs.iter().chain(ours).take(MAX_CONDITIONS).cloned().collect();
        Self::from_cases(self.0.iter().flat_map(|ours| other.0.iter().map(move |theirs| both(ours, theirs))).collect())
    }

    pub fn or(&self, other: &Self) -> Self {
        if Rc::ptr_eq(&self.0, &other.0) { self.clone() } else { Self::from_cases([&*self.0, &*other.0].concat()) }
    }

    fn from_cases(mut cases: Vec<Vec<Index>>) -> Self {
        cases.sort();
        cases.dedup();
        if cases.len() > MAX_CASES || cases.first().is_some_and(Vec::is_empty) {
            let shared = cases[0].iter().filter(|condition| cases.iter().all(|case| case.contains(condition)));
            return Self([shared.cloned().collect()].into());
        }
        Self(cases.into())
    }
}

/// The points at which one stage's body is evaluated.
pub(crate) struct Domain<'a> {
    axes: &'a [Axis],
    /// The stage's axes and those of the stages that it was lifted out of, which its guards may mention.
    enclosing: &'a [Axis],
    facts: OnceCell<Facts>,
    /// What the proofs so far need from run-time sizes.
    pub requirements: Vec<Requirement>,
}

fn ranges(axes: &[Axis]) -> Facts {
    let mut facts = Facts::default();
    for axis in axes {
        facts.declare(axis.var.0, &0.into(), axis.extent.index());
        // No factor of an extent is 0.
        if let ([term], 0) = (axis.extent.index().terms(), axis.extent.index().constant()) {
            let factors = term.atoms.iter().map(|atom| Index::from(atom.clone()));
            factors.filter(|factor| Facts::default().proves(factor)).for_each(|factor| facts.assume(&(factor - 1)));
        }
    }
    facts
}

/// An index of sizes that is at least 0 only if `slack` always is. Tries each option of a minimum apart, `budget` times.
fn margin(facts: &Facts, slack: &Index, budget: &mut usize) -> Option<Index> {
    if facts.proves(slack) {
        return Some(0.into());
    }
    let (whole, cases) = (facts.lower_bound(slack), slack.cases());
    let Some(left) = budget.checked_sub(cases.len()) else { return whole };
    *budget = left;
    let either = |a: Option<Index>, b: Option<Index>| a.into_iter().chain(b).reduce(|a, b| a.greater(b));
    let of_case = |(condition, slack): &(Index, Index)| {
        let untaken = facts.lower_bound(&condition.negated());
        either(margin(&facts.given(condition), slack, budget), untaken)
    };
    let margins: Option<Vec<Index>> = cases.iter().map(of_case).collect();
    either(whole, margins.and_then(|margins| margins.into_iter().reduce(|a, b| a.lesser(b))))
}

impl<'a> Domain<'a> {
    pub fn new(axes: &'a [Axis], enclosing: &'a [Axis]) -> Self {
        Self { axes, enclosing, facts: OnceCell::new(), requirements: Vec::new() }
    }

    /// Proves a read, and gives the conditions that hold only thanks to its guards.
    ///
    /// An index from data is in bounds already, unless its dimension is empty.
    pub fn prove(
        &mut self,
        tensor: &Tensor,
        indices: &[Index],
        is_from_data: &[bool],
        guards: &Guards,
    ) -> Result<Vec<Index>> {
        let mut checks = Vec::new();
        if self.axes.iter().any(|axis| axis.extent.index().is(0)) {
            return Ok(checks);
        }
        for (dimension, (index, size)) in indices.iter().zip(tensor.shape()).enumerate() {
            if is_from_data[dimension] {
                checks.extend(Some(size.index() - 1).filter(|slack| !Facts::default().proves(slack)));
                continue;
            }
            if self.axis_of(index).is_some_and(|axis| axis.extent == *size) {
                continue;
            }
            for (slack, is_upper) in [(index.clone(), false), (size.index() - 1 - index, true)] {
                if self.facts.get_or_init(|| ranges(self.axes)).proves(&slack) {
                    continue;
                }
                let guarded = guards.0.iter().all(|case| !case.is_empty());
                for case in guards.0.iter() {
                    self.prove_case(&Limit { tensor, dimension, index, slack: &slack, is_upper }, case)?;
                }
                checks.extend(guarded.then_some(slack));
            }
        }
        Ok(checks)
    }

    fn axis_of(&self, index: &Index) -> Option<&Axis> {
        let var = index.as_var()?;
        self.axes.iter().find(|axis| axis.var.0 == var)
    }

    fn prove_case(&mut self, limit: &Limit<'_>, case: &[Index]) -> Result<()> {
        let axes = if case.is_empty() { self.axes } else { self.enclosing };
        let mut facts = ranges(axes);
        // The tensor's own stage checks that none of its sizes is negative.
        limit.tensor.shape().iter().for_each(|size| facts.assume(size.index()));
        for condition in case {
            if facts.decide(condition) == Some(false) {
                return Ok(());
            }
            facts.assume(condition);
        }
        if facts.proves(limit.slack) {
            return Ok(());
        }
        // A quotient has no bounds without the sign of its divisor, so that is checked with the rest.
        let divisors: Vec<Index> = limit.slack.run_time_divisors().into_iter().filter(|it| !facts.proves(it)).collect();
        divisors.iter().for_each(|divisor| facts.assume(divisor));
        let margin = margin(&facts, limit.slack, &mut MAX_CASES.clone());
        let is_hopeless =
            |margin: &Index| facts.proves(&margin.negated()) && case.iter().all(|it| it.sizes().is_empty());
        let Some(margin) = margin.filter(|margin| !is_hopeless(margin)) else {
            return Err(self.refusal(limit, facts.lower_bound(limit.slack), case));
        };
        let margin = divisors.iter().fold(margin, |margin, divisor| margin.lesser(divisor));
        // Nothing is read if an axis is empty, or if a guard can never hold.
        let empty = axes.iter().map(|axis| -axis.extent.index());
        let untaken = case.iter().filter_map(|condition| ranges(axes).lower_bound(&condition.negated()));
        if !Facts::default().proves(&margin) {
            let slack = empty.chain(untaken).fold(margin, |slack, excuse| slack.greater(excuse));
            self.requirements.push(Requirement { slack, message: format!("{} is read out of bounds", limit.tensor) });
        }
        Ok(())
    }

    fn refusal(&self, limit: &Limit<'_>, least_slack: Option<Index>, case: &[Index]) -> Error {
        let Limit { tensor, dimension, index, is_upper, .. } = *limit;
        let (name, size) = (tensor.name(), &tensor.shape()[dimension]);
        let place = if tensor.rank() == 1 { "the index".to_owned() } else { format!("index {dimension}") };
        let unproven = format!("cannot prove that `{name}` is read in bounds");
        let Some(slack) = least_slack else {
            return Error::invalid(format!("{unproven}: {place} has no known limit"));
        };
        let reach = if is_upper { size.index() - 1 - &slack } else { slack.clone() };
        // Only for a linear index over a box is the bound sure to be met.
        let is_linear =
            |it: &Index| it.vars().iter().all(|&var| it.stride(var).is_some_and(|it| it.terms().is_empty()));
        let is_met = is_linear(index) && case.iter().all(|guard| is_linear(guard) && guard.vars().len() < 2);
        let (claim, verb) =
            if is_met { (format!("`{name}` is read out of bounds"), "reaches") } else { (unproven, "may reach") };
        let error = Error::invalid(format!("{claim}: {place} {verb} {reach}, and its shape is {:?}", tensor.shape()));
        let named = |var| self.axes.iter().find(|axis| axis.var.0 == var).and_then(|axis| axis.name.clone());
        if index.vars().is_empty() {
            return error;
        } else if !index.vars().into_iter().all(|var| named(var).is_some()) {
            return error.help("use a smaller extent, or guard the read with `.when`");
        }
        let written = index.print(&|atom| if let Atom::Var(var) = atom { named(*var) } else { None });
        let condition = if is_upper { format!("{written} < {size}") } else { format!("{written} >= 0") };
        let guard = format!("guard the read with `.when({condition}, 0)`");
        match self.axis_of(&(index - index.constant())) {
            Some(Axis { name: Some(axis), extent, .. })
                if is_upper && Facts::default().proves(&(extent.index() + &slack)) =>
            {
                error.help(format!("use `where {axis} in {}`, or {guard}", extent.index() + slack))
            }
            _ => error.help(guard),
        }
    }
}

/// One end of one dimension of a read.
struct Limit<'a> {
    tensor: &'a Tensor,
    dimension: usize,
    index: &'a Index,
    /// At least 0 when the index is on the right side of this end.
    slack: &'a Index,
    is_upper: bool,
}
