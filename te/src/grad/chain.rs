//! The chain rule within one body: from the body's result back to its reads.
//!
//! For `log(x[i]).when(x[i] > 0, 0)` and the seed `g`:
//!
//! ```text
//! the select    has the adjoint   g
//! log(x[i])     has the adjoint   g,           masked by x[i] > 0
//! x[i]          gets the flow     (g / x[i]).when(x[i] > 0, 0)
//! ```
//!
//! The mask is applied as late as possible. Had `g` been set to 0 first, `0 / x[i]` would be NaN where `x[i]` is 0.
//! The rule of each operation is in [`derivative`](super::derivative).

use super::derivative::Operation;
use super::formula::Formula;
use crate::code::{Kind, Value};
use crate::op::Op;
use crate::stage::{Body, Read};

/// The gradient with respect to one value of a body.
#[derive(Clone, Copy)]
pub(super) struct Adjoint {
    pub value: Value,
    /// Unless the mask holds, the gradient is exactly 0, whatever `value` is. So an infinite slope on a side that is
    /// not taken does no harm.
    pub mask: Option<Value>,
    /// Whether the gradient has passed through a select.
    pub is_guarded: bool,
}

/// The gradient with respect to the element that one read gives.
pub(super) struct Flow {
    pub read: Read,
    /// The offset, if the read is that of a lookup.
    pub offset: Option<Value>,
    /// The gradient, with its mask applied.
    pub value: Value,
    /// Whether the gradient has passed through a select.
    pub is_guarded: bool,
}

impl Formula {
    /// Carries `seed`, the adjoint of the result of `body`, to the reads for which `is_active` holds.
    ///
    /// `stored` is that result as the stage has stored it, which spares computing the result again.
    pub fn chain(
        &mut self,
        body: &Body,
        stored: Option<Value>,
        seed: Adjoint,
        mut is_active: impl FnMut(&Read) -> bool,
    ) -> Vec<Flow> {
        let values = self.recompute(body, stored);
        let needs_adjoint = active_nodes(body, &mut is_active);
        let mut adjoints: Vec<Option<Adjoint>> = vec![None; body.nodes.len()];
        adjoints[body.results[0].0] = Some(seed);
        let mut flows = Vec::new();
        for (position, node) in body.nodes.iter().enumerate().rev() {
            let Some(adjoint) = adjoints[position] else { continue };
            if !needs_adjoint[position] {
                continue;
            }
            let operand_values: Vec<Value> = node.operands().iter().map(|operand| values[operand.0]).collect();
            if let Some(read) = node.read() {
                let offset = operand_values.first().copied();
                let value = self.masked(adjoint);
                flows.push(Flow { read: read.clone(), offset, value, is_guarded: adjoint.is_guarded });
            } else if let Kind::Apply(op, operands) = &node.kind {
                let operation = Operation { op: *op, operands: &operand_values, result: values[position] };
                for (number, operand) in operands.iter().enumerate() {
                    if needs_adjoint[operand.0]
                        && let Some(share) = self.pull_back(&operation, number, adjoint)
                    {
                        adjoints[operand.0] = Some(match adjoints[operand.0] {
                            Some(earlier) => self.sum(earlier, share),
                            None => share,
                        });
                    }
                }
            }
        }
        flows.reverse();
        flows
    }

    /// Adds the nodes of `body`, and gives the value of each. `stored` stands in for the result, unless that is a leaf.
    fn recompute(&mut self, body: &Body, stored: Option<Value>) -> Vec<Value> {
        let result_nodes = result_nodes(body);
        let mut values = Vec::new();
        for (position, node) in body.nodes.iter().enumerate() {
            let copy = self.builder.copy_unchanged(node, &values);
            values.push(match stored {
                Some(stored) if result_nodes.contains(&Value(position)) && !node.operands().is_empty() => stored,
                _ => copy,
            });
        }
        values
    }

    /// The gradient as one value, which is 0 where its mask fails.
    fn masked(&mut self, adjoint: Adjoint) -> Value {
        match adjoint.mask {
            Some(mask) => self.or_number(mask, adjoint.value, 0.0),
            None => adjoint.value,
        }
    }

    fn sum(&mut self, a: Adjoint, b: Adjoint) -> Adjoint {
        let is_guarded = a.is_guarded || b.is_guarded;
        if a.mask == b.mask {
            return Adjoint { value: self.apply(Op::Add, [a.value, b.value]), mask: a.mask, is_guarded };
        }
        let terms = [self.masked(a), self.masked(b)];
        let mask = match (a.mask, b.mask) {
            (Some(a), Some(b)) => Some(self.apply(Op::Or, [a, b])),
            _ => None,
        };
        Adjoint { value: self.apply(Op::Add, terms), mask, is_guarded }
    }
}

/// The nodes that equal the result of `body`: the result, and each value under it that only has its slopes stated.
fn result_nodes(body: &Body) -> Vec<Value> {
    let mut value = body.results[0];
    let mut nodes = vec![value];
    while let Kind::Apply(Op::Sloped, operands) = &body.nodes[value.0].kind {
        value = operands[0];
        nodes.push(value);
    }
    nodes
}

/// For each node of `body`, whether a path of floats leads from the node to a read for which `is_active` holds.
fn active_nodes(body: &Body, is_active: &mut dyn FnMut(&Read) -> bool) -> Vec<bool> {
    let mut active: Vec<bool> = Vec::new();
    for node in &body.nodes {
        active.push(match node.read() {
            _ if !node.dtype.is_float() => false,
            Some(read) => is_active(read),
            None => node.operands().iter().any(|operand| active[operand.0]),
        });
    }
    active
}
