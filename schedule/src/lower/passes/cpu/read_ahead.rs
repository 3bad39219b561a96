//! The pass `read-ahead`: fetches into L2, bit by bit, what a kernel needs next, while it works on what is there already.
//!
//! Otherwise the kernel would wait for memory in one phase, and leave the memory idle in the others. The fetches go at the start
//! of innermost loops, of which two kinds get them: a product's loop over a large packed operand ([`next_panel`]), and the second
//! pass over a task's rows ([`next_rows`]). In a softmax over rows of 4,096:
//!
//! ```text
//! for j in 0..256:                                    for j in 0..256:
//!   e[..] = exp(x[4096 * row + 16 * j + lane])          fetch x[4096 * row + 16 * j + 4096]
//!                                                       fetch y[4096 * row + 16 * j]
//!                                                       e[..] = exp(x[4096 * row + 16 * j + lane])
//! ```

use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Index, Int, Op, Var};

use crate::lower::ir::{Access, Block, BufferId, For, Kernel, Stmt};

const CACHE_LINE_BYTES: Int = 64;
/// How many bytes ahead a stream is fetched. It covers the latency of memory, and the start of each new page.
const STREAMING_DISTANCE: Int = 2048;
/// The next task's rows are fetched only if they take at most one part in this many of L2.
const ROWS_SHARE_OF_L2: Int = 8;

pub(crate) fn run(kernel: &mut Kernel, target: &Target) -> Result<()> {
    let mut fetches_by_loop = Vec::new();
    find_fetches(kernel, target, &kernel.body, &mut Vec::new(), &mut fetches_by_loop);

    let mut fetches_by_loop = fetches_by_loop.into_iter();
    Stmt::walk_mut(&mut kernel.body, &mut |stmt| {
        if let Stmt::For(for_loop) = stmt {
            for_loop.body.splice(..0, fetches_by_loop.next().unwrap_or_default());
        }
    });
    Ok(())
}

/// Appends the fetches for each loop in `body`, in the order of [`Stmt::walk`]. `loops` are those around `body`.
fn find_fetches<'a>(
    kernel: &Kernel,
    target: &Target,
    body: &'a [Stmt],
    loops: &mut Vec<&'a For>,
    fetches_by_loop: &mut Vec<Vec<Stmt>>,
) {
    for stmt in body {
        let Stmt::For(for_loop) = stmt else {
            for inner in stmt.bodies() {
                find_fetches(kernel, target, inner, loops, fetches_by_loop);
            }
            continue;
        };
        loops.push(for_loop);
        let fetches =
            InnerLoop::new(kernel, loops).and_then(|inner| next_panel(&inner).or_else(|| next_rows(&inner, target)));
        fetches_by_loop.push(fetches.unwrap_or_default());
        find_fetches(kernel, target, &for_loop.body, loops, fetches_by_loop);
        loops.pop();
    }
}

/// A loop that holds only blocks, of which the first is vector code.
struct InnerLoop<'a> {
    kernel: &'a Kernel,
    /// The loops around the blocks, outermost first.
    loops: &'a [&'a For],
    blocks: Vec<&'a Block>,
    /// The first block's variable over lanes.
    lane: Var,
}

impl<'a> InnerLoop<'a> {
    fn new(kernel: &'a Kernel, loops: &'a [&'a For]) -> Option<Self> {
        let blocks: Vec<&Block> = loops.last()?.body.iter().map(Stmt::as_block).collect::<Option<_>>()?;
        let lane = blocks.first()?.lanes?.var;
        Some(Self { kernel, loops, blocks, lane })
    }

    fn loads(&self) -> impl Iterator<Item = &'a Access> {
        self.blocks.iter().flat_map(|block| block.code.reads())
    }

    fn is_argument(&self, access: &Access) -> bool {
        self.kernel.buffer(access.buffer).is_argument()
    }

    /// The loads of vectors from packed operands.
    fn streamed_loads(&self) -> impl Iterator<Item = &'a Access> {
        self.loads().filter(|load| self.kernel.buffer(load.buffer).streamed && load.offset().uses(self.lane))
    }

    /// The loads of whole vectors from arguments, which move on with each of the loops.
    fn walking_loads(&self) -> impl Iterator<Item = &'a Access> {
        self.loads().filter(|load| {
            self.is_argument(load)
                && load.offset().stride(self.lane).is_some_and(|stride| stride.is(1))
                && self.loops.iter().all(|for_loop| load.offset().uses(for_loop.var))
        })
    }

    /// The most iterations of each loop, outermost first, where there is a number for that.
    fn iteration_counts(&self) -> Vec<Option<Int>> {
        let mut facts = self.kernel.facts();
        let mut counts = Vec::new();
        for for_loop in self.loops {
            counts.push(facts.constant_upper_bound(&for_loop.end).filter(|&count| count > 0));
            facts.declare(for_loop.var, &for_loop.start, &for_loop.end);
        }
        counts
    }
}

