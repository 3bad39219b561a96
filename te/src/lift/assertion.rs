//! Makes the *assertion* of a definition: a stage of rank 0 that reports any bad index from data.
//!
//! ```text
//! y[i] = x[index[i]]
//!
//! y[i]      = x[0 if index[i] is bad, else index[i]]
//! y_is_bad  = max over i of (the code of index[i] if it is bad, else Failures::NONE)
//! ```
//!
//! The index is made safe where it is used ([`Expr::as_position`]), and the runtime reads the assertion after the call.
//! So a bad index fails the call whatever was inlined or left out, and no kernel needs a way to fail. A *failure code*
//! is an `i64` that holds both the bad value and the position of its message among the [`Failures`].

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use tenweft_abi::plan::Failures;
use tenweft_abi::{DType, Result};

use crate::compute::Axis;
use crate::expr::{ExprKind, ExprNode, NodeKey, in_order};
use crate::op::Op;
use crate::reduction::Reducer;
use crate::{Expr, Tensor};

/// The stage that fails the call if `values` use a bad index anywhere on `axes`, or `None` if no index can be bad.
pub(super) fn stage(name: &str, axes: &[Axis], values: &[Expr]) -> Result<Option<Tensor>> {
    let mut messages = BTreeSet::new();
    gather_messages(values, &mut messages);
    let failures = Failures(Vec::from_iter(messages));
    let Some(code) = failure_code(values, &failures) else { return Ok(None) };
    super::failing_stage(&format!("{name}_is_bad"), &greatest_over(axes, code, None), failures).map(Some)
}

fn gather_messages(roots: &[Expr], messages: &mut BTreeSet<String>) {
    for node in in_order(roots) {
        match &node.kind {
            ExprKind::Checked(message) => {
                messages.insert(message.clone());
            }
            ExprKind::Reduce(reduction, _) => gather_messages(&reduction.values, messages),
            _ => {}
        }
    }
}

/// The code that says that no index is bad. It is less than every other code.
fn no_failure() -> Expr {
    Expr::from(Failures::NONE).cast(DType::I64)
}

/// The greatest `code` at any point of `axes`. `length` is as for a [`Reduction`](crate::reduction::Reduction).
fn greatest_over(axes: &[Axis], mut code: Expr, length: Option<Expr>) -> Expr {
    let (used, unused): (Vec<Axis>, Vec<Axis>) = axes.iter().cloned().partition(|axis| code.uses(axis.var));
    // An axis that the code does not use matters only if it is empty.
    for axis in unused {
        code = code.when(Expr::from(&axis.extent).greater(0), no_failure());
    }
    if used.is_empty() { code } else { Reducer::Max.over_first(used, code, length) }
}

/// The code of a bad index that computing `roots` uses, or else [`no_failure`]. It is `None` if no index can be bad.
fn failure_code(roots: &[Expr], failures: &Failures) -> Option<Expr> {
    let mut codes = FailureCodes { failures, of_nodes: FxHashMap::default() };
    for node in in_order(roots) {
        if let Some(code) = codes.derive(node) {
            codes.of_nodes.insert(node.key(), code);
        }
    }
    codes.greatest_of(roots)
}

/// The failure code of each node so far that can use a bad index.
struct FailureCodes<'a> {
    failures: &'a Failures,
    of_nodes: FxHashMap<NodeKey, Expr>,
}

impl FailureCodes<'_> {
    fn of(&self, value: &Expr) -> Option<Expr> {
        self.of_nodes.get(&value.0.key()).cloned()
    }

    fn greatest_of(&self, values: &[Expr]) -> Option<Expr> {
        values.iter().filter_map(|value| self.of(value)).reduce(|a, b| a.max(b))
    }

    /// The greater of `code` and the failure code of `value`.
    fn joined(&self, value: &Expr, code: Expr) -> Expr {
        match self.of(value) {
            Some(code_of_value) => code_of_value.max(code),
            None => code,
        }
    }

    /// The failure code of `node`, from the codes of its operands.
    fn derive(&self, node: &ExprNode) -> Option<Expr> {
        match (&node.kind, &node.operands[..]) {
            // A bad index on the side that is not taken does no harm.
            (ExprKind::Apply(Op::Select), [condition, taken, other]) => match (self.of(taken), self.of(other)) {
                (None, None) => self.of(condition),
                (if_taken, otherwise) => {
                    let if_taken = if_taken.unwrap_or_else(no_failure);
                    Some(self.joined(condition, if_taken.when(condition, otherwise.unwrap_or_else(no_failure))))
                }
            },
            (ExprKind::Checked(message), [value, is_bad, culprit]) => {
                let mut code = self.encode(message, culprit).when(is_bad, no_failure());
                // An index that was itself read at a bad index means nothing, so the first fault is the one to report.
                if let Some(earlier) = self.of(is_bad) {
                    code = code.when(earlier.equal(no_failure()), earlier);
                }
                Some(self.joined(value, code))
            }
            (ExprKind::Reduce(reduction, _), _) => {
                let code = failure_code(&reduction.values, self.failures)?;
                Some(greatest_over(&reduction.axes, code, reduction.length.clone()))
            }
            (_, operands) => self.greatest_of(operands),
        }
    }

    /// The failure code that stands for `message`, followed by the value of `culprit`.
    fn encode(&self, message: &String, culprit: &Expr) -> Expr {
        let messages = &self.failures.0;
        let position = messages.partition_point(|other| other < message);
        let limit = self.failures.value_limit();
        culprit.max(-limit).min(limit) * messages.len() + position
    }
}
