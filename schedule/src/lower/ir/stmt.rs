//! Statements, and the ways to walk and to build them.

use tenweft_te::ir::{Index, Var};

use super::{Access, Axis, Block, BufferId, Mask, Teamwork};

/// A statement. The last four kinds are made only by the passes for CPUs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Stmt {
    For(For),
    If(If),
    Allocate(Allocate),
    Block(Block),
    /// Gives a variable, for the rest of the enclosing body, the value of a buffer of one `i64`.
    Define {
        var: Var,
        from: BufferId,
        /// This is only a hint to the C compiler.
        is_usually_zero: bool,
    },
    Sync(Sync),
    Call(Call),
    /// Asks for the cache line at an offset, which may lie outside the buffer. Nothing waits for the line.
    Fetch {
        buffer: BufferId,
        offset: Index,
    },
    Fence(Fence),
    /// Introduces a [`Place::Vector`](super::Place::Vector) for the rest of the enclosing body.
    Declare(BufferId),
    Transpose(Box<Transpose>),
}

/// `for var in start..end`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct For {
    pub var: Var,
    pub start: Index,
    pub end: Index,
    pub kind: LoopKind,
    /// The loop is a tail that runs seldom, beside the other versions of its body.
    pub is_rare: bool,
    pub body: Vec<Stmt>,
}

/// How a loop runs. The pass `specialize` leaves only serial loops, and those over registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LoopKind {
    /// The iterations run in order.
    Serial,
    /// The iterations are written out. There are at most this many.
    Unrolled(usize),
    /// There are this many iterations, which touch different registers. So the GPU's compiler must write them out.
    Registers(usize),
    /// The iterations are the lanes of one vector of this length.
    Lanes(usize),
    /// The iterations are rows, columns or depth of a CPU's matrix instruction. There are at most this many.
    Tensorized(usize),
}

/// Runs `then` if `condition` is at least 0, and else `otherwise`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct If {
    pub condition: Index,
    pub then: Vec<Stmt>,
    /// This is empty until the pass `specialize`.
    pub otherwise: Vec<Stmt>,
    /// `otherwise` is a tail that runs seldom.
    pub seldom_fails: bool,
}

/// Buffers that live while `body` runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Allocate {
    pub buffers: Vec<BufferId>,
    /// Those of the buffers that are arrays of vectors here. Another version of the same code may need them as scalars.
    pub in_registers: Vec<VectorArray>,
    pub body: Vec<Stmt>,
}

/// A buffer that is declared as `length` vectors of so many `lanes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct VectorArray {
    pub buffer: BufferId,
    pub lanes: usize,
    pub length: usize,
}

/// Calls one of the dialect's support routines, for what no block can express. Its arguments are the addresses, and then the numbers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    /// The routine's name.
    pub routine: &'static str,
    /// The first elements of what the routine may write.
    pub written: Vec<Access>,
    /// The first elements of what it only reads.
    pub read: Vec<Access>,
    /// The other arguments.
    pub numbers: Vec<Index>,
}

impl Call {
    /// The addresses, in the order of the arguments.
    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.written.iter().chain(&self.read)
    }

    /// The call with its numbers mapped by `index`, and its addresses by `access`.
    pub(crate) fn map(&self, index: impl Fn(&Index) -> Index, access: impl Fn(&Access) -> Access) -> Self {
        Self {
            routine: self.routine,
            written: self.written.iter().map(&access).collect(),
            read: self.read.iter().map(&access).collect(),
            numbers: self.numbers.iter().map(index).collect(),
        }
    }
}

/// What a GPU's thread waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sync {
    /// Waits for all threads of the block.
    Barrier,
    /// Waits for nothing. The thread's copies into prefetched buffers since the last commit become a group.
    CommitCopies,
    /// Waits for all groups of copies but this many of the latest.
    AwaitCopies(usize),
    /// Makes the team's matrix products since the last such statement a group, and waits for all groups but this many.
    AwaitProducts(usize),
}

