//! Removes the divisions and minima that known ranges make needless.
//!
//! With `0 <= i < n` and `0 <= lane < 16`:
//!
//! ```text
//! (16 * i + lane) // 16  =  i             (16 * i + lane) % 16  =  lane
//! (16 * i + lane) // 64  =  i // 4        min(i, n - 1)         =  i
//! ```

use super::division::gcd;
use super::{Atom, Facts, Index};

struct Division {
    quotient: Index,
    remainder: Index,
}

impl Facts {
    /// An index that equals `index` wherever the facts hold, and is usually shorter.
    pub fn simplify(&self, index: &Index) -> Index {
        index.map_atoms(|atom| match atom {
            Atom::Var(_) | Atom::Size(_) | Atom::Derived(_) => None,
            Atom::Div(dividend, divisor) => {
                Some(self.divide(&self.simplify(dividend), &self.simplify(divisor)).quotient)
            }
            Atom::Mod(dividend, divisor) => {
                Some(self.divide(&self.simplify(dividend), &self.simplify(divisor)).remainder)
            }
            Atom::Min(options) => Some(self.simplify_minimum(options)),
        })
    }

    /// Like [`Self::simplify`], but gives a constant if the index can have only one value.
    pub fn resolve(&self, index: &Index) -> Index {
        let index = self.simplify(index);
        match self.constant_lower_bound(&index) {
            Some(least) if self.proves(&(-&index + least)) => least.into(),
            _ => index,
        }
    }

    /// The minimum of `options`, without the options that are never below another.
    fn simplify_minimum(&self, options: &[Index]) -> Index {
        let mut kept: Vec<Index> = Vec::new();
        for option in options {
            let option = self.simplify(option);
            if !kept.iter().any(|other| self.proves(&(&option - other))) {
                kept.retain(|other| !self.proves(&(other - &option)));
                kept.push(option);
            }
        }
        Index::least_of(kept)
    }

    fn divide(&self, dividend: &Index, divisor: &Index) -> Division {
        let dividend =
            if self.moduli_are_positive(dividend) { dividend.clone().recombined() } else { dividend.clone() };
        if !self.proves(&(divisor - 1)) {
            return Division { quotient: dividend.floor_div(divisor), remainder: dividend.floor_mod(divisor) };
        }
        let (whole, rest) = dividend.split_multiples(divisor);
        for unit in candidate_units(&rest, divisor) {
            if let Some(Division { quotient, remainder }) = self.divide_in_units(&rest, divisor, &unit) {
                return Division { quotient: whole + quotient, remainder };
            }
        }
        Division { quotient: whole + rest.floor_div(divisor), remainder: rest.floor_mod(divisor) }
    }

    /// Writes the dividend as `high * unit + low`, and divides `high` alone if `0 <= low < unit`, since `low` cannot
    /// carry.
    ///
    /// In `(16 * i + lane) // 64` with the unit 16, `high` is `i` and `low` is `lane`, so the quotient is `i // 4`.
    fn divide_in_units(&self, dividend: &Index, divisor: &Index, unit: &Index) -> Option<Division> {
        let (mut high, mut low) = dividend.split_multiples(unit);
        if unit.as_constant().is_some()
            && let Some(least) = self.constant_lower_bound(&low)
        {
            // The units that `low` always has belong to `high`.
            let carry = Index::from(least).floor_div(unit);
            high = high + &carry;
            low = low - carry * unit;
        }
        let units_in_divisor = divisor.exact_div(unit)?;
        if !self.proves(&low) || !self.proves(&(unit - 1 - &low)) {
            return None;
        }
        if units_in_divisor.is(1) {
            return Some(Division { quotient: high, remainder: low });
        }
        let Division { quotient, remainder } = self.divide(&high, &units_in_divisor);
        Some(Division { quotient, remainder: remainder * unit + low })
    }

    /// Whether each modulo in `index` has a positive divisor, which [`Index::recombined`] needs to be exact.
    fn moduli_are_positive(&self, index: &Index) -> bool {
        !index.any_atom(&mut |atom| matches!(atom, Atom::Mod(_, divisor) if !self.proves(&(divisor - 1))))
    }
}

/// The divisor itself, and then each factor that it shares with a coefficient of the dividend.
fn candidate_units(dividend: &Index, divisor: &Index) -> Vec<Index> {
    let mut units = vec![divisor.clone()];
    if let Some(divisor) = divisor.as_constant() {
        let factors = dividend.terms().iter().map(|term| gcd(term.coefficient, divisor));
        units.extend(factors.filter(|&factor| factor > 1).map(Index::from));
    }
    units
}
