//! The rules for CPUs. They run once inlining is decided.
//!
//! [`policy`] says which stages share a kernel. [`kernel`] cuts each kernel into blocks, whose sizes come from [`blocks`] or
//! [`product_blocks`]. Within a block, each stage then gets its loops from [`product`], [`reduction`] or [`elementwise`].
//! [`long_axis`] runs before inlining, since it adds stages. In a recurrence, [`own_rows`] may choose the tasks.
//!
//! The thread count may change blocks and fusion, but never the order of a sum. So results do not depend on it.

mod blocks;
mod elementwise;
mod kernel;
mod long_axis;
mod own_rows;
mod policy;
mod product;
mod product_blocks;
mod reduction;

use tenweft_abi::{Result, Target};

use super::choices::Picker;
use super::fusion::Fusion;
use super::{Level, cluster};
use crate::Schedule;
pub(super) use long_axis::split_long_reductions;
use policy::CpuPolicy;
use product::{TileRankings, TiledProduct};

type Cluster = cluster::Cluster<TiledProduct>;
type Member = cluster::Member<TiledProduct>;

/// A kernel of fewer scalar instructions takes a few microseconds, which is too little to share out.
const SERIAL_WORK: usize = 1 << 17;

/// What all of these rules consult.
struct Context<'a> {
    fusion: &'a Fusion,
    picker: &'a Picker<'a>,
    target: &'a Target,
    rankings: TileRankings,
}

/// Sorts the stored stages into kernels, and gives each kernel its loops.
pub(super) fn apply(
    schedule: &mut Schedule,
    fusion: &Fusion,
    picker: &Picker<'_>,
    target: &Target,
    level: Level,
) -> Result<()> {
    let context = &Context { fusion, picker, target, rankings: TileRankings::default() };
    let own_rows = own_rows::choose(schedule, context);
    let policy = CpuPolicy { schedule, context, level };
    for cluster in cluster::choose(schedule, fusion, &policy, picker, level) {
        kernel::apply(schedule, &cluster, own_rows.get(&cluster.root().id).copied(), context)?;
    }
    Ok(())
}