/// A point that limits what the C compiler may move. It runs no instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fence {
    /// The statements on the two sides stay in their order.
    KeepOrder,
    /// In addition, what was loaded before is loaded again, and is not kept in a register.
    ForgetLoads,
}

/// Moves four vectors from or to memory. Lane `l` of `columns[c]` is the element at `start + l * stride + c`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Transpose {
    pub is_store: bool,
    pub buffer: BufferId,
    pub start: Index,
    pub stride: Index,
    /// The lanes that touch memory. The mask has no uniform conditions.
    pub mask: Mask,
    /// Each is a [`Place::Vector`](super::Place::Vector).
    pub columns: [BufferId; Transpose::COLUMNS],
    /// The transpose runs so seldom that short code matters more than speed.
    pub is_rare: bool,
}

impl Transpose {
    /// The vectors in a transpose: as many as there are elements of 4 bytes in 128 bits.
    pub const COLUMNS: usize = 4;
}

impl For {
    /// A loop from 0.
    pub(crate) fn new(var: Var, end: Index, kind: LoopKind, body: Vec<Stmt>) -> Self {
        Self { var, start: 0.into(), end, kind, is_rare: false, body }
    }
}

impl VectorArray {
    /// The number of the vector that `access` touches, if it touches one whole vector at a constant place.
    pub fn position(access: &Access, lanes: Axis) -> Option<usize> {
        let start = usize::try_from((access.offset() - lanes.var).as_constant()?).ok()?;
        (access.checks.is_empty() && start.is_multiple_of(lanes.count)).then_some(start / lanes.count)
    }
}

// Building statements.
impl Stmt {
    pub(crate) const BARRIER: Self = Self::Sync(Sync::Barrier);

    pub(crate) fn allocate(buffers: Vec<BufferId>, body: Vec<Stmt>) -> Self {
        Self::Allocate(Allocate { buffers, in_registers: Vec::new(), body })
    }

    pub(crate) fn branch(condition: Index, then: Vec<Stmt>, otherwise: Vec<Stmt>) -> Self {
        Self::If(If { condition, then, otherwise, seldom_fails: false })
    }

    /// Runs `body` where all `conditions` hold. The first condition is tested innermost.
    pub(crate) fn guarded(conditions: impl IntoIterator<Item = Index>, mut body: Vec<Stmt>) -> Vec<Stmt> {
        for condition in conditions {
            body = vec![Self::branch(condition, body, Vec::new())];
        }
        body
    }

    /// A copy of a draft's `body`, in which each variable that `value` has a value for is replaced.
    pub(crate) fn substituted(body: &[Stmt], value: &dyn Fn(Var) -> Option<Index>) -> Vec<Stmt> {
        let substitute = |index: &Index| index.substitute(value);
        let mut copy = body.to_vec();
        Self::walk_mut(&mut copy, &mut |stmt| match stmt {
            Self::For(For { start, end, .. }) => {
                *start = substitute(start);
                *end = substitute(end);
            }
            Self::If(If { condition, .. }) => *condition = substitute(condition),
            Self::Block(block) => *block = block.map(substitute, |access| access.map(substitute)),
            Self::Call(call) => *call = call.map(substitute, |access| access.map(substitute)),
            Self::Allocate(_) | Self::Define { .. } | Self::Sync(_) => {}
            _ => unreachable!("a draft has none of the statements that the passes for CPUs make"),
        });
        copy
    }
}

// Walking statements.
impl Stmt {
    /// The lists of statements that lie directly inside this statement.
    pub fn bodies(&self) -> impl Iterator<Item = &Vec<Stmt>> {
        let bodies = match self {
            Self::For(For { body, .. }) | Self::Allocate(Allocate { body, .. }) => [Some(body), None],
            Self::If(If { then, otherwise, .. }) => [Some(then), Some(otherwise)],
            _ => [None, None],
        };
        bodies.into_iter().flatten()
    }

