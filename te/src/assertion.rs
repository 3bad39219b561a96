//! Indices that are read from data: they are made safe where they are used, and reported by a stage of their own.
//!
//! So a bad index fails the call whatever was inlined or left out, and no kernel needs a way to fail.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use tenweft_abi::{DType, Result};

use crate::compute::Axis;
use crate::expr::{ExprKind, ExprNode};
use crate::lift::{self, in_order};
use crate::op::Op;
use crate::reduction::Reducer;
use crate::{Expr, Size, Tensor};

impl Expr {
    /// `self`, in a call that fails wherever this is used and `is_bad`. `subject` is what is out of range.
    pub(crate) fn failing_if(&self, is_bad: Expr, subject: String) -> Expr {
        Self::new(self.dtype(), ExprKind::Checked(subject), vec![self.clone(), is_bad])
    }

    /// A checked value, such as a [`sum_between`](crate::sum_between), with another name for what is out of range.
    #[doc(hidden)]
    pub fn blaming(&self, subject: String) -> Expr {
        match (&self.0.kind, &self.0.operands[..]) {
            (ExprKind::Checked(_), [value, is_bad]) => value.failing_if(is_bad.clone(), subject),
            _ => self.clone(),
        }
    }

    /// An integer as a position along a dimension of `tensor`. A bad one gives 0.
    ///
    /// A negative one counts from the end if it comes from data. Made of axes alone, it is a mistake.
    pub(crate) fn as_position(&self, tensor: &Tensor, size: &Size) -> Expr {
        let is_data = |node: &&ExprNode| matches!(node.kind, ExprKind::Read { .. } | ExprKind::Reduce(..));
        let mut index = self.cast(DType::I64);
        if in_order(std::slice::from_ref(self)).iter().any(is_data) {
            index = (&index + size).when(index.less(0), &index);
        }
        let is_bad = index.less(0) | index.greater_equal(size);
        Self::from(0).when(&is_bad, index).failing_if(is_bad, format!("an index of {tensor}"))
    }
}

/// A `bool` of rank 0 that fails the call if `values` use a bad index anywhere on `axes`, unless they cannot.
pub(crate) fn stage(name: &str, axes: &[Axis], values: &[Expr]) -> Result<Option<Tensor>> {
    let mut subjects = BTreeSet::new();
    let Some(is_bad) = hazard(values, &mut subjects) else { return Ok(None) };
    let anywhere = anywhere(axes, is_bad, None);
    let failure = format!("{} is out of range", Vec::from_iter(subjects).join(", or "));
    lift::assertion(&format!("{name}_is_bad"), &anywhere, failure).map(Some)
}

/// An axis that `is_bad` does not use matters only if it is empty.
fn anywhere(axes: &[Axis], is_bad: Expr, length: Option<Expr>) -> Expr {
    let (used, unused): (Vec<Axis>, Vec<Axis>) =
        axes.iter().cloned().partition(|axis| is_bad.0.free.contains(&axis.var.0));
    let is_bad = unused.iter().fold(is_bad, |is_bad, axis| is_bad.when(Expr::from(&axis.extent).greater(0), false));
    if used.is_empty() { is_bad } else { Reducer::Max.over_first(used, is_bad, length) }
}

/// Whether computing any of `roots` uses a bad index.
fn hazard(roots: &[Expr], subjects: &mut BTreeSet<String>) -> Option<Expr> {
    let mut hazards: FxHashMap<*const ExprNode, Expr> = FxHashMap::default();
    let either = |all: &mut dyn Iterator<Item = Option<Expr>>| all.flatten().reduce(|a, b| a | b);
    for node in in_order(roots) {
        let of = |operand: &Expr| hazards.get(&(&*operand.0 as *const _)).cloned();
        let own = match (&node.kind, &node.operands[..]) {
            (ExprKind::Apply(Op::Select), [condition, a, b]) if of(a).or(of(b)).is_some() => {
                let side = |side| of(side).unwrap_or(false.into());
                either(&mut [of(condition), Some(side(a).when(condition, side(b)))].into_iter())
            }
            (ExprKind::Checked(subject), [value, is_bad]) => {
                subjects.insert(subject.clone());
                either(&mut [of(value), of(is_bad), Some(is_bad.clone())].into_iter())
            }
            (ExprKind::Reduce(inner, _), _) => {
                hazard(&inner.values, subjects).map(|is_bad| anywhere(&inner.axes, is_bad, inner.length.clone()))
            }
            (_, operands) => either(&mut operands.iter().map(of)),
        };
        hazards.extend(own.map(|own| (node as *const _, own)));
    }
    either(&mut roots.iter().map(|root| hazards.get(&(&*root.0 as *const _)).cloned()))
}
