//! A collective whose arrays have been checked.

use tenweft_abi::DType;
use tenweft_abi::plan::{Collective, Members};

/// A row-major array on the host or on a GPU.
pub struct Operand {
    pub address: usize,
    pub shape: Vec<usize>,
}

impl Operand {
    /// The number of elements.
    pub fn length(&self) -> usize {
        self.shape.iter().product()
    }
}

/// A collective that can no longer fail for a fault of this rank's program.
pub struct Transfer<'a> {
    pub collective: Collective,
    pub members: &'a Members,
    pub dtype: DType,
    pub source: &'a Operand,
    pub result: &'a Operand,
    /// For the collectives from all to all, the number of elements that go to each rank.
    pub sent: Vec<usize>,
    /// For the collectives from all to all, the number of elements that come from each rank.
    pub received: Vec<usize>,
}
