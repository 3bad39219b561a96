//! The chain rule within one body: from its result back to its reads.

use std::f64::consts::FRAC_2_SQRT_PI;

use tenweft_abi::DType;

use super::formula::Formula;
use crate::code::{Kind, Value};
use crate::op::Op::{self, *};
use crate::stage::{Body, Read};

/// The gradient with respect to a value.
#[derive(Clone, Copy)]
pub(super) struct Adjoint {
    pub value: Value,
    /// Unless this holds it is exactly 0, whatever `value` is. So an infinite slope on a side that is not taken does no harm.
    pub mask: Option<Value>,
    /// It has passed a `when`.
    pub is_guarded: bool,
}

/// The gradient with respect to what one read gives.
pub(super) struct Flow {
    pub read: Read,
    /// A lookup's offset.
    pub offset: Option<Value>,
    pub value: Value,
    pub is_guarded: bool,
}

impl Formula {
    /// Carries `seed`, the adjoint of `body`'s result, to the reads for which `is_active` holds.
    ///
    /// `stored` is that result as the stage has stored it, which spares computing it again.
    pub fn chain(
        &mut self,
        body: &Body,
        stored: Option<Value>,
        seed: Adjoint,
        mut is_active: impl FnMut(&Read) -> bool,
    ) -> Vec<Flow> {
        let unwrapped = |value: &Value| {
            if let Kind::Apply(Sloped, operands) = &body.nodes[value.0].kind { Some(operands[0]) } else { None }
        };
        let result: Vec<Value> = std::iter::successors(Some(body.results[0]), unwrapped).collect();
        let (mut values, mut active) = (Vec::new(), Vec::new());
        for (position, node) in body.nodes.iter().enumerate() {
            let copy = self.0.copy(node, &values, |builder, leaf| builder.push(leaf.dtype, leaf.kind.clone()));
            values.push(
                stored.filter(|_| result.contains(&Value(position)) && !node.operands().is_empty()).unwrap_or(copy),
            );
            active.push(
                node.dtype.is_float()
                    && match &node.kind {
                        Kind::Read(read) | Kind::Lookup(read, _) => is_active(read),
                        _ => node.operands().iter().any(|operand| active[operand.0]),
                    },
            );
        }
        let (mut adjoints, mut flows) = (vec![None; values.len()], Vec::new());
        adjoints[result[0].0] = Some(seed);
        for (position, node) in body.nodes.iter().enumerate().rev() {
            let Some(adjoint) = adjoints[position].filter(|_| active[position]) else { continue };
            match &node.kind {
                Kind::Read(read) | Kind::Lookup(read, _) => {
                    let (offset, value) = (node.operands().first().map(|it| values[it.0]), self.masked(adjoint));
                    flows.push(Flow { read: read.clone(), offset, value, is_guarded: adjoint.is_guarded });
                }
                Kind::Apply(op, operands) => {
                    let own: Vec<Value> = operands.iter().map(|operand| values[operand.0]).collect();
                    for (number, operand) in operands.iter().enumerate().filter(|(_, operand)| active[operand.0]) {
                        if let Some(new) = self.pull(*op, &own, values[position], number, adjoint) {
                            adjoints[operand.0] = Some(adjoints[operand.0].map_or(new, |old| self.sum(old, new)));
                        }
                    }
                }
                _ => {}
            }
        }
        flows.reverse();
        flows
    }

    fn masked(&mut self, adjoint: Adjoint) -> Value {
        adjoint.mask.map_or(adjoint.value, |mask| self.or_number(mask, adjoint.value, 0.0))
    }

    fn sum(&mut self, a: Adjoint, b: Adjoint) -> Adjoint {
        let terms = [a, b].map(|own| if a.mask == b.mask { own.value } else { self.masked(own) });
        let mask = a.mask.zip(b.mask).map(|(a, b)| if a == b { a } else { self.apply(Or, [a, b]) });
        Adjoint { value: self.apply(Add, terms), mask, is_guarded: a.is_guarded || b.is_guarded }
    }

