//! Joins the iterations of an unrolled loop into one block, if each is a long chain of arithmetic.
//!
//! A processor looks only so far ahead for work. With all loads before all stores, the C compiler may mix the chains.
//!
//! ```text
//! y[lane] = exp(x[lane])                  y[lane], y[8 + lane] = exp(x[lane]), exp(x[8 + lane])
//! y[8 + lane] = exp(x[8 + lane])
//! ```

use tenweft_te::ir::Builder;

use crate::lower::ir::{Block, Stmt};

/// A chain is long from the cost of one function such as `exp` on.
const MIN_COST: usize = 16;

pub(super) fn join(iterations: Vec<Stmt>) -> Vec<Stmt> {
    let blocks: Vec<&Block> = iterations.iter().filter_map(Stmt::as_block).collect();
    if blocks.len() < 2 || blocks.len() < iterations.len() || !can_join(&blocks) {
        return iterations;
    }
    let mut builder = Builder::default();
    let mut results = Vec::new();
    let mut stores = Vec::new();
    for block in &blocks {
        results.extend(builder.splice(&block.code, |builder, leaf| builder.push(leaf.dtype, leaf.kind.clone())));
        stores.extend_from_slice(&block.stores);
    }
    vec![Stmt::Block(Block { code: builder.finish(results), stores, ..*blocks[0] })]
}

/// Whether the blocks are long vector code of one stage, and none reads a buffer that any of them writes.
fn can_join(blocks: &[&Block]) -> bool {
    let first = blocks[0];
    let is_long_and_alike =
        |block: &&Block| block.code.cost() >= MIN_COST && block.lanes == first.lanes && block.owner == first.owner;
    let mut stores = blocks.iter().flat_map(|block| &block.stores);
    first.lanes.is_some()
        && blocks.iter().all(is_long_and_alike)
        && stores.all(|store| !blocks.iter().any(|block| block.reads(store.buffer)))
}
