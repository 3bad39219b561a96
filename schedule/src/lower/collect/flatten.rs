//! The pass `flatten`: turns a drafted nest into a kernel, with flat offsets, places for its buffers, and variables and buffers
//! that are numbered in the order of their first use.
//!
//! The part of an argument's offset that no loop changes moves out into the launch, even if it depends on run-time sizes.
//! Kernels that do the same to different tensors, or to different slices, then compare equal.
//!
//! ```text
//! for i.7 in 0..64:                        for i.0 in 0..64:
//!   h.2[i.7] = tanh(x.5[3, i.7])             h.1[i.0] = tanh(x.0[i.0])        launched with x + 3 * 64 * 4 bytes
//! ```

use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxHashSet;
use tenweft_abi::{DType, Target};
use tenweft_te::Tensor;
use tenweft_te::ir::{Facts, Index, Int, Term, Var};

use super::launch::aligned_bytes;
use crate::lower::draft::{Draft, DraftKernel};
use crate::lower::ir::{
    Access, Allocate, Axis, Block, Buffer, BufferId, Call, For, GridAxis, If, Kernel, Place, Stmt, Teamwork,
};
use crate::schedule::StageId;

/// This is twice the registers of AVX-512. A larger buffer gains nothing from a CPU's stack, which may be small.
const MAX_CPU_STACK_BYTES: Int = 4096;
/// A GPU has no scratch, so its threads' buffers must be on the stack, of which each thread may have 512 KiB.
const MAX_GPU_STACK_BYTES: Int = 256 << 10;
/// What a GPU's widest access needs of an address. Its kernels may assume this of their arguments.
const GPU_WIDEST_ACCESS_BYTES: usize = 16;

/// A kernel, and what its launch must give it.
pub(super) struct FlatKernel {
    pub kernel: Kernel,
    /// In the order of the kernel's arguments.
    pub parameters: Vec<Parameter>,
    /// The stage that the kernel computes or caches.
    pub stage: StageId,
}

#[derive(Clone, PartialEq)]
pub(super) struct Parameter {
    pub source: Source,
    pub byte_offset: Index,
    pub written: bool,
}

/// The array behind a parameter.
#[derive(Clone, PartialEq)]
pub(super) enum Source {
    Tensor(Tensor),
    /// A global cache, by its id in the draft of its root.
    Cache {
        id: BufferId,
        bytes: Index,
    },
}

pub(super) fn run(draft: &Draft<'_>, nest: &DraftKernel) -> FlatKernel {
    let mut written = FxHashSet::default();
    Stmt::walk(&nest.body, &mut |stmt| match stmt {
        Stmt::Block(Block { stores, .. }) | Stmt::Call(Call { written: stores, .. }) => {
            written.extend(stores.iter().map(|store| store.buffer));
        }
        _ => {}
    });
    let mut pass = Flatten {
        draft,
        written,
        vars: IndexSet::new(),
        owners: IndexSet::new(),
        bases: IndexMap::new(),
        buffers: Vec::new(),
        parameters: Vec::new(),
        scratch: 0.into(),
    };
    let grid_axis = |&var: &Var| GridAxis { var: pass.declare(var), extent: draft.vars.limit(var).clone() };
    let grid = nest.grid.iter().map(grid_axis).collect();
    let threads = nest.threads.map(|threads| threads.map(|axis| pass.declare_axis(axis)));
    let body = pass.body(&nest.body, &0.into());
    let kernel = Kernel {
        name: nest.name(draft.schedule),
        vars: pass.vars.iter().map(|&var| draft.vars.name(var).clone()).collect(),
        grid,
        threads,
        buffers: pass.buffers,
        scratch: pass.scratch,
        body,
    };
    FlatKernel { kernel, parameters: pass.parameters, stage: nest.stage }
}

