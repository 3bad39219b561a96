//! Takes all that depends on a maximum out of a sum, so that the sum need not wait for the maximum.
//!
//! With `m` as the maximum of `s`, and `r` and `c` as any values that are the same for all terms:
//!
//! ```text
//! sum(exp(s - r) * c * w) = sum(exp(s - m) * w) * exp(m - r) * c
//! ```
//!
//! The sum on the right is [online](crate::stream::online). A value that needs the maximum, as `r` and `c` may, is *late*.

use tenweft_abi::{DType, Scalar};

use super::term::Term;
use crate::code::{Builder, Kind, Node, Value};
use crate::index::{Index, Var};
use crate::op::Op;
use crate::rewrite::code::code;
use crate::stage::{Body, Read};
use crate::stream::online;

/// A sum's term without its late values, and what is to be done with those after the sum.
pub(super) struct Factored {
    pub term: Body,
    /// The term as it was, whose nodes the steps name.
    original: Body,
    steps: Steps,
}

#[derive(Clone, Default)]
struct Steps {
    /// What is added to the exponent or subtracted from it.
    shifts: Vec<(Op, Value)>,
    /// What the sum is multiplied or divided by.
    scales: Vec<(Op, Value)>,
    /// The sum is 0 unless each of these conditions has the value beside it.
    conditions: Vec<(Value, bool)>,
}

/// How a node depends on the maximum.
#[derive(Clone)]
enum Role {
    /// It does not.
    Early,
    /// It does, and is the same for all terms.
    Late,
    /// It is the exponent, with late values added to it.
    Shifted(Steps),
    /// It is in proportion to the exponential.
    Proportional(Steps),
}

struct Factorer<'a> {
    body: &'a Body,
    builder: Builder<Read>,
    /// The value in `builder` whose maximum is taken.
    exponent: Value,
    /// For each node so far: its role, its value in `builder` without the late values, and whether it moves with the terms.
    roles: Vec<Role>,
    copies: Vec<Value>,
    moves: Vec<bool>,
    /// Whether a multiple of the exponential is rounded to `f16`, and whether one is masked or scaled before the term's last operation.
    has_f16: bool,
    has_early_factor: bool,
}

impl Factored {
    /// `None` unless the term is in proportion to `exp(exponent)`, and otherwise has only late values that can leave the sum.
    pub fn of(term: &Term, exponent: &Body, is_late: &dyn Fn(&Read) -> bool) -> Option<Self> {
        let body = &term.body;
        let mut builder = Builder::default();
        let exponent = builder.splice_placed(exponent, &Index::clone, &[])[0];
        let mut factorer = Factorer {
            body,
            builder,
            exponent,
            roles: Vec::new(),
            copies: Vec::new(),
            moves: Vec::new(),
            has_f16: false,
            has_early_factor: false,
        };
        let is_reduced = |var: Var| var.0 as usize > term.width;
        for (position, node) in body.nodes.iter().enumerate() {
            let moves = match &node.kind {
                Kind::Apply(_, operands) => operands.iter().any(|operand| factorer.moves[operand.0]),
                _ => body.of_value(Value(position)).indices().flat_map(Index::vars).any(is_reduced),
            };
            factorer.add(node, moves, node.read().is_some_and(is_late))?;
        }
        // The greatest exponential is 1, which suits `f16`. With another factor the weights that matter might be far outside
        // its range, and only the late values might bring them back.
        if factorer.has_f16 && factorer.has_early_factor {
            return None;
        }
        let result = body.results[0];
        let Role::Proportional(steps) = factorer.roles.swap_remove(result.0) else { return None };
        // Lowering finds the exponential by its code, which the program must therefore not have of its own.
        let own_exponent = factorer.copies.iter().position(|&copy| copy == exponent);
        if own_exponent.is_some_and(|position| online::find_exponential(body, Value(position)).is_some()) {
            return None;
        }
        Some(Self { term: factorer.builder.finish(vec![factorer.copies[result.0]]), original: body.clone(), steps })
    }

    /// The code of the sum as it was written, from reads of the online stream's `peak` and `sum`.
    pub fn finish(&self, peak: &Read, sum: &Read, reduced_extents: &[Index]) -> Body {
        code(|builder| {
            let late = |builder: &mut Builder<Read>, value: Value| {
                builder.splice_placed(&self.original.of_value(value), &Index::clone, &[])[0]
            };
            let mut exponent = builder.push_read(peak.clone());
            for &(op, shift) in &self.steps.shifts {
                let shift = late(builder, shift);
                exponent = builder.binary(op, exponent, shift);
            }
            let correction = builder.apply(Op::Exp, DType::F32, &[exponent]);
            let sum = builder.push_read(sum.clone());
            let mut total = builder.binary(Op::Mul, sum, correction);
            for &(op, scale) in &self.steps.scales {
                let scale = late(builder, scale);
                total = builder.binary(op, total, scale);
            }

            let zero = builder.number(DType::F32, 0);
            for &(condition, is_wanted) in &self.steps.conditions {
                let condition = late(builder, condition);
                let sides = if is_wanted { [total, zero] } else { [zero, total] };
                total = builder.apply(Op::Select, DType::F32, &[condition, sides[0], sides[1]]);
            }
            // A sum of no terms is 0, whatever its factors are.
            for extent in reduced_extents {
                let has_terms = builder.push(DType::Bool, Kind::Holds(extent - 1));
                total = builder.apply(Op::Select, DType::F32, &[has_terms, total, zero]);
            }
            total
        })
    }
}

