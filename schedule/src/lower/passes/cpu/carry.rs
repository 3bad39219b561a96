//! The pass `carry`: keeps in a variable what one iteration of a loop stores and the next one loads, as a scan does.
//!
//! A load waits several cycles for the store before it, which is longer than the arithmetic of most scans takes.
//!
//! ```text
//! for j in 1..n:                          with previous:
//!   y[j] = add(y[j - 1], y[j])              previous[0] = y[0]
//!                                           for j in 1..n:
//!                                             y[j], previous[0] = add(previous[0], y[j])
//! ```

use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Builder, Facts, Index, Kind};

use crate::lower::ir::{Access, Block, Buffer, BufferId, For, Kernel, Label, Place, Stmt};

pub(crate) fn run(kernel: &mut Kernel, _: &Target) -> Result<()> {
    let facts = kernel.facts();
    rewrite(&mut kernel.body, &facts, &mut kernel.buffers);
    Ok(())
}

/// `facts` has the ranges of the loops around `body`.
fn rewrite(body: &mut [Stmt], facts: &Facts, buffers: &mut Vec<Buffer>) {
    for stmt in body {
        let Stmt::For(for_loop) = stmt else {
            for inner in stmt.bodies_mut() {
                rewrite(inner, facts, buffers);
            }
            continue;
        };
        let mut inside = facts.clone();
        inside.declare(for_loop.var, &for_loop.start, &for_loop.end);
        match with_carried_values(for_loop, &inside, buffers) {
            Some(carried) => *stmt = carried,
            None => rewrite(&mut for_loop.body, &inside, buffers),
        }
    }
}

/// `None` unless the loop is straight-line code in which some block loads what it stored in the iteration before.
fn with_carried_values(for_loop: &For, inside: &Facts, buffers: &mut Vec<Buffer>) -> Option<Stmt> {
    let blocks: Vec<&Block> = for_loop.body.iter().map(Stmt::as_block).collect::<Option<_>>()?;
    let mut variables = Vec::new();
    let mut statements = Vec::new();
    let mut new_loop = for_loop.clone();
    for (position, block) in blocks.iter().enumerate() {
        let Some(load) = carried_load(&blocks, position, for_loop, inside) else { continue };
        let dtype = buffers[load.buffer.0].dtype;
        buffers.push(Buffer::new(Label("previous".to_owned()), dtype, Place::Stack { elements: 1 }));
        let variable = Access::new(BufferId(buffers.len() - 1), vec![0.into()]);
        variables.push(variable.buffer);

        let mut builder = Builder::default();
        let first = builder.push(dtype, Kind::Read(load.map(|index| index.with(for_loop.var, &for_loop.start))));
        statements.push(Stmt::Block(Block::new(builder.finish(vec![first]), vec![variable.clone()], block.owner)));

        let mut carrying = block.map(Index::clone, |access| if *access == load { &variable } else { access }.clone());
        carrying.code.results.push(carrying.code.results[0]);
        carrying.stores.push(variable);
        new_loop.body[position] = Stmt::Block(carrying);
    }
    if variables.is_empty() {
        return None;
    }
    statements.push(Stmt::For(new_loop));
    Some(Stmt::branch(&for_loop.end - &for_loop.start - 1, vec![Stmt::allocate(variables, statements)], Vec::new()))
}

/// The load of what the block at `position` stored in the iteration before, if no other store can come between the two.
fn carried_load(blocks: &[&Block], position: usize, for_loop: &For, inside: &Facts) -> Option<Access> {
    let block = blocks[position];
    let [store] = &block.stores[..] else { return None };
    let moves_on = |access: &Access| access.offset().stride(for_loop.var).is_some_and(|stride| stride.is(1));
    let load = Access::new(store.buffer, vec![store.offset() - 1]);
    let is_plain = block.lanes.is_none() && store.checks.is_empty() && block.code.lookups().next().is_none();
    if !is_plain || !moves_on(store) || !block.direct_loads().any(|other| *other == load) {
        return None;
    }
    let keeps_away = |other_block: &Block| {
        let mut others = other_block.stores.iter().filter(|other| other.buffer == store.buffer);
        other_block.lanes.is_none()
            && others.all(|other| {
                let distance = other.offset() - store.offset();
                moves_on(other) && (inside.proves(&(&distance - 1)) || inside.proves(&(-distance - 2)))
            })
    };
    let mut other_blocks = blocks[..position].iter().chain(&blocks[position + 1..]);
    other_blocks.all(|other| keeps_away(other)).then_some(load)
}
