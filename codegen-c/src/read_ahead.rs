//! Fetches the next panel of a large packed operand into L2, bit by bit, while the rows of a product use this one.
//!
//! Otherwise the first row would wait for all of the panel, and the memory would be idle for the rest.

use tenweft_schedule::ir::{For, Stmt};
use tenweft_te::ir::{Index, Int, Var};

use crate::kernel::Printer;

impl Printer<'_> {
    /// The line that goes at the start of a loop's body, if it is the innermost of such a product.
    pub fn read_ahead(&self, own: &For) -> Option<String> {
        let is_innermost = own.body.iter().all(|stmt| matches!(stmt, Stmt::Block(_)));
        let blocks = is_innermost.then(|| Stmt::blocks(&own.body))?;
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
        (rows > 0).then(|| format!("fetch({}, {});", self.buffers[load.buffer.0], self.index(&ahead)))
    }
}
