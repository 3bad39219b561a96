//! The prover: finds a lower bound on an index by eliminating its terms, from the innermost loop out.
//!
//! Each step picks the innermost term, the *pivot*, and replaces it by a bound. That bound comes from a known fact with
//! the same pivot, as in Fourier-Motzkin elimination, or from what a division, a minimum or a product means.
//! With `0 <= i < n` outside `0 <= j < 4`:
//!
//! ```text
//! 4 * n - 4 * i - j - 1     the pivot is `-j`; the fact `3 - j >= 0` gives
//! 4 * n - 4 * i - 4         the pivot is `-4 * i`; the fact `n - 1 - i >= 0` gives
//! 0
//! ```
//!
//! Where several bounds apply, each is followed to its end, and the greatest result wins. An upper bound on an index is
//! the negated lower bound on its negation.

use std::cell::Cell;

use super::division::gcd;
use super::facts::Fact;
use super::{Atom, Facts, Index, Int, Term};

/// The elimination steps that one question may take. Loop nests need tens; the limit stops the exponential cases.
const FUEL: u32 = 2000;

/// The kind of bound that is wanted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Goal {
    /// A bound in terms of sizes and of variables that are not in scope.
    Symbolic,
    /// The best constant bound.
    Constant,
    /// Any constant bound of at least 0, so the search stops at the first such bound.
    Proof,
}

/// The side from which a value is bounded.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Lower,
    Upper,
}

/// A lower bound on `index` of the kind that `goal` asks for, if the search finds any.
pub(super) fn lower_bound(facts: &Facts, index: &Index, goal: Goal) -> Option<Index> {
    Search { facts, fuel: Cell::new(FUEL) }.lower_bound(index, goal)
}

/// The search for the answer to one question.
struct Search<'a> {
    facts: &'a Facts,
    /// The steps that are left.
    fuel: Cell<u32>,
}

/// The greatest of the lower bounds that have been offered.
struct Best {
    bound: Option<Index>,
    goal: Goal,
}

impl Best {
    /// Takes a further lower bound into account. It is computed only if the goal is not met yet, which saves fuel.
    fn offer(&mut self, compute_bound: impl FnOnce() -> Option<Index>) {
        if self.goal == Goal::Proof && self.bound.as_ref().is_some_and(|bound| bound.constant() >= 0) {
            return;
        }
        if let Some(candidate) = compute_bound() {
            self.bound = Some(match &self.bound {
                Some(bound) => bound.greater(candidate),
                None => candidate,
            });
        }
    }
}

