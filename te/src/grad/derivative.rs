//! The derivative of each operation.
//!
//! Throughout, `y` is the result of an operation, `x` is the operand whose adjoint is wanted, and `g` is the adjoint of
//! `y`. For `y = tanh(x)`, the operand gets `g * (1 - y * y)`. A rule uses `y` where that is cheaper than using `x`.

use std::f64::consts::FRAC_2_SQRT_PI;

use tenweft_abi::DType;

use super::chain::Adjoint;
use super::formula::Formula;
use crate::code::Value;
use crate::op::Op::{self, *};

/// One operation of a body, with the values that its operands and its result have in the gradient's formula.
pub(super) struct Operation<'a> {
    pub op: Op,
    pub operands: &'a [Value],
    pub result: Value,
}

/// What one operand gets of the adjoint of an operation's result.
struct Share {
    value: Value,
    /// Unless this holds, the operand gets exactly 0.
    only_where: Option<Value>,
}

impl Share {
    fn only_where(condition: Value, value: Value) -> Self {
        Self { value, only_where: Some(condition) }
    }
}

impl Formula {
    /// What the operand at `position` gets of `adjoint`, the adjoint of the operation's result. `None` stands for 0.
    pub fn pull_back(&mut self, operation: &Operation<'_>, position: usize, adjoint: Adjoint) -> Option<Adjoint> {
        let g = adjoint.value;
        let operands = operation.operands;
        let share = match (operation.op, position) {
            (Select, 1) => Share::only_where(operands[0], g),
            (Select, _) => Share::only_where(self.apply(Not, [operands[0]]), g),
            (Sloped, _) => self.stated_share(operands, position, g)?,
            (Max | Min, _) => self.extremum_share(operation.op, operands[position], operands[1 - position], g),
            (Abs, _) => self.abs_share(operands[0], g),
            (Pow, _) => self.power_share(operation, position, g),
            _ => Share { value: self.smooth_share(operation, position, g)?, only_where: None },
        };
        let mask = match (adjoint.mask, share.only_where) {
            (Some(mask), Some(only_where)) => Some(self.apply(And, [mask, only_where])),
            (mask, only_where) => mask.or(only_where),
        };
        Some(Adjoint { value: share.value, mask, is_guarded: adjoint.is_guarded || operation.op == Select })
    }

    /// The share for the operations that need no mask.
    fn smooth_share(&mut self, operation: &Operation<'_>, position: usize, g: Value) -> Option<Value> {
        let operands = operation.operands;
        let x = operands[position];
        let y = operation.result;
        Some(match (operation.op, position) {
            (Cast, _) => self.builder.cast(g, self.dtype(x).arithmetic()),
            (Add, _) | (Sub | FloorMod, 0) | (Fma, 2) => g,
            (Neg | Sub, _) => self.apply(Neg, [g]),
            (Mul | Fma, _) => self.apply(Mul, [g, operands[1 - position]]),
            (Div, 0) => self.apply(Div, [g, operands[1]]),
            (Div, _) => {
                let negated_divisor = self.apply(Neg, [x]);
                let scaled = self.apply(Mul, [g, y]);
                self.apply(Div, [scaled, negated_divisor])
            }
            (op, _) => match self.reciprocal_slope(op, x, y) {
                Some(divisor) => self.apply(Div, [g, divisor]),
                None => {
                    let slope = self.slope(operation, x)?;
                    self.apply(Mul, [g, slope])
                }
            },
        })
    }

    /// `1 / (dy / dx)`, for the functions whose slope is a reciprocal.
    fn reciprocal_slope(&mut self, op: Op, x: Value, y: Value) -> Option<Value> {
        Some(match op {
            Log => x,
            Log1p => self.with(Add, x, 1.0),
            Sqrt => self.apply(Add, [y, y]),
            Atan => self.one_and_square(Add, x),
            Asin | Acos => {
                let radicand = self.one_and_square(Sub, x);
                let root = self.apply(Sqrt, [radicand]);
                if op == Asin { root } else { self.apply(Neg, [root]) }
            }
            _ => return None,
        })
    }

