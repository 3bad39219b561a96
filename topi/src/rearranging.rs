//! Operators that keep a tensor's shape, and blank or move elements by their position: `tril`, `triu` and `roll`.

use tenweft_abi::{Result, count, ensure};
use tenweft_te::axes::{IntoAxes, position};
use tenweft_te::{Expr, IntoShape, Size, Tensor, compute_dyn};

use crate::layout::reshape;
use crate::shapes::{as_exprs, element_count};

/// The matrices in the last two axes of `x`, with zeros above a diagonal.
///
/// `diagonal` is 0 for the main diagonal, and positive for those above it.
pub fn tril(x: impl AsRef<Tensor>, diagonal: impl Into<Size>) -> Result<Tensor> {
    triangle("tril", x.as_ref(), &diagonal.into(), |element_diagonal, diagonal| element_diagonal.less_equal(diagonal))
}

/// Like [`tril`], with zeros below the diagonal.
pub fn triu(x: impl AsRef<Tensor>, diagonal: impl Into<Size>) -> Result<Tensor> {
    triangle("triu", x.as_ref(), &diagonal.into(), |element_diagonal, diagonal| {
        element_diagonal.greater_equal(diagonal)
    })
}

fn triangle(name: &str, x: &Tensor, diagonal: &Size, is_kept: fn(Expr, &Size) -> Expr) -> Result<Tensor> {
    ensure!(x.rank() >= 2, "{name}: {x} must be a matrix, or a batch of matrices");
    compute_dyn(name, x.shape(), |index| {
        let row = index[x.rank() - 2];
        let column = index[x.rank() - 1];
        x.at(index).when(is_kept(column - row, diagonal), Expr::from(0).cast(x.dtype()))
    })
}

/// Moves the elements of `x` forward along each axis by its shift. Those that leave at the end come back at the start.
///
/// With `..` as the axis, `x` is rolled as if it were flat.
pub fn roll(x: impl AsRef<Tensor>, shifts: impl IntoShape, axis: impl IntoAxes) -> Result<Tensor> {
    let x = x.as_ref();
    let shifts = shifts.into_shape();
    let Some(axes) = axis.into_axes() else {
        ensure!(shifts.len() == 1, "roll: without an axis it takes one shift, and not {}", shifts.len());
        let flat = reshape(x, element_count(x.shape()))?;
        return reshape(roll_along(&flat, 0, &shifts[0])?, x.shape());
    };
    ensure!(
        shifts.len() == axes.len(),
        "roll: it takes one shift for each axis, but is given {} and the axes {axes:?}",
        count(shifts.len(), "shift")
    );
    let mut rolled = x.alias();
    for (shift, axis) in shifts.iter().zip(axes) {
        rolled = roll_along(&rolled, position("roll", x, axis)?, shift)?;
    }
    Ok(rolled)
}

/// The two parts are read under guards, and not through a remainder, so that each is a run of neighbouring elements.
fn roll_along(x: &Tensor, axis: usize, shift: &Size) -> Result<Tensor> {
    let length = &x.shape()[axis];
    let seam = Expr::from(shift) % length.at_least(1);
    compute_dyn("roll", x.shape(), |index| {
        let moved = |distance: Expr| {
            let mut source = as_exprs(index);
            source[axis] = index[axis] + distance;
            x.at(source)
        };
        moved(-&seam).when(index[axis].greater_equal(&seam), moved(-&seam + length))
    })
}
