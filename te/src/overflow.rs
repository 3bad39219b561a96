//! Proofs treat indices as unbounded integers, and kernels compute them in 64 bits. This keeps the two the same.

use tenweft_abi::{Error, Result};

use crate::compute::Axis;
use crate::index::{Atom, Index, Int};
use crate::size::Requirement;

/// Leaves room for the few sums that lowering adds.
const LIMIT: Int = 1 << 62;

/// Checks the values that are divided or compared to compute `index`. Sums and products alone may wrap on the way.
///
/// Gives a requirement if the answer depends on run-time sizes.
pub(crate) fn check(index: &Index, is_compared: bool, axes: &[Axis]) -> Result<Option<Requirement>> {
    let mut largest = Index::default();
    let whole = magnitude(index, axes, &mut largest);
    let largest = if is_compared { largest + whole } else { largest };
    let message = "arithmetic on an index may overflow 64 bits";
    match largest.as_constant() {
        Some(..=LIMIT) => Ok(None),
        Some(_) => Err(Error::invalid(message).help("for arithmetic that wraps, cast the axis to i64 first")),
        None => Ok(Some(Requirement { slack: -largest + LIMIT, message: message.to_owned() })),
    }
}

/// A limit on the absolute value, in terms of sizes. Adds those of the operands of divisions and minima to `operands`.
fn magnitude(index: &Index, axes: &[Axis], operands: &mut Index) -> Index {
    let mut total = Index::from(index.constant().saturating_abs());
    for term in index.terms() {
        let mut product = Index::from(term.coefficient.saturating_abs());
        for atom in &term.atoms {
            let mut operand = |index: &Index| {
                let own = magnitude(index, axes, operands);
                *operands = &*operands + &own;
                own
            };
            product = product
                * match atom {
                    Atom::Var(var) => {
                        let extent = axes.iter().find(|axis| axis.var.0 == *var).map(|axis| axis.extent.index());
                        extent.map_or_else(Index::default, |extent| magnitude(extent, axes, &mut Index::default()))
                    }
                    Atom::Size(_) | Atom::Derived(_) => atom.clone().into(),
                    Atom::Div(inner, divisor) => [operand(divisor), operand(inner)][1].clone(),
                    Atom::Mod(inner, divisor) => [operand(inner), operand(divisor)][1].clone(),
                    Atom::Min(options) => options.iter().fold(Index::default(), |sum, option| sum + operand(option)),
                };
        }
        total = total + product;
    }
    total
}
