//! Floor division and modulo of indices, and their value at a point.

use tenweft_abi::plan::{floor_div, floor_mod};

use super::{Atom, Index, Int, Term, Var};

pub(super) fn gcd(a: Int, b: Int) -> Int {
    if b == 0 { a.saturating_abs() } else { gcd(b, floor_mod(a, b)) }
}

impl Index {
    /// `(quotient, rest)` with `self == quotient * divisor + rest`, where `quotient` has the terms that divide evenly.
    pub(super) fn split_multiples(&self, divisor: &Index) -> (Index, Index) {
        let (atoms, factor, whole) = match (&*divisor.terms, divisor.constant) {
            ([], factor) if factor != 0 => (&[][..], factor, floor_div(self.constant, factor)),
            ([term], 0) => (&term.atoms[..], term.coefficient, 0),
            _ => return (Index::default(), self.clone()),
        };
        let divide = |term: &Term| {
            let mut left = term.atoms.clone();
            for atom in atoms {
                left.remove(left.iter().position(|it| it == atom)?);
            }
            (floor_mod(term.coefficient, factor) == 0)
                .then(|| Index::product(left, floor_div(term.coefficient, factor)))
        };
        let quotient = self.terms.iter().filter_map(divide).fold(Index::from(whole), |sum, term| sum + term);
        let rest = self - &quotient * divisor;
        (quotient, rest)
    }

    /// The quotient, if the division is even for all sizes.
    pub fn exact_div(&self, divisor: &Index) -> Option<Index> {
        let (quotient, rest) = self.split_multiples(divisor);
        rest.is(0).then_some(quotient).or_else(|| (self == divisor).then(|| 1.into()))
    }

    /// The greatest number that divides `seed` and every coefficient.
    pub(super) fn common_factor(&self, seed: Int) -> Int {
        self.terms.iter().fold(seed, |common, term| gcd(common, term.coefficient))
    }

    /// Python's `//`. A divisor of 0 gives 0.
    pub fn floor_div(&self, divisor: impl Into<Index>) -> Index {
        let divisor = divisor.into();
        let by = match divisor.as_constant() {
            None if self.is(0) => return Index::default(),
            None => return Atom::Div(self.clone(), divisor).into(),
            Some(0) => return Index::default(),
            Some(1) => return self.clone(),
            Some(..0) => return (-self).floor_div(-divisor),
            Some(by) => by,
        };
        if let Some(options) = self.min_options() {
            return Index::least_of(options.iter().map(|option| option.floor_div(by)));
        }
        let (quotient, rest) = self.split_multiples(&divisor);
        let common = rest.common_factor(by);
        let variable = &rest - rest.constant;
        quotient
            + match variable.as_atom() {
                _ if variable.is(0) => Index::default(),
                _ if common > 1 => rest.split_multiples(&common.into()).0.floor_div(by / common),
                Some(Atom::Div(inner, first)) if first.terms.is_empty() => {
                    (inner + first * rest.constant).floor_div(first * by)
                }
                _ => Atom::Div(rest, divisor).into(),
            }
    }

    /// Division by a positive number, rounded up.
    pub fn ceil_div(&self, divisor: impl Into<Index>) -> Index {
        let divisor = divisor.into();
        (self + &divisor - 1).floor_div(divisor)
    }

    /// Python's `%`. A divisor of 0 gives 0.
    pub fn floor_mod(&self, divisor: impl Into<Index>) -> Index {
        let divisor = divisor.into();
        match divisor.as_constant() {
            None if self.is(0) => Index::default(),
            None => Atom::Mod(self.clone(), divisor).into(),
            Some(0) => Index::default(),
            Some(..0) => -(-self).floor_mod(-divisor),
            Some(by) => {
                let unwrapped = self.map_atoms(|atom| match atom {
                    Atom::Mod(inner, first) if first.as_constant()? % by == 0 => Some(inner.clone()),
                    _ => None,
                });
                let rest = unwrapped.split_multiples(&divisor).1;
                if rest.terms.is_empty() { rest } else { Atom::Mod(rest, divisor).into() }
            }
        }
    }

    /// Turns `x // d * d + x % d` back into `x`, so that a fused loop or a reshape walks memory in order.
    ///
    /// For `d == 0` the two differ, but then `d` is the size of an empty array.
    pub(super) fn recombined(self) -> Index {
        let shorter = self.terms.iter().flat_map(|term| &term.atoms).find_map(|candidate| {
            let Atom::Mod(inner, divisor) = candidate else { return None };
            let expanded =
                self.map_atoms(|atom| (atom == candidate).then(|| inner - inner.floor_div(divisor) * divisor));
            (expanded.divisions() < self.divisions()).then_some(expanded)
        });
        shorter.map_or(self, Index::recombined)
    }

    fn divisions(&self) -> usize {
        self.terms
            .iter()
            .flat_map(|term| &term.atoms)
            .filter(|atom| matches!(atom, Atom::Div(..) | Atom::Mod(..)))
            .count()
    }

    /// The value where `Var(n)` is `point[n]`.
    ///
    /// # Panics
    /// If a run-time size is left in it.
    pub fn evaluate(&self, point: &[Int]) -> Int {
        let value = |atom: &Atom| match atom {
            Atom::Var(Var(axis)) => point[*axis as usize],
            Atom::Size(_) | Atom::Derived(_) => panic!("a size in {self} has no value"),
            Atom::Div(a, b) => floor_div(a.evaluate(point), b.evaluate(point)),
            Atom::Mod(a, b) => floor_mod(a.evaluate(point), b.evaluate(point)),
            Atom::Min(options) => options.iter().map(|option| option.evaluate(point)).min().unwrap_or(0),
        };
        let term = |term: &Term| term.atoms.iter().map(value).fold(term.coefficient, Int::wrapping_mul);
        self.terms.iter().map(term).fold(self.constant, Int::wrapping_add)
    }
}
