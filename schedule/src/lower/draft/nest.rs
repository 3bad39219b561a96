//! The levels of an instance with the conditions on them, and the loops that they put around a body.
//!
//! Each condition is tested as far out as it can be, and becomes a loop's end where possible:
//!
//! ```text
//! io < 3, ii < 8, and 8 * io + ii < 20            for io in 0..3:
//!                                                   for ii in 0..min(8, 20 - 8 * io): body
//! ```
//!
//! The exception is a condition that uses a thread's variable. It is *postponed* until the last level that holds a barrier is
//! passed, so that all threads reach every barrier.

use tenweft_te::ir::{Index, Int, Var};

use super::gpu::Threads;
use super::levels::{FullLoop, Level};
use crate::lower::ir::{Axis, For, LoopKind, Stmt};

/// A *position* is the number of a level, from the outermost. The position after the last level is that of the innermost block.
#[derive(Clone)]
pub(super) struct LoopNest {
    pub levels: Vec<Level>,
    /// The variables that a task's number sets, slowest first.
    pub grid: Vec<Var>,
    /// An iteration runs where all of these hold.
    pub conditions: Vec<Index>,
    /// Those conditions that cut off terms which are 0 anyway, so that an unrolled loop need not test them.
    pub harmless: Vec<Index>,
    /// The block's threads, if they run the instance together.
    pub threads: Threads,
    /// The levels before this position hold barriers, so all threads of a block must run them alike.
    pub converged: usize,
    /// The variables of a matrix instruction, which cannot test conditions.
    pub matrix_vars: Vec<Var>,
}

/// Which of an instance's conditions a piece of code tests.
#[derive(Clone, Copy)]
pub(super) enum Tested {
    All,
    /// The conditions on the reduction's loops.
    Reduction,
    /// The other conditions.
    Spatial,
}

impl LoopNest {
    pub fn new(levels: Vec<Level>, grid: Vec<Var>, conditions: Vec<Index>) -> Self {
        Self {
            levels,
            grid,
            conditions,
            harmless: Vec::new(),
            threads: Threads::default(),
            converged: 0,
            matrix_vars: Vec::new(),
        }
    }

    /// The innermost level, if it runs over lanes.
    pub fn lanes(&self) -> Option<Axis> {
        match self.levels.last()? {
            Level { var: Some(var), kind: Some(LoopKind::Lanes(count)), .. } => Some(Axis { var: *var, count: *count }),
            _ => None,
        }
    }

    /// Whether the vectorized loop belongs to the reduction.
    pub fn reduces_lanes(&self) -> bool {
        self.lanes().is_some() && self.levels.last().is_some_and(|level| level.reduces)
    }

    /// Whether the last three levels are a matrix instruction of a CPU.
    pub fn is_tensorized_for_cpu(&self) -> bool {
        self.levels.last().is_some_and(|level| matches!(level.kind, Some(LoopKind::Tensorized(_))))
    }

    /// The threads that share a loop of the reduction.
    pub fn reducing_threads(&self) -> impl Iterator<Item = Var> {
        self.levels.iter().filter(|level| level.reduces).filter_map(|level| level.thread)
    }

    pub fn has_reducing_threads(&self) -> bool {
        self.reducing_threads().next().is_some()
    }

    /// The position after the last level that `matches`, or 0 if none does.
    pub fn position_after_last(&self, matches: impl Fn(&Level) -> bool) -> usize {
        self.levels.iter().rposition(matches).map_or(0, |last| last + 1)
    }

    pub fn is_of_reduction(&self, condition: &Index) -> bool {
        let reducing = self.levels.iter().filter(|level| level.reduces);
        reducing.flat_map(|level| [level.var, level.thread]).flatten().any(|var| condition.uses(var))
    }

    /// The conditions that can be tested outside all loops.
    pub fn outer_conditions(&self) -> Vec<Index> {
        let is_outer = |condition: &&Index| !self.diverges(condition, 0) && !self.varies_from(condition, 0);
        self.testable(Tested::All).filter(is_outer).cloned().collect()
    }

