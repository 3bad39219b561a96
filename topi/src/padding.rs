//! Padding that repeats a tensor's own elements. For `a b c d` and two elements at each end:
//!
//! ```text
//! reflect      c b | a b c d | c b
//! replicate    a a | a b c d | d d
//! circular     c d | a b c d | a b
//! ```
//!
//! Each of the three parts is a read of its own, at an index that is linear. So the middle is a plain copy, and the
//! gradient is a gather.

use tenweft_abi::{Result, ensure};
use tenweft_te::{Expr, IntoShape, Size, Tensor, compute_dyn};

use crate::shapes::as_exprs;
use crate::slicing::pad;

/// What lies beyond the ends of an axis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PadMode {
    /// Zeros lie there.
    #[default]
    Zeros,
    /// The axis is mirrored at each end.
    Reflect,
    /// The element at each end is repeated. PyTorch's `grid_sample` calls this mode `border`.
    Replicate,
    /// The axis starts again from its other end.
    Circular,
}

/// Like [`pad`], with new elements that `mode` takes from `x`.
///
/// As in PyTorch, a reflection must be shorter than its axis, and circular padding wraps at most once.
pub fn pad_mode(x: impl AsRef<Tensor>, before: impl IntoShape, after: impl IntoShape, mode: PadMode) -> Result<Tensor> {
    pad_by_mode("pad", x.as_ref(), &before.into_shape(), &after.into_shape(), mode)
}

/// Pads each of the last axes of `x` by one of `sides`, which are the counts before and after that axis.
pub(crate) fn pad_last_axes(operator: &str, x: &Tensor, sides: &[(Size, Size)], mode: PadMode) -> Result<Tensor> {
    let unpadded = vec![(Size::from(0), Size::from(0)); x.rank() - sides.len()];
    let (before, after): (Vec<Size>, Vec<Size>) = [&unpadded, sides].concat().into_iter().unzip();
    pad_by_mode(operator, x, &before, &after, mode)
}

fn pad_by_mode(operator: &str, x: &Tensor, before: &[Size], after: &[Size], mode: PadMode) -> Result<Tensor> {
    if mode == PadMode::Zeros {
        return pad(x, before, after, 0);
    }
    ensure!(
        before.len() == x.rank() && after.len() == x.rank(),
        "{operator}: before and after must have a count for each axis of {x}"
    );
    let mut padded = x.alias();
    for (axis, (before, after)) in before.iter().zip(after).enumerate().rev() {
        if before.index().is(0) && after.index().is(0) {
            continue;
        }
        let size = &x.shape()[axis];
        // Circular padding wraps what is left after any cropping, as in PyTorch.
        let period = size + before.at_most(0) + after.at_most(0);
        let longest = before.at_least(after);
        let (room, rule) = match mode {
            PadMode::Reflect => (size - 1 - &longest, "a reflection must be shorter than"),
            PadMode::Circular => (&period - &longest, "circular padding must be no longer than"),
            _ => (size - 1, "there is no element to replicate along"),
        };
        let does_not_fit = || format!("{operator}: {rule} axis {axis} of {x}");
        let mut shape = padded.shape().to_vec();
        shape[axis] = (size + before + after).requiring(&room.at_least(&longest * -1), does_not_fit)?;

        padded = compute_dyn("pad", shape, |index| {
            let read = |position: Expr| {
                let mut source = as_exprs(index);
                source[axis] = position;
                padded.at(source)
            };
            let position = index[axis] - before;
            let last = Expr::from(size - 1);
            let (source_before, source_after) = match mode {
                PadMode::Reflect => (-&position, last * 2 - &position),
                PadMode::Circular => (&position + &period, &position - &period),
                _ => (0.into(), last),
            };
            let mut element = read(position.clone());
            if may_be_positive(after) {
                element = element.when(position.less(size), read(source_after));
            }
            if may_be_positive(before) {
                element = element.when(position.greater_equal(0), read(source_before));
            }
            element
        })?;
    }
    Ok(padded)
}

fn may_be_positive(count: &Size) -> bool {
    count.index().as_constant().is_none_or(|count| count > 0)
}
