//! The loop IR, which lowering makes and the printers read.
//!
//! A [`Kernel`] is a tree of statements ([`Stmt`]), whose leaves are [`Block`]s of straight-line code. As text:
//!
//! ```text
//! kernel 0 (y), tasks [row.0 in 0..4]:
//!   with square.0:                                        Stmt::Allocate
//!     for i.1 in 0..10:                                   Stmt::For
//!       %0: f32 = x.1[row.0 * 8 + i.1]                    Stmt::Block
//!       square.0[i.1] = mul(%0, %0)
//!     y.2[row.0 * 8 + i_lane.2] = sub(square.0[i_lane.2], square.0[i_lane.2 + 2])  for i_lane.2 in 8 lanes
//! ```
//!
//! A *condition* is an [`Index`], which holds where its value is at least 0.

mod block;
mod mask;
mod matrix;
mod print;
mod stmt;
mod tiles;
mod verify;

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

pub use block::{Access, Block, MatrixLoops, Teamwork};
pub use mask::Mask;
pub use matrix::{MatrixStep, Operation, Tile};
pub(crate) use print::listing;
pub use stmt::{Allocate, Call, Fence, For, If, LoopKind, Stmt, Sync, Transpose, VectorArray};
use tenweft_abi::DType;
use tenweft_abi::plan::Binding;
pub use tenweft_te::Reducer;
use tenweft_te::ir::{Facts, Index, Var};
pub use tiles::{TileProduct, WordMatrix};
pub(crate) use verify::{Maturity, assert_valid};

/// A function that is run once for each task. Tasks are independent, so a CPU's threads or a GPU's blocks share them out.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The names of the tensors that the kernel computes.
    pub name: Label,
    /// The name of each variable, by its number.
    pub vars: Vec<Label>,
    /// The variables that a task's number stands for, outermost first.
    pub grid: Vec<GridAxis>,
    /// On a GPU, a task's threads along x, y and z, where there are several.
    pub threads: [Option<Axis>; 3],
    /// The kernel's arguments, and the buffers that it allocates.
    pub buffers: Vec<Buffer>,
    /// The bytes of scratch memory that a task needs. On a GPU that is shared memory.
    pub scratch: Index,
    /// One task's work.
    pub body: Vec<Stmt>,
}

/// A name for people to read. All labels are equal, so kernels that differ only in names are one kernel.
#[derive(Clone, Debug)]
pub struct Label(pub String);

impl PartialEq for Label {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Label {}

impl Hash for Label {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// A variable that has a value below `extent` in each task.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct GridAxis {
    pub var: Var,
    pub extent: Index,
}

/// A variable that takes all values below `count` at once: as a vector's lanes, as threads, or along a side of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Axis {
    pub var: Var,
    pub count: usize,
}

impl Axis {
    /// Brings the variable into the scope of `facts`.
    pub fn declare(self, facts: &mut Facts) {
        facts.declare(self.var, &0.into(), &self.count.into());
    }
}

/// A position in [`Kernel::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

/// Memory that a kernel reads or writes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Buffer {
    pub name: Label,
    pub dtype: DType,
    pub place: Place,
    /// The buffer holds whole vectors, and lanes past a tail may hold anything, so its accesses need no masks.
    pub padded: bool,
    /// A plain copy into the buffer need not land before the next [`Sync::AwaitCopies`].
    pub prefetched: bool,
    /// The buffer is a CPU's global cache that is too large to stay near a core, laid out in the order in which it is read.
    pub streamed: bool,
    /// In each 8 rows of 128 bytes, piece `p` of 16 bytes of row `r` is stored at piece `p ^ r`.
    pub swizzled: bool,
}

impl Buffer {
    /// A buffer with no special properties.
    pub(crate) fn new(name: Label, dtype: DType, place: Place) -> Self {
        Self { name, dtype, place, padded: false, prefetched: false, streamed: false, swizzled: false }
    }

    /// Whether the launch gives the buffer to the kernel.
    pub fn is_argument(&self) -> bool {
        matches!(self.place, Place::Argument { .. })
    }
}

/// Where a buffer is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Place {
    /// The kernel's argument at `position`.
    Argument { position: usize, written: bool },
    /// On the stack, or in registers.
    Stack { elements: usize },
    /// At a byte offset in a GPU block's shared memory.
    Shared { offset: usize, bytes: usize },
    /// At a byte offset in the task's scratch.
    Scratch { offset: Index },
    /// One vector in a variable, which [`Stmt::Declare`] introduces. The buffer is only ever touched whole.
    Vector { lanes: usize },
}

impl Kernel {
    /// The buffer with this id.
    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0]
    }

    /// Every index in the kernel.
    pub fn indices(&self) -> Vec<&Index> {
        let mut indices = vec![&self.scratch];
        indices.extend(self.grid.iter().map(|axis| &axis.extent));
        for buffer in &self.buffers {
            if let Place::Scratch { offset } = &buffer.place {
                indices.push(offset);
            }
        }
        Stmt::walk(&self.body, &mut |stmt| stmt.append_indices(&mut indices));
        indices
    }

    /// The run-time sizes that the kernel uses.
    pub fn sizes(&self) -> BTreeSet<Arc<str>> {
        self.indices().into_iter().flat_map(Index::sizes).collect()
    }

    /// What is known at the start of the body: the ranges of the grid's and the threads' variables.
    pub(crate) fn facts(&self) -> Facts {
        let mut facts = Facts::default();
        for axis in &self.grid {
            facts.declare(axis.var, &0.into(), &axis.extent);
        }
        for thread in self.threads.iter().flatten() {
            thread.declare(&mut facts);
        }
        facts
    }

    /// The number of a task's threads along x, y and z.
    pub fn block_shape(&self) -> [usize; 3] {
        self.threads.map(|axis| axis.map_or(1, |axis| axis.count))
    }

    /// Packs the arguments into at most `most` buffers, for GPUs that limit their number.
    ///
    /// Written arguments come first, and the last buffer takes all that are left.
    pub fn bindings(&self, most: usize) -> Vec<Binding> {
        let mut bindings = Vec::new();
        for buffer in &self.buffers {
            if let Place::Argument { position, written } = buffer.place {
                bindings.push(Binding { arguments: vec![position], is_written: written });
            }
        }
        bindings.sort_by_key(|binding| !binding.is_written);
        let rest = bindings.split_off(most.min(bindings.len()));
        if let Some(last) = bindings.last_mut() {
            last.arguments.extend(rest.into_iter().flat_map(|binding| binding.arguments));
        }
        bindings
    }
}
