//! Warns when the result of `/` or `**` on integers, which has lost its fraction or has wrapped, goes on as a float.
//!
//! In `x[i] * (1 / 2)`, the quotient is 0, where Python would have given 0.5. In `x[i / 2]`, the quotient only chooses
//! an element, so it is harmless. Each node of an expression records what has become of such results on the way to it.

use std::sync::Arc;

use tenweft_abi::{DType, Scalar, warn};

use super::{Expr, ExprKind};

/// What has become of any quotients that `/` floored on the way to a value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Flooring {
    /// There are no such quotients, or they only chose an element or were compared.
    Harmless,
    /// The value is an integer that is made from such a quotient.
    Integer,
    /// Such a quotient was converted to a float.
    Converted,
}

impl Flooring {
    /// The flooring of a new node, which follows from its operands.
    pub(super) fn of(dtype: DType, kind: &ExprKind, operands: &[Expr]) -> Self {
        let inherited =
            |sources: &[Expr]| sources.iter().map(|source| source.0.flooring).max().unwrap_or(Self::Harmless);
        match kind {
            ExprKind::Read { .. } if inherited(operands) == Self::Converted => Self::Converted,
            ExprKind::Read { tensor, .. } if tensor.stage().is_floored => Self::Integer,
            ExprKind::Read { .. } => Self::Harmless,
            ExprKind::Checked(_) => inherited(&operands[..1]),
            ExprKind::Reduce(reduction, output) => reduction.values[*output].0.flooring,
            _ => inherited(operands).used_as(dtype),
        }
    }

    fn used_as(self, dtype: DType) -> Self {
        match self {
            Self::Integer if dtype.is_float() => Self::Converted,
            Self::Integer if dtype == DType::Bool => Self::Harmless,
            _ => self,
        }
    }
}

impl Expr {
    /// Marks a new literal or index with the flooring of the `operands` that it was folded from and does not refer to.
    pub(super) fn folded_from(self, operands: &[Expr]) -> Self {
        let flooring = Flooring::of(self.dtype(), &self.0.kind, operands);
        self.with_flooring(flooring)
    }

    /// Marks a new result of `/` on these integers as floored, unless the division is seen to be exact.
    pub(super) fn quotient_of(self, dividend: &Expr, divisor: &Expr) -> Self {
        let is_exact = match (dividend.as_scalar(), divisor.as_scalar()) {
            (Some(Scalar::Int(dividend)), Some(Scalar::Int(divisor))) => dividend.checked_rem(divisor) == Some(0),
            (_, Some(Scalar::Int(1))) => true,
            _ => match (dividend.as_index(), divisor.as_index()) {
                (Some(dividend), Some(divisor)) => dividend.exact_div(&divisor).is_some(),
                _ => false,
            },
        };
        if is_exact { self } else { self.with_flooring(Flooring::Integer) }
    }

    /// Marks a new result of `**` on these integers as floored, if the power is seen to lose a fraction or to wrap.
    pub(super) fn power_of(self, base: &Expr, exponent: &Expr) -> Self {
        let is_inexact = match (base.as_scalar(), exponent.as_scalar()) {
            (Some(Scalar::Int(-1 | 1)), _) => false,
            (_, Some(Scalar::Int(..0))) => true,
            (Some(Scalar::Int(base)), Some(Scalar::Int(exponent))) => {
                base.checked_pow(u32::try_from(exponent).unwrap_or(u32::MAX)).is_none()
            }
            _ => false,
        };
        if is_inexact { self.with_flooring(Flooring::Integer) } else { self }
    }

    /// Only a node that nothing else holds yet can be marked.
    fn with_flooring(mut self, flooring: Flooring) -> Self {
        if let Some(node) = Arc::get_mut(&mut self.0) {
            node.flooring = node.flooring.max(flooring);
        }
        self
    }

    /// Warns if this expression, which defines the tensor `name`, has turned a floored quotient into a float.
    pub(crate) fn warn_of_flooring(&self, name: &str) {
        if self.0.flooring == Flooring::Converted {
            warn(&format!(
                "`/` on integers floors, and `**` on integers has no fraction and wraps, but the stage `{name}` uses such \
                 a result as a float. For the exact value, make one side a float, as in `10.0 ** -3`. \
                 To floor a quotient without this warning, write `//`, or `floor_div` in Rust"
            ));
        }
    }
}