impl Search<'_> {
    fn lower_bound(&self, index: &Index, goal: Goal) -> Option<Index> {
        let Some(pivot) = self.facts.pivot(index, goal) else { return Some(index.clone()) };
        self.fuel.set(self.fuel.get().checked_sub(1)?);
        let mut best = Best { bound: None, goal };
        for fact in self.facts.known.iter().rev() {
            if fact.pivot.atoms == pivot.atoms && (fact.pivot.coefficient > 0) == (pivot.coefficient > 0) {
                best.offer(|| self.eliminate_by_fact(index, pivot, fact, goal));
            }
        }
        self.eliminate_by_meaning(index, pivot, &mut best);
        best.bound
    }

    fn bound(&self, index: &Index, side: Side, goal: Goal) -> Option<Index> {
        match side {
            Side::Lower => self.lower_bound(index, goal),
            Side::Upper => self.lower_bound(&-index, goal).map(|bound| -bound),
        }
    }

    fn proves(&self, condition: &Index) -> bool {
        self.lower_bound(condition, Goal::Proof).is_some_and(|bound| bound.constant() >= 0)
    }

    /// Subtracts the multiple of `fact` that cancels the pivot. A fact is not negative, so the difference is no
    /// greater.
    fn eliminate_by_fact(&self, index: &Index, pivot: &Term, fact: &Fact, goal: Goal) -> Option<Index> {
        let common = gcd(fact.pivot.coefficient, pivot.coefficient);
        let index_scale = fact.pivot.coefficient.saturating_abs() / common;
        let fact_scale = pivot.coefficient.saturating_abs() / common;
        let difference = index * index_scale - &fact.condition * fact_scale;
        Some(self.lower_bound(&difference, goal)?.ceil_div(index_scale))
    }

    /// Offers the lower bounds on `index` that follow from what the pivot's atoms mean.
    fn eliminate_by_meaning(&self, index: &Index, pivot: &Term, best: &mut Best) {
        let goal = best.goal;
        let rest = index - pivot.clone();
        // This continues the search with `value` in place of the pivot's atoms. The value must bound them from `side`.
        let bound_with = |value: &Index| self.lower_bound(&(value * pivot.coefficient + &rest), goal);
        let side = if pivot.coefficient > 0 { Side::Lower } else { Side::Upper };
        match (&pivot.atoms[..], side) {
            ([Atom::Var(_)], _) | ([Atom::Size(_) | Atom::Derived(_)], Side::Upper) => {}
            ([Atom::Size(_) | Atom::Derived(_)], Side::Lower) => best.offer(|| bound_with(&Index::default())),
            // A minimum equals one of its options, so a bound from below must hold for all of them.
            ([Atom::Min(options)], Side::Lower) => best.offer(|| {
                let bounds: Option<Vec<Index>> = options.iter().map(bound_with).collect();
                bounds.map(Index::least_of)
            }),
            ([Atom::Min(options)], Side::Upper) => {
                for option in options {
                    best.offer(|| bound_with(option));
                }
            }
            ([Atom::Div(dividend, divisor)], _) => {
                best.offer(|| bound_with(&self.quotient_bound(dividend, divisor, side, goal)?));
                if goal != Goal::Symbolic
                    && let Some(divisor) = divisor.as_constant()
                {
                    // In the index times the divisor, the dividend can cancel against the other terms.
                    best.offer(|| {
                        let scaled = multiple_bound(dividend, divisor, side) * pivot.coefficient + &rest * divisor;
                        Some(self.lower_bound(&scaled, goal)?.ceil_div(divisor))
                    });
                }
            }
            ([Atom::Mod(_, divisor)], _) => best.offer(|| bound_with(&self.remainder_bound(divisor, side)?)),
            (factors, _) => {
                best.offer(|| bound_with(&self.product_bound(factors, side)?));
                let is_last_resort = best.bound.is_none();
                best.offer(|| self.lower_bound(&self.factored_bound(index, factors, is_last_resort)?, goal));
            }
        }
    }

    /// A bound on `dividend // divisor`. Division by a fixed divisor that is not negative keeps the order of dividends.
    fn quotient_bound(&self, dividend: &Index, divisor: &Index, side: Side, goal: Goal) -> Option<Index> {
        if divisor.as_constant().is_some() {
            // The sign of the dividend's bound does not settle the whole proof, so the best bound is needed.
            let goal = if goal == Goal::Proof { Goal::Constant } else { goal };
            return Some(self.bound(dividend, side, goal)?.floor_div(divisor));
        }
        if !self.proves(divisor) {
            return None;
        }
        if side == Side::Lower && goal != Goal::Symbolic && self.proves(dividend) {
            return Some(Index::default());
        }
        if divisor.vars().iter().any(|var| self.facts.declares(*var)) {
            // The divisor varies, so all that is known is that the quotient lies between 0 and the dividend.
            if !self.proves(dividend) {
                return None;
            }
            return Some(if side == Side::Lower { Index::default() } else { dividend.clone() });
        }
        let bound = self.bound(dividend, side, Goal::Symbolic)?;
        // `(m * d - 1) // d` is `m - 1`, which is the last row of a reshape.
        if let Some(rows) = (&bound + 1).exact_div(divisor)
            && self.proves(&(divisor - 1))
        {
            return Some(rows - 1);
        }
        // If the dividend is its own bound, the search would go round in a circle.
        if bound == *dividend { None } else { Some(bound.floor_div(divisor)) }
    }

    /// A bound on any remainder modulo `divisor`, if the divisor is not negative.
    fn remainder_bound(&self, divisor: &Index, side: Side) -> Option<Index> {
        if !self.proves(divisor) {
            return None;
        }
        Some(if side == Side::Lower { Index::default() } else { (divisor - 1).greater(0) })
    }

    /// A bound on a product, from a bound on its innermost factor. The other factors must not be negative.
    fn product_bound(&self, factors: &[Atom], side: Side) -> Option<Index> {
        let Innermost { factor, others, goal } = self.innermost(factors)?;
        if !others.iter().all(|other| self.proves(&other.clone().into())) {
            return None;
        }
        Some(self.bound(&factor, side, goal)? * Index::product(others, 1))
    }

    /// A lower bound on all of `index`, in which the innermost of `factors` is bounded in all of its terms at once.
    ///
    /// Bounding the two terms of `i * (W - 2)` separately would lose too much.
    fn factored_bound(&self, index: &Index, factors: &[Atom], is_last_resort: bool) -> Option<Index> {
        let Innermost { factor, goal, .. } = self.innermost(factors)?;
        let (slope, rest) = index.split_multiples(&factor);
        let is_in_several_terms = slope.terms().len() > 1 || slope.constant() != 0;
        if !is_in_several_terms && !is_last_resort {
            return None;
        }
        let side = if self.proves(&slope) {
            Side::Lower
        } else if self.proves(&-&slope) {
            Side::Upper
        } else {
            return None;
        };
        Some(self.bound(&factor, side, goal)? * slope + rest)
    }

    fn innermost(&self, factors: &[Atom]) -> Option<Innermost> {
        let position = (0..factors.len()).max_by_key(|&position| self.facts.priority(&factors[position..=position]))?;
        let mut others = factors.to_vec();
        let factor = others.remove(position);
        let goal = if self.facts.depth(&factor) > 0 { Goal::Symbolic } else { Goal::Constant };
        Some(Innermost { factor: factor.into(), others, goal })
    }
}

/// A product, split into its innermost factor and the other factors.
struct Innermost {
    factor: Index,
    others: Vec<Atom>,
    /// The kind of bound that eliminates `factor`.
    goal: Goal,
}

/// A bound on `dividend // divisor * divisor`, for a positive divisor.
fn multiple_bound(dividend: &Index, divisor: Int, side: Side) -> Index {
    if side == Side::Lower { dividend - (divisor - 1) } else { dividend.clone() }
}
