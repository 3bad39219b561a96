//! The rules for GPUs. A block of threads computes a box of its kernel's root, and all its threads work on each member in turn.
//!
//! [`policy`] says which stages share a kernel. A kernel is then one of three kinds: [`product`]s with their epilogue, a
//! [`transpose`], or [`rows`], which covers reductions of rows with what follows them, and every other element-wise stage.
//! [`long_axis`] runs before inlining, since it adds stages. A [`stream`] is a fourth kind of kernel, whose stages a rewrite has chosen.

mod long_axis;
mod policy;
mod product;
mod rows;
mod stream;
mod threads;
mod transpose;

use tenweft_abi::{Result, Target};

use super::choices::Picker;
use super::fusion::Fusion;
use super::{Level, cluster};
use crate::Schedule;
pub(super) use long_axis::split_long_reductions;
use policy::GpuPolicy;
use product::{TiledProduct, TilingRankings};
pub(super) use stream::attach_streams;
use transpose::Transpose;

type Cluster = cluster::Cluster<TiledProduct>;
type Member = cluster::Member<TiledProduct>;

/// Sorts the stored stages into kernels, and gives each kernel its loops.
pub(super) fn apply(
    schedule: &mut Schedule,
    fusion: &Fusion,
    picker: &Picker<'_>,
    target: &Target,
    level: Level,
) -> Result<()> {
    stream::apply(schedule, picker, target)?;
    let mut rankings = TilingRankings::new(target);
    let policy = GpuPolicy { schedule, fusion, target };
    for cluster in cluster::choose(schedule, fusion, &policy, picker, level) {
        if cluster.has_product() {
            product::apply(schedule, &cluster, fusion, picker, &mut rankings)?;
        } else if let Some(transpose) = Transpose::of(schedule, &cluster) {
            transpose.apply(schedule, target)?;
        } else {
            rows::apply(schedule, &cluster, target)?;
        }
    }
    Ok(())
}
