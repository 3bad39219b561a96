//! Bounds on indices, by eliminating variables from the innermost out. Sound, and incomplete.

use std::cell::Cell;

use super::division::gcd;
use super::{Atom, Index, Int, Term, Var};

/// Elimination steps for one question. Loop nests need tens; this stops the exponential cases.
const FUEL: u32 = 2000;

/// What is known at one place in a loop nest: the variables in scope, and conditions that hold.
#[derive(Clone, Default)]
pub struct Facts {
    /// Outermost first.
    vars: Vec<Var>,
    /// Each is at least 0, and is kept with its innermost term.
    known: Vec<(Index, Term)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Goal {
    /// A bound in terms of sizes and of variables that are not in scope.
    Symbolic,
    /// The best constant bound.
    Constant,
    /// Any constant bound of at least 0.
    Proof,
}

impl Facts {
    /// Brings `var` into scope, inside all others, with `start <= var < end`.
    pub fn declare(&mut self, var: Var, start: &Index, end: &Index) {
        self.vars.push(var);
        self.assume(&(end - start - 1));
        self.assume(&(Index::from(var) - start));
        self.assume(&(end - 1 - var));
    }

    /// The facts inside a loop over `var`, from 0.
    pub fn within(&self, var: Var, end: &Index) -> Self {
        let mut facts = self.clone();
        facts.declare(var, &Index::default(), end);
        facts
    }

    /// The facts where `condition >= 0` as well.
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
        for fact in condition.conjuncts() {
            let fact = fact.floor_div(fact.common_factor(0).max(1));
            let Some(pivot) = self.pivot(&fact, Goal::Constant).cloned() else { continue };
            if let Some(undivided) = without_division(&fact) {
                self.assume(&undivided);
            }
            if self.known.iter().all(|(known, _)| *known != fact) {
                self.known.push((fact, pivot));
            }
        }
    }

    /// Whether `condition >= 0` is certain.
    pub fn proves(&self, condition: &Index) -> bool {
        self.search(condition, Goal::Proof).and_then(|bound| bound.as_constant()).is_some_and(|bound| bound >= 0)
    }

    /// Whether `condition >= 0`, if that is certain either way.
    pub fn decide(&self, condition: &Index) -> Option<bool> {
        if self.proves(condition) { Some(true) } else { self.proves(&condition.negated()).then_some(false) }
    }

    /// A number that `index` is never below.
    pub fn minimum(&self, index: &Index) -> Option<Int> {
        self.search(index, Goal::Constant)?.as_constant()
    }

    /// A number that `index` is never above.
    pub fn maximum(&self, index: &Index) -> Option<Int> {
        self.minimum(&-index).map(Int::saturating_neg)
    }

    /// A lower bound that uses none of the variables in scope.
    pub fn lower_bound(&self, index: &Index) -> Option<Index> {
        self.search(index, Goal::Symbolic)
    }

    /// An upper bound that uses none of the variables in scope.
    pub fn upper_bound(&self, index: &Index) -> Option<Index> {
        self.lower_bound(&-index).map(|bound| -bound)
    }

    fn search(&self, index: &Index, goal: Goal) -> Option<Index> {
        Search { facts: self, fuel: Cell::new(FUEL) }.lower(index, goal)
    }

    /// 0 for an atom without variables in scope, and more the further in its innermost one is.
    fn depth(&self, atom: &Atom) -> usize {
        let mut depth = 0;
        atom.any(&mut |atom| {
            if let Atom::Var(var) = atom {
                depth = depth.max(self.vars.iter().rposition(|it| it == var).map_or(0, |position| position + 1));
            }
            false
        });
        depth
    }

    fn rank(&self, atoms: &[Atom]) -> (usize, usize) {
        let weight = atoms.iter().map(|atom| 1 + atom.children().map(Index::weight).sum::<usize>()).sum();
        (atoms.iter().map(|atom| self.depth(atom)).max().unwrap_or(0), weight)
    }

    /// The term to eliminate next.
    fn pivot<'a>(&self, index: &'a Index, goal: Goal) -> Option<&'a Term> {
        let ranked = index.terms().iter().map(|term| (self.rank(&term.atoms), term));
        let (rank, term) = ranked.max_by_key(|(rank, _)| *rank)?;
        (goal != Goal::Symbolic || rank.0 > 0).then_some(term)
    }
}

/// The same condition with a division by a constant multiplied out.
fn without_division(condition: &Index) -> Option<Index> {
    condition.terms().iter().find_map(|term| {
        let [Atom::Div(inner, divisor)] = &term.atoms[..] else { return None };
        let rest = (condition - term.clone()) * divisor.as_constant()?;
        match term.coefficient {
            1 => Some(rest + inner),
            -1 => Some(rest + divisor - 1 - inner),
            _ => None,
        }
    })
}

struct Search<'a> {
    facts: &'a Facts,
    fuel: Cell<u32>,
}

/// The best of several lower bounds.
struct Best(Option<Index>, Goal);

impl Best {
    /// Computes the candidate only if the goal is not met yet.
    fn offer(&mut self, candidate: impl FnOnce() -> Option<Index>) {
        if self.1 == Goal::Proof && self.0.as_ref().is_some_and(|bound| bound.constant() >= 0) {
            return;
        }
        if let Some(candidate) = candidate() {
            self.0 = Some(self.0.take().map_or(candidate.clone(), |bound| bound.greater(candidate)));
        }
    }
}