/// In a product's innermost loop, fetches the next panel of a large packed operand.
///
/// From the inside out, some loops walk the current panel, and then some use it again for other rows. The next panel's
/// fetches are spread evenly over the iterations of all those loops.
fn next_panel(inner: &InnerLoop<'_>) -> Option<Vec<Stmt>> {
    let load = inner.streamed_loads().next()?;
    let offset = load.offset().with(inner.lane, 0);
    let inside_out: Vec<Var> = inner.loops.iter().rev().map(|for_loop| for_loop.var).collect();
    let walking = inside_out.iter().take_while(|&&var| offset.uses(var)).count();
    let reusing = inside_out[walking..].iter().take_while(|&&var| !offset.uses(var)).count();
    if walking == 0 {
        return None;
    }
    if reusing == 0 {
        return Some(lines_ahead(inner));
    }
    let counts: Vec<Int> = inner.iteration_counts().into_iter().rev().take(walking + reusing).collect::<Option<_>>()?;
    let panel_length = offset.stride(inside_out[walking - 1])?.as_constant()? * counts[walking - 1];

    let mut panel_start = offset;
    let mut iteration = Index::default();
    let mut iterations = 1;
    for (&var, count) in inside_out.iter().zip(counts) {
        panel_start = panel_start.with(var, 0);
        iteration = iteration + Index::from(var) * iterations;
        iterations = count.saturating_mul(iterations);
    }
    let ahead = panel_start + panel_length + iteration * Index::from(panel_length).ceil_div(iterations);
    Some(vec![Stmt::Fetch { buffer: load.buffer, offset: ahead }])
}

/// Where each panel is used once, as by one row, fetches each line of the packed operands a little before it is read.
fn lines_ahead(inner: &InnerLoop<'_>) -> Vec<Stmt> {
    let mut lines: Vec<(BufferId, Index)> = Vec::new();
    for load in inner.streamed_loads() {
        let element_bytes = inner.kernel.buffer(load.buffer).dtype.bytes() as Int;
        let ahead = load.offset().with(inner.lane, 0) + STREAMING_DISTANCE / element_bytes;
        let is_same_line = |(buffer, offset): &(BufferId, Index)| {
            let distance = (&ahead - offset).as_constant().filter(|_| *buffer == load.buffer);
            distance.is_some_and(|distance| distance.abs() * element_bytes < CACHE_LINE_BYTES)
        };
        if !lines.iter().any(is_same_line) {
            lines.push((load.buffer, ahead));
        }
    }
    lines.into_iter().map(|(buffer, offset)| Stmt::Fetch { buffer, offset }).collect()
}

/// In the second pass over a task's rows of a large array, as in a softmax, fetches the next task's rows and the lines that this
/// task's results go to.
fn next_rows(inner: &InnerLoop<'_>, target: &Target) -> Option<Vec<Stmt>> {
    let kernel = inner.kernel;
    let task = kernel.grid.last()?.var;
    let writes_results = inner.blocks.iter().flat_map(|block| &block.stores).any(|store| inner.is_argument(store));
    // A cheaper pass, as in a layer norm, is over too soon to hide anything.
    if writes_results || inner.blocks[0].code.cost() < Op::Exp.cost() {
        return None;
    }

    let stride_of = |access: &Access| access.offset().stride(task).filter(|stride| !stride.is(0));
    let (input, stride) = inner.walking_loads().find_map(|load| Some((load.buffer, stride_of(load)?)))?;
    let element_bytes = kernel.buffer(input).dtype.bytes() as Int;
    if !is_worth_fetching(kernel, &stride, element_bytes, target) {
        return None;
    }
    let all_blocks = Stmt::blocks(&kernel.body);
    if second_reader(&all_blocks, input)? != inner.blocks[0].owner {
        return None;
    }
    let mut stores = all_blocks.iter().flat_map(|block| &block.stores);
    let output = stores.find(|store| inner.is_argument(store) && stride_of(store).as_ref() == Some(&stride));

    let loads = inner.walking_loads().filter(|load| load.buffer == input);
    let mut starts: Vec<Index> = loads.map(|load| load.offset().with(inner.lane, 0)).collect();
    // One fetch serves a whole cache line.
    starts.dedup_by(|next, kept| {
        (&*next - &*kept).as_constant().is_some_and(|distance| distance.abs() * element_bytes < CACHE_LINE_BYTES)
    });
    let mut fetches = Vec::new();
    for start in starts {
        fetches.push(Stmt::Fetch { buffer: input, offset: &start + &stride });
        if let Some(output) = output {
            fetches.push(Stmt::Fetch { buffer: output.buffer, offset: start });
        }
    }
    Some(fetches)
}

/// Whether one task's `stride` elements fit easily in L2, and those of all tasks do not. Run-time sizes are taken to be such.
fn is_worth_fetching(kernel: &Kernel, stride: &Index, element_bytes: Int, target: &Target) -> bool {
    let l2_bytes = target.l2_bytes() as Int;
    let of_all_tasks = kernel.grid.iter().fold(stride.clone(), |elements, axis| elements * &axis.extent);
    stride.as_constant().is_none_or(|elements| elements * element_bytes <= l2_bytes / ROWS_SHARE_OF_L2)
        && of_all_tasks.as_constant().is_none_or(|elements| elements * element_bytes >= l2_bytes)
}

/// The second stage instance that reads `buffer`.
fn second_reader(blocks: &[&Block], buffer: BufferId) -> Option<usize> {
    let mut readers = blocks.iter().filter(|block| block.reads(buffer)).map(|block| block.owner);
    let first = readers.next()?;
    readers.find(|&owner| owner != first)
}
