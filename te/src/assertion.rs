//! Indices that are read from data: they are made safe where they are used, and reported by a stage of their own.
//!
//! So a bad index fails the call whatever was inlined or left out, and no kernel needs a way to fail.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use tenweft_abi::plan::Failures;
use tenweft_abi::{DType, Result, list};

use crate::code::Kind;
use crate::compute::Axis;
use crate::expr::{ExprKind, ExprNode};
use crate::lift::{self, in_order};
use crate::op::Op;
use crate::reduction::Reducer;
use crate::stage::Form;
use crate::{Expr, Size, Tensor};

impl Expr {
    /// `self`, in a call that fails wherever this is used and `is_bad`. The `i64` `culprit` completes the `message`.
    pub(crate) fn failing_if(&self, is_bad: Expr, message: String, culprit: Expr) -> Expr {
        Self::new(self.dtype(), ExprKind::Checked(message), vec![self.clone(), is_bad, culprit])
    }

    /// An integer as a position along a dimension of `tensor`. A bad one gives 0.
    ///
    /// A negative one counts from the end if it comes from data. Made of axes alone, it is a mistake.
    pub(crate) fn as_position(&self, tensor: &Tensor, size: &Size) -> Expr {
        let is_data = |node: &&ExprNode| matches!(node.kind, ExprKind::Read { .. } | ExprKind::Reduce(..));
        let written = self.cast(DType::I64);
        let mut index = written.clone();
        if in_order(std::slice::from_ref(self)).iter().any(is_data) {
            index = (&index + size).when(index.less(0), &index);
        }
        let is_bad = index.less(0) | index.greater_equal(size);
        let message = out_of_range(&format!("an index of {tensor}"), std::slice::from_ref(self));
        Self::from(0).when(&is_bad, index).failing_if(is_bad, message, written)
    }
}

/// The message for a bad `subject`, up to its value, which is one of `candidates`.
pub(crate) fn out_of_range(subject: &str, candidates: &[Expr]) -> String {
    let mut holders = BTreeSet::new();
    for node in in_order(candidates) {
        if let ExprKind::Read { tensor, .. } = &node.kind {
            holders.insert(format!("`{}`", holder(tensor).name()));
        }
    }
    let read_tensor = |candidate: &Expr| match &candidate.0.kind {
        ExprKind::Read { tensor, .. } => Some(holder(tensor).clone()),
        _ => None,
    };
    let origin = match read_tensor(&candidates[0]) {
        Some(first) if candidates.iter().all(|other| read_tensor(other).as_ref() == Some(&first)) => {
            format!("`{}` holds", first.name())
        }
        _ if holders.is_empty() => "it is".to_owned(),
        _ => format!("computed from {}, it is", list(holders)),
    };
    format!("{subject} is out of range: {origin}")
}

/// The tensor that had these elements before they were reshaped, sliced or otherwise only moved.
fn holder(mut tensor: &Tensor) -> &Tensor {
    while let Form::Map(body) = &tensor.stage().form
        && let [only] = &body.nodes[..]
        && let Kind::Read(read) = &only.kind
    {
        tensor = &read.tensor;
    }
    tensor
}

/// An `i64` of rank 0 that fails the call if `values` use a bad index anywhere on `axes`, unless they cannot.
pub(crate) fn stage(name: &str, axes: &[Axis], values: &[Expr]) -> Result<Option<Tensor>> {
    let mut messages = BTreeSet::new();
    gather_messages(values, &mut messages);
    let failures = Failures(Vec::from_iter(messages));
    let Some(code) = failure_code(values, &failures) else { return Ok(None) };
    lift::assertion(&format!("{name}_is_bad"), &anywhere(axes, code, None), failures).map(Some)
}

fn gather_messages(roots: &[Expr], messages: &mut BTreeSet<String>) {
    for node in in_order(roots) {
        match &node.kind {
            ExprKind::Checked(message) => _ = messages.insert(message.clone()),
            ExprKind::Reduce(inner, _) => gather_messages(&inner.values, messages),
            _ => {}
        }
    }
}

fn no_failure() -> Expr {
    Expr::from(Failures::NONE).cast(DType::I64)
}

/// The greatest code over `axes`. An axis that `code` does not use matters only if it is empty.
fn anywhere(axes: &[Axis], mut code: Expr, length: Option<Expr>) -> Expr {
    let (used, unused): (Vec<Axis>, Vec<Axis>) =
        axes.iter().cloned().partition(|axis| code.0.free.contains(&axis.var.0));
    for axis in unused {
        code = code.when(Expr::from(&axis.extent).greater(0), no_failure());
    }
    if used.is_empty() { code } else { Reducer::Max.over_first(used, code, length) }
}

/// The code of a bad index that computing `roots` uses, or else [`Failures::NONE`]. `None` if no index can be bad.
fn failure_code(roots: &[Expr], failures: &Failures) -> Option<Expr> {
    let mut codes: FxHashMap<*const ExprNode, Expr> = FxHashMap::default();
    for node in in_order(roots) {
        let of = |operand: &Expr| codes.get(&(&*operand.0 as *const _)).cloned();
        let code = match (&node.kind, &node.operands[..]) {
            (ExprKind::Apply(Op::Select), [condition, a, b]) if of(a).or(of(b)).is_some() => {
                let side = |side| of(side).unwrap_or_else(no_failure);
                greatest([of(condition), Some(side(a).when(condition, side(b)))])
            }
            (ExprKind::Checked(message), [value, is_bad, culprit]) => {
                let code = encode(failures, message, culprit).when(is_bad, no_failure());
                // An index that was itself read at a bad index means nothing, so the first fault is the one to report.
                let code = match of(is_bad) {
                    Some(earlier) => code.when(earlier.equal(no_failure()), earlier),
                    None => code,
                };
                greatest([of(value), Some(code)])
            }
            (ExprKind::Reduce(inner, _), _) => {
                failure_code(&inner.values, failures).map(|code| anywhere(&inner.axes, code, inner.length.clone()))
            }
            (_, operands) => greatest(operands.iter().map(of)),
        };
        if let Some(code) = code {
            codes.insert(node, code);
        }
    }
    greatest(roots.iter().map(|root| codes.get(&(&*root.0 as *const _)).cloned()))
}

fn greatest(codes: impl IntoIterator<Item = Option<Expr>>) -> Option<Expr> {
    codes.into_iter().flatten().reduce(|a, b| a.max(b))
}

fn encode(failures: &Failures, message: &String, culprit: &Expr) -> Expr {
    let position = failures.0.partition_point(|other| other < message);
    let limit = failures.value_limit();
    culprit.max(-limit).min(limit) * failures.0.len() + position
}
