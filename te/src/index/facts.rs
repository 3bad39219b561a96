//! What is known about indices at one place in a loop nest, and the questions that can be asked there.
//!
//! ```text
//! let facts = Facts::default().within(i, n).within(j, 4);     // 0 <= i < n, and 0 <= j < 4
//! facts.proves(4 * n - 1 - (4 * i + j))                       // true
//! facts.upper_bound(4 * i + j)                                // 4 * n - 1
//! facts.constant_upper_bound(4 * i + j)                       // None, since `n` has no limit
//! ```
//!
//! A run-time size is assumed not to be negative. The answers come from [`search`], which is sound and incomplete:
//! a bound always holds but may be loose, and a true condition may go unproven.

use super::search::{self, Goal};
use super::{Atom, Index, Int, Term, Var};

/// What is known at one place in a loop nest: the variables in scope, and conditions that hold.
#[derive(Clone, Default)]
pub struct Facts {
    /// The variables in scope, outermost first.
    vars: Vec<Var>,
    pub(super) known: Vec<Fact>,
}

/// A condition that holds.
#[derive(Clone)]
pub(super) struct Fact {
    pub condition: Index,
    /// The innermost term of the condition, which is the only term that the search eliminates with this fact.
    pub pivot: Term,
}

/// The order in which terms are eliminated: the greatest goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Priority {
    /// The [depth](Facts::depth) of the term's innermost atom.
    depth: usize,
    /// The number of atoms in the term, nested atoms included.
    weight: usize,
}

impl Facts {
    /// The facts inside the loops of a stage, where each `Var(n)` goes from 0 up to the `n`th of `extents`.
    pub fn of_axes(extents: &[Index]) -> Self {
        let mut facts = Self::default();
        for (axis, extent) in extents.iter().enumerate() {
            facts.declare(Var(axis as u64), &Index::default(), extent);
        }
        facts
    }

    /// Brings `var` into scope, inside all other variables, with `start <= var < end`.
    pub fn declare(&mut self, var: Var, start: &Index, end: &Index) {
        self.vars.push(var);
        // The body of a loop runs only if the loop's range is not empty.
        self.assume(&(end - start - 1));
        self.assume(&(Index::from(var) - start));
        self.assume(&(end - 1 - var));
    }

    /// The facts inside a loop over `var`, from 0 up to `end`.
    pub fn within(&self, var: Var, end: &Index) -> Self {
        let mut facts = self.clone();
        facts.declare(var, &Index::default(), end);
        facts
    }

    /// The facts where `condition >= 0` holds as well.
    pub fn given(&self, condition: &Index) -> Self {
        let mut facts = self.clone();
        facts.assume(condition);
        facts
    }

    /// Whether `var` is in scope.
    pub fn declares(&self, var: Var) -> bool {
        self.vars.contains(&var)
    }

    /// Records that `condition >= 0`.
    pub fn assume(&mut self, condition: &Index) {
        for conjunct in condition.conjuncts() {
            // Over the integers, dividing out the coefficients tightens a condition: `2 * i >= 1` gives `i >= 1`.
            // The greatest common divisor of 0 and the coefficients is that of the coefficients alone.
            let condition = conjunct.floor_div(conjunct.common_factor(0).max(1));
            // A constant condition has no pivot, and says nothing about any variable.
            let Some(pivot) = self.pivot(&condition, Goal::Constant).cloned() else { continue };
            if let Some(undivided) = without_division(&condition) {
                self.assume(&undivided);
            }
            if self.known.iter().all(|fact| fact.condition != condition) {
                self.known.push(Fact { condition, pivot });
            }
        }
    }

    /// Whether `condition >= 0` is certain.
    pub fn proves(&self, condition: &Index) -> bool {
        let bound = search::lower_bound(self, condition, Goal::Proof);
        bound.and_then(|bound| bound.as_constant()).is_some_and(|bound| bound >= 0)
    }

    /// Whether `condition >= 0`, if that is certain either way.
    pub fn decide(&self, condition: &Index) -> Option<bool> {
        if self.proves(condition) {
            Some(true)
        } else if self.proves(&condition.complement()) {
            Some(false)
        } else {
            None
        }
    }

    /// A number that `index` is never below.
    pub fn constant_lower_bound(&self, index: &Index) -> Option<Int> {
        search::lower_bound(self, index, Goal::Constant)?.as_constant()
    }

    /// A number that `index` is never above.
    pub fn constant_upper_bound(&self, index: &Index) -> Option<Int> {
        self.constant_lower_bound(&-index).map(Int::saturating_neg)
    }

    /// A lower bound on `index` that uses none of the variables in scope.
    pub fn lower_bound(&self, index: &Index) -> Option<Index> {
        search::lower_bound(self, index, Goal::Symbolic)
    }

    /// An upper bound on `index` that uses none of the variables in scope.
    pub fn upper_bound(&self, index: &Index) -> Option<Index> {
        self.lower_bound(&-index).map(|bound| -bound)
    }

    /// The loop depth of the atom's innermost variable, from 1 for the outermost loop. It is 0 if none is in scope.
    pub(super) fn depth(&self, atom: &Atom) -> usize {
        let mut depth = 0;
        // The test never succeeds, so every nested atom is visited.
        atom.any(&mut |nested| {
            if let Atom::Var(var) = nested
                && let Some(position) = self.vars.iter().rposition(|declared| declared == var)
            {
                depth = depth.max(position + 1);
            }
            false
        });
        depth
    }

    pub(super) fn priority(&self, atoms: &[Atom]) -> Priority {
        Priority {
            depth: atoms.iter().map(|atom| self.depth(atom)).max().unwrap_or(0),
            weight: atoms.iter().map(Atom::weight).sum(),
        }
    }

    /// The term of `index` to eliminate next, or `None` if `index` is already the kind of bound that `goal` asks for.
    pub(super) fn pivot<'a>(&self, index: &'a Index, goal: Goal) -> Option<&'a Term> {
        let terms = index.terms().iter().map(|term| (self.priority(&term.atoms), term));
        let (priority, term) = terms.max_by_key(|(priority, _)| *priority)?;
        if goal == Goal::Symbolic && priority.depth == 0 { None } else { Some(term) }
    }
}

impl Index {
    /// The same condition, with a division by a number multiplied out if the dividend moves with `var`.
    pub fn without_division_of(&self, var: Var) -> Index {
        let is_divided = |condition: &Index| condition.stride(var).is_none();
        without_division(self)
            .filter(|undivided| is_divided(self) && !is_divided(undivided))
            .unwrap_or_else(|| self.clone())
    }
}

/// The same condition with a division by a number multiplied out: `x // 4 - i >= 0` gives `x - 4 * i >= 0`, and
/// `i - x // 4 >= 0` gives `4 * i + 3 - x >= 0`.
fn without_division(condition: &Index) -> Option<Index> {
    for term in condition.terms() {
        if let [Atom::Div(dividend, divisor)] = &term.atoms[..]
            && let Some(divisor) = divisor.as_constant()
            && matches!(term.coefficient, 1 | -1)
        {
            let rest = (condition - term.clone()) * divisor;
            return Some(if term.coefficient == 1 { rest + dividend } else { rest + divisor - 1 - dividend });
        }
    }
    None
}
