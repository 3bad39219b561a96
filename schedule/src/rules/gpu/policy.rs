//! Says which stages should share a kernel on a GPU.
//!
//! What passes between the stages of a kernel lies in shared memory, which is small. So a block must need no larger a box of any
//! member than it computes of the root. Two kinds of stage qualify: a product that the root finishes, and a statistic of a row.

use rustc_hash::FxHashSet;
use tenweft_abi::Target;
use tenweft_te::ir::{Form, Index, Int};

use super::product::{TiledProduct, root_sides};
use super::{Cluster, Member};
use crate::Schedule;
use crate::estimate::{elements, parallel_axes};
use crate::rules::cluster::{Policy, points_behind};
use crate::rules::fusion::Fusion;

/// Each instance of a producer has a buffer in shared memory.
const MAX_INSTANCES: usize = 10;

pub(super) struct GpuPolicy<'a> {
    pub schedule: &'a Schedule,
    pub fusion: &'a Fusion,
    pub target: &'a Target,
}

impl Policy for GpuPolicy<'_> {
    type Product = TiledProduct;
    const MAX_HALO: usize = 0;

    fn product(&self, member: &Member) -> Option<TiledProduct> {
        TiledProduct::of(self.schedule, member.id, self.target)
    }

    fn admits(&self, cluster: &Cluster, member: &Member, shared: &[usize]) -> bool {
        let producers = || cluster.producers().iter().chain([member]);
        let instances: usize = producers().map(|producer| instance_count(self.fusion, producer)).sum();
        if instances > MAX_INSTANCES || !producers().all(|producer| self.follows_root(producer, shared)) {
            return false;
        }
        if member.product.is_some() {
            self.admits_product(cluster, member, shared)
        } else {
            self.admits_statistic(cluster, member, shared)
        }
    }
}

impl GpuPolicy<'_> {
    /// Whether each axis of the producer moves with a shared axis of the root.
    fn follows_root(&self, producer: &Member, shared: &[usize]) -> bool {
        parallel_axes(self.schedule[producer.id].stage())
            .into_iter()
            .all(|axis| producer.root_axis(axis, shared).is_some())
    }

    /// A product joins an element-wise root that alone reads it. All products of a kernel get one tiling, so their sides must agree.
    fn admits_product(&self, cluster: &Cluster, member: &Member, shared: &[usize]) -> bool {
        let root = cluster.root().id;
        let sides = root_sides(member, shared);
        matches!(self.schedule[root].stage().form, Form::Map(_))
            && self.fusion.uses(member.id).iter().all(|read| read.host == root)
            && cluster.shares_all_axes(self.schedule)
            && shared == cluster.shared
            && cluster.producers().iter().all(|other| root_sides(other, shared) == sides)
    }

    /// A reduction joins a kernel without products, and so does an element-wise stage that finishes a reduction.
    fn admits_statistic(&self, cluster: &Cluster, member: &Member, shared: &[usize]) -> bool {
        let scheduled = &self.schedule[member.id];
        let is_statistic = match scheduled.stage().form {
            Form::Reduce { .. } => true,
            Form::Map(_) => elements(&scheduled.tensor) < points_behind(self.schedule, member.id),
            _ => false,
        };
        is_statistic && !cluster.has_product() && cluster.can_spare_axes(self.schedule, member.id, shared)
    }
}

/// How many instances a producer has: one for each slice of it that is read.
pub(super) fn instance_count(fusion: &Fusion, producer: &Member) -> usize {
    let mut slice_starts: FxHashSet<Vec<Int>> = FxHashSet::default();
    for read in fusion.uses(producer.id) {
        slice_starts.insert(read.indices.iter().map(Index::constant).collect());
    }
    slice_starts.len()
}
