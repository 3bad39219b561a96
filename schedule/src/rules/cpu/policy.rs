//! Says which stages should share a kernel on a CPU.
//!
//! Fusing keeps what passes between two stages in a cache. It must leave enough blocks for all threads, and must not make a
//! product fetch its right operand from memory again for each block.

use tenweft_te::Tensor;

use super::product::{Side, TiledProduct};
use super::{Cluster, Context, Member, SERIAL_WORK};
use crate::Schedule;
use crate::estimate::{bytes, elements, estimate, product_of};
use crate::rules::Level;
use crate::rules::cluster::{Policy, points_behind};
use crate::rules::expansions::is_huge;
use crate::schedule::StageId;

/// The fewest rows that keep a product's register tile busy.
const TILE_ROWS: usize = 8;
/// The fewest blocks that fusing must leave for each thread.
const BLOCKS_PER_THREAD: usize = 2;
/// The members of the smallest block may have this many times the bytes of L2.
const MAX_BLOCK_L2_RATIO: usize = 4;
/// Fetching a right operand again is worth keeping stages of this many times its bytes out of memory.
const REFETCH_RATIO: usize = 8;
/// A stage with this many times the elements of its kernel's root would take most of a call's memory if it were stored.
const REDUCED_AWAY_RATIO: usize = 64;
/// Such a stage is made in parts if it has this many rows, which keep the threads of most machines busy.
const MIN_ROWS_OF_HUGE: usize = 512;

pub(super) struct CpuPolicy<'a> {
    pub schedule: &'a Schedule,
    pub context: &'a Context<'a>,
    pub level: Level,
}

impl Policy for CpuPolicy<'_> {
    type Product = TiledProduct;
    const MAX_HALO: usize = 8;

    fn product(&self, member: &Member) -> Option<TiledProduct> {
        TiledProduct::of(self.schedule, self.context, member)
    }

    fn admits(&self, cluster: &Cluster, member: &Member, shared: &[usize]) -> bool {
        let is_operand = cluster.members.iter().any(|host| host.product.is_some() && self.reads(host, member));
        if is_operand && !self.may_feed_product(cluster, member.id) {
            return false;
        }
        if cluster.work.saturating_add(member.work) <= SERIAL_WORK {
            return true;
        }
        cluster.can_spare_axes(self.schedule, member.id, shared)
            && Proposal::new(self, cluster, member, shared).is_worthwhile()
    }
}

impl CpuPolicy<'_> {
    fn reads(&self, host: &Member, member: &Member) -> bool {
        self.context.fusion.is_read_by(member.id, host.id)
    }

    /// Once in a kernel, a product may take in an operand that would fall out of the cache, or that is made row by row anyway.
    fn may_feed_product(&self, cluster: &Cluster, operand: StageId) -> bool {
        if self.level != Level::Auto || self.has_chained_products(cluster) {
            return false;
        }
        let tensor = &self.schedule[operand].tensor;
        bytes(tensor) > self.context.target.l2_bytes() / 2
            || self.schedule.sources(operand).iter().any(|source| self.is_row_statistic(source, tensor))
    }

    /// Whether one of the cluster's products needs another.
    fn has_chained_products(&self, cluster: &Cluster) -> bool {
        // These are the products so far, and what they need. Members come after their readers.
        let mut in_products: Vec<&Member> = Vec::new();
        for member in &cluster.members {
            let is_needed = in_products.iter().any(|host| self.reads(host, member));
            if is_needed && member.product.is_some() {
                return true;
            }
            if is_needed || member.product.is_some() {
                in_products.push(member);
            }
        }
        false
    }

    /// Whether each call makes `source` by reducing as many elements as `reader` has, as softmax makes its rows' maxima.
    fn is_row_statistic(&self, source: &Tensor, reader: &Tensor) -> bool {
        let id = self.schedule.id_of(source);
        elements(source) < elements(reader)
            && points_behind(self.schedule, id) >= elements(reader)
            && !self.context.fusion.is_weight(id)
    }
}

/// A cluster as it would be with one more member.
struct Proposal<'a> {
    policy: &'a CpuPolicy<'a>,
    cluster: &'a Cluster,
    member: &'a Member,
    shared: &'a [usize],
    root: &'a Tensor,
    /// The points of the shared axes, which is the most blocks that the kernel could have.
    shared_points: usize,
    /// The fewest of those points that a block needs.
    block_points: usize,
    inner_bytes: usize,
}

impl<'a> Proposal<'a> {
    fn new(policy: &'a CpuPolicy<'a>, cluster: &'a Cluster, member: &'a Member, shared: &'a [usize]) -> Self {
        let root = &policy.schedule[cluster.root().id].tensor;
        Self {
            policy,
            cluster,
            member,
            shared,
            root,
            shared_points: product_of(shared.iter().map(|&axis| estimate(root.shape()[axis].index()))),
            block_points: if cluster.has_product() || member.product.is_some() { TILE_ROWS } else { 1 },
            inner_bytes: cluster.inner_bytes.saturating_add(bytes(&policy.schedule[member.id].tensor)),
        }
    }

    fn is_worthwhile(&self) -> bool {
        let block_bytes = (self.inner_bytes / self.shared_points.max(1)).saturating_mul(self.block_points);
        if block_bytes > MAX_BLOCK_L2_RATIO * self.policy.context.target.l2_bytes() {
            return false;
        }
        // Keeping a huge stage out of memory is worth idle threads, and reading an operand again and again.
        if self.reduces_huge_member() {
            return true;
        }
        let mut members = self.cluster.members.iter().chain([self.member]);
        self.keeps_threads_busy() && members.all(|member| self.can_afford_right_operand(member))
    }

    fn reduces_huge_member(&self) -> bool {
        let tensor = &self.policy.schedule[self.member.id].tensor;
        is_huge(tensor)
            && self.cluster.root().product.is_none()
            && elements(self.root).saturating_mul(REDUCED_AWAY_RATIO) <= elements(tensor)
            && self.shared_points >= MIN_ROWS_OF_HUGE
    }

    /// Whether there are blocks enough, or else as many as the root alone would have had.
    fn keeps_threads_busy(&self) -> bool {
        let root_reduces = self.root.stage().extents().len() != self.root.rank();
        let loses_no_axis = self.cluster.shares_all_axes(self.policy.schedule) && self.shared == self.cluster.shared;
        (loses_no_axis && !self.shared.is_empty() && !root_reduces)
            || self.shared_points >= BLOCKS_PER_THREAD * self.block_points * self.policy.context.target.threads()
    }

    /// A product whose columns are not shared reads all of its right operand for each block of rows.
    fn can_afford_right_operand(&self, member: &Member) -> bool {
        let Some(product) = &member.product else { return true };
        let right_bytes = product.bytes(Side::Right);
        member.root_axis(product.tile.column, self.shared).is_some()
            || right_bytes <= self.policy.context.target.l2_bytes() / 2
            || self.inner_bytes.max(bytes(self.root)) / REFETCH_RATIO >= right_bytes
    }
}
