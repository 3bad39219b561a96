//! Chooses the axis of a stage that the ranks share out.

use super::Sharding;
use crate::code::Kind;
use crate::index::{Facts, Index, Int, Var};
use crate::stage::{Body, Dependence, Form, Read, Stage};

/// What a run-time size counts as, when sizes are weighed.
const ASSUMED_SIZE: Int = 1024;

/// Each read of a stage, and whether data moves it.
fn reads(stage: &Stage) -> impl Iterator<Item = (&Read, bool)> {
    let bodies: Vec<&Body> = stage.form.bodies().into_iter().chain(&stage.control).collect();
    bodies.into_iter().flat_map(|body| &body.nodes).filter_map(|node| match &node.kind {
        Kind::Read(read) => Some((read, false)),
        Kind::Lookup(read, _) => Some((read, true)),
        _ => None,
    })
}

impl Sharding {
    /// The one that leaves the most elements where they are. Among equals the first, so one that is not reduced.
    pub(super) fn choose_axis(&self, stage: &Stage) -> Option<usize> {
        let elements = |read: &Read| {
            read.tensor
                .extents()
                .iter()
                .map(|it| it.with_sizes(|_| ASSUMED_SIZE).constant().max(1))
                .fold(1, Int::saturating_mul)
        };
        let kept = |axis: usize| {
            let fixed =
                reads(stage).filter(|(read, is_moved)| !is_moved && self.within_part(stage, axis, read).is_some());
            let base = self.updated_axis(stage, axis).map_or(0, |_| 1);
            fixed.map(|(read, _)| elements(read)).fold(base, Int::saturating_add)
        };
        let axes = (0..stage.extents().len()).rev().filter(|&axis| self.can_share_out(stage, axis));
        axes.map(|axis| (kept(axis), axis))
            .max_by_key(|(kept, _)| *kept)
            .filter(|(kept, _)| *kept > 0)
            .map(|(_, axis)| axis)
    }

    fn can_share_out(&self, stage: &Stage, axis: usize) -> bool {
        let allows = match &stage.form {
            Form::Map(_) => true,
            Form::Reduce { .. } => axis < stage.shape.len() || stage.control.is_none(),
            Form::Pieces { axis: joined, .. } => axis != *joined,
            Form::Update { base, .. } => {
                let stays = |(read, is_moved): (&Read, bool)| {
                    read.tensor != *base || !is_moved && self.within_part(stage, axis, read).is_some()
                };
                self.updated_axis(stage, axis).is_some() && reads(stage).all(stays)
            }
            Form::Input | Form::Param(_) | Form::Exchange { .. } => false,
        };
        allows && self.part_of(&stage.extents()[axis]).is_some()
    }

    /// The axis along which an update's base is split, if its own `axis` walks that and nothing else.
    pub(super) fn updated_axis(&self, stage: &Stage, axis: usize) -> Option<usize> {
        let (Form::Update { base, extents, target, .. }, None) = (&stage.form, &stage.control) else { return None };
        let walks = |&own: &usize| target[own] == Var(axis as u64).into() && extents[axis] == base.extents()[own];
        self.placed[base].axis.filter(walks).filter(|_| stage.dependence(axis) == Dependence::None)
    }

    /// The read's index into the part of its tensor, if on every rank its part of `axis` reads only that.
    pub(super) fn within_part(&self, stage: &Stage, axis: usize, read: &Read) -> Option<Index> {
        let (split, var) = (self.placed[&read.tensor].axis?, Var(axis as u64));
        if read.checks.iter().any(|check| check.uses(var)) {
            return None;
        }
        let extents = self.extents(&stage.extents(), Some(axis));
        let (mut facts, rank) = (Facts::default(), Var(extents.len() as u64));
        for (number, extent) in extents.iter().chain([&self.party.count().into()]).enumerate() {
            facts.declare(Var(number as u64), &0.into(), extent);
        }
        // The whole read is in bounds for the first rank and the last, so one that is the same for all is within a part.
        let whole = self.resized(&read.indices[split]).with(var, Index::from(var) + Index::from(rank) * &extents[axis]);
        let index = facts.simplify(&(whole - Index::from(rank) * self.part_of(&read.tensor.extents()[split])?));
        (read.indices[split].uses(var) && !index.uses(rank)).then_some(index)
    }
}
