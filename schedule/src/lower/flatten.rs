//! Turns a drafted nest into a kernel: flat offsets, places for buffers, and numbers that start from 0.
//!
//! The part of an argument's offset that no loop changes moves out into the launch. Kernels that do the same to different
//! tensors, or to different slices, then compare equal.

use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxHashMap;
use tenweft_abi::list;
use tenweft_te::ir::{Facts, Index, Int, Term, Var};

use super::draft::{Draft, Task};
use super::ir::{Access, Block, Buffer, BufferId, For, Kernel, Label, Place, Stmt, Teamwork};

/// Twice the registers of AVX-512. Anything larger gains nothing from the stack, which may be small.
const MAX_STACK_BYTES: Int = 4096;
/// A GPU has no scratch, so its threads' buffers must be on the stack, of which each may have 512 KiB.
const MAX_GPU_BYTES: Int = 256 << 10;
const CACHE_LINE: usize = 64;
/// What a GPU's widest access needs of an address. Its kernels may assume this of their arguments.
const GPU_WIDEST_ACCESS_BYTES: usize = 16;

/// A buffer of the draft that the kernel is given.
pub(super) struct Parameter {
    pub buffer: BufferId,
    pub byte_offset: Index,
    pub written: bool,
}

pub(super) fn kernel(draft: &Draft<'_>, task: &Task) -> (Kernel, Vec<Parameter>) {
    let name = Label(list(draft.schedule.members(task.stage).map(|id| draft.schedule[id].tensor.name())));
    let kernel = Kernel {
        name,
        vars: Vec::new(),
        grid: Vec::new(),
        threads: [None; 3],
        buffers: Vec::new(),
        scratch: 0.into(),
        body: Vec::new(),
    };
    let mut pass = Flatten {
        draft,
        kernel,
        vars: FxHashMap::default(),
        buffers: IndexMap::new(),
        written: Stmt::blocks(&task.body)
            .into_iter()
            .flat_map(|block| &block.stores)
            .map(|store| store.buffer)
            .collect(),
        owners: IndexSet::new(),
        parameters: Vec::new(),
    };
    pass.kernel.grid = task.grid.iter().map(|&var| (pass.declare(var), draft.limit(var).clone())).collect();
    pass.kernel.threads = task.threads.map(|var| {
        var.map(|var| (pass.declare(var), usize::try_from(draft.limit(var).constant()).unwrap_or(usize::MAX)))
    });
    pass.kernel.body = pass.body(&task.body, &0.into());
    (pass.kernel, pass.parameters)
}

/// The size of a buffer, rounded up to whole cache lines.
pub(super) fn aligned_bytes(shape: &[Index], element_bytes: usize) -> Index {
    shape.iter().fold(Index::from(element_bytes), |bytes, size| bytes * size).ceil_div(CACHE_LINE) * CACHE_LINE
}

struct Flatten<'a> {
    draft: &'a Draft<'a>,
    kernel: Kernel,
    vars: FxHashMap<Var, Var>,
    /// The draft's buffers in the kernel's order, and the offset in elements that was moved out of each.
    buffers: IndexMap<BufferId, Index>,
    written: IndexSet<BufferId>,
    owners: IndexSet<usize>,
    parameters: Vec<Parameter>,
}

