//! An order of stages in which producers come before consumers, and new stages can be put anywhere.

/// Compares as a path. Its last step is always 0, so that paths can branch off on either side.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position(Vec<i64>);

impl Position {
    /// That of the graph's `number`th stage.
    pub fn nth(number: usize) -> Self {
        Self(vec![number as i64, 0])
    }

    /// The number of the graph's stage that this is at or next to.
    pub fn in_graph(&self) -> usize {
        self.0[0] as usize
    }

    /// Directly after this one, if `age` is greater than at every earlier call.
    pub fn after(&self, age: usize) -> Self {
        self.branch(i64::MAX - age as i64)
    }

    /// Directly before this one, if `age` is greater than at every earlier call.
    pub fn before(&self, age: usize) -> Self {
        self.branch(age as i64 - i64::MAX)
    }

    fn branch(&self, step: i64) -> Self {
        Self([&self.0[..self.0.len() - 1], &[step, 0]].concat())
    }
}
