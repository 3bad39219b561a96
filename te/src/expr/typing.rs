//! Gives each operation its dtype, and folds operations on literals and on indices.
//!
//! Dtypes promote as in PyTorch. A literal takes the dtype of the other operand, unless it is of a higher kind:
//!
//! | expression | result |
//! |---|---|
//! | `an_f16 * 2.5` | `f16` |
//! | `an_i8 + 1` | `i8`, and `an_i8 + 300` is a fault |
//! | `an_i8 * 2.5` | `f32`, since a float is of a higher kind than an integer |
//! | `2 + 0.5` | the literal `2.5` |
//! | `i * 2 + n` | an index |
//! | `i < n` | the condition `n - 1 - i >= 0`, which can guard a read |

use std::slice;

use tenweft_abi::{DType, Result, Scalar, bail, ensure};

use super::{Expr, ExprKind};
use crate::index::{Index, Int};
use crate::op::Op;

/// Arithmetic with a larger coefficient, as in a hash, is not an index but a value, and wraps.
const MAX_COEFFICIENT: Int = 1 << 40;
/// Arithmetic with a larger constant is a value too.
const MAX_CONSTANT: Int = 1 << 62;
/// Arithmetic with more atoms is a value too. This limit bounds the recursion of every walk over an index.
const MAX_WEIGHT: usize = 256;

impl Expr {
    /// Applies `op`, after promoting the operands.
    pub(crate) fn apply(op: Op, operands: &[Expr]) -> Self {
        let result = Self::or_fault(|| Self::try_apply(op, operands));
        match (op, operands) {
            (Op::Div, [dividend, divisor]) if !result.dtype().is_float() => result.quotient_of(dividend, divisor),
            (Op::Pow, [base, exponent]) if !result.dtype().is_float() => result.power_of(base, exponent),
            _ => result,
        }
    }

    fn try_apply(op: Op, operands: &[Expr]) -> Result<Self> {
        for operand in operands {
            operand.check()?;
        }
        let (op, dtype) = specialize(op, common_dtype(operands)?)?;
        if matches!(op, Op::Floor | Op::Ceil | Op::Round | Op::Trunc) && !dtype.is_float() {
            return Ok(operands[0].clone());
        }
        if let Some(result) = fold_literals(op, dtype, operands)?.or_else(|| fold_indices(op, operands)) {
            return Ok(result.folded_from(operands));
        }
        let operands = operands.iter().map(|operand| operand.promoted(dtype)).collect::<Result<Vec<_>>>()?;
        if op == Op::Pow
            && let Some(power) = small_power(&operands[0], &operands[1])
        {
            return Ok(power);
        }
        if op.is_comparison() {
            let operands = operands.into_iter().map(|operand| operand.with_constant_rounded(dtype)).collect();
            return Ok(Self::new(DType::Bool, ExprKind::Apply(op), operands));
        }
        Ok(Self::new(dtype, ExprKind::Apply(op), operands))
    }

    /// Rounds a constant to `dtype` for a comparison, so that an `f16` that holds 0.1 equals 0.1.
    fn with_constant_rounded(self, dtype: DType) -> Self {
        match self.0.kind {
            ExprKind::Constant(value) => Self::leaf(dtype, ExprKind::Constant(value.cast(dtype))),
            _ => self,
        }
    }

    /// The first of `sides` where `condition` is not 0, and else the second.
    pub(super) fn select(condition: &Expr, sides: [Expr; 2]) -> Self {
        Self::or_fault(|| {
            let [taken, other] = &sides;
            for operand in [taken, other, condition] {
                operand.check()?;
            }
            let dtype = common_dtype(&sides)?;
            let operands = vec![condition.cast(DType::Bool), taken.promoted(dtype)?, other.promoted(dtype)?];
            Ok(Self::new(dtype, ExprKind::Apply(Op::Select), operands))
        })
    }

