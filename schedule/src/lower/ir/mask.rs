//! The lanes of a vector in which an access's checks hold.
//!
//! With 8 lanes, the checks `n - i - lane - 1 >= 0` and `row >= 0` give the lanes `0..min(8, n - i)`, provided that `row >= 0`.

use tenweft_te::ir::Index;

use super::Axis;

/// The lanes `first..end`, provided that the `uniform` conditions hold. Those are the same in all lanes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Mask {
    pub first: Index,
    pub end: Index,
    pub uniform: Vec<Index>,
}

impl Mask {
    /// Returns `None` if the lanes in which all `conditions` hold may not be a range.
    pub fn of(conditions: &[Index], lanes: Axis) -> Option<Self> {
        let mut mask = Self { first: 0.into(), end: lanes.count.into(), uniform: Vec::new() };
        for condition in conditions.iter().flat_map(Index::conjuncts) {
            let in_first_lane = condition.with(lanes.var, 0);
            match condition.stride(lanes.var)?.as_constant()? {
                0 => mask.uniform.push(condition),
                stride @ 1.. => mask.first = mask.first.greater((-in_first_lane).ceil_div(stride)),
                stride => mask.end = mask.end.lesser(in_first_lane.floor_div(-stride) + 1),
            }
        }
        Some(mask)
    }
}
