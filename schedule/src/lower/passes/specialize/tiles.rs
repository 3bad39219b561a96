//! Specializes the tensorized loops of a CPU's kernel.
//!
//! The three loops around a term become one block, whose tails are checks. The two loops that clear a tile or write it back become
//! a loop over rows of vectors.

use tenweft_te::ir::Index;

use super::Context;
use crate::lower::ir::{Axis, Block, For, LoopKind, Stmt, Teamwork, TileProduct};

impl Context<'_> {
    /// `rows` is the outermost tensorized loop.
    pub(super) fn tensorize(&self, rows: &For) -> Vec<Stmt> {
        let mut loops = vec![rows];
        while let [Stmt::For(inner)] = &loops[loops.len() - 1].body[..] {
            loops.push(inner);
        }
        match (&loops[..], &loops[loops.len() - 1].body[..]) {
            (&[rows, columns, depth], [Stmt::Block(term)]) => {
                let block = self.tile_product([rows, columns, depth], term);
                // A product that a rewrite made may lie in any way. The pass `check-matrices` reports a user's.
                if TileProduct::of(&block).is_some() || term.code.dot_count() == 0 {
                    return vec![Stmt::Block(block)];
                }
                let vectors = self.in_vectors(columns, term);
                let inner = Stmt::For(For::new(depth.var, depth.end.clone(), LoopKind::Serial, vectors));
                self.serially(rows, vec![inner])
            }
            (&[rows, columns], [Stmt::Block(block)]) => self.serially(rows, self.in_vectors(columns, block)),
            // An instruction cannot test a condition that is no tail.
            _ => {
                let mut body = rows.body.clone();
                Stmt::walk_mut(&mut body, &mut |stmt| {
                    if let Stmt::For(inner) = stmt {
                        inner.kind = LoopKind::Serial;
                    }
                });
                self.serially(rows, body)
            }
        }
    }

    fn serially(&self, for_loop: &For, body: Vec<Stmt>) -> Vec<Stmt> {
        self.stmt(&Stmt::For(For::new(for_loop.var, for_loop.end.clone(), LoopKind::Serial, body)))
    }

    /// Loops over lanes that together are the loop over the `columns`.
    fn in_vectors(&self, columns: &For, block: &Block) -> Vec<Stmt> {
        let lanes = self.target.vector_bytes() / TileProduct::WORD_BYTES;
        let vector = |first: usize| {
            let shifted = |var| (var == columns.var).then(|| Index::from(var) + first);
            let body = Stmt::substituted(&[Stmt::Block(block.clone())], &shifted);
            Stmt::For(For::new(columns.var, (&columns.end - first).lesser(lanes), LoopKind::Lanes(lanes), body))
        };
        (0..axis_of(columns).count).step_by(lanes).map(vector).collect()
    }

    fn tile_product(&self, loops: [&For; 3], term: &Block) -> Block {
        let mut facts = self.facts.clone();
        let mut tails = Vec::new();
        for for_loop in loops {
            axis_of(for_loop).declare(&mut facts);
            let tail = self.facts.resolve(&self.in_this_iteration(&for_loop.end)) - 1 - for_loop.var;
            tails.extend(tail.conjuncts().into_iter().filter(|part| !facts.proves(part)));
        }
        let mut active = facts.clone();
        for tail in &tails {
            active.assume(tail);
        }
        let mut block = self.with_facts(facts).block(term, &active, &[]);
        for store in &mut block.stores {
            store.checks.extend_from_slice(&tails);
        }
        Block { teamwork: Teamwork::Tile(loops.map(axis_of)), ..block }
    }
}

fn axis_of(for_loop: &For) -> Axis {
    let LoopKind::Tensorized(count) = for_loop.kind else { unreachable!("only tensorized loops lie inside one") };
    Axis { var: for_loop.var, count }
}
