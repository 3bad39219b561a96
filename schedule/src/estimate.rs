//! Sizes as the rules weigh them, and how a read moves with each axis.

use tenweft_te::Tensor;
use tenweft_te::ir::{Dependence, Index, Int, Read, Stage, Var};

/// What a run-time size is taken to be: large enough to tile and share out.
const ASSUMED_SIZE: Int = 1024;

pub(crate) fn estimate(size: &Index) -> usize {
    usize::try_from(size.with_sizes(|_| ASSUMED_SIZE).constant().max(0)).unwrap_or(usize::MAX)
}

pub(crate) fn product(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(1, usize::saturating_mul)
}

pub(crate) fn elements(tensor: &Tensor) -> usize {
    product(tensor.extents().iter().map(estimate))
}

pub(crate) fn bytes(tensor: &Tensor) -> usize {
    elements(tensor).saturating_mul(tensor.dtype().bytes())
}

/// How often a stage's body is evaluated.
pub(crate) fn points(stage: &Stage) -> usize {
    product(stage.extents().iter().map(estimate))
}

/// The axes that have more than one iteration, and whose iterations are independent.
pub(crate) fn real_axes(stage: &Stage) -> Vec<usize> {
    let extents = stage.extents();
    (0..stage.spatial_rank())
        .filter(|&axis| !extents[axis].is(1) && stage.dependence(axis) <= Dependence::Address)
        .collect()
}

pub(crate) fn var(axis: usize) -> Var {
    Var(axis as u64)
}

pub(crate) fn uses(read: &Read, axis: usize) -> bool {
    read.indices.iter().any(|index| index.uses(var(axis)))
}

/// How many elements a read moves in memory when `axis` grows by 1, if that is always the same.
pub(crate) fn stride(read: &Read, axis: usize) -> Option<Index> {
    Index::offset(&read.indices, &read.tensor.extents()).stride(var(axis))
}

pub(crate) fn is_contiguous(read: &Read, axis: usize) -> bool {
    stride(read, axis).is_some_and(|stride| stride.is(1))
}