    pub(super) fn cast_to(&self, dtype: DType) -> Self {
        match &self.0.kind {
            ExprKind::Fault(_) => self.clone(),
            ExprKind::Literal(value) => {
                Self::leaf(dtype, ExprKind::Constant(value.cast(dtype))).folded_from(slice::from_ref(self))
            }
            ExprKind::Index(_) if dtype == DType::Bool => self.not_equal(0),
            // Even a cast to `i64` turns an index into a value, whose arithmetic wraps.
            ExprKind::Index(_) => Self::new(dtype, ExprKind::Apply(Op::Cast), vec![self.clone()]),
            // A cast of an `f16` or a `bf16` to its own dtype stays, since it rounds a value that is held as `f32`.
            _ if dtype == self.dtype() && dtype == dtype.arithmetic() => self.clone(),
            _ => Self::new(dtype, ExprKind::Apply(Op::Cast), vec![self.clone()]),
        }
    }

    /// The value of `dtype` that has the same bits as this value. The two dtypes must be equally wide.
    ///
    /// The result has no gradient. Any bits but 0 give the `bool` `true`.
    pub fn bitcast(&self, dtype: DType) -> Expr {
        Self::or_fault(|| {
            self.check()?;
            let from = self.dtype();
            ensure!(from.bytes() == dtype.bytes(), "cannot bitcast an element of {from} to {dtype}: the widths differ");
            let reinterpreted = |value: &Expr, to| Self::new(to, ExprKind::Apply(Op::Bitcast), vec![value.clone()]);
            // Between integers of one width, a cast keeps the bits.
            let bits = if from.is_float() { reinterpreted(self, from.unsigned()) } else { self.cast(from.unsigned()) };
            Ok(if dtype.is_float() { reinterpreted(&bits, dtype) } else { bits.cast(dtype) })
        })
    }

    /// The value as an operand of an operation on `dtype`. A literal keeps all the precision that the arithmetic has.
    #[doc(hidden)]
    pub fn promoted(&self, dtype: DType) -> Result<Expr> {
        self.check()?;
        if let ExprKind::Literal(value) = self.0.kind {
            let fits = dtype.is_float() || matches!(value, Scalar::Float(_)) || value.cast(dtype) == value;
            ensure!(fits, "{value} does not fit in {dtype}");
            let constant = Self::leaf(dtype, ExprKind::Constant(value.cast(dtype.arithmetic())));
            return Ok(constant.folded_from(slice::from_ref(self)));
        }
        Ok(if dtype == self.dtype() { self.clone() } else { Self::new(dtype, ExprKind::Promote, vec![self.clone()]) })
    }

    /// The value as a float. An integer or a `bool` becomes an `f32`.
    #[doc(hidden)]
    pub fn floating(&self) -> Expr {
        match self.0.kind {
            ExprKind::Literal(value) => Self::from(value.to_f64()).folded_from(slice::from_ref(self)),
            _ => Self::or_fault(|| self.promoted(self.dtype().floating())),
        }
    }

    /// `/` as it is on tensors, where two integers give an `f32`.
    #[doc(hidden)]
    pub fn true_divide(&self, divisor: &Expr) -> Expr {
        if self.dtype().is_float() || divisor.dtype().is_float() { self / divisor } else { self.floating() / divisor }
    }
}

/// A power as one or two operations, if its exponent is a constant that allows that. Each rounds, which is within the bounds.
fn small_power(base: &Expr, exponent: &Expr) -> Option<Expr> {
    let exponent = exponent.as_scalar()?.to_f64();
    let is_wide_float = matches!(base.dtype(), DType::F32 | DType::F64);
    let square = || base * base;
    match exponent {
        2.0 => Some(square()),
        3.0 if is_wide_float => Some(square() * base),
        4.0 if is_wide_float => Some(square() * square()),
        _ => None,
    }
}

/// The kinds of dtype, from the lowest to the highest.
#[derive(PartialEq, PartialOrd)]
enum DTypeKind {
    Bool,
    Integer,
    Float,
}

impl DTypeKind {
    fn of(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Bool,
            _ if dtype.is_float() => Self::Float,
            _ => Self::Integer,
        }
    }
}

/// The dtype that the operands promote to. Literals count only if they are of a higher kind than every other operand.
fn common_dtype(operands: &[Expr]) -> Result<DType> {
    let mut of_literals = DType::Bool;
    let mut of_others = DType::Bool;
    for operand in operands {
        match operand.0.kind {
            // A literal that is too large for `i64` is a `u64`, and the other integer literals must then fit that.
            ExprKind::Literal(_) => of_literals = of_literals.try_promote(operand.dtype()).unwrap_or(DType::U64),
            _ => of_others = of_others.try_promote(operand.dtype())?,
        }
    }
    Ok(if DTypeKind::of(of_literals) > DTypeKind::of(of_others) { of_literals } else { of_others })
}

