//! Removes the divisions and minima that known ranges make needless.

use super::division::gcd;
use super::{Atom, Facts, Index};

impl Facts {
    /// An index that equals `index` wherever the facts hold.
    pub fn simplify(&self, index: &Index) -> Index {
        index.map_atoms(|atom| match atom {
            Atom::Var(_) | Atom::Size(_) | Atom::Derived(_) => None,
            Atom::Div(inner, divisor) => Some(self.divide(&self.simplify(inner), &self.simplify(divisor)).0),
            Atom::Mod(inner, divisor) => Some(self.divide(&self.simplify(inner), &self.simplify(divisor)).1),
            Atom::Min(options) => {
                let mut kept: Vec<Index> = Vec::new();
                for option in options.iter().map(|option| self.simplify(option)) {
                    if !kept.iter().any(|other| self.proves(&(&option - other))) {
                        kept.retain(|other| !self.proves(&(other - &option)));
                        kept.push(option);
                    }
                }
                Some(Index::least_of(kept))
            }
        })
    }

    /// Like [`Self::simplify`], and gives a constant if only one value is possible.
    pub fn resolve(&self, index: &Index) -> Index {
        let index = self.simplify(index);
        match self.minimum(&index) {
            Some(least) if self.proves(&(-&index + least)) => least.into(),
            _ => index,
        }
    }

    /// The quotient and the remainder.
    fn divide(&self, inner: &Index, divisor: &Index) -> (Index, Index) {
        let inner = if self.divisors_are_positive(inner) { inner.clone().recombined() } else { inner.clone() };
        if !self.proves(&(divisor - 1)) {
            return (inner.floor_div(divisor), inner.floor_mod(divisor));
        }
        let (whole, rest) = inner.split_multiples(divisor);
        // In `(16 * a + lane) // 64`, a lane below 16 cannot carry: the quotient is `a // 4`.
        let mut units = vec![divisor.clone()];
        if let Some(by) = divisor.as_constant() {
            let factors = rest.terms().iter().map(|term| gcd(term.coefficient, by));
            units.extend(factors.filter(|&unit| unit > 1).map(Index::from));
        }
        for unit in units {
            let (mut high, mut low) = rest.split_multiples(&unit);
            if let (Some(least), Some(_)) = (self.minimum(&low), unit.as_constant()) {
                let carry = Index::from(least).floor_div(&unit);
                (high, low) = (high + &carry, low - carry * &unit);
            }
            if let Some(ratio) = divisor.exact_div(&unit)
                && self.proves(&low)
                && self.proves(&(&unit - 1 - &low))
            {
                let (quotient, remainder) = if ratio.is(1) { (high, 0.into()) } else { self.divide(&high, &ratio) };
                return (whole + quotient, remainder * unit + low);
            }
        }
        (whole + rest.floor_div(divisor), rest.floor_mod(divisor))
    }

    fn divisors_are_positive(&self, index: &Index) -> bool {
        !index.any_atom(&mut |atom| matches!(atom, Atom::Mod(_, divisor) if !self.proves(&(divisor - 1))))
    }
}