    /// What the operand at `position` gets of the adjoint of `y`, which is `op` of `x`. `None` stands for 0.
    fn pull(&mut self, op: Op, x: &[Value], y: Value, position: usize, adjoint: Adjoint) -> Option<Adjoint> {
        let (g, own, other) = (adjoint.value, x[position], x[usize::from(position == 0 && x.len() > 1)]);
        let mut only_where = None;
        let value = match (op, position) {
            (Cast, _) => self.0.cast(g, self.dtype(own).arithmetic()),
            (Add, _) | (Sub | FloorMod, 0) | (Fma, 2) => g,
            (Neg | Sub, _) => self.apply(Neg, [g]),
            (Mul | Fma, _) => self.apply(Mul, [g, other]),
            (Div, 0) => self.apply(Div, [g, other]),
            (Select, _) => {
                only_where = Some(if position == 1 { x[0] } else { self.apply(Not, [x[0]]) });
                g
            }
            (Sloped, _) if position.is_multiple_of(2) => return None,
            (Sloped, _) if self.dtype(x[position + 1]) == DType::Bool => {
                only_where = Some(x[position + 1]);
                g
            }
            (Sloped, _) => self.apply(Mul, [g, x[position + 1]]),
            (Max | Min, _) => {
                let loses = self.apply(Lt, if op == Max { [own, other] } else { [other, own] });
                only_where = Some(self.apply(Not, [loses]));
                let choice = [self.apply(Eq, [own, other]), self.with(Mul, g, 0.5), g];
                self.apply(Select, choice)
            }
            (Abs, _) => {
                only_where = Some(self.with(Ne, own, 0.0));
                let choice = [self.with(Lt, own, 0.0), self.apply(Neg, [g]), g];
                self.apply(Select, choice)
            }
            (Pow, _) => {
                // `x ** 0` and `0 ** b` are flat.
                let (zero, is_flat) = (self.number(y, 0.0), self.with(Eq, other, 0.0));
                let is_defined = self.apply(Le, [zero, own]);
                let is_flat = if position == 0 { is_flat } else { self.apply(And, [is_flat, is_defined]) };
                only_where = Some(self.apply(Not, [is_flat]));
                let slope = if position == 0 { self.power_slope(x[0], x[1]) } else { self.times_log(y, x[0]) };
                self.apply(Mul, [g, slope])
            }
            (Div | Log | Log1p | Sqrt | Asin | Acos | Atan, _) => {
                let divisor = self.reciprocal_slope(op, own, y);
                let g = if op == Div { self.apply(Mul, [g, y]) } else { g };
                self.apply(Div, [g, divisor])
            }
            _ => {
                let slope = self.slope(op, x, y)?;
                self.apply(Mul, [g, slope])
            }
        };
        let mask = adjoint.mask.into_iter().chain(only_where).reduce(|a, b| self.apply(And, [a, b]));
        Some(Adjoint { value, mask, is_guarded: adjoint.is_guarded || op == Select })
    }

    fn power_slope(&mut self, base: Value, exponent: Value) -> Value {
        let lower = self.with(Sub, exponent, 1.0);
        let power = if lower == self.number(base, 2.0) {
            self.apply(Mul, [base, base])
        } else {
            self.apply(Pow, [base, lower])
        };
        self.apply(Mul, [exponent, power])
    }

    fn times_log(&mut self, factor: Value, x: Value) -> Value {
        let log = self.apply(Log, [x]);
        self.apply(Mul, [factor, log])
    }

    /// `1 + sign * x²`.
    fn one_with_square(&mut self, sign: Op, x: Value) -> Value {
        let terms = [self.number(x, 1.0), self.apply(Mul, [x, x])];
        self.apply(sign, terms)
    }

    /// For a division, along its divisor `x`, and without the factor `y`.
    fn reciprocal_slope(&mut self, op: Op, x: Value, y: Value) -> Value {
        match op {
            Div => self.apply(Neg, [x]),
            Log => x,
            Log1p => self.with(Add, x, 1.0),
            Sqrt => self.apply(Add, [y, y]),
            Atan => self.one_with_square(Add, x),
            _ => {
                let square = self.one_with_square(Sub, x);
                let root = self.apply(Sqrt, [square]);
                if op == Asin { root } else { self.apply(Neg, [root]) }
            }
        }
    }

    /// Along the last operand.
    fn slope(&mut self, op: Op, x: &[Value], y: Value) -> Option<Value> {
        Some(match op {
            Exp => y,
            Expm1 => self.apply(Exp, [x[0]]),
            Tanh => self.one_with_square(Sub, y),
            Tan => self.one_with_square(Add, y),
            Sin => self.apply(Cos, [x[0]]),
            Cos | FloorMod => {
                let negated = if op == Cos { self.apply(Sin, [x[0]]) } else { self.apply(FloorDiv, [x[0], x[1]]) };
                self.apply(Neg, [negated])
            }
            Erf => {
                let square = self.apply(Mul, [x[0], x[0]]);
                let exponent = self.apply(Neg, [square]);
                let bell = self.apply(Exp, [exponent]);
                self.with(Mul, bell, FRAC_2_SQRT_PI)
            }
            // The roundings are flat, and the rest give no floats.
            _ => return None,
        })
    }
}