impl Factorer<'_> {
    /// `None` if the node mixes late values with the terms in any other way than the roles allow.
    fn add(&mut self, node: &Node<Read>, moves: bool, reads_late: bool) -> Option<()> {
        let is_early =
            !reads_late && node.operands().iter().all(|operand| matches!(self.roles[operand.0], Role::Early));
        let (role, copy) = if is_early || !moves {
            (if is_early { Role::Early } else { Role::Late }, self.builder.copy_unchanged(node, &self.copies))
        } else {
            self.mixed(node)?
        };
        self.roles.push(role);
        self.copies.push(copy);
        self.moves.push(moves);
        Some(())
    }

    /// The role and the copy of a node that moves with the terms, and depends on the maximum.
    fn mixed(&mut self, node: &Node<Read>) -> Option<(Role, Value)> {
        let Kind::Apply(op, operands) = &node.kind else { return None };
        let op = *op;
        let roles: Vec<Role> = operands.iter().map(|operand| self.roles[operand.0].clone()).collect();
        let copies: Vec<Value> = operands.iter().map(|operand| self.copies[operand.0]).collect();
        let is_zero =
            |position: usize| self.body.nodes[operands[position].0].kind == Kind::Constant(Scalar::Float(0.0));
        // This is the position of the operand that is not late, where there are two.
        let main = usize::from(matches!(roles[0], Role::Late));

        match (op, &roles[..]) {
            (Op::Add | Op::Sub, [Role::Early, Role::Late]) | (Op::Add, [Role::Late, Role::Early]) => {
                self.shifted(copies[main], Steps::default(), (op, operands[1 - main]))
            }
            (Op::Add | Op::Sub, [Role::Shifted(steps), Role::Late]) => {
                self.shifted(copies[0], steps.clone(), (op, operands[1]))
            }
            (Op::Fma, [Role::Early, Role::Early, Role::Late]) => {
                let product = self.builder.apply(Op::Mul, node.dtype, &copies[..2]);
                self.shifted(product, Steps::default(), (Op::Add, operands[2]))
            }
            (Op::Exp, [Role::Shifted(steps)]) => Some((
                Role::Proportional(steps.clone()),
                online::exponential(&mut self.builder, self.exponent, self.exponent),
            )),
            (Op::Mul | Op::Div, [Role::Proportional(steps), Role::Late])
            | (Op::Mul, [Role::Late, Role::Proportional(steps)])
                if node.dtype == DType::F32 =>
            {
                let mut steps = steps.clone();
                steps.scales.push((op, operands[1 - main]));
                Some((Role::Proportional(steps), copies[main]))
            }
            (Op::Select, [Role::Late, Role::Proportional(steps), _]) if is_zero(2) => {
                Some((with_condition(steps, operands[0], true), copies[1]))
            }
            (Op::Select, [Role::Late, _, Role::Proportional(steps)]) if is_zero(1) => {
                Some((with_condition(steps, operands[0], false), copies[2]))
            }
            (Op::Select, [Role::Early, Role::Proportional(steps), _]) if is_zero(2) => Some(self.kept(node, steps)),
            (Op::Select, [Role::Early, _, Role::Proportional(steps)]) if is_zero(1) => Some(self.kept(node, steps)),
            (Op::Cast | Op::Tf32 | Op::Neg, [Role::Proportional(steps)]) if node.dtype.is_float() => {
                Some(self.kept(node, steps))
            }
            (Op::Mul | Op::Div, [Role::Proportional(steps), Role::Early])
            | (Op::Mul, [Role::Early, Role::Proportional(steps)]) => Some(self.kept(node, steps)),
            _ => None,
        }
    }

    fn shifted(&self, copy: Value, mut steps: Steps, shift: (Op, Value)) -> Option<(Role, Value)> {
        steps.shifts.push(shift);
        (copy == self.exponent).then_some((Role::Shifted(steps), copy))
    }

    /// For an operation that stays in the sum.
    fn kept(&mut self, node: &Node<Read>, steps: &Steps) -> (Role, Value) {
        let is_last = Value(self.roles.len()) == self.body.results[0];
        self.has_f16 |= node.dtype == DType::F16;
        self.has_early_factor |= node.operands().len() > 1 && !is_last;
        (Role::Proportional(steps.clone()), self.builder.copy_unchanged(node, &self.copies))
    }
}

fn with_condition(steps: &Steps, condition: Value, is_wanted: bool) -> Role {
    let mut steps = steps.clone();
    steps.conditions.push((condition, is_wanted));
    Role::Proportional(steps)
}
