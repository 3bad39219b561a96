//! An order of stages in which producers come before consumers, and a new stage can be put next to any other.
//!
//! A position is a list of numbers that ends in 0, and positions compare as words do in a dictionary. The graph's third
//! stage is at `[2, 0]`. A stage just before it is at `[2, negative, 0]`, and a stage just after it at `[2, positive, 0]`.

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position(Vec<i64>);

impl Position {
    /// The position of the graph's stage with this number.
    pub fn nth(number: usize) -> Self {
        Self(vec![number as i64, 0])
    }

    /// The number of the graph's stage that this position is at or next to.
    pub fn in_graph(&self) -> usize {
        self.0[0] as usize
    }

    /// The position directly after this one. `age` must be greater than at every earlier call.
    pub fn after(&self, age: usize) -> Self {
        self.branch(i64::MAX - age as i64)
    }

    /// The position directly before this one. `age` must be greater than at every earlier call.
    pub fn before(&self, age: usize) -> Self {
        self.branch(age as i64 - i64::MAX)
    }

    fn branch(&self, step: i64) -> Self {
        let mut path = self.0.clone();
        path.insert(path.len() - 1, step);
        Self(path)
    }
}