impl Flatten<'_> {
    fn declare(&mut self, var: Var) -> Var {
        *self.vars.entry(var).or_insert_with(|| {
            self.kernel.vars.push(self.draft.vars[var.0 as usize].0.clone());
            Var(self.kernel.vars.len() as u64 - 1)
        })
    }

    fn add(&mut self, id: BufferId, place: Place, base: Index) -> BufferId {
        let buffer = &self.draft.buffers[id.0];
        let (target, bytes) = (self.draft.target, aligned_bytes(&buffer.shape, buffer.dtype.bytes()));
        let is_cache = buffer.tensor.is_none() && matches!(place, Place::Argument { written: false, .. });
        let is_large = bytes.as_constant().is_some_and(|bytes| bytes >= target.l2_bytes() as Int / 2);
        self.kernel.buffers.push(Buffer {
            streamed: is_cache && is_large && !target.is_gpu(),
            name: buffer.name.clone(),
            dtype: buffer.dtype,
            place,
            padded: buffer.padded,
            prefetched: buffer.prefetched,
            swizzled: false,
        });
        BufferId(self.buffers.insert_full(id, base).0)
    }

    fn offset(&self, access: &Access) -> Index {
        Index::offset(&access.indices, &self.draft.buffers[access.buffer.0].shape)
    }

    fn renumbered_buffer(&self, id: BufferId) -> BufferId {
        BufferId(self.buffers.get_index_of(&id).expect("a buffer is noted before it is used"))
    }

    fn renumbered(&self, index: &Index) -> Index {
        index.substitute(|var| Some(self.vars[&var].into()))
    }

    /// `scratch` is the number of bytes in use around `body`.
    fn body(&mut self, body: &[Stmt], scratch: &Index) -> Vec<Stmt> {
        body.iter().map(|stmt| self.stmt(stmt, scratch)).collect()
    }

    fn stmt(&mut self, stmt: &Stmt, scratch: &Index) -> Stmt {
        match stmt {
            Stmt::For(own) => {
                let (start, end) = (self.renumbered(&own.start), self.renumbered(&own.end));
                Stmt::For(For {
                    var: self.declare(own.var),
                    start,
                    end,
                    kind: own.kind,
                    body: self.body(&own.body, scratch),
                })
            }
            Stmt::If { condition, then, otherwise } => Stmt::If {
                condition: self.renumbered(condition),
                then: self.body(then, scratch),
                otherwise: self.body(otherwise, scratch),
            },
            Stmt::Allocate { buffers, body } => {
                let mut used = scratch.clone();
                let buffers = buffers.iter().map(|&id| self.allocate(id, &mut used)).collect();
                self.kernel.scratch = Facts::default().simplify(&self.kernel.scratch.greater(&used));
                Stmt::Allocate { buffers, body: self.body(body, &used) }
            }
            Stmt::Sync(_) => stmt.clone(),
            &Stmt::Define { var, from, is_usually_zero } => {
                Stmt::Define { var: self.declare(var), from: self.renumbered_buffer(from), is_usually_zero }
            }
            Stmt::Block(block) => {
                block.accesses().for_each(|access| self.note_argument(access));
                let teamwork = match block.teamwork {
                    Teamwork::Matrix(mut matrix) => {
                        for axis in [&mut matrix.rows, &mut matrix.columns, &mut matrix.depth] {
                            axis.var = self.declare(axis.var);
                        }
                        Teamwork::Matrix(matrix)
                    }
                    other => other,
                };
                let flat = |access: &Access| Access {
                    buffer: self.renumbered_buffer(access.buffer),
                    indices: vec![self.renumbered(&self.offset(access)) - &self.buffers[&access.buffer]],
                    checks: access.checks.iter().map(|check| self.renumbered(check)).collect(),
                };
                let block = block.map(|index| self.renumbered(index), flat);
                Stmt::Block(Block { owner: self.owners.insert_full(block.owner).0, teamwork, ..block })
            }
        }
    }

    fn allocate(&mut self, id: BufferId, used: &mut Index) -> BufferId {
        // Prefetching copies a fill, with its buffers.
        if self.buffers.contains_key(&id) {
            return self.renumbered_buffer(id);
        }
        let buffer = &self.draft.buffers[id.0];
        let bytes = aligned_bytes(&buffer.shape, buffer.dtype.bytes());
        let is_gpu = self.draft.target.is_gpu();
        let small = bytes.as_constant().filter(|&bytes| bytes <= if is_gpu { MAX_GPU_BYTES } else { MAX_STACK_BYTES });
        let place = match small.map(|bytes| bytes as usize) {
            Some(bytes) if buffer.is_shared => Place::Shared { offset: 0, bytes },
            Some(bytes) => Place::Stack { elements: (bytes / buffer.dtype.bytes() / buffer.holders).max(1) },
            None => Place::Scratch { offset: std::mem::replace(used, &*used + bytes) },
        };
        self.add(id, place, 0.into())
    }

    /// A buffer that the kernel did not allocate is an argument.
    fn note_argument(&mut self, access: &Access) {
        if !self.buffers.contains_key(&access.buffer) {
            let written = self.written.contains(&access.buffer);
            let bytes = self.draft.buffers[access.buffer.0].dtype.bytes();
            let unit = if self.draft.target.is_gpu() { (GPU_WIDEST_ACCESS_BYTES / bytes) as Int } else { 1 };
            let base = fixed_part(&self.offset(access), unit);
            let byte_offset = &base * bytes;
            self.add(access.buffer, Place::Argument { position: self.parameters.len(), written }, base);

            self.parameters.push(Parameter { buffer: access.buffer, byte_offset, written });
        }
    }
}

/// As much of the terms of `offset` that have no variables as is certain to be a multiple of `unit`.
fn fixed_part(offset: &Index, unit: Int) -> Index {
    let rounded = |number: Int| number.div_euclid(unit) * unit;
    let mut part = Index::from(rounded(offset.constant()));
    for term in offset.terms() {
        let factors = Index::from(Term { coefficient: 1, ..term.clone() });
        if factors.vars().is_empty() {
            part = part + factors * rounded(term.coefficient);
        }
    }
    part
}
