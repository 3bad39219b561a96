//! Shortens an instance's loops to the iterations that [matter](tenweft_te::ir::Stage::relevant).
//!
//! ```text
//! relevant where i - j >= 0        for io:
//!                                    for j in 0..min(n, 6 * io + 6):
//!                                      for ii in 0..6: ...
//! ```
//!
//! An iteration is left out only if nothing inside it matters, so tiles stay whole, and no sum changes its order.

use tenweft_te::ir::{Facts, Index, Stage};

use super::nest::LoopNest;
use crate::lower::ir::{For, LoopKind, Stmt};

/// A stage's conditions of relevance, in terms of an instance's loops.
#[derive(Clone, Default)]
pub(super) struct Relevance {
    of_results: Vec<Index>,
    /// These shorten only the reduction's loops, since a result must be stored even if none of its terms matters.
    of_terms: Vec<Index>,
}

impl Relevance {
    /// `axes` has the value of each of the stage's axes.
    pub fn new(stage: &Stage, axes: &[Index]) -> Self {
        let mut relevance = Self::default();
        for condition in &stage.relevant {
            let is_of_terms = condition.vars().iter().any(|var| var.0 as usize >= stage.shape.len());
            let list = if is_of_terms { &mut relevance.of_terms } else { &mut relevance.of_results };
            list.push(condition.at(axes));
        }
        relevance
    }
}

/// Shortens the loop that `wrapped` consists of, which is the level at `position`.
pub(super) fn shorten(wrapped: &mut [Stmt], nest: &LoopNest, position: usize, relevance: &Relevance) {
    let level = &nest.levels[position];
    let [Stmt::For(For { var, end, kind: LoopKind::Serial, body, .. })] = wrapped else { return };
    if level.loop_var() != Some(*var) {
        return;
    }
    let mut inside = Facts::default();
    for inner in nest.levels[position + 1..].iter().filter_map(|inner| inner.as_loop()) {
        inside.declare(inner.var, &0.into(), &inner.limit);
    }
    for condition in if level.reduces { &relevance.of_terms } else { &relevance.of_results } {
        let Some(at_best) = inside.upper_bound(condition) else { continue };
        match at_best.stride(*var).and_then(|stride| stride.as_constant()) {
            Some(stride @ ..=-1) => *end = end.lesser(at_best.with(*var, 0).floor_div(-stride) + 1),
            Some(1..) => *body = Stmt::guarded([at_best], std::mem::take(body)),
            _ => {}
        }
    }
}