/// The operation that `op` stands for on operands of `dtype`, and the dtype that it is done in.
fn specialize(op: Op, dtype: DType) -> Result<(Op, DType)> {
    let is_bool = dtype == DType::Bool;
    Ok(match op {
        _ if op.is_real_function() => (op, dtype.floating()),
        Op::And | Op::Or | Op::Xor | Op::Not | Op::Shl | Op::Shr if dtype.is_float() => {
            bail!("bitwise `{}` needs integers or bool, not {dtype}", op.name())
        }
        Op::Div if !dtype.is_float() => return specialize(Op::FloorDiv, dtype),
        Op::Add | Op::Max if is_bool => (Op::Or, dtype),
        Op::Mul | Op::Min if is_bool => (Op::And, dtype),
        // Both leave a `bool` as it is, and the caller drops a rounding of anything but a float.
        Op::Abs if is_bool => (Op::Trunc, dtype),
        Op::Sub | Op::Neg if is_bool => bail!("`-` is not defined on bool; use `^` or `~`, or cast first"),
        _ if is_bool && op.is_comparison() => (op, DType::U8),
        Op::FloorDiv | Op::FloorMod | Op::Pow | Op::Shl | Op::Shr if is_bool => {
            bail!("`{}` is not defined on bool; cast to an integer first", op.name())
        }
        _ => (op, dtype),
    })
}

/// The result of `op`, computed in 64 bits, if all operands are literals.
fn fold_literals(op: Op, dtype: DType, operands: &[Expr]) -> Result<Option<Expr>> {
    let mut literals = Vec::new();
    for operand in operands {
        let ExprKind::Literal(value) = operand.0.kind else { return Ok(None) };
        literals.push(value);
    }
    if let (Op::Neg, [Scalar::Large(magnitude)]) = (op, &literals[..]) {
        ensure!(*magnitude == i64::MIN.unsigned_abs(), "-{magnitude} does not fit in i64");
        return Ok(Some(i64::MIN.into()));
    }
    let widest = if dtype.is_float() { DType::F64 } else { dtype.widest_integer() };
    let mut values = Vec::new();
    for value in literals {
        ensure!(widest.is_float() || value.cast(widest) == value, "{value} does not fit in {widest}");
        values.push(value.cast(widest));
    }
    let result = op.apply(widest, &values);
    Ok(Some(if op.is_comparison() { result.is_true().into() } else { Expr::literal(result) }))
}

/// The result of `op` as an index or a condition, if its operands are indices and integers, with at least one index.
fn fold_indices(op: Op, operands: &[Expr]) -> Option<Expr> {
    if !operands.iter().any(|operand| matches!(operand.0.kind, ExprKind::Index(_))) {
        return None;
    }
    // For an operation with one operand, `a` and `b` are the same.
    let a = operands.first()?.as_index()?;
    let b = operands.last()?.as_index()?;
    let result = match op {
        Op::Neg => -a,
        Op::Abs => a.greater(-&a),
        Op::Add => a + b,
        Op::Sub => a - b,
        Op::Mul => a * b,
        Op::FloorDiv => a.floor_div(b),
        Op::FloorMod => a.floor_mod(b),
        Op::Min => a.lesser(b),
        Op::Max => a.greater(b),
        Op::Lt => return holds(b - a - 1),
        Op::Le => return holds(b - a),
        Op::Eq => return Some(holds(&a - &b)? & holds(b - a)?),
        Op::Ne => return Some(holds(&a - &b - 1)? | holds(b - a - 1)?),
        _ => return None,
    };
    is_within_limits(&result).then(|| Expr::leaf(DType::I64, ExprKind::Index(result)))
}

/// The expression for `condition >= 0`, unless the condition is too large for an index.
fn holds(condition: Index) -> Option<Expr> {
    is_within_limits(&condition).then(|| Expr::leaf(DType::Bool, ExprKind::Holds(condition)))
}

fn is_within_limits(index: &Index) -> bool {
    index.terms().iter().all(|term| term.coefficient.abs() <= MAX_COEFFICIENT)
        && index.constant().abs() <= MAX_CONSTANT
        && index.weight() <= MAX_WEIGHT
}
