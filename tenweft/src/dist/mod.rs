//! Programs that run as several processes, or *ranks*: collectives, and [`shard`].
//!
//! With the feature `mpi`, the ranks are those that `mpiexec` started. Without it there is one, and the same program runs.
//! All ranks of a group must make the same collectives in the same order, on tensors of the same dtype and shape.
//! Otherwise the call fails on all of them. [`grad`](crate::te::grad) differentiates the sum of all ranks' results.

mod group;
mod shard;

pub use group::Group;
pub use shard::{Sharded, shard};
pub use tenweft_abi::plan::Reduce;
use tenweft_te::axes::position;
use tenweft_te::collective;

use crate::topi::IntoAxis;
use crate::{Result, Size, Tensor};

/// The combination of all ranks' `x`, element by element. Halves are combined in `f32`.
pub fn all_reduce(x: impl AsRef<Tensor>, reduce: Reduce, group: &Group) -> Result<Tensor> {
    collective::all_reduce(x.as_ref(), reduce, &group.party())
}

/// This rank's part of [`all_reduce`] along `axis`, which must divide evenly.
pub fn reduce_scatter(x: impl AsRef<Tensor>, reduce: Reduce, axis: impl IntoAxis, group: &Group) -> Result<Tensor> {
    collective::reduce_scatter(x.as_ref(), reduce, position("reduce_scatter", x.as_ref(), axis)?, &group.party())
}

/// All ranks' `x`, concatenated along `axis`.
pub fn all_gather(x: impl AsRef<Tensor>, axis: impl IntoAxis, group: &Group) -> Result<Tensor> {
    collective::all_gather(x.as_ref(), position("all_gather", x.as_ref(), axis)?, &group.party())
}

/// The `x` of the group's rank `root`. The others' `x` gives only the dtype and the shape.
pub fn broadcast(x: impl AsRef<Tensor>, root: usize, group: &Group) -> Result<Tensor> {
    collective::broadcast(x.as_ref(), root, &group.party())
}

/// Each rank splits `x` evenly along `split`, sends one part to each, and concatenates what it gets along `concatenate`.
pub fn all_to_all(
    x: impl AsRef<Tensor>,
    split: impl IntoAxis,
    concatenate: impl IntoAxis,
    group: &Group,
) -> Result<Tensor> {
    let x = x.as_ref();
    collective::all_to_all(
        x,
        position("all_to_all", x, split)?,
        position("all_to_all", x, concatenate)?,
        &group.party(),
    )
}

/// Sends the first `counts[0]` rows of `x` to rank 0, the next `counts[1]` to rank 1, and so on.
///
/// Gives the rows that come, in the order of the ranks, with zeros after them up to `capacity`; and how many came from
/// each rank, as `i64`. Ranks may differ in their rows and their capacity. If any has too few of either, the call fails on all.
pub fn all_swap(
    x: impl AsRef<Tensor>,
    counts: impl AsRef<Tensor>,
    capacity: impl Into<Size>,
    group: &Group,
) -> Result<(Tensor, Tensor)> {
    collective::all_swap(x.as_ref(), counts.as_ref(), &capacity.into(), &group.party())
}
