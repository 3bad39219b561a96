//! Chooses the conditions that a statement gets separate versions for.
//!
//! A good condition is one under which a whole tile is full, or a guard holds all over the tile. A tile is the unrolled loops
//! and the lanes. For `for lane in 0..min(8, n - 8 * i)`, that is `n - 8 * i - 8 >= 0`.

use tenweft_te::ir::{Facts, Index, Int, Kind, Var};

use crate::lower::ir::{Access, For, LoopKind, Stmt};

/// Each condition doubles the code. Four cover tails on two axes and both sides of a padded axis.
const MAX_CONDITIONS: usize = 4;
/// The most values in all versions of a statement.
const MAX_SIZE: usize = 4096;
/// The values that one lane of a guarded, strided load is worth.
const LANE_WEIGHT: usize = 8;

/// A block of this cost gets a version for where a mask hides all of it.
const MIN_HIDDEN_COST: usize = 16;

/// An undecided condition on the variables in scope that is worth two versions of `stmt`, and is not among the `chosen`.
pub(super) fn choose(stmt: &Stmt, facts: &Facts, chosen: &[Index]) -> Option<Index> {
    // A statement that holds several stages gets no versions, so that one stage's tails do not copy the others.
    let blocks = stmt.inner_blocks();
    if blocks.iter().any(|block| block.owner != blocks[0].owner) || stmt.needs_convergence() || walks_registers(stmt) {
        return None;
    }
    if chosen.len() >= MAX_CONDITIONS
        || size(stmt).saturating_add(weight_of_guards(stmt)) > MAX_SIZE >> (chosen.len() + 1)
    {
        return None;
    }

    let mut candidates = Candidates::default();
    candidates.gather(stmt, &Facts::default());
    for candidate in candidates.tails.iter().chain(&candidates.guards).flat_map(Index::conjuncts) {
        if candidate.vars().into_iter().all(|var| facts.declares(var)) {
            let condition = facts.simplify(&candidate);
            if !chosen.contains(&condition) && facts.decide(&condition).is_none() {
                return Some(condition);
            }
        }
    }
    None
}

fn walks_registers(stmt: &Stmt) -> bool {
    matches!(stmt, Stmt::For(For { kind: LoopKind::Registers(_), .. })) || stmt.bodies().flatten().any(walks_registers)
}

/// The number of values in a statement, once its loops are unrolled.
pub(super) fn size(stmt: &Stmt) -> usize {
    match stmt {
        Stmt::Block(block) => block.code.nodes.len(),
        Stmt::For(_) | Stmt::If(_) | Stmt::Allocate(_) => sum_inside(stmt, size),
        _ => 1,
    }
}

/// What a statement's guarded, strided loads add to its size. Each becomes masks or branches, which the C compiler is slow over.
fn weight_of_guards(stmt: &Stmt) -> usize {
    let Stmt::For(For { var, kind: LoopKind::Lanes(count), body, .. }) = stmt else {
        return sum_inside(stmt, weight_of_guards);
    };
    let loads = Stmt::blocks(body).into_iter().flat_map(|block| block.code.reads());
    loads.filter(|load| !load.checks.is_empty() && is_strided(load, *var)).count() * count * LANE_WEIGHT
}

/// Whether the lanes of `load` are neither one element nor neighbours.
fn is_strided(load: &Access, lane: Var) -> bool {
    !load.offset().stride(lane).is_some_and(|stride| stride.is(0) || stride.is(1))
}

/// Adds up `measure` over the statements directly inside `stmt`, once for each copy that unrolling makes.
fn sum_inside(stmt: &Stmt, measure: fn(&Stmt) -> usize) -> usize {
    let once = stmt.bodies().flatten().map(measure).fold(0, usize::saturating_add);
    match stmt {
        Stmt::For(For { kind: LoopKind::Unrolled(count), .. }) => once.saturating_mul(*count),
        _ => once,
    }
}

/// Whether a condition rises along one loop and falls along another. It then fails for a large share of the iterations.
fn is_diagonal(condition: &Index) -> bool {
    let strides: Vec<Int> =
        condition.vars().into_iter().filter_map(|var| condition.stride(var)?.as_constant()).collect();
    strides.iter().any(|&stride| stride > 0) && strides.iter().any(|&stride| stride < 0)
}

/// Conditions that hold all over a tile, innermost first.
#[derive(Default)]
struct Candidates {
    /// Under each of these, a loop is full or an `if` is taken.
    tails: Vec<Index>,
    /// Under each of these, a load's check or a condition in the code holds.
    guards: Vec<Index>,
}

impl Candidates {
    /// `tile` has the ranges of the unrolled loops and lanes around `stmt`.
    fn gather(&mut self, stmt: &Stmt, tile: &Facts) {
        match stmt {
            Stmt::For(For { var, end, kind: LoopKind::Unrolled(count) | LoopKind::Lanes(count), .. }) => {
                self.gather_inside(stmt, &tile.within(*var, &(*count).into()));
                self.tails.extend(tile.lower_bound(&(end - *count)));
            }
            Stmt::If(guard) => {
                self.gather_inside(stmt, tile);
                self.tails.extend(tile.lower_bound(&guard.condition));
            }
            Stmt::Block(block) => {
                for check in block.code.reads().flat_map(|load| &load.checks) {
                    self.guards.extend(tile.lower_bound(check));
                }
                for node in &block.code.nodes {
                    if let Kind::Holds(condition) = &node.kind {
                        self.guards.extend(tile.lower_bound(condition));
                        if block.code.cost() >= MIN_HIDDEN_COST && is_diagonal(condition) {
                            self.guards.extend(tile.lower_bound(&condition.complement()));
                        }
                    }
                }
            }
            _ => self.gather_inside(stmt, tile),
        }
    }

    fn gather_inside(&mut self, stmt: &Stmt, tile: &Facts) {
        for inner in stmt.bodies().flatten() {
            self.gather(inner, tile);
        }
    }
}
