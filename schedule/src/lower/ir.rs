//! The loop IR: what lowering makes and the printers read.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use tenweft_abi::plan::Binding;
use tenweft_abi::{DType, MatrixInstruction};
use tenweft_te::ir::{Code, Index, Kind, Var};

pub use super::matrix::{MatrixStep, Operation, Tile};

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
    /// It holds whole vectors, and lanes past a tail may hold anything, so its accesses need no masks.
    pub padded: bool,
    /// A plain copy into it need not land before the next [`Sync::AwaitCopies`].
    pub prefetched: bool,
    /// It is a CPU's global cache that is too large to stay near a core, laid out in the order in which it is read.
    pub streamed: bool,
    /// In each 8 rows of 128 bytes, piece `p` of 16 bytes of row `r` is stored at piece `p ^ r`.
    pub swizzled: bool,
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
}

/// A load or a store of one element, or of one for each lane.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// The buffer.
    pub buffer: BufferId,
    /// One for each dimension while the nest is built; in a finished kernel, the offset alone.
    pub indices: Vec<Index>,
    /// Unless each is at least 0, memory is not touched, and a load gives 0.
    pub checks: Vec<Index>,
}

/// Straight-line code. All loads come before all stores.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    /// The values.
    pub code: Code<Access>,
    /// Where each result goes.
    pub stores: Vec<Access>,
    /// If set, the block runs for each value of the variable below the count at once, as vectors.
    pub lanes: Option<(Var, usize)>,
    /// Tells apart the stage instances of a kernel.
    pub owner: usize,
    /// What it needs of a GPU's other threads.
    pub teamwork: Teamwork,
}

/// How a GPU's threads run a block together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Teamwork {
    /// Each for itself.
    None,
    /// Each stores the values of the thread whose number in the warp is its own xor this.
    Shuffle(usize),
    /// Each adds its values to what is in memory, and no other thread comes between.
    Atomic,
    /// Those along x run it for all values of three variables: a matrix's rows, columns and depth. See [`MatrixStep`].
    Matrix(MatrixLoops),
}

/// A variable that takes all values below `count` at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Axis {
    pub var: Var,
    pub count: usize,
}

/// The three loops that a matrix instruction stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct MatrixLoops {
    pub instruction: &'static MatrixInstruction,
    pub rows: Axis,
    pub columns: Axis,
    pub depth: Axis,
}

impl MatrixLoops {
    /// The rows, the columns and the depth.
    pub fn axes(&self) -> [Axis; 3] {
        [self.rows, self.columns, self.depth]
    }
}

/// What a GPU's thread waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sync {
    /// All threads of its block.
    Barrier,
    /// Nothing, but its copies into prefetched buffers since the last commit become a group.
    CommitCopies,
    /// All but this many of its latest groups of copies.
    AwaitCopies(usize),
    /// Its warpgroup's matrix products, but those that this many of the latest such statements came after.
    AwaitProducts(usize),
}

/// How a loop runs. A finished kernel has only serial loops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LoopKind {
    /// In order.
    Serial,
    /// Written out. It has at most this many iterations.
    Unrolled(usize),
    /// As one vector of this many lanes.
    Lanes(usize),
}

/// `for var in start..end`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct For {
    pub var: Var,
    pub start: Index,
    pub end: Index,
    pub kind: LoopKind,
    pub body: Vec<Stmt>,
}

/// A statement.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Stmt {
    For(For),
    /// Runs `then` if `condition` is at least 0.
    If {
        condition: Index,
        then: Vec<Stmt>,
        otherwise: Vec<Stmt>,
    },
    /// Buffers that live while `body` runs.
    Allocate {
        buffers: Vec<BufferId>,
        body: Vec<Stmt>,
    },
    Block(Block),
    /// Gives a variable, for the rest of the enclosing body, the value of a buffer of one `i64`.
    Define {
        var: Var,
        from: BufferId,
        /// A hint to the C compiler.
        is_usually_zero: bool,
    },
    Sync(Sync),
}

/// A function that is run once for each task.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// What it computes.
    pub name: Label,
    /// The name of each variable, by its number.
    pub vars: Vec<Label>,
    /// The variables that a task's number stands for, outermost first, and their extents.
    pub grid: Vec<(Var, Index)>,
    /// On a GPU, the variable and the number of a task's threads along x, y and z.
    pub threads: [Option<(Var, usize)>; 3],
    /// Its arguments and its own buffers.
    pub buffers: Vec<Buffer>,
    /// The bytes of scratch that a task needs: on a GPU, of shared memory.
    pub scratch: Index,
    /// One task's work.
    pub body: Vec<Stmt>,
}

impl Kernel {
    /// Every index in the kernel.
    pub fn indices(&self) -> Vec<&Index> {
        let mut indices: Vec<&Index> = self.grid.iter().map(|(_, extent)| extent).chain([&self.scratch]).collect();
        indices.extend(
            self.buffers
                .iter()
                .filter_map(|it| if let Place::Scratch { offset } = &it.place { Some(offset) } else { None }),
        );
        for stmt in &self.body {
            stmt.walk(&mut |stmt| match stmt {
                Stmt::For(own) => indices.extend([&own.start, &own.end]),
                Stmt::If { condition, .. } => indices.push(condition),
                Stmt::Allocate { .. } | Stmt::Define { .. } | Stmt::Sync(_) => {}
                Stmt::Block(block) => {
                    indices.extend(block.code.index_values());
                    indices.extend(block.accesses().flat_map(|access| access.indices.iter().chain(&access.checks)));
                }
            });
        }
        indices
    }

