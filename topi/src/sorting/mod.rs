//! Sorting and selection. Both are stable, and count NaN as greater than every number.
//!
//! All of the operators find positions first, and then gather the values, so the gradient is that of a gather. The
//! lines along the axis become the rows of a matrix of integer [`keys`], and an *order* lists the positions in each row
//! from the least key up. Three methods make orders:
//!
//! | method | for | time for a row of `n` |
//! |---|---|---|
//! | [`counting`] | short rows | `n²`, in vectors, with `n` at most [`SHORT_ROW`] |
//! | [`radix`] | long rows | `n` for each byte of a key |
//! | [`pruning`] | the first few of a long row | `n`, in vectors |
//!
//! None of them has a number of stages that grows with `n`, so all work with run-time sizes.

mod counting;
mod keys;
mod pruning;
mod radix;

use tenweft_abi::{DType, Result};
use tenweft_te::axes::{IntoAxis, position};
use tenweft_te::{self as te, Size, Tensor, compute, compute_dyn};

use crate::layout::{reshape, transpose};
use crate::shapes::{as_exprs, element_count};

/// The dtype of positions in an order. Half as wide as `i64`, it fills vectors twice as well.
const POSITION: DType = DType::I32;

/// The longest row that is ordered by counting. At this length that takes about as long as a radix sort of `f32`.
const SHORT_ROW: usize = 256;

/// The elements of `x` in rising order along `axis`, or in falling order if `descending`, and their `i64` positions.
///
/// Equal elements keep their order, and NaN counts as greater than every number.
pub fn sort(x: impl AsRef<Tensor>, axis: impl IntoAxis, descending: bool) -> Result<(Tensor, Tensor)> {
    sorted("sort", x.as_ref(), axis, descending, None)
}

/// The positions that [`sort`] gives.
pub fn argsort(x: impl AsRef<Tensor>, axis: impl IntoAxis, descending: bool) -> Result<Tensor> {
    let (_, positions) = sorted("argsort", x.as_ref(), axis, descending, None)?;
    Ok(positions)
}

/// The `k` greatest elements of `x` along `axis`, from the greatest down, and their `i64` positions.
///
/// Without `largest` they are the least elements, from the least up. Equal elements keep their order, and NaN counts as
/// greater than every number.
pub fn topk(x: impl AsRef<Tensor>, k: impl Into<Size>, axis: impl IntoAxis, largest: bool) -> Result<(Tensor, Tensor)> {
    sorted("topk", x.as_ref(), axis, largest, Some(k.into()))
}

/// The first `count` elements of each sorted line, or all of them, and their positions.
fn sorted(
    name: &str,
    x: &Tensor,
    axis: impl IntoAxis,
    descending: bool,
    count: Option<Size>,
) -> Result<(Tensor, Tensor)> {
    let axis = position(name, x, axis)?;
    let length = &x.shape()[axis];
    let count = count.unwrap_or_else(|| length.clone());
    let bad_count = || format!("{name}: k is {count}, and must be from 0 up to the size of axis {axis} of {x}");
    let too_long = || format!("{name}: {x} may have at most {} elements along axis {axis}", radix::MAX_LENGTH);
    let count = count
        .requiring(&count, bad_count)?
        .requiring(&(length - &count), bad_count)?
        .requiring(&(Size::from(radix::MAX_LENGTH) - length), too_long)?;

    let mut axes: Vec<isize> = (0..x.rank() as isize).collect();
    axes[axis..].rotate_left(1);
    let lines = transpose(x, &axes[..])?;
    let outer_shape = &lines.shape()[..x.rank() - 1];
    let rows = reshape(&lines, (element_count(outer_shape), length))?;
    let order = first_in_order(&keys::of(&rows, descending)?, &count)?;
    let order = reshape(order, [outer_shape, std::slice::from_ref(&count)].concat())?;

    let mut shape = x.shape().to_vec();
    shape[axis] = count;
    let positions = compute_dyn("positions", &shape, |index| {
        order.at([&index[..axis], &index[axis + 1..], &[index[axis]]].concat()).cast(DType::I64)
    })?;
    let values = compute_dyn(name, &shape, |index| {
        let mut source = as_exprs(index);
        source[axis] = positions.at(index);
        x.at_clamped(source)
    })?;
    Ok((values, positions))
}

/// The first `count` positions of the order of each row of `keys`.
fn first_in_order(keys: &Tensor, count: &Size) -> Result<Tensor> {
    let Some(group_length) = pruning::group_length(&keys.shape()[1], count) else {
        return first_by_sorting(keys, count);
    };
    by_length(keys, count, &|keys| pruning::first(keys, count, group_length))
}

/// Like [`first_in_order`], by ordering whole rows.
fn first_by_sorting(keys: &Tensor, count: &Size) -> Result<Tensor> {
    by_length(keys, count, &|keys| first_columns(&radix::order(keys)?, count))
}

/// Orders short rows by counting, and long rows with `order_long_rows`.
///
/// For a run-time length both methods are in the graph, and one of them gets no rows.
fn by_length(keys: &Tensor, count: &Size, order_long_rows: &dyn Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let order_short_rows = |keys: &Tensor| first_columns(&counting::order(keys)?, count);
    let [row_count, length] = keys.dims()?;
    if let Some(length) = length.as_usize() {
        return if length <= SHORT_ROW { order_short_rows(keys) } else { order_long_rows(keys) };
    }
    let first_rows = |count: &Size| compute("keys", (count, &length), |[row, i]| keys.at((row, i)));
    let room = (Size::from(SHORT_ROW + 1) - &length).at_least(0);
    let short_count = row_count.at_most(&row_count * room);
    let short = order_short_rows(&first_rows(&short_count)?)?;
    let long = order_long_rows(&first_rows(&(&row_count - &short_count))?)?;
    te::pieces("order", &[short, long], 0)
}

fn first_columns(matrix: &Tensor, count: &Size) -> Result<Tensor> {
    compute("order", (&matrix.shape()[0], count), |[row, i]| matrix.at((row, i)))
}
