//! Joins the iterations of an unrolled loop into one block, if each is a long chain of arithmetic.
//!
//! A processor looks only so far ahead for work. With all loads before all stores, the C compiler may mix the chains.

use tenweft_te::ir::Builder;

use super::ir::{Block, Stmt};

/// That of one function such as `exp`.
const MIN_COST: usize = 16;

pub(super) fn joined(iterations: Vec<Stmt>) -> Vec<Stmt> {
    let blocks = Stmt::blocks(&iterations);
    let is_long = |stmt: &Stmt| matches!(stmt, Stmt::Block(own) if own.code.cost() >= MIN_COST && own.lanes.is_some());
    let are_alike = || blocks.iter().all(|own| own.lanes == blocks[0].lanes && own.owner == blocks[0].owner);
    let is_read = |buffer| blocks.iter().any(|block| block.code.reads().any(|load| load.buffer == buffer));
    let are_apart = || blocks.iter().flat_map(|block| &block.stores).all(|store| !is_read(store.buffer));
    if blocks.len() < 2 || !iterations.iter().all(is_long) || !are_alike() || !are_apart() {
        return iterations;
    }
    let mut builder = Builder::default();
    let mut copy =
        |block: &&Block| builder.splice(&block.code, |builder, node| builder.push(node.dtype, node.kind.clone()));
    let results = blocks.iter().flat_map(&mut copy).collect();
    let stores = blocks.iter().flat_map(|block| block.stores.clone()).collect();
    vec![Stmt::Block(Block { code: builder.finish(results), stores, ..*blocks[0] })]
}
