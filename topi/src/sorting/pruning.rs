//! Finds the first `k` of a long row without ordering the row.
//!
//! The row is cut into groups of neighbours, and the groups are ordered by their least keys. The first `k` elements lie
//! in the first `k` groups, since an element of any other group has an element of each of those before it. That leaves
//! two smaller problems of the same kind: choosing the groups, and choosing among their elements.

use tenweft_abi::{DType, Result};
use tenweft_te::{self as te, Expr, Size, Tensor, compute};

use super::{POSITION, SHORT_ROW, first_by_sorting, first_in_order, keys};

/// With groups shorter than this, the two smaller problems would be no less work than the whole.
const MIN_GROUP_LENGTH: usize = 2;

/// Group lengths are multiples of this where they can be, so that a group is whole vectors.
const VECTOR_LENGTH: usize = 8;

/// The length of the groups in a row of run-time length. It suits the first 50 of a vocabulary.
const RUN_TIME_GROUP_LENGTH: usize = 32;

/// The length of the groups for the first `count` of `length` elements, or `None` if pruning would not help.
pub(super) fn group_length(length: &Size, count: &Size) -> Option<usize> {
    let count = count.as_usize().filter(|&count| count > 0)?;
    let Some(length) = length.as_usize() else {
        return if count <= SHORT_ROW { Some(RUN_TIME_GROUP_LENGTH) } else { None };
    };
    // This length makes the two smaller problems equally large.
    let balanced = (length / count).isqrt();
    if balanced < MIN_GROUP_LENGTH {
        None
    } else if 2 * balanced < VECTOR_LENGTH {
        Some(balanced)
    } else {
        Some(balanced.next_multiple_of(VECTOR_LENGTH))
    }
}

/// The first `count` positions of the order of each row of `keys`.
pub(super) fn first(keys: &Tensor, count: &Size, group_length: usize) -> Result<Tensor> {
    let [row_count, length] = keys.dims()?;
    // Padding comes after all elements, by its key and by its position.
    let padding = keys::greatest(keys.dtype());
    let group_count = ((&length + (group_length - 1)) / group_length).at_least(count);
    let least_keys = compute("least_keys", (&row_count, group_count), |[row, group]| {
        te::min(group_length, |[i]| {
            let position = group * group_length + i;
            keys.at((row, &position)).when(position.less(&length), &padding)
        })
    })?;
    // A run-time length never gets short, so pruning it again would not end.
    let choose = if length.as_usize().is_some() { first_in_order } else { first_by_sorting };
    let groups = in_rising_order(&choose(&least_keys, count)?)?;

    let position_of = |row: Expr, candidate: Expr| {
        groups.at_clamped((row, &candidate / group_length)).cast(DType::I64) * group_length + candidate % group_length
    };
    let candidates = compute("candidates", (&row_count, count * group_length), |[row, candidate]| {
        let position = position_of(row.into(), candidate.into());
        keys.at_clamped((row, &position)).when(position.less(&length), &padding)
    })?;
    let chosen = first_in_order(&candidates, count)?;
    compute("order", chosen.shape(), |[row, i]| position_of(row.into(), chosen.at((row, i))).cast(POSITION))
}

/// Sorts each row of group numbers, so that equal keys among the candidates keep the order that they had.
fn in_rising_order(groups: &Tensor) -> Result<Tensor> {
    let order = first_by_sorting(groups, &groups.shape()[1])?;
    compute("groups", groups.shape(), |[row, i]| groups.at_clamped((row, order.at((row, i)))))
}
