//! Blocks: the straight-line code at the leaves of a kernel, and its accesses to memory.

use tenweft_abi::MatrixInstruction;
use tenweft_te::Reducer;
use tenweft_te::ir::{Code, Index, Kind};

use super::{Axis, BufferId};

/// Straight-line code. All loads come before all stores.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    /// The values, with the loads that they are made from.
    pub code: Code<Access>,
    /// Where each of the code's results goes.
    pub stores: Vec<Access>,
    /// If set, the block runs for all values of this variable at once, as vectors.
    pub lanes: Option<Axis>,
    /// The number of the stage instance that the block belongs to. It tells apart the stages of a kernel.
    pub owner: usize,
    /// What the block needs of a GPU's other threads.
    pub teamwork: Teamwork,
}

/// A load or a store of one element, or of one element for each lane.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// The buffer that is touched.
    pub buffer: BufferId,
    /// In a draft, an index for each dimension. After the pass `flatten`, the offset alone.
    pub indices: Vec<Index>,
    /// Unless each of these is at least 0, memory is not touched, and a load gives 0.
    pub checks: Vec<Index>,
}

/// How a GPU's threads, or the parts of a CPU's matrix instruction, run a block together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Teamwork {
    /// Each thread runs the block for itself.
    None,
    /// With this mask, thread `t` of a warp stores the values of thread `t ^ mask`.
    Shuffle(usize),
    /// Several threads may store to one element, which then gets any one of their values.
    Colliding,
    /// Each thread combines its values with what is in memory, and no other thread comes between.
    Atomic(Reducer),
    /// A team of threads runs the block's row, column and depth loops as one instruction.
    /// See [`MatrixStep`](super::MatrixStep).
    Matrix(MatrixLoops),
    /// A CPU runs the block for all values of these rows, columns and depth at once. See [`TileProduct`](super::TileProduct).
    Tile([Axis; 3]),
}

/// The three loops that a matrix instruction stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct MatrixLoops {
    pub instruction: &'static MatrixInstruction,
    pub rows: Axis,
    pub columns: Axis,
    pub depth: Axis,
    /// The left operand is in the team's registers, laid out as a fragment is.
    pub holds_left: bool,
}

impl Block {
    pub(crate) fn new(code: Code<Access>, stores: Vec<Access>, owner: usize) -> Self {
        Self { code, stores, lanes: None, owner, teamwork: Teamwork::None }
    }

    /// Every load and store.
    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.code.reads().chain(&self.stores)
    }

    /// The loads, without the lookups, whose places depend on data.
    pub fn direct_loads(&self) -> impl Iterator<Item = &Access> {
        self.code.nodes.iter().filter_map(|node| match &node.kind {
            Kind::Read(load) => Some(load),
            _ => None,
        })
    }

    pub(crate) fn reads(&self, buffer: BufferId) -> bool {
        self.code.reads().any(|load| load.buffer == buffer)
    }

    pub(crate) fn writes(&self, buffer: BufferId) -> bool {
        self.stores.iter().any(|store| store.buffer == buffer)
    }

    /// The block with the indices that it uses as values mapped by `index`, and its accesses by `access`.
    pub(crate) fn map(&self, index: impl Fn(&Index) -> Index, mut access: impl FnMut(&Access) -> Access) -> Self {
        let code = self.code.map(|leaf| leaf.map_leaf(&index, |load| Kind::Read(access(load))));
        Self { code, stores: self.stores.iter().map(access).collect(), ..*self }
    }
}

impl Access {
    pub(crate) fn new(buffer: BufferId, indices: Vec<Index>) -> Self {
        Self { buffer, indices, checks: Vec::new() }
    }

    /// The position in a flat buffer. It has a meaning only after the pass `flatten`.
    pub fn offset(&self) -> &Index {
        &self.indices[0]
    }

    /// The indices, and then the checks.
    pub fn indices_and_checks(&self) -> impl Iterator<Item = &Index> {
        self.indices.iter().chain(&self.checks)
    }

    /// The access with its indices and checks mapped.
    pub(crate) fn map(&self, index: impl Fn(&Index) -> Index) -> Self {
        Self {
            buffer: self.buffer,
            indices: self.indices.iter().map(&index).collect(),
            checks: self.checks.iter().map(&index).collect(),
        }
    }
}

impl Teamwork {
    /// The loops of the matrix instruction, if there is one.
    pub fn matrix(self) -> Option<MatrixLoops> {
        match self {
            Self::Matrix(loops) => Some(loops),
            _ => None,
        }
    }
}

impl MatrixLoops {
    /// The rows, the columns and the depth.
    pub fn axes(self) -> [Axis; 3] {
        [self.rows, self.columns, self.depth]
    }
}
