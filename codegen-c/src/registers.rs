//! Declares a tile as an array of vectors, if it is only ever touched in whole ones at fixed places.
//!
//! gcc keeps an array of scalars in registers too, but then moves them about in the inner loop, which costs a quarter of its speed.

use tenweft_schedule::ir::{Access, Block, BufferId, Place, Stmt};
use tenweft_te::ir::Var;

use crate::kernel::Printer;

/// The number of the vector that `access` touches, if it is one whole vector at a fixed place.
fn vector_number(access: &Access, (lane, count): (Var, usize)) -> Option<usize> {
    let start = usize::try_from((access.offset() - lane).as_constant()?).ok()?;
    (access.checks.is_empty() && start.is_multiple_of(count)).then_some(start / count)
}

impl Printer<'_> {
    /// The lanes and the number of the vectors that a buffer can be, while `body` runs.
    pub fn as_vectors(&self, id: BufferId, body: &[Stmt]) -> Option<(usize, usize)> {
        if !matches!(self.kernel.buffers[id.0].place, Place::Stack { .. }) || self.support.dialect.gpu.is_some() {
            return None;
        }
        let mut found = None;
        for block in Stmt::blocks(body) {
            for access in block.accesses().filter(|access| access.buffer == id) {
                let (number, count) = (vector_number(access, block.lanes?)?, block.lanes?.1);
                let (lanes, vectors) = found.get_or_insert((count, 0));
                *vectors = (*lanes == count).then_some((number + 1).max(*vectors))?;
            }
        }
        found
    }

    /// What goes before the blocks of a run that update a large tile, so that the compiler finds no use for more registers.
    pub fn fences(&self, run: &[&Block]) -> Vec<(usize, &'static str)> {
        let (mut fences, mut updated) = (Vec::new(), Vec::new());
        let mut is_large = false;
        for (number, block) in run.iter().enumerate() {
            let is_update =
                |store: &&Access| self.in_registers[store.buffer.0] && block.code.reads().any(|load| load == *store);
            let Some(store) = block.stores.first().filter(is_update) else { continue };
            let is_next_step = updated.contains(&store);
            updated.retain(|_| !is_next_step);
            updated.push(store);
            is_large |= 2 * updated.len() > self.support.target.vector_registers();
            fences.push((number, if is_next_step { "FORGET_LOADS;" } else { "KEEP_ORDER;" }));
        }
        if is_large { fences } else { Vec::new() }
    }

    /// The variable that `access` touches, if its buffer is an array of vectors.
    pub fn register(&self, access: &Access, lanes: Option<(Var, usize)>) -> Option<String> {
        let lanes = lanes.filter(|_| self.in_registers[access.buffer.0])?;
        Some(format!("{}[{}]", self.buffers[access.buffer.0], vector_number(access, lanes)?))
    }
}