impl Search<'_> {
    fn lower(&self, index: &Index, goal: Goal) -> Option<Index> {
        let Some(pivot) = self.facts.pivot(index, goal) else { return Some(index.clone()) };
        self.fuel.set(self.fuel.get().checked_sub(1)?);
        let mut best = Best(None, goal);
        for (fact, term) in self.facts.known.iter().rev() {
            if term.atoms == pivot.atoms && (term.coefficient > 0) == (pivot.coefficient > 0) {
                let common = gcd(term.coefficient, pivot.coefficient);
                let (ours, theirs) =
                    (term.coefficient.saturating_abs() / common, pivot.coefficient.saturating_abs() / common);
                best.offer(|| Some(self.lower(&(index * ours - fact * theirs), goal)?.ceil_div(ours)));
            }
        }
        let rest = index - pivot.clone();
        let replaced = |value: &Index| self.lower(&(value * pivot.coefficient + &rest), goal);
        let rising = pivot.coefficient > 0;
        match &pivot.atoms[..] {
            [Atom::Var(_)] => {}
            [Atom::Size(_) | Atom::Derived(_)] => best.offer(|| rising.then(|| replaced(&Index::default()))?),
            [Atom::Min(options)] if rising => {
                best.offer(|| Some(Index::least_of(options.iter().map(replaced).collect::<Option<Vec<_>>>()?)));
            }
            [Atom::Min(options)] => options.iter().for_each(|option| best.offer(|| replaced(option))),
            [Atom::Div(inner, divisor)] => {
                best.offer(|| replaced(&self.quotient_bound(inner, divisor, rising, goal)?));
                if let Some(by) = divisor.as_constant().filter(|_| goal != Goal::Symbolic) {
                    let relaxed = if rising { inner - (by - 1) } else { inner.clone() };
                    best.offer(|| Some(self.lower(&(relaxed * pivot.coefficient + &rest * by), goal)?.ceil_div(by)));
                }
            }
            [Atom::Mod(_, divisor)] if rising => best.offer(|| self.holds(divisor).then(|| replaced(&0.into()))?),
            [Atom::Mod(_, divisor)] => {
                best.offer(|| self.holds(divisor).then(|| replaced(&(divisor - 1).greater(0)))?)
            }
            factors => {
                best.offer(|| replaced(&self.product_bound(factors, rising)?));
                let has_failed = best.0.is_none();
                best.offer(|| self.lower(&self.factored_bound(index, factors, has_failed)?, goal));
            }
        }
        best.0
    }

    fn holds(&self, condition: &Index) -> bool {
        self.lower(condition, Goal::Proof).is_some_and(|bound| bound.constant() >= 0)
    }

    fn bound(&self, index: &Index, lower: bool, goal: Goal) -> Option<Index> {
        if lower { self.lower(index, goal) } else { self.lower(&-index, goal).map(|bound| -bound) }
    }

    /// Division by a fixed number that is not negative keeps order.
    fn quotient_bound(&self, inner: &Index, divisor: &Index, lower: bool, goal: Goal) -> Option<Index> {
        if divisor.as_constant().is_some() {
            let goal = if goal == Goal::Proof { Goal::Constant } else { goal };
            return Some(self.bound(inner, lower, goal)?.floor_div(divisor));
        }
        self.holds(divisor).then_some(())?;
        if lower && goal != Goal::Symbolic && self.holds(inner) {
            return Some(Index::default());
        }
        if divisor.vars().iter().any(|var| self.facts.declares(*var)) {
            return self.holds(inner).then(|| if lower { Index::default() } else { inner.clone() });
        }
        let bound = self.bound(inner, lower, Goal::Symbolic)?;
        // `(m * d - 1) // d` is `m - 1`: the last row of a reshape.
        match (&bound + 1).exact_div(divisor) {
            Some(rows) if self.holds(&(divisor - 1)) => Some(rows - 1),
            _ => (bound != *inner).then(|| bound.floor_div(divisor)),
        }
    }

    /// The innermost factor, the others, and the kind of bound that eliminates it.
    fn innermost(&self, factors: &[Atom]) -> Option<(Index, Vec<Atom>, Goal)> {
        let mut others = factors.to_vec();
        let innermost = (0..others.len()).max_by_key(|&position| self.facts.rank(&others[position..=position]))?;
        let factor = others.remove(innermost);
        let goal = if self.facts.depth(&factor) > 0 { Goal::Symbolic } else { Goal::Constant };
        Some((factor.into(), others, goal))
    }

    /// Bounds the innermost factor, if the others cannot be negative.
    fn product_bound(&self, factors: &[Atom], lower: bool) -> Option<Index> {
        let (factor, others, goal) = self.innermost(factors)?;
        others.iter().all(|other| self.holds(&other.clone().into())).then_some(())?;
        Some(self.bound(&factor, lower, goal)? * Index::product(others, 1))
    }

    /// Bounds the innermost factor in all of its terms at once: one by one, those of `i * (W - 2)` lose too much.
    fn factored_bound(&self, index: &Index, factors: &[Atom], even_alone: bool) -> Option<Index> {
        let (factor, _, goal) = self.innermost(factors)?;
        let (slope, rest) = index.split_multiples(&factor);
        (even_alone || slope.terms().len() > 1 || slope.constant() != 0).then_some(())?;
        let rising = self.holds(&slope);
        (rising || self.holds(&-&slope)).then_some(())?;
        Some(self.bound(&factor, rising, goal)? * slope + rest)
    }
}
