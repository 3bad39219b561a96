//! Chooses the conditions that a statement gets separate versions for.

use tenweft_te::ir::{Facts, Index, Kind};

use super::ir::{Access, For, LoopKind, Stmt};

/// Each condition doubles the code. Four cover tails on two axes and both sides of a padded one.
const MAX_CONDITIONS: usize = 4;
/// The most values in all versions of a statement.
const MAX_SIZE: usize = 4096;
/// The values that one lane of a guarded, strided load is worth.
const LANE_WEIGHT: usize = 8;

/// The number of values in a statement, once its loops are unrolled.
pub(super) fn size(stmt: &Stmt) -> usize {
    let total = |body: &[Stmt]| body.iter().map(size).fold(0, usize::saturating_add);
    match stmt {
        Stmt::For(For { kind: LoopKind::Unrolled(count), body, .. }) => total(body).saturating_mul(*count),
        Stmt::For(For { body, .. }) | Stmt::Allocate { body, .. } | Stmt::If { then: body, .. } => total(body),
        Stmt::Block(block) => block.code.nodes.len(),
        Stmt::Define { .. } | Stmt::Sync(_) => 1,
    }
}

/// What a statement's guarded loads add to its size. Each becomes masks or branches, which the C compiler is slow over.
fn guards_weight(stmt: &Stmt) -> usize {
    let total = |body: &[Stmt]| body.iter().map(guards_weight).fold(0, usize::saturating_add);
    match stmt {
        Stmt::For(For { var, kind: LoopKind::Lanes(count), body, .. }) => {
            let loads = Stmt::blocks(body).into_iter().flat_map(|block| block.code.reads());
            let is_by_lane = |load: &&Access| !load.offset().stride(*var).is_some_and(|it| it.is(0) || it.is(1));
            loads.filter(|load| !load.checks.is_empty()).filter(is_by_lane).count() * count * LANE_WEIGHT
        }
        Stmt::For(For { kind: LoopKind::Unrolled(count), body, .. }) => total(body).saturating_mul(*count),
        Stmt::For(For { body, .. }) | Stmt::Allocate { body, .. } | Stmt::If { then: body, .. } => total(body),
        Stmt::Block(_) | Stmt::Define { .. } | Stmt::Sync(_) => 0,
    }
}

/// An open condition, on the variables in scope, under which a tile is full or a guard holds all over it.
///
/// A statement that holds several stages has none, so that one stage's tails do not copy the others.
pub(super) fn choose(stmt: &Stmt, facts: &Facts, chosen: &[Index]) -> Option<Index> {
    let blocks = Stmt::blocks(std::slice::from_ref(stmt));
    let is_one_stage = blocks.iter().all(|block| block.owner == blocks[0].owner) && !stmt.needs_convergence();
    if !is_one_stage
        || chosen.len() >= MAX_CONDITIONS
        || size(stmt).saturating_add(guards_weight(stmt)) > MAX_SIZE >> (chosen.len() + 1)
    {
        return None;
    }
    let (mut tails, mut guards) = (Vec::new(), Vec::new());
    gather(stmt, &Facts::default(), &mut tails, &mut guards);
    let in_scope = |condition: &Index| condition.vars().into_iter().all(|var| facts.declares(var));
    let candidates = tails.iter().chain(&guards).flat_map(Index::conjuncts).filter(in_scope);
    candidates.map(|condition| facts.simplify(&condition)).find(|it| !chosen.contains(it) && facts.decide(it).is_none())
}

/// `tile` has the ranges of the unrolled loops and lanes around `stmt`.
fn gather(stmt: &Stmt, tile: &Facts, tails: &mut Vec<Index>, guards: &mut Vec<Index>) {
    let mut descend = |body: &[Stmt], tile: &Facts| body.iter().for_each(|inner| gather(inner, tile, tails, guards));
    match stmt {
        Stmt::For(For { var, end, kind: LoopKind::Unrolled(count) | LoopKind::Lanes(count), body, .. }) => {
            descend(body, &tile.within(*var, &(*count).into()));
            tails.extend(tile.lower_bound(&(end - *count)));
        }
        Stmt::For(For { body, .. }) | Stmt::Allocate { body, .. } => descend(body, tile),
        Stmt::If { condition, then, .. } => {
            descend(then, tile);
            tails.extend(tile.lower_bound(condition));
        }
        Stmt::Define { .. } | Stmt::Sync(_) => {}
        Stmt::Block(block) => {
            let checks = block.code.reads().flat_map(|load| &load.checks).cloned();
            let tested = block
                .code
                .nodes
                .iter()
                .filter_map(|node| if let Kind::Holds(it) = &node.kind { Some(it.clone()) } else { None });
            guards.extend(checks.chain(tested).filter_map(|condition| tile.lower_bound(&condition)));
        }
    }
}
