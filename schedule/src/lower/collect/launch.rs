//! A launch as `collect` hands it to `plan`: its operands are named arrays, which have no memory yet.

use tenweft_abi::plan::Failures;
use tenweft_te::Tensor;
use tenweft_te::ir::Index;

/// Every buffer is a whole number of cache lines of this size.
const CACHE_LINE_BYTES: usize = 64;

pub(crate) struct Launch {
    pub work: Work,
    pub operands: Vec<Operand>,
    /// The launch's stages, their proofs and its loops depend only on params.
    pub can_run_at_bind: bool,
    /// Set if the launch computes an assertion.
    pub failure: Option<Failures>,
    /// The arithmetic that a profile counts.
    pub operations: Index,
}

pub(crate) enum Work {
    /// The kernel at this position.
    Kernel(usize),
    /// The collective that makes this tensor.
    Exchange(Tensor),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub array: Array,
    /// Where in the array the kernel's buffer starts.
    pub byte_offset: Index,
    pub written: bool,
}

/// An array that launches pass between them.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Array {
    Tensor(Tensor),
    /// A global cache, which is known by the position of the launch that fills it.
    Cache {
        filled_by: usize,
        bytes: Index,
    },
}

impl Launch {
    pub(super) fn of_exchange(result: &Tensor, sources: &[Tensor]) -> Self {
        let operand = |tensor: &Tensor| Operand {
            array: Array::Tensor(tensor.clone()),
            byte_offset: 0.into(),
            written: tensor == result,
        };
        Self {
            work: Work::Exchange(result.clone()),
            operands: sources.iter().chain([result]).map(operand).collect(),
            can_run_at_bind: false,
            failure: None,
            operations: Index::default(),
        }
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.operands.iter().map(|operand| &operand.array)
    }

    pub fn written_arrays(&self) -> impl Iterator<Item = &Array> {
        self.operands.iter().filter(|operand| operand.written).map(|operand| &operand.array)
    }
}

impl Array {
    pub fn bytes(&self) -> Index {
        match self {
            Self::Tensor(tensor) => aligned_bytes(&tensor.extents(), tensor.dtype().bytes()),
            Self::Cache { bytes, .. } => bytes.clone(),
        }
    }
}

/// The size of a buffer, rounded up to whole cache lines.
pub(super) fn aligned_bytes(shape: &[Index], element_bytes: usize) -> Index {
    let bytes = shape.iter().fold(Index::from(element_bytes), |bytes, size| bytes * size);
    bytes.ceil_div(CACHE_LINE_BYTES) * CACHE_LINE_BYTES
}
