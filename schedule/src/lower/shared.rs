//! A GPU block's shared memory: the barriers around its buffers, and their places in it.

use std::ops::Range;

use tenweft_abi::{Error, Result, Target, list};

use super::ir::{BufferId, Kernel, Place, Stmt, Teamwork};

/// A swizzle repeats after this many bytes.
const SWIZZLE_BYTES: usize = 1024;

/// `body`, after the threads of a block have filled `buffers` together.
///
/// One barrier comes between the fill and the first read, and one between the last read and the next
/// iteration's fill. Buffers that are filled side by side share both.
pub(super) fn synchronized(mut fill: Vec<Stmt>, buffers: &[BufferId], body: Vec<Stmt>) -> Vec<Stmt> {
    let straight = straight_line(&body);
    let reads = |stmt: &Stmt| {
        let blocks = Stmt::blocks(std::slice::from_ref(stmt));
        blocks.iter().any(|block| block.code.reads().any(|load| buffers.contains(&load.buffer)))
    };
    let is_barrier = |stmt: Option<&&Stmt>| stmt.is_some_and(|stmt| **stmt == Stmt::BARRIER);
    let is_published = is_barrier(straight.iter().find(|stmt| ***stmt == Stmt::BARRIER || reads(stmt)));
    let is_released = is_barrier(straight.last());
    fill.extend((!is_published).then_some(Stmt::BARRIER));
    fill.extend(body);
    fill.extend((!is_released).then_some(Stmt::BARRIER));
    fill
}

/// The statements that are certain to run, in order.
fn straight_line(body: &[Stmt]) -> Vec<&Stmt> {
    body.iter()
        .flat_map(|stmt| if let Stmt::Allocate { body, .. } = stmt { straight_line(body) } else { vec![stmt] })
        .collect()
}

/// Gives each shared buffer an offset, reusing the room of those that are done, and checks that a block can hold all buffers.
pub(super) fn place(kernel: &mut Kernel, target: &Target) -> Result<()> {
    let name = kernel.name.0.clone();
    if let Some(buffer) = kernel.buffers.iter().find(|buffer| matches!(buffer.place, Place::Scratch { .. })) {
        let message = format!(
            "compute_at or cache_read: the kernel of `{name}` needs a buffer for `{}` that is too large, or whose size is not known until a call",
            buffer.name.0
        );
        return Err(Error::invalid(message).help("compute or cache it at a loop further in"));
    }
    for block in Stmt::blocks(&kernel.body) {
        if matches!(block.teamwork, Teamwork::Matrix(matrix) if matrix.instruction.left.layout.panel_width().is_some())
        {
            for load in block.code.reads() {
                let buffer = &mut kernel.buffers[load.buffer.0];
                buffer.swizzled = matches!(buffer.place, Place::Shared { .. });
            }
        }
    }

    let mut lives = Lives { spans: vec![None; kernel.buffers.len()], time: 0 };
    lives.walk(&kernel.body);
    // The life and the room of each buffer so far.
    let mut taken: Vec<(Range<usize>, Range<usize>)> = Vec::new();
    let mut names = Vec::new();
    for (buffer, life) in kernel.buffers.iter_mut().zip(lives.spans) {
        let (Place::Shared { offset, bytes }, Some(life)) = (&mut buffer.place, life) else { continue };
        let others = || taken.iter().filter(|(other, _)| overlap(other, &life)).map(|(_, room)| room);
        let unit = if buffer.swizzled { SWIZZLE_BYTES } else { 1 };
        let starts = others().map(|room| room.end.next_multiple_of(unit)).chain([0]);
        *offset =
            starts.filter(|&start| others().all(|room| !overlap(room, &(start..start + *bytes)))).min().unwrap_or(0);
        taken.push((life, *offset..*offset + *bytes));
        names.push(&buffer.name.0);
    }
    let (bytes, most) = (taken.iter().map(|(_, room)| room.end).max().unwrap_or(0), target.limits().shared_bytes);
    if bytes > most {
        let message = format!(
            "cache_read: the kernel of `{name}` needs {bytes} bytes of shared memory ({}), and a block has {most}",
            list(names)
        );
        return Err(Error::invalid(message).help("use smaller tiles"));
    }
    kernel.scratch = bytes.into();
    drop_last_barrier(&mut kernel.body);
    Ok(())
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn drop_last_barrier(body: &mut Vec<Stmt>) {
    body.pop_if(|last| *last == Stmt::BARRIER);
    if let Some(Stmt::Allocate { body, .. }) = body.last_mut() {
        drop_last_barrier(body);
    }
}

/// When each buffer is in use, counted in statements.
struct Lives {
    spans: Vec<Option<Range<usize>>>,
    time: usize,
}

impl Lives {
    fn walk(&mut self, body: &[Stmt]) {
        for stmt in body {
            let start = self.time;
            self.time += 1;
            match stmt {
                Stmt::For(own) => self.walk(&own.body),
                Stmt::If { then, .. } => self.walk(then),
                Stmt::Allocate { buffers, body } => {
                    self.walk(body);
                    // Without a barrier at its end, some thread may go on using it at any later time.
                    let is_released = straight_line(body).last().is_some_and(|last| **last == Stmt::BARRIER);
                    for &buffer in buffers {
                        let first = start + 1 + first_use(body, buffer).unwrap_or_default();
                        let is_simple = is_released && self.spans[buffer.0].is_none();
                        self.spans[buffer.0] = Some(if is_simple { first..self.time } else { 0..usize::MAX });
                    }
                }
                Stmt::Block(_) | Stmt::Define { .. } | Stmt::Sync(_) => {}
            }
        }
    }
}

/// How many statements come before the first that touches `buffer`, or the first loop that does.
fn first_use(body: &[Stmt], buffer: BufferId) -> Option<usize> {
    let touches =
        |stmt| Stmt::blocks(std::slice::from_ref(stmt)).iter().any(|it| it.accesses().any(|it| it.buffer == buffer));
    let (position, mut before) = (body.iter().position(touches)?, 0);
    body[..position].iter().for_each(|stmt| stmt.walk(&mut |_| before += 1));
    match &body[position] {
        Stmt::Allocate { body, .. } | Stmt::If { then: body, .. } => Some(before + 1 + first_use(body, buffer)?),
        _ => Some(before),
    }
}
