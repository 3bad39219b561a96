//! Sizes as plain numbers for heuristics to weigh, and how a read moves in memory along each axis.
//!
//! A run-time size gets an assumed value, and products saturate. So no proof of correctness may rest on these numbers.

use tenweft_te::Tensor;
use tenweft_te::ir::{Dependence, Facts, Index, Int, Read, Stage, Var};

/// What a run-time size without a hint is taken to be: large enough to tile and to share out.
const ASSUMED_SIZE: Int = 1024;

/// The value of `size`, with its hint or else [`ASSUMED_SIZE`] for each run-time size in it. A negative value counts as 0.
pub(crate) fn estimate(size: &Index) -> usize {
    usize::try_from(size.expected(ASSUMED_SIZE).max(0)).unwrap_or(usize::MAX)
}

/// A number that `size` is never above, if there is one.
pub(crate) fn limit(size: &Index) -> Option<usize> {
    usize::try_from(Facts::default().constant_upper_bound(size)?.max(0)).ok()
}

/// Whether `size` is known only when the module is called.
pub(crate) fn is_run_time(size: &Index) -> bool {
    size.as_constant().is_none()
}

/// The product of `sizes`, which saturates.
pub(crate) fn product_of(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(1, usize::saturating_mul)
}

pub(crate) fn elements(tensor: &Tensor) -> usize {
    product_of(tensor.shape().iter().map(|size| estimate(size.index())))
}

pub(crate) fn bytes(tensor: &Tensor) -> usize {
    elements(tensor).saturating_mul(tensor.dtype().bytes())
}

/// How often a stage's body is evaluated.
pub(crate) fn points(stage: &Stage) -> usize {
    product_of(stage.extents().iter().map(estimate))
}

/// The axes that have more than one iteration, and whose iterations are independent. Reduced axes are not among them.
pub(crate) fn parallel_axes(stage: &Stage) -> Vec<usize> {
    let extents = stage.extents();
    (0..stage.spatial_rank())
        .filter(|&axis| !extents[axis].is(1) && stage.dependence(axis) <= Dependence::Address)
        .collect()
}

/// The variable that stands for a stage's axis in that stage's indices.
pub(crate) fn var(axis: usize) -> Var {
    Var(axis as u64)
}

/// Whether `index` grows by 1 whenever `axis` does.
pub(crate) fn is_in_step(index: &Index, axis: usize) -> bool {
    index.stride(var(axis)).is_some_and(|stride| stride.is(1))
}

/// The position of the index that uses `axis`, if exactly one of `indices` does.
pub(crate) fn only_dimension(indices: &[Index], axis: usize) -> Option<usize> {
    let mut moving = (0..indices.len()).filter(|&dimension| indices[dimension].uses(var(axis)));
    let dimension = moving.next()?;
    if moving.next().is_none() { Some(dimension) } else { None }
}

/// How many elements a read moves in memory when `axis` grows by 1, if that is always the same.
pub(crate) fn stride(read: &Read, axis: usize) -> Option<Index> {
    if !read.moves_with(axis) {
        return Some(0.into());
    }
    Index::offset(&read.indices, &read.tensor.extents()).stride(var(axis))
}

/// Whether neighbouring iterations of `axis` read neighbouring elements.
pub(crate) fn is_contiguous(read: &Read, axis: usize) -> bool {
    stride(read, axis).is_some_and(|stride| stride.is(1))
}
