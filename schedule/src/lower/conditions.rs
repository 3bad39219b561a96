//! Where an instance tests each of its conditions: as far out as it can, unless that would keep some threads from a barrier.

use tenweft_te::ir::{Index, Var};

use super::instance::Instance;
use super::ir::{LoopKind, Teamwork};

/// Which of an instance's conditions a piece of code tests.
#[derive(Clone, Copy)]
pub(super) enum Tested {
    All,
    /// Those on the reduction's loops.
    Reduction,
    /// The rest.
    Spatial,
}

impl Instance<'_> {
    pub fn is_of_reduction(&self, condition: &Index) -> bool {
        let reducing = self.levels.iter().filter(|level| level.reduces);
        reducing.flat_map(|level| [level.var, level.thread]).flatten().any(|var| condition.uses(var))
    }

    /// Leaves out those on a matrix instruction's variables, which it cannot test.
    fn tested(&self, tested: Tested) -> impl Iterator<Item = &Index> {
        let matrix = if let Teamwork::Matrix(matrix) = &self.teamwork { Some(matrix.axes()) } else { None };
        self.conditions.iter().filter(move |condition| {
            matrix.iter().flatten().all(|axis| !condition.uses(axis.var))
                && match tested {
                    Tested::All => true,
                    Tested::Reduction => self.is_of_reduction(condition),
                    Tested::Spatial => !self.is_of_reduction(condition),
                }
        })
    }

    /// The conditions that can be tested outside all loops.
    pub fn outer_conditions(&self) -> Vec<Index> {
        let is_outer =
            |condition: &&Index| !self.diverges(condition, 0) && self.loop_vars(0).all(|var| !condition.uses(var));
        self.tested(Tested::All).filter(is_outer).cloned().collect()
    }

    /// The conditions that differ between threads, and had to wait for the last barrier.
    pub fn postponed_conditions(&self, tested: Tested) -> Vec<Index> {
        let is_postponed = |condition: &&Index| {
            self.diverges(condition, 0) && self.loop_vars(self.converged).all(|var| !condition.uses(var))
        };
        self.tested(tested).filter(is_postponed).cloned().collect()
    }

    /// Whether testing `condition` at `position` could keep some threads from a barrier.
    fn diverges(&self, condition: &Index, position: usize) -> bool {
        position < self.converged && self.threads.iter().flatten().any(|&thread| condition.uses(thread))
    }

    fn loop_vars(&self, from: usize) -> impl Iterator<Item = Var> {
        self.levels[from..].iter().filter(|level| level.kind.is_some()).filter_map(|level| level.var)
    }

    /// Where the loop over `var` at `position` ends, and the conditions that are left for its body to test.
    pub fn bounds(&self, position: usize, var: Var, limit: &Index, tested: Tested) -> (Index, Vec<Index>) {
        let falling = |condition: &Index, var| condition.stride(var)?.as_constant().filter(|&stride| stride < 0);
        let (mut end, mut guards) = (limit.clone(), Vec::new());
        let is_unrolled = matches!(self.levels[position].kind, Some(LoopKind::Unrolled(_)));
        let is_needless = |condition: &Index| is_unrolled && self.harmless.contains(condition);
        for condition in self
            .tested(tested)
            .filter(|condition| condition.uses(var) && !self.diverges(condition, position) && !is_needless(condition))
        {
            let inner: Vec<Var> = self.loop_vars(position + 1).filter(|&inner| condition.uses(inner)).collect();
            match falling(condition, var) {
                // If the first iteration of the inner loops fails the condition, so do the rest.
                Some(stride) if inner.iter().all(|&inner| falling(condition, inner).is_some()) => {
                    let first =
                        condition.substitute(|other| (other == var || inner.contains(&other)).then(Index::default));
                    end = end.lesser(first.floor_div(-stride) + 1);
                }
                _ if inner.is_empty() => guards.push(condition.clone()),
                _ => {}
            }
        }
        (end, guards)
    }
}