    pub(crate) fn bodies_mut(&mut self) -> impl Iterator<Item = &mut Vec<Stmt>> {
        let bodies = match self {
            Self::For(For { body, .. }) | Self::Allocate(Allocate { body, .. }) => [Some(body), None],
            Self::If(If { then, otherwise, .. }) => [Some(then), Some(otherwise)],
            _ => [None, None],
        };
        bodies.into_iter().flatten()
    }

    /// Visits the statements of `body` in order, each before those that are inside it.
    pub fn walk<'a>(body: &'a [Stmt], visit: &mut dyn FnMut(&'a Stmt)) {
        for stmt in body {
            visit(stmt);
            for inner in stmt.bodies() {
                Self::walk(inner, visit);
            }
        }
    }

    /// As [`Self::walk`], with the right to change each statement.
    pub(crate) fn walk_mut(body: &mut [Stmt], edit: &mut dyn FnMut(&mut Stmt)) {
        for stmt in body {
            edit(stmt);
            for inner in stmt.bodies_mut() {
                Self::walk_mut(inner, edit);
            }
        }
    }

    /// The blocks anywhere in `body`, in order.
    pub fn blocks(body: &[Stmt]) -> Vec<&Block> {
        let mut blocks = Vec::new();
        Self::walk(body, &mut |stmt| {
            if let Self::Block(block) = stmt {
                blocks.push(block);
            }
        });
        blocks
    }

    /// The blocks anywhere in this statement, in order.
    pub(crate) fn inner_blocks(&self) -> Vec<&Block> {
        Self::blocks(std::slice::from_ref(self))
    }

    /// The statement, if it is a block.
    pub fn as_block(&self) -> Option<&Block> {
        match self {
            Self::Block(block) => Some(block),
            _ => None,
        }
    }

    /// Appends the indices of this statement itself, without those of the statements inside it.
    pub(super) fn append_indices<'a>(&'a self, indices: &mut Vec<&'a Index>) {
        match self {
            Self::For(For { start, end, .. }) => indices.extend([start, end]),
            Self::If(If { condition, .. }) => indices.push(condition),
            Self::Block(block) => {
                indices.extend(block.code.index_values());
                indices.extend(block.accesses().flat_map(Access::indices_and_checks));
            }
            Self::Call(call) => {
                indices.extend(call.accesses().flat_map(Access::indices_and_checks).chain(&call.numbers))
            }
            Self::Fetch { offset, .. } => indices.push(offset),
            Self::Transpose(transpose) => {
                indices.extend([&transpose.start, &transpose.stride, &transpose.mask.first, &transpose.mask.end]);
            }
            Self::Allocate(_) | Self::Define { .. } | Self::Sync(_) | Self::Fence(_) | Self::Declare(_) => {}
        }
    }

    /// The statements of `body` that are certain to run, in order, with each `Allocate` replaced by what is inside it.
    pub(crate) fn straight_line(body: &[Stmt]) -> Vec<&Stmt> {
        let mut statements = Vec::new();
        for stmt in body {
            match stmt {
                Self::Allocate(allocate) => statements.extend(Self::straight_line(&allocate.body)),
                _ => statements.push(stmt),
            }
        }
        statements
    }

    /// Whether the last thing that `body` does is certain to be a barrier.
    pub(crate) fn ends_with_barrier(body: &[Stmt]) -> bool {
        Self::straight_line(body).last() == Some(&&Self::BARRIER)
    }

    /// Whether all threads of a GPU block, or of a warp, must reach the statement alike.
    pub(crate) fn needs_convergence(&self) -> bool {
        matches!(self, Self::Sync(_) | Self::Block(Block { teamwork: Teamwork::Shuffle(_), .. }))
            || self.bodies().flatten().any(Self::needs_convergence)
    }
}
