//! Floor division and modulo of indices.
//!
//! Both follow Python, except that a divisor of 0 gives 0. They apply the rules that hold for all values:
//!
//! ```text
//! (8 * i + j) // 4  =  2 * i + j // 4        (8 * i + j) % 4  =  j % 4
//! (2 * i + 1) // 6  =  i // 3                (i % 8) % 4      =  i % 4
//! (i // 2 + 1) // 3 =  (i + 2) // 6
//! ```
//!
//! Rules that need the ranges of variables are in [`Facts::simplify`](super::Facts::simplify).

use tenweft_abi::plan::{floor_div, floor_mod};

use super::{Atom, Index, Int, Term, Var};

pub(super) fn gcd(a: Int, b: Int) -> Int {
    if b == 0 { a.saturating_abs() } else { gcd(b, floor_mod(a, b)) }
}

impl Term {
    /// The quotient by `coefficient` times `atoms`, if that product divides the term.
    fn exact_div(&self, coefficient: Int, atoms: &[Atom]) -> Option<Index> {
        if floor_mod(self.coefficient, coefficient) != 0 {
            return None;
        }
        let mut remaining = self.atoms.clone();
        for atom in atoms {
            let position = remaining.iter().position(|factor| factor == atom)?;
            remaining.remove(position);
        }
        Some(Index::product(remaining, floor_div(self.coefficient, coefficient)))
    }
}

impl Index {
    /// Gives `(quotient, rest)` with `self == quotient * divisor + rest`, where `rest` has no multiple of `divisor`.
    ///
    /// Only a number or a single term can be taken out. For any other divisor, the quotient is 0.
    pub(super) fn split_multiples(&self, divisor: &Index) -> (Index, Index) {
        let (coefficient, atoms, mut quotient) = match (&*divisor.terms, divisor.constant) {
            ([], number) if number != 0 => (number, &[][..], Index::from(floor_div(self.constant, number))),
            ([term], 0) => (term.coefficient, &term.atoms[..], Index::default()),
            _ => return (Index::default(), self.clone()),
        };
        for term in self.terms.iter() {
            if let Some(divided) = term.exact_div(coefficient, atoms) {
                quotient = quotient + divided;
            }
        }
        let rest = self - &quotient * divisor;
        (quotient, rest)
    }

    /// The quotient, if the division is seen to leave no remainder for any values of the variables and sizes.
    pub fn exact_div(&self, divisor: &Index) -> Option<Index> {
        let (quotient, rest) = self.split_multiples(divisor);
        if rest.is(0) {
            Some(quotient)
        } else if self == divisor {
            Some(1.into())
        } else {
            None
        }
    }

    /// The greatest common divisor of `number` and all coefficients. The constant does not count.
    pub(super) fn common_factor(&self, number: Int) -> Int {
        self.terms.iter().fold(number, |common, term| gcd(common, term.coefficient))
    }

    /// Python's `//`, except that a divisor of 0 gives 0.
    pub fn floor_div(&self, divisor: impl Into<Index>) -> Index {
        let divisor = divisor.into();
        match divisor.as_constant() {
            None if self.is(0) => Index::default(),
            None => Atom::Div(self.clone(), divisor).into(),
            Some(0) => Index::default(),
            Some(1) => self.clone(),
            Some(..0) => (-self).floor_div(-divisor),
            Some(number) => self.floor_div_by_number(number),
        }
    }

    /// The quotient by a number above 1.
    fn floor_div_by_number(&self, divisor: Int) -> Index {
        if let Some(options) = self.min_options() {
            return Index::least_of(options.iter().map(|option| option.floor_div(divisor)));
        }
        let (quotient, rest) = self.split_multiples(&divisor.into());
        if rest.terms.is_empty() {
            return quotient;
        }
        let common = rest.common_factor(divisor);
        if common > 1 {
            let (reduced, _) = rest.split_multiples(&common.into());
            return quotient + reduced.floor_div(divisor / common);
        }
        // Two divisions by numbers merge: `(x // a + c) // b` is `(x + a * c) // (a * b)`.
        if let Some(Atom::Div(dividend, first_divisor)) = (&rest - rest.constant).as_atom()
            && first_divisor.terms.is_empty()
        {
            return quotient + (dividend + first_divisor * rest.constant).floor_div(first_divisor * divisor);
        }
        quotient + Atom::Div(rest, divisor.into())
    }

