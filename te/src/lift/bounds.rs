//! Proves that reads are in bounds.
//!
//! Each dimension of a read has two [`Limit`]s, and each limit has a *slack* that must be at least 0. For `x: [n]` and
//! `0 <= i < m`, the upper limit of `x[i + 1]` has the slack `n - 2 - i`. A limit ends in one of four ways:
//!
//! | when | outcome |
//! |---|---|
//! | the ranges of the axes prove it, as if `m` is `n - 1` | nothing is needed |
//! | it holds under the read's [`Context`], as in `.when(i + 1 < n, 0)` | the slack becomes a check on the read |
//! | it depends on run-time sizes | each call checks a [`Requirement`], here `n - 1 - m >= 0` or `m == 0` |
//! | it fails, or has no bound | the definition is refused ([`out_of_bounds`](super::out_of_bounds)) |
//!
//! A guarded limit may need both a check and a requirement, if the guard bounds the index by another run-time size. An
//! index from data has no limits to prove, and gets a check only if its dimension may be empty.
//!
//! A guarded read keeps its check since both sides of a select are evaluated. The proof shows that the 0 which the read
//! gives where its check fails is never used.

use std::cell::OnceCell;

use tenweft_abi::Result;

use super::context::Context;
use super::out_of_bounds::refusal;
use crate::Tensor;
use crate::compute::Axis;
use crate::index::{Facts, Index};
use crate::size::Requirement;

/// The most options of minima that the proof of one limit may try separately.
const MAX_OPTIONS: usize = 64;

/// The points at which one stage's body is evaluated.
pub(super) struct Domain<'a> {
    axes: &'a [Axis],
    /// The stage's axes and those of the stages that it was lifted out of, which a context may mention.
    enclosing: &'a [Axis],
    /// The ranges of `axes`, which most reads do not need.
    facts: OnceCell<Facts>,
    /// What the proofs so far need from run-time sizes.
    pub requirements: Vec<Requirement>,
}

/// One end of one dimension of a read.
pub(super) struct Limit<'a> {
    pub tensor: &'a Tensor,
    pub dimension: usize,
    /// The read's index along that dimension.
    pub index: &'a Index,
    /// This is at least 0 where the index is on the right side of the limit.
    pub slack: Index,
    pub is_upper: bool,
}

impl<'a> Domain<'a> {
    pub fn new(axes: &'a [Axis], enclosing: &'a [Axis]) -> Self {
        Self { axes, enclosing, facts: OnceCell::new(), requirements: Vec::new() }
    }

    /// Proves a read in bounds, and gives its checks: the conditions that hold only thanks to `context`.
    pub fn prove_read(
        &mut self,
        tensor: &Tensor,
        indices: &[Index],
        is_from_data: &[bool],
        context: &Context,
    ) -> Result<Vec<Index>> {
        let mut checks = Vec::new();
        if self.axes.iter().any(|axis| axis.extent.index().is(0)) {
            return Ok(checks);
        }
        let is_guarded = context.cases().iter().all(|case| !case.is_empty());
        for (dimension, (index, size)) in indices.iter().zip(tensor.shape()).enumerate() {
            let last = size.index() - 1;
            if is_from_data[dimension] {
                // An index from data is in bounds already, unless its dimension is empty.
                if !Facts::default().proves(&last) {
                    checks.push(last);
                }
                continue;
            }
            let axis = index.as_var().and_then(|var| Axis::find(self.axes, var));
            if axis.is_some_and(|axis| axis.extent == *size) {
                continue;
            }
            let lower = Limit { tensor, dimension, index, slack: index.clone(), is_upper: false };
            let upper = Limit { tensor, dimension, index, slack: last - index, is_upper: true };
            for limit in [lower, upper] {
                if self.facts.get_or_init(|| ranges(self.axes)).proves(&limit.slack) {
                    continue;
                }
                for case in context.cases() {
                    self.prove_limit(&limit, case)?;
                }
                if is_guarded {
                    checks.push(limit.slack);
                }
            }
        }
        Ok(checks)
    }

