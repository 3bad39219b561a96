//! Joins the iterations of an unrolled loop into one block, if each is a long chain of arithmetic.
//!
//! A processor looks only so far ahead for work. With all loads before all stores, the C compiler may mix the chains.
//!
//! ```text
//! y[lane] = exp(x[lane])                  y[lane], y[8 + lane] = exp(x[lane]), exp(x[8 + lane])
//! y[8 + lane] = exp(x[8 + lane])
//! ```
//!
//! The long terms of a tile take turns, step by step. What they share, such as a decoded weight, then needs a register only briefly.

use tenweft_te::ir::{Builder, Kind, Op, Value};

use crate::lower::ir::{Access, Block, Stmt};

/// A chain is long from the cost of one function such as `exp` on.
const MIN_COST: usize = 16;

pub(super) fn join(iterations: Vec<Stmt>) -> Vec<Stmt> {
    let blocks: Vec<&Block> = iterations.iter().filter_map(Stmt::as_block).collect();
    let is_alike =
        |block: &&Block| block.lanes.is_some() && block.lanes == blocks[0].lanes && block.owner == blocks[0].owner;
    if blocks.len() < 2 || blocks.len() < iterations.len() || !blocks.iter().all(is_alike) {
        return iterations;
    }
    let lengths = blocks.iter().map(|block| block.code.nodes.len()).enumerate();
    let mut nodes: Vec<(usize, usize)> =
        lengths.flat_map(|(block, length)| (0..length).map(move |node| (block, node))).collect();
    if are_long_terms(&blocks) {
        let turns: Vec<Vec<usize>> = blocks.iter().map(|block| turns(block)).collect();
        nodes.sort_by_key(|&(block, node)| turns[block][node]);
    } else if !are_long_maps(&blocks) {
        return iterations;
    }

    let mut builder = Builder::default();
    let mut values: Vec<Vec<Value>> = vec![Vec::new(); blocks.len()];
    for (block, node) in nodes {
        let value = builder.copy(&blocks[block].code.nodes[node], &values[block], |builder, leaf| {
            builder.push(leaf.dtype, leaf.kind.clone())
        });
        values[block].push(value);
    }
    let mut results = Vec::new();
    let mut stores = Vec::new();
    for (block, values) in blocks.iter().zip(&values) {
        results.extend(block.code.results.iter().map(|result| values[result.0]));
        stores.extend_from_slice(&block.stores);
    }
    vec![Stmt::Block(Block { code: builder.finish(results), stores, ..*blocks[0] })]
}

/// Whether the blocks are long, and none reads a buffer that any of them writes.
fn are_long_maps(blocks: &[&Block]) -> bool {
    let mut stores = blocks.iter().flat_map(|block| &block.stores);
    blocks.iter().all(|block| block.code.cost() >= MIN_COST)
        && stores.all(|store| !blocks.iter().any(|block| block.reads(store.buffer)))
}

/// Whether each block adds a chain of products to whole vectors of sums, which no other block touches.
fn are_long_terms(blocks: &[&Block]) -> bool {
    let is_long = |block: &&Block| {
        let multiply_adds = block.code.nodes.iter().filter(|node| matches!(node.kind, Kind::Apply(Op::Fma, _))).count();
        block.code.dot_count() > block.stores.len() || multiply_adds >= MIN_COST * block.stores.len()
    };
    let sums: Vec<&Access> = blocks.iter().flat_map(|block| &block.stores).collect();
    let lanes = blocks[0].lanes.map_or(1, |lanes| lanes.count as i128);
    let are_apart = |first: &Access, second: &Access| {
        (first.offset() - second.offset()).as_constant().is_some_and(|gap| gap.abs() >= lanes)
    };
    let updates_own_sums = |block: &&Block| {
        let mut loads = block.code.reads().filter(|load| load.buffer == sums[0].buffer).peekable();
        loads.peek().is_some() && loads.all(|load| block.stores.contains(load))
    };
    blocks.iter().all(is_long)
        && blocks.iter().all(updates_own_sums)
        && sums.iter().enumerate().all(|(position, sum)| {
            let is_vector =
                blocks[0].lanes.and_then(|lanes| sum.offset().stride(lanes.var)).is_some_and(|stride| stride.is(1));
            is_vector && sum.buffer == sums[0].buffer && sums[..position].iter().all(|earlier| are_apart(earlier, sum))
        })
}

/// For each node, the turn in which it is computed. A turn ends once each of the block's sums has had one more product.
fn turns(block: &Block) -> Vec<usize> {
    let nodes = &block.code.nodes;
    // Halves that a dot widens at once would only take a register while they waited for their turn.
    let mut is_widened = vec![false; nodes.len()];
    for node in nodes {
        if let Kind::Apply(Op::Dot(_), operands) = &node.kind {
            is_widened[operands[0].0] = true;
        }
    }
    let mut products = 0;
    let mut turns = Vec::new();
    for (node, is_widened) in nodes.iter().zip(is_widened) {
        turns.push(products / block.stores.len());
        if matches!(node.kind, Kind::Apply(Op::Fma | Op::Dot(_), _)) && !is_widened {
            products += 1;
        }
    }
    turns
}
