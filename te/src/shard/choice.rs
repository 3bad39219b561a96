//! Chooses the axis along which a stage is partitioned among the ranks.
//!
//! A read is *local* along an axis if each rank's part of that axis reads only the rank's own part of a split tensor.
//! With `x` split along its first axis, `x[i, k]` is local along `i`, and `x[i + 1, k]` and `x[k, i]` are not. The axis
//! whose local reads cover the most elements is chosen, since every other split tensor must be gathered.

use super::Sharding;
use crate::Tensor;
use crate::code::{Kind, Node};
use crate::index::{Facts, Index, Int, Var};
use crate::stage::{Dependence, Form, Read, Stage};

/// What a run-time size counts as, when tensors are weighed.
const ASSUMED_SIZE: Int = 1024;

impl Sharding {
    /// The axis that leaves the most elements where they are, or `None` if no axis leaves any.
    ///
    /// Among equals, the first axis wins, so an axis of the shape is preferred to a reduced axis.
    pub(super) fn choose_axis(&self, stage: &Stage) -> Option<usize> {
        let mut best_axis = None;
        let mut most_elements = 0;
        for axis in (0..stage.extents().len()).filter(|&axis| self.can_partition(stage, axis)) {
            let elements = self.elements_left_in_place(stage, axis);
            if elements > most_elements {
                best_axis = Some(axis);
                most_elements = elements;
            }
        }
        best_axis
    }

    fn elements_left_in_place(&self, stage: &Stage, axis: usize) -> Int {
        // An update that stays within the parts of its base is worth partitioning even if it reads no split tensor.
        let mut elements: Int = if self.updated_axis(stage, axis).is_some() { 1 } else { 0 };
        for node in nodes(stage) {
            if let Some(read) = node.read()
                && self.is_local(stage, axis, node)
            {
                elements = elements.saturating_add(assumed_element_count(&read.tensor));
            }
        }
        elements
    }

    fn can_partition(&self, stage: &Stage, axis: usize) -> bool {
        let form_allows = match &stage.form {
            Form::Map(_) => true,
            Form::Reduce { .. } => axis < stage.shape.len() || stage.control.is_none(),
            Form::Pieces { axis: joined_axis, .. } => axis != *joined_axis,
            Form::Update { base, .. } => {
                let mut reads_of_base =
                    nodes(stage).filter(|node| node.read().is_some_and(|read| read.tensor == *base));
                self.updated_axis(stage, axis).is_some() && reads_of_base.all(|node| self.is_local(stage, axis, node))
            }
            _ => false,
        };
        // A step cannot hold the collectives that its parts would need.
        form_allows && stage.within.is_none() && self.part_of(&stage.extents()[axis]).is_some()
    }

    /// The axis along which an update's base is split, if the update's own `axis` walks along that and nothing else.
    pub(super) fn updated_axis(&self, stage: &Stage, axis: usize) -> Option<usize> {
        let (Form::Update { base, extents, target, .. }, None) = (&stage.form, &stage.control) else { return None };
        let split_axis = self.locals[base].split_axis?;
        let walks_split_axis =
            target[split_axis] == Index::axis(axis) && extents[axis] == *base.shape()[split_axis].index();
        if walks_split_axis && stage.dependence(axis) == Dependence::None { Some(split_axis) } else { None }
    }

    /// Whether `node` is a read that is local along `axis`. A lookup never is, since its offset may lead anywhere.
    fn is_local(&self, stage: &Stage, axis: usize, node: &Node<Read>) -> bool {
        matches!(&node.kind, Kind::Read(read) if self.index_in_part(stage, axis, read).is_some())
    }

    /// If `read` is local along the stage's `axis`, its index into this rank's part, along the tensor's split axis.
    pub(super) fn index_in_part(&self, stage: &Stage, axis: usize, read: &Read) -> Option<Index> {
        let split_axis = self.locals[&read.tensor].split_axis?;
        let var = Var(axis as u64);
        if !read.indices[split_axis].uses(var) || read.checks.iter().any(|check| check.uses(var)) {
            return None;
        }
        // The rank's number is one more variable, so that the answer is the same on every rank.
        let mut extents = self.local_extents(&stage.extents(), Some(axis));
        let rank = Var(extents.len() as u64);
        let stage_start = Index::from(rank) * &extents[axis];
        let tensor_start = Index::from(rank) * self.part_of(read.tensor.shape()[split_axis].index())?;
        extents.push(self.party.count().into());

        let in_whole = self.in_local_sizes(&read.indices[split_axis]).with(var, stage_start + var);
        let in_part = Facts::of_axes(&extents).simplify(&(in_whole - tensor_start));
        // The whole read is in bounds for the first rank and the last, so an index that is the same for all is within a
        // part.
        if in_part.uses(rank) { None } else { Some(in_part) }
    }
}

/// The nodes of all of a stage's code.
fn nodes(stage: &Stage) -> impl Iterator<Item = &Node<Read>> {
    stage.form.bodies().into_iter().chain(&stage.control).flat_map(|body| &body.nodes)
}

fn assumed_element_count(tensor: &Tensor) -> Int {
    let sizes = tensor.shape().iter().map(|size| size.index().with_sizes(|_| ASSUMED_SIZE).constant().max(1));
    sizes.fold(1, Int::saturating_mul)
}
