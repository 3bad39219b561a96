//! Reads of tensors in an expression, whose indices may come from data.
//!
//! An index that is made of axes and sizes stays an [`Index`], which lifting proves in bounds. Any other integer is an
//! index *from data*. It is checked and made safe here, and all such indices of a read are summed into one offset:
//!
//! ```text
//! x[i, rows[i], 2] for x: [m, n, 4]    =>    the element `position(rows[i]) * 4` past x[i, 0, 2]
//! ```

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::Location;
use std::slice;

use tenweft_abi::{DType, Error, Result, list};

use super::{Expr, ExprKind, ExprNode, in_order};
use crate::code::Kind;
use crate::index::Index;
use crate::stage::Form;
use crate::{Size, Tensor};

/// Where a read was written, so that an error can point at the read.
#[derive(Clone)]
pub(crate) enum Origin {
    /// The read is a call of [`Tensor::at`] in Rust.
    Caller(&'static Location<'static>),
    /// The read is this span of a program's text.
    Text(Range<usize>),
    /// The read is implied by the definition as a whole, as the target of a scatter is.
    Whole,
}

impl Origin {
    pub fn blame(&self, error: Error) -> Error {
        match self {
            Self::Caller(location) => error.with_place(location),
            Self::Text(span) => error.with_span(span.clone()),
            Self::Whole => error,
        }
    }
}

/// Turns an index from data into a position along a dimension of a tensor, which has the given size.
type MakeSafe = fn(&Expr, &Tensor, &Size) -> Expr;

impl Expr {
    /// The element of `tensor` at `indices`.
    pub(crate) fn read(tensor: &Tensor, indices: &[Expr], origin: Origin) -> Self {
        Self::or_fault(|| Self::try_read(tensor, indices, origin, Self::as_position))
    }

    /// Like [`Self::read`], but an index from data is moved to the nearest end of its dimension, and never fails.
    pub(crate) fn read_clamped(tensor: &Tensor, indices: &[Expr], origin: Origin) -> Self {
        let clamp: MakeSafe = |index, _, size| index.cast(DType::I64).min(size - 1).max(0);
        Self::or_fault(|| Self::try_read(tensor, indices, origin, clamp))
    }

    /// Like [`Self::read`], for indices from data that something else has checked. A bad one gives some other element.
    pub(crate) fn read_checked_elsewhere(tensor: &Tensor, indices: &[Expr], origin: Origin) -> Self {
        let limit: MakeSafe =
            |index, _, size| index.cast(DType::U64).min(Expr::from(size - 1).max(0).cast(DType::U64)).cast(DType::I64);
        Self::or_fault(|| Self::try_read(tensor, indices, origin, limit))
    }

    fn try_read(tensor: &Tensor, indices: &[Expr], origin: Origin, make_safe: MakeSafe) -> Result<Self> {
        let rank = tensor.rank();
        if indices.len() != rank {
            let message = format!("{tensor} has rank {rank}, but the number of indices is {}", indices.len());
            return Err(origin.blame(Error::invalid(message)));
        }
        let mut start = vec![Index::default(); rank];
        let mut is_from_data = vec![false; rank];
        let mut offset: Option<Expr> = None;
        let mut stride = Size::from(1);
        for (dimension, (index, size)) in indices.iter().zip(tensor.shape()).enumerate().rev() {
            index.check()?;
            if index.dtype().is_float() || index.dtype() == DType::Bool {
                let message = format!("an index of `{}` is {}, and must be an integer", tensor.name(), index.dtype());
                return Err(origin.blame(Error::invalid(message)));
            }
            if let Some(index) = index.as_index() {
                start[dimension] = index;
            } else {
                is_from_data[dimension] = true;
                let step = make_safe(index, tensor, size) * &stride;
                offset = Some(match offset {
                    Some(offset) => offset + step,
                    None => step,
                });
            }
            stride = stride * size;
        }
        let kind = ExprKind::Read { tensor: tensor.clone(), indices: start, is_from_data, origin };
        Ok(Self::new(tensor.dtype(), kind, Vec::from_iter(offset)))
    }

    /// This integer as a position along a dimension of `tensor` that has `size`. A bad index gives 0, and fails the
    /// call.
    ///
    /// A negative index counts from the end if it depends on data. If it is made of axes alone, it is a mistake.
    #[doc(hidden)]
    pub fn as_position(&self, tensor: &Tensor, size: &Size) -> Expr {
        let is_data = |node: &ExprNode| matches!(node.kind, ExprKind::Read { .. } | ExprKind::Reduce(..));
        let written = self.saturated_to_i64();
        let position = if in_order(slice::from_ref(self)).into_iter().any(is_data) {
            (&written + size).when(written.less(0), &written)
        } else {
            written.clone()
        };
        // Without its sign, a negative position is too large as well.
        let is_bad = position.cast(DType::U64).greater_equal(Expr::from(size).cast(DType::U64));
        let message = out_of_range(&format!("an index of {tensor}"), slice::from_ref(self));
        Self::from(0).when(&is_bad, position).failing_if(is_bad, message, written)
    }

    /// This integer as an `i64` in `0..size`. Any other value gives 0, and fails the call with an error about
    /// `subject`.
    #[doc(hidden)]
    pub fn checked_below(&self, size: &Size, subject: &str) -> Expr {
        Self::or_fault(|| {
            self.check()?;
            let written = self.saturated_to_i64();
            let is_bad = written.less(0) | written.greater_equal(size);
            let message = out_of_range(subject, slice::from_ref(self));
            Ok(Self::from(0).when(&is_bad, &written).failing_if(is_bad, message, written))
        })
    }

    /// This integer as an `i64`. A `u64` that is too large stays out of every range, and does not turn negative.
    #[doc(hidden)]
    pub fn saturated_to_i64(&self) -> Expr {
        if self.dtype() == DType::U64 { self.min(i64::MAX).cast(DType::I64) } else { self.cast(DType::I64) }
    }

    /// The same value, in a call that fails wherever the value is used and `is_bad` holds.
    ///
    /// The error is `message`, followed by the value of the `i64` `culprit`.
    pub(crate) fn failing_if(&self, is_bad: Expr, message: String, culprit: Expr) -> Expr {
        Self::new(self.dtype(), ExprKind::Checked(message), vec![self.clone(), is_bad, culprit])
    }
}

/// The message for a `subject` that is out of range, up to where its value follows. That value is one of `candidates`.
pub(crate) fn out_of_range(subject: &str, candidates: &[Expr]) -> String {
    if let Some(first) = holder(&candidates[0].0)
        && candidates.iter().all(|candidate| holder(&candidate.0) == Some(first))
    {
        return format!("{subject} is out of range: `{}` holds", first.name());
    }
    let holders = in_order(candidates).into_iter().filter_map(holder);
    let names: BTreeSet<String> = holders.map(|tensor| format!("`{}`", tensor.name())).collect();
    if names.is_empty() {
        format!("{subject} is out of range: it is")
    } else {
        format!("{subject} is out of range: computed from {}, it is", list(names))
    }
}

/// If `node` is a read, the tensor that had the element before it was reshaped, sliced or otherwise only moved.
fn holder(node: &ExprNode) -> Option<&Tensor> {
    let ExprKind::Read { tensor, .. } = &node.kind else { return None };
    let mut holder = tensor;
    while let Form::Map(body) = &holder.stage().form
        && let [only_node] = &body.nodes[..]
        && let Kind::Read(read) = &only_node.kind
    {
        holder = &read.tensor;
    }
    Some(holder)
}
