//! The dtype of each operation, and when its result is still a literal or an index.

use std::slice;

use tenweft_abi::{DType, Result, Scalar, bail, ensure};

use super::{Expr, ExprKind};
use crate::index::{Index, Int};
use crate::op::Op;

impl Expr {
    /// Applies `op`, after promoting the operands.
    pub(crate) fn apply(op: Op, operands: &[Expr]) -> Self {
        let result = Self::apply_promoted(op, operands);
        match (op, operands) {
            (Op::Div, [dividend, divisor]) if !result.dtype().is_float() => result.quotient_of(dividend, divisor),
            (Op::Pow, [base, exponent]) if !result.dtype().is_float() => result.power_of(base, exponent),
            _ => result,
        }
    }

    fn apply_promoted(op: Op, operands: &[Expr]) -> Self {
        Self::or_fault(|| {
            operands.iter().try_for_each(Self::check)?;
            let common = common_dtype(operands);
            let (op, dtype) = specialize(op, common)?;
            if matches!(op, Op::Floor | Op::Ceil | Op::Round | Op::Trunc) && !dtype.is_float() {
                return Ok(operands[0].clone());
            }
            if let Some(result) = on_literals(op, dtype, operands).or_else(|| on_indices(op, operands)) {
                return Ok(result.folded_from(operands));
            }
            let operands = operands.iter().map(|operand| operand.promoted(dtype)).collect::<Result<Vec<_>>>()?;
            Ok(match op {
                Op::Pow if operands[1].as_scalar().is_some_and(|exponent| exponent.to_f64() == 2.0) => {
                    &operands[0] * &operands[0]
                }
                _ if op.is_comparison() => {
                    // An `f16` that holds 0.1 equals 0.1.
                    let rounded = |it: Expr| {
                        if let ExprKind::Constant(value) = it.0.kind {
                            Self::leaf(dtype, ExprKind::Constant(value.cast(dtype)))
                        } else {
                            it
                        }
                    };
                    Self::new(DType::Bool, ExprKind::Apply(op), operands.into_iter().map(rounded).collect())
                }
                _ => Self::new(dtype, ExprKind::Apply(op), operands),
            })
        })
    }

    pub(super) fn select(condition: &Expr, sides: [Expr; 2]) -> Self {
        Self::or_fault(|| {
            sides.iter().chain([condition]).try_for_each(Self::check)?;
            let dtype = common_dtype(&sides);
            let operands = vec![condition.cast(DType::Bool), sides[0].promoted(dtype)?, sides[1].promoted(dtype)?];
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
            ExprKind::Index(_) => Self::new(dtype, ExprKind::Apply(Op::Cast), vec![self.clone()]),
            _ if dtype == self.dtype() && dtype == dtype.arithmetic() => self.clone(),
            _ => Self::new(dtype, ExprKind::Apply(Op::Cast), vec![self.clone()]),
        }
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

    /// The value as a float: itself if it is one, else an `f32`.
    #[doc(hidden)]
    pub fn floating(&self) -> Expr {
        match self.0.kind {
            ExprKind::Literal(value) => Self::from(value.to_f64()).folded_from(slice::from_ref(self)),
            _ => Self::or_fault(|| self.promoted(self.dtype().floating())),
        }
    }

    /// `/` as it is on tensors: integers give `f32`.
    #[doc(hidden)]
    pub fn true_divide(&self, divisor: &Expr) -> Expr {
        if self.dtype().is_float() || divisor.dtype().is_float() { self / divisor } else { self.floating() / divisor }
    }
}

/// A literal counts only when it is of a higher kind (`bool`, integer, float) than every other operand.
fn common_dtype(operands: &[Expr]) -> DType {
    let promoted = |literals: bool| {
        let chosen = operands.iter().filter(|operand| matches!(operand.0.kind, ExprKind::Literal(_)) == literals);
        chosen.map(Expr::dtype).fold(DType::Bool, DType::promote)
    };
    let (typed, literal) = (promoted(false), promoted(true));
    let kind = |dtype: DType| (dtype.is_float(), dtype != DType::Bool);
    if kind(literal) > kind(typed) { literal } else { typed }
}

/// The operation that `op` stands for on operands of `dtype`, and the dtype that it is done in.
fn specialize(op: Op, dtype: DType) -> Result<(Op, DType)> {
    let boolean = dtype == DType::Bool;
    Ok(match op {
        _ if op.is_real_function() => (op, dtype.floating()),
        Op::And | Op::Or | Op::Xor | Op::Not | Op::Shl | Op::Shr if dtype.is_float() => {
            bail!("bitwise `{}` needs integers or bool, not {dtype}", op.name())
        }
        Op::Div if !dtype.is_float() => return specialize(Op::FloorDiv, dtype),
        Op::Add | Op::Max if boolean => (Op::Or, dtype),
        Op::Mul | Op::Min if boolean => (Op::And, dtype),
        Op::Abs if boolean => (Op::Trunc, dtype),
        Op::Sub | Op::Neg if boolean => bail!("`-` is not defined on bool; use `^` or `~`, or cast first"),
        _ if boolean && op.is_comparison() => (op, DType::U8),
        Op::FloorDiv | Op::FloorMod | Op::Pow | Op::Shl | Op::Shr if boolean => {
            bail!("`{}` is not defined on bool; cast to an integer first", op.name())
        }
        _ => (op, dtype),
    })
}

fn on_literals(op: Op, dtype: DType, operands: &[Expr]) -> Option<Expr> {
    let widest = if dtype.is_float() { DType::F64 } else { DType::I64 };
    let literal =
        |operand: &Expr| if let ExprKind::Literal(value) = operand.0.kind { Some(value.cast(widest)) } else { None };
    let values: Vec<Scalar> = operands.iter().map(literal).collect::<Option<_>>()?;
    Some(match op.apply(widest, &values) {
        result if op.is_comparison() => result.is_true().into(),
        result => Expr::leaf(dtype, ExprKind::Literal(result)),
    })
}

fn on_indices(op: Op, operands: &[Expr]) -> Option<Expr> {
    operands.iter().any(|operand| matches!(operand.0.kind, ExprKind::Index(_))).then_some(())?;
    let (a, b) = (operands.first()?.as_index()?, operands.last()?.as_index()?);
    let holds = |condition: Index| is_modest(&condition).then(|| Expr::leaf(DType::Bool, ExprKind::Holds(condition)));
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
    is_modest(&result).then(|| Expr::leaf(DType::I64, ExprKind::Index(result)))
}

/// Arithmetic on larger numbers, as in a hash, stays a value and wraps.
/// The limit on weight bounds the recursion of every walk over an index.
fn is_modest(index: &Index) -> bool {
    const LIMIT: Int = 1 << 40;
    let small = index.terms().iter().all(|term| term.coefficient.abs() <= LIMIT);
    small && index.constant().abs() <= 1 << 62 && index.weight() <= 256
}
