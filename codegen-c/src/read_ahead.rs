//! Fetches into L2, bit by bit, what a kernel needs next, while it works on what is there already.
//!
//! Otherwise it would wait for memory in one phase, and leave the memory idle in the others.

use tenweft_schedule::ir::{Access, Block, BufferId, For, Place, Stmt};
use tenweft_te::ir::{Index, Int, Op, Var};

use crate::kernel::Printer;

const LINE_BYTES: Int = 64;

impl Printer<'_> {
    /// The lines that go at the start of a loop's body.
    pub fn read_ahead(&self, own: &For) -> Vec<String> {
        if self.support.dialect.gpu.is_some() || !own.body.iter().all(|stmt| matches!(stmt, Stmt::Block(_))) {
            return Vec::new();
        }
        let blocks = Stmt::blocks(&own.body);
        let places = self.next_panel(&blocks).map(|place| vec![place]).or_else(|| self.next_rows(&blocks));
        places
            .iter()
            .flatten()
            .map(|(buffer, at)| format!("fetch({}, {});", self.buffers[buffer.0], self.index(at)))
            .collect()
    }

    /// In a second pass over a task's rows of a large array, as in a softmax: the next task's rows, and this one's results.
    fn next_rows(&self, blocks: &[&Block]) -> Option<Vec<(BufferId, Index)>> {
        let (kernel, first, (task, tasks)) = (self.kernel, blocks.first()?, self.kernel.grid.last()?);
        let is_argument = |access: &&Access| matches!(kernel.buffers[access.buffer.0].place, Place::Argument { .. });
        let lane = first.lanes.filter(|_| !blocks.iter().flat_map(|block| &block.stores).any(|it| is_argument(&it)))?.0;
        // A cheaper pass, as in a layer norm, is over too soon to hide anything.
        (first.code.cost() >= Op::Exp.cost()).then_some(())?;
        let walks = |load: &&Access| {
            load.offset().stride(lane).is_some_and(|it| it.is(1))
                && self.loops.iter().all(|(var, _)| load.offset().uses(*var))
        };
        let loads = || blocks.iter().flat_map(|block| block.code.reads()).filter(is_argument).filter(walks);
        let (input, stride) =
            loads().find_map(|it| Some((it.buffer, it.offset().stride(*task).filter(|it| !it.is(0))?)))?;
        let (bytes, l2) = (kernel.buffers[input.0].dtype.bytes() as Int, self.support.target.l2_bytes() as Int);
        let all_tasks = kernel.grid.iter().rev().skip(1).fold(tasks.clone(), |count, (_, extent)| count * extent);
        // Run-time sizes are taken to be such.
        let is_worth_it = stride.as_constant().is_none_or(|it| it * bytes <= l2 / 8)
            && (&stride * all_tasks).as_constant().is_none_or(|it| it * bytes >= l2);
        let everything = is_worth_it.then(|| Stmt::blocks(&kernel.body))?;
        let mut readers =
            everything.iter().filter(|it| it.code.reads().any(|load| load.buffer == input)).map(|it| it.owner);
        let earliest = readers.next()?;
        readers.find(|owner| *owner != earliest).filter(|second| *second == first.owner)?;

        let mut stores = everything.iter().flat_map(|block| &block.stores).filter(is_argument);
        let output = stores.find(|it| it.offset().stride(*task).as_ref() == Some(&stride)).map(|it| it.buffer);
        let mut starts: Vec<Index> =
            loads().filter(|it| it.buffer == input).map(|it| it.offset().with(lane, 0)).collect();
        starts.dedup_by(|next, kept| (&*next - &*kept).as_constant().is_some_and(|it| it.abs() * bytes < LINE_BYTES));
        let both = |start: Index| [Some((input, &start + &stride)), output.map(|output| (output, start))];
        Some(starts.into_iter().flat_map(both).flatten().collect())
    }

    /// In a product's innermost loop: the next panel of a large packed operand.
    fn next_panel(&self, blocks: &[&Block]) -> Option<(BufferId, Index)> {
        let mut loads = blocks.iter().flat_map(|block| block.code.reads());
        let load = loads.find(|load| self.kernel.buffers[load.buffer.0].streamed)?;
        let mut ahead = load.offset().with(blocks[0].lanes?.0, 0);

        // From the inside out: the loops that walk the panel, and then those that use it again.
        let depth = self.loops.iter().rev().take_while(|(var, _)| ahead.uses(*var)).count();
        let rows = self.loops.iter().rev().skip(depth).take_while(|(var, _)| !ahead.uses(*var)).count();
        let counted = |(var, count): &(Var, Option<Int>)| Some((*var, (*count)?));
        let loops: Vec<(Var, Int)> = self.loops.iter().rev().take(depth + rows).map(counted).collect::<Option<_>>()?;
        let (outermost, count) = loops[depth.checked_sub(1)?];
        let panel = ahead.stride(outermost)?.as_constant()? * count;
        let (mut step, mut steps) = (Index::default(), 1);
        for &(var, count) in &loops {
            (ahead, step, steps) = (ahead.with(var, 0), step + Index::from(var) * steps, count.saturating_mul(steps));
        }
        let ahead = ahead + panel + step * Index::from(panel).ceil_div(steps);
        (rows > 0).then_some((load.buffer, ahead))
    }
}
