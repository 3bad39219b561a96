//! Orders short rows: an element's place is the number of elements that come before it.
//!
//! That compares all pairs, but in whole vectors and with no branch.

use tenweft_abi::Result;
use tenweft_te::ir::{Dependence, update};
use tenweft_te::{self as te, Tensor, compute};

use super::POSITION;
use crate::creation::full;

pub(super) fn order(keys: &Tensor) -> Result<Tensor> {
    let [_, length] = keys.dims()?;
    // Axes are 64 bits wide, so comparing those would halve the vectors.
    let positions = compute("positions", &length, |[i]| i.cast(POSITION))?;
    let places = compute("places", keys.shape(), |[row, i]| {
        te::sum(&length, |[j]| {
            let key = keys.at((row, i));
            let other = keys.at((row, j));
            let is_earlier = positions.at(j).less(positions.at(i));
            (other.less(&key) | (other.equal(&key) & is_earlier)).cast(POSITION)
        })
    })?;
    let order = full(keys.shape(), 0, POSITION)?;
    update("order", keys.shape(), [Dependence::Address; 2], |[row, i]| {
        (order.at_clamped((row, places.at((row, i)))), i.cast(POSITION))
    })
}
