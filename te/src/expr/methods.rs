//! The operators and methods of expressions and index variables.

use std::ops;

use tenweft_abi::DType;

use super::{Expr, ExprKind, IndexVar};
use crate::op::Op;

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident => $op:ident,)+) => {$(
        $(#[$doc])*
        pub fn $name(&self) -> Expr {
            Expr::apply(Op::$op, std::slice::from_ref(self))
        }
    )+};
}

impl Expr {
    functions! {
        /// The absolute value.
        abs => Abs,
        /// `e` to this power.
        exp => Exp,
        /// `exp(self) - 1`, accurate near 0.
        expm1 => Expm1,
        /// The natural logarithm.
        log => Log,
        /// `log(1 + self)`, accurate near 0.
        log1p => Log1p,
        /// The hyperbolic tangent.
        tanh => Tanh,
        /// The error function.
        erf => Erf,
        /// The square root.
        sqrt => Sqrt,
        /// The sine.
        sin => Sin,
        /// The cosine.
        cos => Cos,
        /// The tangent.
        tan => Tan,
        /// The arcsine.
        asin => Asin,
        /// The arccosine.
        acos => Acos,
        /// The arctangent.
        atan => Atan,
        /// Rounds down.
        floor => Floor,
        /// Rounds up.
        ceil => Ceil,
        /// Rounds to the nearest whole number, and a tie to the even one.
        round => Round,
        /// Rounds toward 0.
        trunc => Trunc,
    }
}

impl Expr {
    /// The same value, with a stated derivative: for each pair, the slope along its first expression.
    ///
    /// That can be stabler or cheaper than the one that [`grad`](crate::grad) would derive. With no pairs it has no gradient.
    /// A `bool` slope passes the gradient on where it holds.
    pub fn with_slopes<const N: usize>(&self, slopes: [(&Expr, Expr); N]) -> Expr {
        Expr::or_fault(|| {
            let dtype = self.dtype();
            if !dtype.is_float() || self.as_scalar().is_some() || self.check().is_err() {
                return Ok(self.clone());
            }
            let mut operands = vec![self.clone()];
            for (along, slope) in slopes {
                let slope_dtype = if slope.dtype() == DType::Bool { DType::Bool } else { dtype };
                operands.extend([along.promoted(dtype)?, slope.promoted(slope_dtype)?]);
            }
            Ok(Expr::new(dtype, ExprKind::Apply(Op::Sloped), operands))
        })
    }
}

macro_rules! binary_methods {
    ($($(#[$doc:meta])* $name:ident => $op:ident($first:tt, $second:tt),)+) => {$(
        $(#[$doc])*
        pub fn $name(&self, other: impl Into<Expr>) -> Expr {
            let pair: (Expr, Expr) = (self.into(), other.into());
            Expr::apply(Op::$op, &[pair.$first, pair.$second])
        }
    )+};
}

macro_rules! shared_methods {
    ($($type:ty),+) => {$(
        impl $type {
            binary_methods! {
                /// `self` to the power `other`.
                pow => Pow(0, 1),
                /// The larger one, or NaN if either is.
                max => Max(0, 1),
                /// The smaller one, or NaN if either is.
                min => Min(0, 1),
                /// Python's `//`. For integers, a divisor of 0 gives 0.
                floor_div => FloorDiv(0, 1),
                /// `self == other`.
                equal => Eq(0, 1),
                /// `self != other`.
                not_equal => Ne(0, 1),
                /// `self < other`.
                less => Lt(0, 1),
                /// `self <= other`.
                less_equal => Le(0, 1),
                /// `self > other`.
                greater => Lt(1, 0),
                /// `self >= other`.
                greater_equal => Le(1, 0),
            }

            /// `self` where `condition` is not 0, else `other`.
            ///
            /// A condition on indices guards the reads on each side: they need to be in bounds only where their side is taken.
            pub fn when(&self, condition: impl Into<Expr>, other: impl Into<Expr>) -> Expr {
                Expr::select(&condition.into(), [self.into(), other.into()])
            }

            /// The value as another dtype. Floats truncate and saturate to integers; integers wrap.
            pub fn cast(&self, dtype: DType) -> Expr {
                Expr::from(self).cast_to(dtype)
            }
        }
    )+};
}

shared_methods!(Expr, IndexVar);

macro_rules! operators {
    ($($type:ty),+) => {$(
        operators!(@for $type; Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem FloorMod,
            BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr Shr);

        impl ops::Neg for $type {
            type Output = Expr;
            fn neg(self) -> Expr { Expr::apply(Op::Neg, &[self.into()]) }
        }

        impl ops::Not for $type {
            type Output = Expr;
            fn not(self) -> Expr { Expr::apply(Op::Not, &[self.into()]) }
        }
    )+};
    (@for $type:ty; $($trait:ident $method:ident $op:ident),+) => {$(
        impl<T: Into<Expr>> ops::$trait<T> for $type {
            type Output = Expr;
            fn $method(self, other: T) -> Expr { Expr::apply(Op::$op, &[self.into(), other.into()]) }
        }

        // One type of each kind, so that `1.0 - e` infers.
        operators!(@left $type; $trait $method $op; f64, i64);
    )+};
    (@left $type:ty; $trait:ident $method:ident $op:ident; $($number:ty),+) => {$(
        impl ops::$trait<$type> for $number {
            type Output = Expr;
            fn $method(self, other: $type) -> Expr { Expr::apply(Op::$op, &[self.into(), other.into()]) }
        }
    )+};
}

operators!(Expr, &Expr, IndexVar);