    /// A task's threads along x, y and z.
    pub fn block_shape(&self) -> [usize; 3] {
        self.threads.map(|axis| axis.map_or(1, |(_, count)| count))
    }

    /// Its arguments in at most so many buffers. Those that are written come first, and the last takes all that are left.
    pub fn bindings(&self, most: usize) -> Vec<Binding> {
        let own = |buffer: &Buffer| match buffer.place {
            Place::Argument { position, written } => Some(Binding { arguments: vec![position], is_written: written }),
            _ => None,
        };
        let mut bindings: Vec<Binding> = self.buffers.iter().filter_map(own).collect();
        bindings.sort_by_key(|binding| !binding.is_written);
        let rest = bindings.split_off(most.min(bindings.len()));
        if let Some(last) = bindings.last_mut() {
            last.arguments.extend(rest.into_iter().flat_map(|binding| binding.arguments));
        }
        bindings
    }

    /// The run-time sizes that it uses.
    pub fn sizes(&self) -> BTreeSet<Arc<str>> {
        self.indices().into_iter().flat_map(Index::sizes).collect()
    }
}

impl Access {
    pub(super) fn new(buffer: BufferId, indices: Vec<Index>) -> Self {
        Self { buffer, indices, checks: Vec::new() }
    }

    /// The position in a finished kernel's buffer.
    pub fn offset(&self) -> &Index {
        &self.indices[0]
    }
}

impl Block {
    pub(super) fn new(code: Code<Access>, stores: Vec<Access>, owner: usize) -> Self {
        Self { code, stores, lanes: None, owner, teamwork: Teamwork::None }
    }

    /// Every load and store.
    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.code.reads().chain(&self.stores)
    }

    /// The block with its index values and its accesses mapped.
    pub(super) fn map(&self, index: impl Fn(&Index) -> Index, mut access: impl FnMut(&Access) -> Access) -> Self {
        let code = self.code.map(|leaf| leaf.map_leaf(&index, |load| Kind::Read(access(load))));
        Self { code, stores: self.stores.iter().map(access).collect(), ..*self }
    }
}

impl Stmt {
    pub(super) const BARRIER: Self = Self::Sync(Sync::Barrier);

    /// Visits this statement and all inside it, outermost first.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Stmt)) {
        visit(self);
        match self {
            Self::For(For { body, .. }) | Self::Allocate { body, .. } => {
                body.iter().for_each(|inner| inner.walk(visit))
            }
            Self::If { then, otherwise, .. } => then.iter().chain(otherwise).for_each(|inner| inner.walk(visit)),
            Self::Block(_) | Self::Define { .. } | Self::Sync(_) => {}
        }
    }

    /// The blocks in `body`, in order.
    pub fn blocks(body: &[Stmt]) -> Vec<&Block> {
        let mut blocks = Vec::new();
        for stmt in body {
            stmt.walk(&mut |stmt| blocks.extend(if let Self::Block(block) = stmt { Some(block) } else { None }));
        }
        blocks
    }

    pub(super) fn edit_blocks(body: &mut [Stmt], edit: &mut impl FnMut(&mut Block)) {
        for stmt in body {
            match stmt {
                Self::For(For { body, .. }) | Self::Allocate { body, .. } => Self::edit_blocks(body, edit),
                Self::If { then, otherwise, .. } => {
                    [then, otherwise].into_iter().for_each(|body| Self::edit_blocks(body, edit))
                }
                Self::Block(block) => edit(block),
                Self::Define { .. } | Self::Sync(_) => {}
            }
        }
    }

    /// `body` with variables replaced.
    pub(super) fn substituted(body: &[Stmt], value: &impl Fn(Var) -> Option<Index>) -> Vec<Stmt> {
        let (index, inner) = (|index: &Index| index.substitute(value), |body| Self::substituted(body, value));
        let all = |indices: &[Index]| indices.iter().map(index).collect();
        let access = |own: &Access| Access { buffer: own.buffer, indices: all(&own.indices), checks: all(&own.checks) };
        let stmt = |stmt| match stmt {
            &Self::For(For { var, ref start, ref end, kind, ref body }) => {
                Self::For(For { var, start: index(start), end: index(end), kind, body: inner(body) })
            }
            Self::If { condition, then, otherwise } => {
                Self::If { condition: index(condition), then: inner(then), otherwise: inner(otherwise) }
            }
            Self::Allocate { buffers, body } => Self::Allocate { buffers: buffers.clone(), body: inner(body) },
            Self::Block(block) => Self::Block(block.map(index, access)),
            Self::Define { .. } | Self::Sync(_) => stmt.clone(),
        };
        body.iter().map(stmt).collect()
    }

    /// Whether all threads of a GPU block, or of a warp, must reach it alike.
    pub(super) fn needs_convergence(&self) -> bool {
        let mut found = false;
        self.walk(&mut |inner| {
            found |= matches!(inner, Self::Sync(_) | Self::Block(Block { teamwork: Teamwork::Shuffle(_), .. }));
        });
        found
    }

    /// `body`, where all `conditions` hold.
    pub(super) fn guarded(conditions: impl IntoIterator<Item = Index>, body: Vec<Stmt>) -> Vec<Stmt> {
        conditions.into_iter().fold(body, |then, condition| vec![Self::If { condition, then, otherwise: Vec::new() }])
    }
}