/// The position of a draft's variable, owner or buffer in its table here is its number in the kernel.
struct Flatten<'a> {
    draft: &'a Draft<'a>,
    written: FxHashSet<BufferId>,
    vars: IndexSet<Var>,
    owners: IndexSet<usize>,
    /// For each buffer, the offset in elements that was moved out of its accesses.
    bases: IndexMap<BufferId, Index>,
    buffers: Vec<Buffer>,
    parameters: Vec<Parameter>,
    /// The most scratch that is in use at once.
    scratch: Index,
}

impl Flatten<'_> {
    /// `scratch` is the number of bytes in use around `body`.
    fn body(&mut self, body: &[Stmt], scratch: &Index) -> Vec<Stmt> {
        body.iter().map(|stmt| self.stmt(stmt, scratch)).collect()
    }

    fn stmt(&mut self, stmt: &Stmt, scratch: &Index) -> Stmt {
        match stmt {
            Stmt::For(For { var, end, kind, body, .. }) => {
                let end = self.index(end);
                Stmt::For(For::new(self.declare(*var), end, *kind, self.body(body, scratch)))
            }
            Stmt::If(If { condition, then, .. }) => {
                Stmt::branch(self.index(condition), self.body(then, scratch), Vec::new())
            }
            Stmt::Allocate(Allocate { buffers, body, .. }) => {
                let mut used = scratch.clone();
                let buffers = buffers.iter().map(|&id| self.allocate(id, &mut used)).collect();
                self.scratch = Facts::default().simplify(&self.scratch.greater(&used));
                Stmt::allocate(buffers, self.body(body, &used))
            }
            Stmt::Block(block) => Stmt::Block(self.block(block)),
            &Stmt::Define { var, from, is_usually_zero } => {
                Stmt::Define { var: self.declare(var), from: self.buffer_id(from), is_usually_zero }
            }
            Stmt::Sync(sync) => Stmt::Sync(*sync),
            Stmt::Call(call) => {
                self.add_arguments(call.accesses());
                Stmt::Call(call.map(|index| self.index(index), |access| self.access(access)))
            }
            _ => unreachable!("a draft has none of the statements that the passes for CPUs make"),
        }
    }

    /// A buffer that the kernel did not allocate is an argument.
    fn add_arguments<'a>(&mut self, accesses: impl Iterator<Item = &'a Access>) {
        for access in accesses {
            if !self.bases.contains_key(&access.buffer) {
                self.add_argument(access);
            }
        }
    }

    fn block(&mut self, block: &Block) -> Block {
        self.add_arguments(block.accesses());
        let mut teamwork = block.teamwork;
        if let Teamwork::Matrix(matrix) = &mut teamwork {
            for axis in [&mut matrix.rows, &mut matrix.columns, &mut matrix.depth] {
                *axis = self.declare_axis(*axis);
            }
        }
        let (owner, _) = self.owners.insert_full(block.owner);
        Block { owner, teamwork, ..block.map(|index| self.index(index), |access| self.access(access)) }
    }

    fn access(&self, access: &Access) -> Access {
        Access {
            buffer: self.buffer_id(access.buffer),
            indices: vec![self.index(&self.offset(access)) - &self.bases[&access.buffer]],
            checks: access.checks.iter().map(|check| self.index(check)).collect(),
        }
    }

    fn offset(&self, access: &Access) -> Index {
        let Draft { schedule, target, buffers, .. } = self.draft;
        let buffer = &buffers[access.buffer];
        match buffer.tensor.as_ref().and_then(|tensor| schedule.padded_row_bytes(tensor, target)) {
            Some(row_bytes) => {
                let row_start = &access.indices[0] * row_bytes.floor_div(buffer.dtype.bytes());
                row_start + Index::offset(&access.indices[1..], &buffer.shape[1..])
            }
            None => Index::offset(&access.indices, &buffer.shape),
        }
    }

    fn declare(&mut self, var: Var) -> Var {
        Var(self.vars.insert_full(var).0 as u64)
    }

    fn declare_axis(&mut self, axis: Axis) -> Axis {
        Axis { var: self.declare(axis.var), ..axis }
    }

    fn index(&self, index: &Index) -> Index {
        index.substitute(|var| {
            let number = self.vars.get_index_of(&var).expect("a variable is defined before it is used");
            Some(Var(number as u64).into())
        })
    }

    fn buffer_id(&self, id: BufferId) -> BufferId {
        BufferId(self.bases.get_index_of(&id).expect("a buffer is added before it is used"))
    }

    /// Places a buffer of the kernel's own. If the buffer goes into scratch, `used` grows by its size.
    fn allocate(&mut self, id: BufferId, used: &mut Index) -> BufferId {
        // Prefetching copies a fill, with the buffers that the fill allocates.
        if self.bases.contains_key(&id) {
            return self.buffer_id(id);
        }
        let buffer = &self.draft.buffers[id];
        let bytes = self.bytes(id);
        let most = if self.draft.target.is_gpu() { MAX_GPU_STACK_BYTES } else { MAX_CPU_STACK_BYTES };
        let place = match bytes.as_constant().filter(|&bytes| bytes <= most) {
            // The pass `shared-memory` chooses the offset.
            Some(bytes) if buffer.is_shared => Place::Shared { offset: 0, bytes: bytes as usize },
            Some(bytes) => Place::Stack { elements: (bytes as usize / buffer.dtype.bytes() / buffer.holders).max(1) },
            None => {
                let offset = used.clone();
                *used = &offset + bytes;
                Place::Scratch { offset }
            }
        };
        self.add_buffer(id, place, 0.into())
    }

    /// Makes the buffer of `first_access` an argument, which starts at the part of that access's offset that has no variables.
    fn add_argument(&mut self, first_access: &Access) {
        let id = first_access.buffer;
        let buffer = &self.draft.buffers[id];
        let element_bytes = buffer.dtype.bytes();
        let base = movable_part(&self.offset(first_access), buffer.dtype, self.draft.target);

        let written = self.written.contains(&id);
        let source = match &buffer.tensor {
            Some(tensor) => Source::Tensor(tensor.clone()),
            None => Source::Cache { id, bytes: self.bytes(id) },
        };
        let place = Place::Argument { position: self.parameters.len(), written };
        self.parameters.push(Parameter { source, byte_offset: &base * element_bytes, written });
        self.add_buffer(id, place, base);
    }

    fn add_buffer(&mut self, id: BufferId, place: Place, base: Index) -> BufferId {
        let buffer = &self.draft.buffers[id];
        let target = self.draft.target;
        let is_large = self.bytes(id).as_constant().is_some_and(|bytes| bytes >= target.l2_bytes() as Int / 2);
        // A model's packed weights come from memory even if each is small.
        let is_packed = buffer.tensor.as_ref().map_or(is_large, |tensor| tensor.stage().is_layout);
        let streamed = is_packed && matches!(place, Place::Argument { written: false, .. }) && !target.is_gpu();
        self.buffers.push(Buffer {
            padded: buffer.padded,
            prefetched: buffer.prefetched,
            streamed,
            ..Buffer::new(buffer.name.clone(), buffer.dtype, place)
        });
        BufferId(self.bases.insert_full(id, base).0)
    }

    fn bytes(&self, id: BufferId) -> Index {
        let buffer = &self.draft.buffers[id];
        aligned_bytes(&buffer.shape, buffer.dtype.bytes())
    }
}

/// The part of an argument's `offset` that can move into the launch: its terms without variables, as far as they are certain
/// to keep the argument aligned.
pub(super) fn movable_part(offset: &Index, dtype: DType, target: &Target) -> Index {
    let alignment = if target.is_gpu() { (GPU_WIDEST_ACCESS_BYTES / dtype.bytes()) as Int } else { 1 };
    let rounded = |number: Int| number.div_euclid(alignment) * alignment;
    let mut part = Index::from(rounded(offset.constant()));
    for term in offset.terms() {
        let factors = Index::from(Term { coefficient: 1, ..term.clone() });
        if factors.vars().is_empty() {
            part = part + factors * rounded(term.coefficient);
        }
    }
    part
}