    /// `dy / dx`, where `x` is the operation's last operand. `None` stands for 0.
    fn slope(&mut self, operation: &Operation<'_>, x: Value) -> Option<Value> {
        let y = operation.result;
        Some(match operation.op {
            Exp => y,
            Expm1 => self.apply(Exp, [x]),
            Tanh => self.one_and_square(Sub, y),
            Tan => self.one_and_square(Add, y),
            Sin => self.apply(Cos, [x]),
            Cos => {
                let sine = self.apply(Sin, [x]);
                self.apply(Neg, [sine])
            }
            // `a % x` is `a - a // x * x`, and the quotient is flat.
            FloorMod => {
                let quotient = self.apply(FloorDiv, [operation.operands[0], x]);
                self.apply(Neg, [quotient])
            }
            Erf => {
                let square = self.apply(Mul, [x, x]);
                let exponent = self.apply(Neg, [square]);
                let bell = self.apply(Exp, [exponent]);
                self.with(Mul, bell, FRAC_2_SQRT_PI)
            }
            // The roundings are flat, a bitcast has no gradient, and the other operations give no floats.
            _ => return None,
        })
    }

    /// `1 + x²` if `op` is `Add`, or `1 - x²` if `op` is `Sub`.
    fn one_and_square(&mut self, op: Op, x: Value) -> Value {
        let terms = [self.number(x, 1.0), self.apply(Mul, [x, x])];
        self.apply(op, terms)
    }

    /// The operands of [`Sloped`] are a value, and then pairs of `x` and the slope along `x`. Only each `x` gets a
    /// share.
    fn stated_share(&mut self, operands: &[Value], position: usize, g: Value) -> Option<Share> {
        if position.is_multiple_of(2) {
            return None;
        }
        let slope = operands[position + 1];
        Some(if self.dtype(slope) == DType::Bool {
            Share::only_where(slope, g)
        } else {
            Share { value: self.apply(Mul, [g, slope]), only_where: None }
        })
    }

    /// The operand that wins a maximum or a minimum gets all of `g`. At a tie, each operand gets half.
    fn extremum_share(&mut self, op: Op, x: Value, rival: Value, g: Value) -> Share {
        let loses = self.apply(Lt, if op == Max { [x, rival] } else { [rival, x] });
        let wins_or_ties = self.apply(Not, [loses]);
        let ties = self.apply(Eq, [x, rival]);
        let half = self.with(Mul, g, 0.5);
        Share::only_where(wins_or_ties, self.apply(Select, [ties, half, g]))
    }

    /// The slope of `abs` is the sign of `x`, and so 0 at 0.
    fn abs_share(&mut self, x: Value, g: Value) -> Share {
        let is_nonzero = self.with(Ne, x, 0.0);
        let is_negative = self.with(Lt, x, 0.0);
        let negated = self.apply(Neg, [g]);
        Share::only_where(is_nonzero, self.apply(Select, [is_negative, negated, g]))
    }

    /// `base ** 0` is flat along the base, and `0 ** exponent` is flat along an exponent that is not negative.
    fn power_share(&mut self, operation: &Operation<'_>, position: usize, g: Value) -> Share {
        let &Operation { operands, result: y, .. } = operation;
        let is_base = position == 0;
        let zero = self.number(y, 0.0);
        let other_is_zero = self.with(Eq, operands[1 - position], 0.0);
        let is_not_negative = self.apply(Le, [zero, operands[position]]);
        let is_flat = if is_base { other_is_zero } else { self.apply(And, [other_is_zero, is_not_negative]) };
        let is_sloped = self.apply(Not, [is_flat]);
        let slope = if is_base {
            self.slope_along_base(operands[0], operands[1])
        } else {
            let log_of_base = self.apply(Log, [operands[0]]);
            self.apply(Mul, [y, log_of_base])
        };
        Share::only_where(is_sloped, self.apply(Mul, [g, slope]))
    }

    /// `exponent * base ** (exponent - 1)`, with a square written as a product.
    fn slope_along_base(&mut self, base: Value, exponent: Value) -> Value {
        let lowered = self.with(Sub, exponent, 1.0);
        let is_square = lowered == self.number(base, 2.0);
        let power = if is_square { self.apply(Mul, [base, base]) } else { self.apply(Pow, [base, lowered]) };
        self.apply(Mul, [exponent, power])
    }
}
