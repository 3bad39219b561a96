//! The operators and methods of expressions and index variables.
//!
//! Most methods only name an [`Op`]. [`typing`](super::typing) promotes the operands and makes the node.

use std::ops;

use tenweft_abi::DType;

use super::{Expr, ExprKind, IndexVar};
use crate::op::Op;

/// Each row `name => Op` defines a method without further operands.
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
        /// `e` to the power of this value.
        exp => Exp,
        /// `exp(self) - 1`, computed so that it is accurate near 0.
        expm1 => Expm1,
        /// The natural logarithm.
        log => Log,
        /// `log(1 + self)`, computed so that it is accurate near 0.
        log1p => Log1p,
        /// The hyperbolic tangent.
        tanh => Tanh,
        /// The error function.
        erf => Erf,
        /// The square root.
        sqrt => Sqrt,
        /// The sine of an angle in radians.
        sin => Sin,
        /// The cosine of an angle in radians.
        cos => Cos,
        /// The tangent of an angle in radians.
        tan => Tan,
        /// The arcsine, in radians.
        asin => Asin,
        /// The arccosine, in radians.
        acos => Acos,
        /// The arctangent, in radians.
        atan => Atan,
        /// Rounds down to a whole number.
        floor => Floor,
        /// Rounds up to a whole number.
        ceil => Ceil,
        /// Rounds to the nearest whole number, and a tie to the even number.
        round => Round,
        /// Rounds toward 0, to a whole number.
        trunc => Trunc,
    }
}

impl Expr {
    /// The upper half of the 64-bit product of this value, as a `u32`, and `factor`.
    #[doc(hidden)]
    pub fn mul_high(&self, factor: u32) -> Expr {
        Expr::apply(Op::MulHigh, &[self.cast(DType::U32), factor.into()])
    }

    /// The same value, with a stated derivative. Each pair is an expression and the slope of this value along it.
    ///
    /// A stated derivative can be stabler or cheaper than the derivative that [`grad`](crate::grad()) would derive.
    /// With no pairs, the value has no gradient. A `bool` slope is 1 where it is true, and elsewhere exactly 0.
    pub fn with_slopes<const N: usize>(&self, slopes: [(&Expr, Expr); N]) -> Expr {
        Expr::or_fault(|| {
            let dtype = self.dtype();
            // Integers and literals have no gradient, and an expression that holds an error keeps it.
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

/// Each row `name => Op` defines a method with one further operand.
macro_rules! binary_methods {
    ($($(#[$doc:meta])* $name:ident => $op:ident,)+) => {$(
        $(#[$doc])*
        pub fn $name(&self, other: impl Into<Expr>) -> Expr {
            Expr::apply(Op::$op, &[self.into(), other.into()])
        }
    )+};
}

/// Defines the methods that expressions and index variables both have.
macro_rules! shared_methods {
    ($($type:ty),+) => {$(
        impl $type {
            binary_methods! {
                /// `self` to the power `other`.
                pow => Pow,
                /// The larger of the two values, or NaN if either value is NaN.
                max => Max,
                /// The smaller of the two values, or NaN if either value is NaN.
                min => Min,
                /// The quotient rounded down, as Python's `//` gives it. For integers, a divisor of 0 gives 0.
                floor_div => FloorDiv,
                /// Whether `self == other`.
                equal => Eq,
                /// Whether `self != other`.
                not_equal => Ne,
                /// Whether `self < other`.
                less => Lt,
                /// Whether `self <= other`.
                less_equal => Le,
            }

            /// Whether `self > other`.
            pub fn greater(&self, other: impl Into<Expr>) -> Expr {
                Expr::apply(Op::Lt, &[other.into(), self.into()])
            }

            /// Whether `self >= other`.
            pub fn greater_equal(&self, other: impl Into<Expr>) -> Expr {
                Expr::apply(Op::Le, &[other.into(), self.into()])
            }

            /// Chooses `self` where `condition` is not 0, and `other` elsewhere.
            ///
            /// A condition on indices guards the reads on each side: a read needs to be in bounds only where its side
            /// is chosen.
            pub fn when(&self, condition: impl Into<Expr>, other: impl Into<Expr>) -> Expr {
                Expr::select(&condition.into(), [self.into(), other.into()])
            }

            /// The value as another dtype.
            ///
            /// In a cast to an integer dtype, a float truncates and saturates, and an integer wraps.
            pub fn cast(&self, dtype: DType) -> Expr {
                Expr::from(self).cast_to(dtype)
            }
        }
    )+};
}

shared_methods!(Expr, IndexVar);

/// Implements Rust's operators for each type, with anything that converts to an expression on the right, or with a
/// number on the left.
///
/// Each row is a trait of `std::ops`, its method, and the `Op` that it stands for. Unlike Rust's `%`, this `%` floors.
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

        // The left side has one float type and one integer type, so that Rust can infer the type in `1.0 - x`.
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
