//! Programs that run as several processes, or *ranks*: collectives, and [`shard`].
//!
//! With the feature `mpi`, the ranks are the processes that `mpiexec` started. Without the feature, the same program
//! runs as one rank.
//!
//! All ranks of a group must make the same collectives in the same order, on tensors of the same dtype and shape.
//! Otherwise the call fails on all ranks. [`grad`](crate::te::grad) differentiates the sum of all ranks' results.

mod group;
mod shard;

pub use group::Group;
pub(crate) use shard::Splits;
pub use shard::{Sharded, shard};
pub use tenweft_abi::plan::Reduce;
use tenweft_te::axes::position;
use tenweft_te::collective;

use crate::topi::IntoAxis;
use crate::{Result, Size, Tensor};

/// Combines all ranks' `x`, element by element. Half-precision floats are combined in `f32`.
pub fn all_reduce(x: impl AsRef<Tensor>, reduce: Reduce, group: &Group) -> Result<Tensor> {
    collective::all_reduce(x.as_ref(), reduce, &group.party())
}

/// Splits the result of [`all_reduce`] evenly along `axis`, and gives each rank its part. The number of ranks must
/// divide the size of the axis.
pub fn reduce_scatter(x: impl AsRef<Tensor>, reduce: Reduce, axis: impl IntoAxis, group: &Group) -> Result<Tensor> {
    let x = x.as_ref();
    let axis = position("reduce_scatter", x, axis)?;
    collective::reduce_scatter(x, reduce, axis, &group.party())
}

/// Concatenates all ranks' `x` along `axis`.
pub fn all_gather(x: impl AsRef<Tensor>, axis: impl IntoAxis, group: &Group) -> Result<Tensor> {
    let x = x.as_ref();
    let axis = position("all_gather", x, axis)?;
    collective::all_gather(x, axis, &group.party())
}

/// Gives every rank the `x` of the group's rank `root`. On the other ranks, `x` supplies only the dtype and the shape.
pub fn broadcast(x: impl AsRef<Tensor>, root: usize, group: &Group) -> Result<Tensor> {
    collective::broadcast(x.as_ref(), root, &group.party())
}

/// Each rank splits `x` evenly along the axis `split`, and sends one part to each rank. Each rank then concatenates the
/// parts that it receives along the axis `concatenate`.
pub fn all_to_all(
    x: impl AsRef<Tensor>,
    split: impl IntoAxis,
    concatenate: impl IntoAxis,
    group: &Group,
) -> Result<Tensor> {
    let x = x.as_ref();
    let split = position("all_to_all", x, split)?;
    let concatenate = position("all_to_all", x, concatenate)?;
    collective::all_to_all(x, split, concatenate, &group.party())
}

/// Sends the first `counts[0]` rows of `x` to rank 0, the next `counts[1]` rows to rank 1, and so on.
///
/// The first result holds the received rows in the order of the ranks, followed by zeros up to `capacity` rows. The
/// second result says how many rows came from each rank, as `i64`.
///
/// Ranks may differ in their number of rows and in their capacity. If any rank has too few rows or too little capacity,
/// the call fails on all ranks.
pub fn all_swap(
    x: impl AsRef<Tensor>,
    counts: impl AsRef<Tensor>,
    capacity: impl Into<Size>,
    group: &Group,
) -> Result<(Tensor, Tensor)> {
    collective::all_swap(x.as_ref(), counts.as_ref(), &capacity.into(), &group.party())
}
