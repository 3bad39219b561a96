//! Proofs treat indices as unbounded integers, and kernels compute them in 64 bits. This check keeps the two the same.
//!
//! Sums and products may wrap on the way, since their result is right modulo 2^64. A value that is divided or compared
//! must not wrap. So in `(i * n) // 3` for `i < m`, the check is that `m * n + 3` stays below the limit.

use tenweft_abi::{Error, Result};

use crate::compute::Axis;
use crate::index::{Atom, Index, Int};
use crate::size::Requirement;

/// The limit on a magnitude, which leaves room for the few sums that lowering adds.
const LIMIT: Int = 1 << 62;

/// Checks the values that are divided or compared to compute `index`, and `index` itself if it `is_compared`.
///
/// Gives a requirement if the answer depends on run-time sizes.
pub(super) fn check(index: &Index, is_compared: bool, axes: &[Axis]) -> Result<Option<Requirement>> {
    let mut magnitudes = Magnitudes { axes, must_fit: Index::default() };
    if is_compared {
        magnitudes.of_operand(index);
    } else {
        magnitudes.of_index(index);
    }
    let message = "arithmetic on an index may overflow 64 bits";
    match magnitudes.must_fit.as_constant() {
        Some(..=LIMIT) => Ok(None),
        Some(_) => Err(Error::invalid(message).help("for arithmetic that wraps, cast the axis to i64 first")),
        None => Ok(Some(Requirement { slack: -magnitudes.must_fit + LIMIT, message: message.to_owned() })),
    }
}

/// Finds *magnitudes*: limits on absolute values, in terms of run-time sizes.
struct Magnitudes<'a> {
    axes: &'a [Axis],
    /// The sum of the magnitudes of the values so far that must not wrap.
    must_fit: Index,
}

impl Magnitudes<'_> {
    fn of_index(&mut self, index: &Index) -> Index {
        let mut sum = Index::from(index.constant().saturating_abs());
        for term in index.terms() {
            let mut product = Index::from(term.coefficient.saturating_abs());
            for atom in &term.atoms {
                product = product * self.of_atom(atom);
            }
            sum = sum + product;
        }
        sum
    }

    /// The magnitude of a value that is divided or compared, and so must not wrap.
    fn of_operand(&mut self, index: &Index) -> Index {
        let magnitude = self.of_index(index);
        self.must_fit = &self.must_fit + &magnitude;
        magnitude
    }

    fn of_atom(&mut self, atom: &Atom) -> Index {
        match atom {
            Atom::Var(var) => match Axis::find(self.axes, *var) {
                // The operands inside an extent are no part of this index, so they are not added to `must_fit`.
                Some(axis) => Magnitudes { axes: self.axes, must_fit: Index::default() }.of_index(axis.extent.index()),
                None => Index::default(),
            },
            Atom::Size(_) | Atom::Derived(_) => atom.clone().into(),
            Atom::Div(dividend, divisor) => {
                self.of_operand(divisor);
                let magnitude = self.of_operand(dividend);
                match divisor.as_constant() {
                    Some(number @ 1..) => divided_by_terms(&magnitude, number),
                    _ => magnitude,
                }
            }
            Atom::Mod(dividend, divisor) => {
                self.of_operand(dividend);
                self.of_operand(divisor)
            }
            Atom::Min(options) => {
                let mut sum = Index::default();
                for option in options {
                    sum = sum + self.of_operand(option);
                }
                sum
            }
        }
    }
}

/// A limit on `magnitude / divisor` that has no division, since each coefficient is divided and rounded up.
fn divided_by_terms(magnitude: &Index, divisor: Int) -> Index {
    let divided = |number: Int| number.saturating_add(divisor - 1) / divisor;
    let mut sum = Index::from(divided(magnitude.constant()));
    for term in magnitude.terms() {
        let mut term = term.clone();
        term.coefficient = divided(term.coefficient);
        sum = sum + term;
    }
    sum
}
