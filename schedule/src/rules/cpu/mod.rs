//! The rules for CPUs: which stages share a kernel, so that what passes between them stays in a cache.

mod blocks;
mod contraction;
mod kernel;
mod long_axis;
mod reduction;
mod register_tile;

use std::cell::RefCell;

use rustc_hash::FxHashMap;
use tenweft_abi::{Result, Target};

use super::Level;
use super::choices::Picker;
use super::cluster::{self, Policy, heft};
use super::expansions::is_huge;
use super::inline::Fusion;
use crate::Schedule;
use crate::estimate::{bytes, elements, estimate, product};
use crate::schedule::StageId;
use contraction::{Contraction, Side};
pub(super) use long_axis::split_long_reductions;
use register_tile::{Demand, Tile};

type Cluster = cluster::Cluster<Contraction>;
type Member = cluster::Member<Contraction>;

/// A kernel of fewer scalar instructions takes a few microseconds, which is too little to share out.
const SERIAL_WORK: usize = 1 << 17;
/// The fewest rows that keep a product's register tile busy.
const TILE_ROWS: usize = 8;
/// A stage with this many times the elements of its kernel's root would take most of a call's memory if it were stored.
const REDUCED_AWAY: usize = 64;
/// Such a stage is made in parts if it has this many rows, which keep the threads of most machines busy.
const MIN_ROWS_OF_HUGE: usize = 512;

pub(super) fn apply(
    schedule: &mut Schedule,
    fusion: &Fusion,
    picker: &Picker<'_>,
    target: &Target,
    level: Level,
) -> Result<()> {
    let context = &Context { fusion, picker, target, tiles: RefCell::default() };
    let clusters = cluster::choose(schedule, fusion, &Chooser { schedule, context, level }, picker, level);
    clusters.iter().try_for_each(|cluster| kernel::apply(schedule, cluster, context))
}

/// What all of these rules consult.
struct Context<'a> {
    fusion: &'a Fusion,
    picker: &'a Picker<'a>,
    target: &'a Target,
    /// The steps of a recurrence all ask for the same.
    tiles: RefCell<FxHashMap<Demand, Vec<Tile>>>,
}

impl Context<'_> {
    fn tiles(&self, demand: &Demand) -> Vec<Tile> {
        self.tiles.borrow_mut().entry(demand.clone()).or_insert_with(|| demand.tiles()).clone()
    }
}

struct Chooser<'a> {
    schedule: &'a Schedule,
    context: &'a Context<'a>,
    level: Level,
}

impl Policy for Chooser<'_> {
    type Product = Contraction;
    const MAX_HALO: usize = 8;

    fn product(&self, id: StageId) -> Option<Contraction> {
        Contraction::of(self.schedule, self.context, id)
    }

    fn admits(&self, cluster: &Cluster, member: &Member, shared: &[usize]) -> bool {
        let is_operand = cluster.members.iter().any(|host| host.product.is_some() && self.reads(host, member));
        (!is_operand || self.may_feed_product(cluster, member.id)) && self.is_worthwhile(cluster, member, shared)
    }
}

impl Chooser<'_> {
    fn reads(&self, host: &Member, member: &Member) -> bool {
        self.context.fusion.uses[member.id.0].iter().any(|it| it.host == host.id)
    }

    /// Whether one of the cluster's products needs another.
    fn has_chained_products(&self, cluster: &Cluster) -> bool {
        // The products, and what they need.
        let mut needed: Vec<&Member> = Vec::new();
        cluster.members.iter().any(|member| {
            let is_needed = needed.iter().any(|host| self.reads(host, member));
            needed.extend((is_needed || member.product.is_some()).then_some(member));
            is_needed && member.product.is_some()
        })
    }

    /// Once in a kernel, a product may take in an operand that would fall out of the cache, or that is made row by row anyway.
    fn may_feed_product(&self, cluster: &Cluster, id: StageId) -> bool {
        let tensor = &self.schedule[id].tensor;
        let is_row_statistic = |input: &_| {
            let source = self.schedule.id_of(input);
            elements(input) < elements(tensor)
                && heft(self.schedule, source) >= elements(tensor)
                && !self.context.fusion.is_weight[source.0]
        };
        let is_first = !self.has_chained_products(cluster);
        let pays = bytes(tensor) > self.context.target.l2_bytes() / 2
            || self.schedule.sources(id).iter().any(is_row_statistic);
        self.level == Level::Auto && is_first && pays
    }

    fn is_worthwhile(&self, cluster: &Cluster, member: &Member, shared: &[usize]) -> bool {
        let root = &self.schedule[cluster.members[0].id].tensor;
        if cluster.work.saturating_add(member.work) <= SERIAL_WORK {
            return true;
        }
        let all = || cluster.members.iter().chain([member]);
        let blocks = product(shared.iter().map(|&axis| estimate(root.shape()[axis].index())));
        let rows = if all().any(|member| member.product.is_some()) { TILE_ROWS } else { 1 };
        let inner_bytes = cluster.inner_bytes.saturating_add(bytes(&self.schedule[member.id].tensor));
        let is_whole = cluster.is_whole(self.schedule);
        let is_parallel =
            is_whole && shared == cluster.shared && !shared.is_empty() && root.stage().extents().len() == root.rank()
                || blocks >= 2 * rows * self.context.target.threads();
        let fits = (inner_bytes / blocks.max(1)).saturating_mul(rows) <= 4 * self.context.target.l2_bytes();
        // A product whose columns are not shared reads all of its right operand for each block of rows.
        let keeps_operand = |member: &Member| {
            member.product.as_ref().is_none_or(|it| {
                let stays_in_cache = it.bytes(Side::Right) <= self.context.target.l2_bytes() / 2;
                member.root_axis(it.tile.column, shared).is_some()
                    || stays_in_cache
                    || inner_bytes.max(bytes(root)) / 8 >= it.bytes(Side::Right)
            })
        };
        // Keeping a huge stage out of memory is worth idle threads, and reading an operand again and again.
        let tensor = &self.schedule[member.id].tensor;
        let is_reduced_away = is_huge(tensor)
            && cluster.members[0].product.is_none()
            && elements(root).saturating_mul(REDUCED_AWAY) <= elements(tensor)
            && blocks >= MIN_ROWS_OF_HUGE;
        let is_fast = is_parallel && all().all(keeps_operand);
        cluster.can_spare_axes(self.schedule, member.id, shared) && fits && (is_fast || is_reduced_away)
    }
}