    /// The conditions that differ between threads, and are tested just after the last level with a barrier.
    pub fn postponed_conditions(&self, tested: Tested) -> Vec<Index> {
        let is_postponed =
            |condition: &&Index| self.diverges(condition, 0) && !self.varies_from(condition, self.converged);
        self.testable(tested).filter(is_postponed).cloned().collect()
    }

    /// Puts `body` in the loop at `position`, if that level is a loop, and tests the conditions that belong there.
    pub fn wrap(&self, position: usize, body: Vec<Stmt>, tested: Tested) -> Vec<Stmt> {
        let Some(FullLoop { var, limit: mut end, kind }) = self.levels[position].as_loop() else { return body };
        let mut guards = Vec::new();
        for condition in self.testable(tested) {
            let is_needless = matches!(kind, LoopKind::Unrolled(_)) && self.harmless.contains(condition);
            if !condition.uses(var) || self.diverges(condition, position) || is_needless {
                continue;
            }
            let inner_vars: Vec<Var> = self.loop_vars(position + 1).filter(|&inner| condition.uses(inner)).collect();
            if let Some(bound) = first_failure(condition, var, &inner_vars) {
                end = end.lesser(bound);
            } else if inner_vars.is_empty() {
                guards.push(condition.clone());
            }
        }
        vec![Stmt::For(For::new(var, end, kind, Stmt::guarded(guards, body)))]
    }

    /// Puts `body` in the loops from `position` on that are not the reduction's, with their tails cut off.
    pub fn wrap_spatial(&self, position: usize, mut body: Vec<Stmt>) -> Vec<Stmt> {
        if position < self.converged {
            body = Stmt::guarded(self.postponed_conditions(Tested::Spatial), body);
        }
        for inner in (position..self.levels.len()).rev() {
            if !self.levels[inner].reduces {
                body = self.wrap(inner, body, Tested::Spatial);
            }
        }
        body
    }

    /// Puts `body` in the loops over the whole tile at `position`.
    pub fn wrap_tile(&self, position: usize, mut body: Stmt) -> Stmt {
        for tile_loop in self.tile_loops(position).rev() {
            body = tile_loop.around(body);
        }
        body
    }

    /// The loops from `position` on that are not the reduction's, without their tails cut off.
    pub fn tile_loops(&self, position: usize) -> impl DoubleEndedIterator<Item = FullLoop> {
        self.levels[position..].iter().filter(|level| !level.reduces).filter_map(Level::as_loop)
    }

    fn testable(&self, tested: Tested) -> impl Iterator<Item = &Index> {
        self.conditions.iter().filter(move |condition| {
            let is_wanted = match tested {
                Tested::All => true,
                Tested::Reduction => self.is_of_reduction(condition),
                Tested::Spatial => !self.is_of_reduction(condition),
            };
            is_wanted && !self.matrix_vars.iter().any(|&var| condition.uses(var))
        })
    }

    /// Whether testing `condition` at `position` could keep some threads from a barrier.
    fn diverges(&self, condition: &Index, position: usize) -> bool {
        position < self.converged && self.threads.are_used_by(condition)
    }

    /// Whether a loop from `position` on changes `condition`.
    fn varies_from(&self, condition: &Index, position: usize) -> bool {
        self.loop_vars(position).any(|var| condition.uses(var))
    }

    fn loop_vars(&self, from: usize) -> impl Iterator<Item = Var> {
        self.levels[from..].iter().filter_map(Level::loop_var)
    }
}

/// The value of `var` from which on `condition` fails for all values of the `inner_vars`.
///
/// There is one if the condition falls along all those variables: where their first iteration fails, so do the rest.
fn first_failure(condition: &Index, var: Var, inner_vars: &[Var]) -> Option<Index> {
    let fall = fall_along(condition, var)?;
    if inner_vars.iter().any(|&inner| fall_along(condition, inner).is_none()) {
        return None;
    }
    let at_start = condition.substitute(|other| (other == var || inner_vars.contains(&other)).then(Index::default));
    Some(at_start.floor_div(fall) + 1)
}

/// By how much `condition` falls in each step of `var`, if that is a positive constant.
fn fall_along(condition: &Index, var: Var) -> Option<Int> {
    let stride = condition.stride(var)?.as_constant()?;
    (stride < 0).then_some(-stride)
}
