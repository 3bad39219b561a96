//! The pass `shared-memory`: gives each of a GPU kernel's shared buffers an offset, and checks that a block can hold them all.
//!
//! A buffer takes the room of those that are done. A barrier at the very end of the kernel is dropped.
//!
//! ```text
//! with a, b: ...; barrier             with a in shared[0..512], b in shared[512..768]: ...; barrier
//! with c: ...; barrier                with c in shared[0..256]: ...
//! ```

use std::ops::Range;

use tenweft_abi::{Error, Result, Target, TileLayout, list};

use crate::lower::ir::{Allocate, BufferId, If, Kernel, Place, Stmt};

/// A swizzle repeats after 8 rows of 128 bytes, and a swizzled buffer starts on a multiple of that.
const SWIZZLE_BYTES: usize = 1024;

/// The life of a buffer that some thread may go on using at any time.
const FOREVER: Range<usize> = 0..usize::MAX;

/// A buffer that has been placed.
struct Placed {
    /// When the buffer is in use, counted in statements.
    life: Range<usize>,
    bytes: Range<usize>,
}

pub(crate) fn run(kernel: &mut Kernel, target: &Target) -> Result<()> {
    refuse_scratch(kernel)?;
    mark_swizzled(kernel);

    let mut lives = Lives { by_buffer: vec![None; kernel.buffers.len()], time: 0 };
    lives.walk(&kernel.body);
    let mut placed: Vec<Placed> = Vec::new();
    let mut names = Vec::new();
    for (buffer, life) in kernel.buffers.iter_mut().zip(lives.by_buffer) {
        let (Place::Shared { offset, bytes }, Some(life)) = (&mut buffer.place, life) else { continue };
        let alignment = if buffer.swizzled { SWIZZLE_BYTES } else { 1 };
        *offset = lowest_free_offset(&placed, &life, *bytes, alignment);
        placed.push(Placed { life, bytes: *offset..*offset + *bytes });
        names.push(&buffer.name.0);
    }

    let needed = placed.iter().map(|buffer| buffer.bytes.end).max().unwrap_or(0);
    let available = target.limits().shared_bytes;
    if needed > available {
        let message = format!(
            "cache_read: the kernel of `{}` needs {needed} bytes of shared memory ({}), and a block has {available}",
            kernel.name.0,
            list(names)
        );
        return Err(Error::invalid(message).help("use smaller tiles"));
    }
    kernel.scratch = needed.into();
    drop_last_barrier(&mut kernel.body);
    Ok(())
}

/// A GPU has no scratch, which is where `flatten` puts a buffer that is large or has no constant size.
fn refuse_scratch(kernel: &Kernel) -> Result<()> {
    let Some(buffer) = kernel.buffers.iter().find(|buffer| matches!(buffer.place, Place::Scratch { .. })) else {
        return Ok(());
    };
    let message = format!(
        "compute_at or cache_read: the kernel of `{}` needs a buffer for `{}` that is too large, or whose size is not known \
         until a call",
        kernel.name.0, buffer.name.0
    );
    Err(Error::invalid(message).help("compute or cache it at a loop further in"))
}

/// Marks the shared operands of the matrix instructions that read swizzled panels.
fn mark_swizzled(kernel: &mut Kernel) {
    for block in Stmt::blocks(&kernel.body) {
        let Some(matrix) = block.teamwork.matrix() else { continue };
        if let TileLayout::SwizzledPanels { .. } = matrix.instruction.left.layout {
            for load in block.code.reads() {
                let buffer = &mut kernel.buffers[load.buffer.0];
                buffer.swizzled = matches!(buffer.place, Place::Shared { .. });
            }
        }
    }
}

/// The lowest offset at which so many `bytes` are free for all of `life`.
fn lowest_free_offset(placed: &[Placed], life: &Range<usize>, bytes: usize, alignment: usize) -> usize {
    let taken: Vec<&Range<usize>> =
        placed.iter().filter(|other| overlap(&other.life, life)).map(|other| &other.bytes).collect();
    let candidates = taken.iter().map(|room| room.end.next_multiple_of(alignment)).chain([0]);
    let is_free = |&start: &usize| taken.iter().all(|room| !overlap(room, &(start..start + bytes)));
    candidates.filter(is_free).min().unwrap_or(0)
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn drop_last_barrier(body: &mut Vec<Stmt>) {
    body.pop_if(|last| *last == Stmt::BARRIER);
    if let Some(Stmt::Allocate(allocate)) = body.last_mut() {
        drop_last_barrier(&mut allocate.body);
    }
}

/// Finds when each buffer is in use. Time counts statements, in the order of [`Stmt::walk`].
struct Lives {
    by_buffer: Vec<Option<Range<usize>>>,
    time: usize,
}

impl Lives {
    fn walk(&mut self, body: &[Stmt]) {
        for stmt in body {
            self.time += 1;
            let start = self.time;
            for inner in stmt.bodies() {
                self.walk(inner);
            }
            if let Stmt::Allocate(allocate) = stmt {
                self.record(allocate, start);
            }
        }
    }

    /// The body of `allocate` has run from `start` until now.
    fn record(&mut self, allocate: &Allocate, start: usize) {
        // Without a barrier at the end, some thread may go on using the buffers at any later time.
        let is_released = Stmt::ends_with_barrier(&allocate.body);
        for &buffer in &allocate.buffers {
            let is_only_allocation = self.by_buffer[buffer.0].is_none();
            let life = if is_released && is_only_allocation {
                start + first_use(&allocate.body, buffer).unwrap_or_default()..self.time
            } else {
                FOREVER
            };
            self.by_buffer[buffer.0] = Some(life);
        }
    }
}

/// How many statements come before the first block that touches `buffer`, or before the outermost loop around that block.
fn first_use(body: &[Stmt], buffer: BufferId) -> Option<usize> {
    let touches = |stmt: &Stmt| stmt.inner_blocks().iter().any(|block| block.reads(buffer) || block.writes(buffer));
    let position = body.iter().position(touches)?;
    let mut before = 0;
    Stmt::walk(&body[..position], &mut |_| before += 1);
    match &body[position] {
        Stmt::Allocate(Allocate { body, .. }) | Stmt::If(If { then: body, .. }) => {
            Some(before + 1 + first_use(body, buffer)?)
        }
        _ => Some(before),
    }
}
