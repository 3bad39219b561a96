//! The lanes of a vector in which an access's checks hold.

use tenweft_te::ir::{Index, Var};

/// The lanes `first..end`, provided that the `uniform` conditions hold.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Mask {
    pub first: Index,
    pub end: Index,
    pub uniform: Vec<Index>,
}

impl Mask {
    /// `None` if the lanes are not a range.
    pub fn of(conditions: &[Index], lane: Var, count: usize) -> Option<Self> {
        let mut mask = Self { first: 0.into(), end: count.into(), uniform: Vec::new() };
        for condition in conditions.iter().flat_map(Index::conjuncts) {
            let rest = condition.with(lane, 0);
            match condition.stride(lane)?.as_constant()? {
                0 => mask.uniform.push(condition),
                stride @ 1.. => mask.first = mask.first.greater((-rest).ceil_div(stride)),
                stride => mask.end = mask.end.lesser(rest.floor_div(-stride) + 1),
            }
        }
        Some(mask)
    }
}