    /// The quotient by a positive divisor, rounded up.
    pub fn ceil_div(&self, divisor: impl Into<Index>) -> Index {
        let divisor = divisor.into();
        (self + &divisor - 1).floor_div(divisor)
    }

    /// Python's `%`, except that a divisor of 0 gives 0.
    pub fn floor_mod(&self, divisor: impl Into<Index>) -> Index {
        let divisor = divisor.into();
        match divisor.as_constant() {
            None if self.is(0) => Index::default(),
            None => Atom::Mod(self.clone(), divisor).into(),
            Some(0) => Index::default(),
            Some(..0) => -(-self).floor_mod(-divisor),
            Some(number) => {
                // An inner modulo by a multiple of the divisor does not change the remainder.
                let unwrapped = self.map_atoms(|atom| match atom {
                    Atom::Mod(dividend, modulus) if modulus.as_constant()? % number == 0 => Some(dividend.clone()),
                    _ => None,
                });
                let (_, rest) = unwrapped.split_multiples(&divisor);
                if rest.terms.is_empty() { rest } else { Atom::Mod(rest, divisor).into() }
            }
        }
    }

    /// Turns `x // d * d + x % d` back into `x`, so that a fused loop or a reshape walks memory in order.
    ///
    /// For `d == 0` the two differ, but then `d` is the size of an empty array.
    pub(super) fn recombined(self) -> Index {
        for remainder in self.outer_atoms() {
            // Once a remainder is written with quotients, those cancel if the index has the other half.
            let Some(with_quotients) = without_remainder(remainder) else { continue };
            let expanded = self.map_atoms(|atom| (atom == remainder).then(|| with_quotients.clone()));
            // A dividend that has divisions of its own brings them out, so their count may stay although a pair has gone.
            let cancels_pair = self.has_quotient_of(remainder) && !expanded.has_quotient_of(remainder);
            if cancels_pair || expanded.division_count() < self.division_count() {
                return expanded.recombined();
            }
        }
        self
    }

    fn has_quotient_of(&self, remainder: &Atom) -> bool {
        let Atom::Mod(dividend, divisor) = remainder else { return false };
        self.outer_atoms().any(|atom| matches!(atom, Atom::Div(a, b) if a == dividend && b == divisor))
    }

    fn division_count(&self) -> usize {
        self.outer_atoms().filter(|atom| matches!(atom, Atom::Div(..) | Atom::Mod(..))).count()
    }

    /// Whether the index divides something that depends on `var` by a run-time size, which takes a processor tens of cycles.
    pub fn divides_by_size(&self, var: Var) -> bool {
        self.any_atom(&mut |atom| match atom {
            Atom::Div(dividend, divisor) | Atom::Mod(dividend, divisor) => {
                dividend.uses(var) && divisor.as_constant().is_none()
            }
            _ => false,
        })
    }

    /// The divisors in the index that have run-time sizes and no variables.
    pub(crate) fn run_time_divisors(&self) -> Vec<Index> {
        self.gather(|atom| {
            let (Atom::Div(_, divisor) | Atom::Mod(_, divisor)) = atom else { return None };
            (divisor.as_constant().is_none() && divisor.vars().is_empty()).then(|| divisor.clone())
        })
    }
}

/// `x % d` as `x - x // d * d`, and `x % (n * d) // d` as `x // d - x // (n * d) * n`.
fn without_remainder(atom: &Atom) -> Option<Index> {
    match atom {
        Atom::Mod(dividend, divisor) => Some(dividend - dividend.floor_div(divisor) * divisor),
        Atom::Div(remainder, divisor) => {
            let Atom::Mod(dividend, modulus) = remainder.as_atom()? else { return None };
            let (modulus, divisor) = (modulus.as_constant()?, divisor.as_constant()?);
            let is_multiple = modulus > 0 && divisor > 0 && modulus % divisor == 0;
            is_multiple.then(|| dividend.floor_div(divisor) - dividend.floor_div(modulus) * (modulus / divisor))
        }
        _ => None,
    }
}