    /// Proves a limit where all conditions of `case` hold, or adds the requirement under which the limit is kept.
    fn prove_limit(&mut self, limit: &Limit<'_>, case: &[Index]) -> Result<()> {
        let axes = if case.is_empty() { self.axes } else { self.enclosing };
        let Some(mut facts) = facts_in_case(axes, limit.tensor, case) else { return Ok(()) };
        if facts.proves(&limit.slack) {
            return Ok(());
        }
        // A quotient has no bounds without the sign of its divisor, so the call checks that sign with the rest.
        let mut divisors = limit.slack.run_time_divisors();
        divisors.retain(|divisor| !facts.proves(divisor));
        for divisor in &divisors {
            facts.assume(divisor);
        }
        let mut options_left = MAX_OPTIONS;
        let mut margin = match margin(&facts, &limit.slack, &mut options_left) {
            Some(margin) if !is_hopeless(&facts, &margin, case) => margin,
            _ => return Err(refusal(self.axes, limit, facts.lower_bound(&limit.slack), case)),
        };
        for divisor in &divisors {
            margin = margin.and(divisor);
        }
        if !Facts::default().proves(&margin) {
            let message = format!("{} is read out of bounds", limit.tensor);
            self.requirements.push(Requirement { slack: or_nothing_is_read(margin, axes, case), message });
        }
        Ok(())
    }
}

/// The facts inside loops over `axes`.
fn ranges(axes: &[Axis]) -> Facts {
    let mut facts = Facts::default();
    for axis in axes {
        let extent = axis.extent.index();
        facts.declare(axis.var.0, &0.into(), extent);
        // Inside a loop whose extent is a product, no factor of that product is 0.
        if let ([term], 0) = (extent.terms(), extent.constant()) {
            for atom in &term.atoms {
                let factor = Index::from(atom.clone());
                if Facts::default().proves(&factor) {
                    facts.assume(&(factor - 1));
                }
            }
        }
    }
    facts
}

/// The facts where `tensor` is read under the conditions of `case`, or `None` if that case never occurs.
fn facts_in_case(axes: &[Axis], tensor: &Tensor, case: &[Index]) -> Option<Facts> {
    let mut facts = ranges(axes);
    // The tensor's own stage checks that none of its sizes is negative.
    for size in tensor.shape() {
        facts.assume(size.index());
    }
    for condition in case {
        if facts.decide(condition) == Some(false) {
            return None;
        }
        facts.assume(condition);
    }
    Some(facts)
}

/// A condition on run-time sizes that holds only if `slack` is at least 0 wherever the facts hold.
///
/// A lower bound on the slack is such a condition. Trying each option of a minimum separately may give a weaker one.
fn margin(facts: &Facts, slack: &Index, options_left: &mut usize) -> Option<Index> {
    if facts.proves(slack) {
        return Some(0.into());
    }
    let unsplit = facts.lower_bound(slack);
    let options = slack.cases();
    if options.len() > *options_left {
        return unsplit;
    }
    *options_left -= options.len();
    let mut for_all_options: Option<Index> = None;
    for option in &options {
        let never_occurs = facts.lower_bound(&option.condition.complement());
        let in_bounds = margin(&facts.given(&option.condition), &option.value, options_left);
        let Some(for_this_option) = either(in_bounds, never_occurs) else { return unsplit };
        for_all_options = Some(match for_all_options {
            Some(for_earlier_options) => for_earlier_options.and(for_this_option),
            None => for_this_option,
        });
    }
    either(unsplit, for_all_options)
}

/// The condition that at least one of two conditions holds. `None` is a condition that never holds.
fn either(a: Option<Index>, b: Option<Index>) -> Option<Index> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.or(b)),
        (a, b) => a.or(b),
    }
}

/// Whether `margin` is negative for all sizes, and no choice of sizes could keep `case` from occurring.
fn is_hopeless(facts: &Facts, margin: &Index, case: &[Index]) -> bool {
    facts.proves(&margin.complement()) && case.iter().all(|condition| condition.sizes().is_empty())
}

/// The condition that `margin` holds, or that an axis is empty, or that a condition of `case` never holds.
fn or_nothing_is_read(margin: Index, axes: &[Axis], case: &[Index]) -> Index {
    let mut slack = margin;
    for axis in axes {
        slack = slack.or(-axis.extent.index());
    }
    for condition in case {
        if let Some(never_holds) = ranges(axes).lower_bound(&condition.complement()) {
            slack = slack.or(never_holds);
        }
    }
    slack
}
