//! The pass `registers`: declares a tile as an array of vectors, if it is only ever touched in whole vectors at constant places.
//!
//! gcc keeps an array of scalars in registers too, but then moves them about in the inner loop, which costs a quarter of the
//! loop's speed. If a tile takes most registers, its updates also get fences, so that the compiler finds no use for more.
//!
//! ```text
//! with tile:                                  with tile in 24 registers:
//!   for k:                                      for k:
//!     tile[lane] = fma(..)                        keep order
//!     tile[16 + lane] = fma(..)                   tile[lane] = fma(..)
//!     ...                                         keep order
//!                                                 tile[16 + lane] = fma(..)
//! ```

use tenweft_abi::{Result, Target};

use crate::lower::ir::{Access, Block, Buffer, BufferId, Fence, Kernel, Place, Stmt, VectorArray};

pub(crate) fn run(kernel: &mut Kernel, target: &Target) -> Result<()> {
    let mut pass = Registers { buffers: &kernel.buffers, target, in_registers: Vec::new() };
    pass.body(&mut kernel.body);
    Ok(())
}

struct Registers<'a> {
    buffers: &'a [Buffer],
    target: &'a Target,
    /// The buffers in scope that are arrays of vectors.
    in_registers: Vec<BufferId>,
}

impl Registers<'_> {
    fn body(&mut self, body: &mut Vec<Stmt>) {
        for stmt in body.iter_mut() {
            let outer = self.in_registers.len();
            if let Stmt::Allocate(allocate) = stmt {
                for &buffer in &allocate.buffers {
                    if let Some(array) = self.as_vectors(buffer, &allocate.body) {
                        allocate.in_registers.push(array);
                        self.in_registers.push(buffer);
                    }
                }
            }
            for inner in stmt.bodies_mut() {
                self.body(inner);
            }
            self.in_registers.truncate(outer);
        }
        if !self.in_registers.is_empty() {
            self.insert_fences(body);
        }
    }

    /// The vectors that `buffer` can be while `body` runs.
    fn as_vectors(&self, buffer: BufferId, body: &[Stmt]) -> Option<VectorArray> {
        if !matches!(self.buffers[buffer.0].place, Place::Stack { .. }) {
            return None;
        }
        let mut found: Option<VectorArray> = None;
        for block in Stmt::blocks(body) {
            for access in block.accesses().filter(|access| access.buffer == buffer) {
                let lanes = block.lanes?;
                let array = found.get_or_insert(VectorArray { buffer, lanes: lanes.count, length: 0 });
                if array.lanes != lanes.count {
                    return None;
                }
                array.length = array.length.max(VectorArray::position(access, lanes)? + 1);
            }
        }
        found
    }

    fn insert_fences(&self, body: &mut Vec<Stmt>) {
        let mut fences = Vec::new();
        for run in body.chunk_by(|a, b| a.as_block().is_some() && b.as_block().is_some()) {
            fences.extend(self.fences(run));
        }
        for (stmt, fence) in std::mem::take(body).into_iter().zip(fences) {
            if let Some(fence) = fence {
                body.push(Stmt::Fence(fence));
            }
            body.push(stmt);
        }
    }

    /// The fence that goes before each statement of a `run` of blocks.
    fn fences(&self, run: &[Stmt]) -> Vec<Option<Fence>> {
        let mut fences = vec![None; run.len()];
        // An unrolled reduction updates each vector once in each of its steps.
        let mut updated_in_step: Vec<&Access> = Vec::new();
        let mut most_vectors = 0;
        for (stmt, fence) in run.iter().zip(&mut fences) {
            let Some(vector) = stmt.as_block().and_then(|block| self.updated_vector(block)) else { continue };
            if updated_in_step.contains(&vector) {
                updated_in_step.clear();
                *fence = Some(Fence::ForgetLoads);
            } else {
                *fence = Some(Fence::KeepOrder);
            }
            updated_in_step.push(vector);
            most_vectors = most_vectors.max(updated_in_step.len());
        }
        let takes_most_registers = 2 * most_vectors > self.target.vector_registers();
        if !takes_most_registers {
            fences.fill(None);
        }
        fences
    }

    /// The vector in a register that `block` both reads and stores first, if there is one.
    fn updated_vector<'b>(&self, block: &'b Block) -> Option<&'b Access> {
        let store = block.stores.first()?;
        (self.in_registers.contains(&store.buffer) && block.code.reads().any(|load| load == store)).then_some(store)
    }
}
