//! The list of what a package holds.

use std::ops::Range;

use tenweft_abi::{DType, Plan};

/// A range of a package's bytes.
pub type Span = Range<usize>;

/// What a package holds, and where.
pub struct Manifest {
    /// The plan. Its `constants` are ignored when a package is written, and empty when one is read.
    pub plan: Plan,
    /// The values of the plan's constants.
    pub constants: Vec<StoredArray>,
    /// Set if the module's params were bound when it was exported.
    pub bound: Option<BoundParams>,
    /// For each unit of a GPU's plan, the images to try in order: machine code, and then PTX.
    pub images: Vec<Vec<Span>>,
}

/// An array in a package.
pub struct StoredArray {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each dimension.
    pub shape: Vec<usize>,
    /// Where the row-major elements are.
    pub span: Span,
}

/// What `bind` had made. An array that no call reads is `None`.
pub struct BoundParams {
    /// The run-time sizes that the params gave. The others are -1.
    pub sizes: Vec<i64>,
    /// The params.
    pub params: Vec<Option<StoredArray>>,
    /// The slots of the bind phase.
    pub slots: Vec<Option<StoredArray>>,
}
