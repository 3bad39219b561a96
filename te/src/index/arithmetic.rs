//! Sums and products of indices, and the conversions that make an index.
//!
//! Products are multiplied out and like terms are merged, so `(i + 1) * (n - 2) - i * n` becomes `n - 2 * i - 2`.

use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

use super::{Atom, Index, Int, Term, Var};

impl Term {
    fn scaled(&self, factor: Int) -> Term {
        Term { atoms: self.atoms.clone(), coefficient: self.coefficient.saturating_mul(factor) }
    }
}

impl Index {
    /// The canonical form of a sum: its terms are sorted, like terms are merged, and terms that cancel are dropped.
    pub(super) fn from_terms(mut terms: Vec<Term>, constant: Int) -> Self {
        terms.sort_by(|a, b| a.atoms.cmp(&b.atoms));
        terms.dedup_by(|next, kept| {
            let are_alike = next.atoms == kept.atoms;
            if are_alike {
                kept.coefficient = kept.coefficient.saturating_add(next.coefficient);
            }
            are_alike
        });
        terms.retain(|term| term.coefficient != 0);
        Self { terms: terms.into(), constant }
    }

    /// `coefficient` times `atoms`, which must be sorted and may be empty.
    pub(super) fn product(atoms: Vec<Atom>, coefficient: Int) -> Self {
        if atoms.is_empty() { coefficient.into() } else { Self::from_terms(vec![Term { atoms, coefficient }], 0) }
    }

    fn plus(&self, other: &Index) -> Index {
        let constant = self.constant.saturating_add(other.constant);
        match (&*self.terms, &*other.terms) {
            (_, []) => Self { terms: self.terms.clone(), constant },
            ([], _) => Self { terms: other.terms.clone(), constant },
            (left, right) => Self::from_terms([left, right].concat(), constant),
        }
    }

    fn times(&self, other: &Index) -> Index {
        if other.is(1) {
            return self.clone();
        }
        if self.is(1) {
            return other.clone();
        }
        let mut terms: Vec<Term> = self.terms.iter().map(|left| left.scaled(other.constant)).collect();
        for right in other.terms.iter() {
            terms.push(right.scaled(self.constant));
            for left in self.terms.iter() {
                let mut product = left.scaled(right.coefficient);
                product.atoms.extend_from_slice(&right.atoms);
                product.atoms.sort();
                terms.push(product);
            }
        }
        Self::from_terms(terms, self.constant.saturating_mul(other.constant))
    }
}

/// Each row `Type => |value| index;` implements `From<Type>` for [`Index`].
macro_rules! conversions {
    ($($type:ty => |$value:ident| $index:expr;)+) => {$(
        impl From<$type> for Index {
            fn from($value: $type) -> Self { $index }
        }
    )+};
}

conversions! {
    Int => |constant| Self { terms: Arc::default(), constant };
    i32 => |value| Int::from(value).into();
    i64 => |value| Int::from(value).into();
    usize => |value| (value as Int).into();
    Var => |var| Atom::Var(var).into();
    Atom => |atom| Term { atoms: vec![atom], coefficient: 1 }.into();
    Term => |term| Self { terms: [term].into(), constant: 0 };
    &Index => |index| index.clone();
}

/// Implements `+`, `-` and `*` with anything that converts to an index, and negation.
macro_rules! arithmetic {
    ($($type:ty),+) => {$(
        impl<T: Into<Index>> Add<T> for $type {
            type Output = Index;
            fn add(self, other: T) -> Index { self.plus(&other.into()) }
        }

        impl<T: Into<Index>> Sub<T> for $type {
            type Output = Index;
            fn sub(self, other: T) -> Index { self.plus(&other.into().neg()) }
        }

        impl<T: Into<Index>> Mul<T> for $type {
            type Output = Index;
            fn mul(self, other: T) -> Index { self.times(&other.into()) }
        }

        impl Neg for $type {
            type Output = Index;
            fn neg(self) -> Index { self.times(&Index::from(-1)) }
        }
    )+};
}

arithmetic!(Index, &Index);

impl<T: Into<Index>> std::iter::Product<T> for Index {
    fn product<I: Iterator<Item = T>>(factors: I) -> Self {
        factors.fold(Self::from(1), |product, factor| product * factor)
    }
}
