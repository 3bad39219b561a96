//! Chooses which stored stages are computed inside a consumer's kernel.
//!
//! A kernel walks blocks of its root along the *shared* axes. A producer joins if each block of the root needs
//! a block of it that no other does. An epilogue shares every axis with its product; softmax shares the rows.

use rustc_hash::FxHashMap;
use tenweft_abi::Target;
use tenweft_te::ir::Form;

use super::Level;
use super::contraction::Contraction;
use super::estimate::{bytes, elements, estimate, points, product, real_axes, var};
use super::inline::{Fusion, MAX_COST};
use crate::Schedule;
use crate::schedule::{Placement, StageId};

/// A kernel of fewer scalar instructions takes a few microseconds, which is too little to share out.
pub(super) const SERIAL_WORK: usize = 1 << 17;
const MAX_MEMBERS: usize = 16;
/// Each distinct read of a member may become a copy of its loops.
const MAX_READS: usize = 8;
/// The fewest rows that keep a product's register tile busy.
const TILE_ROWS: usize = 8;

pub(super) struct Member {
    pub id: StageId,
    /// For each axis of the root, the member's axis that moves with it.
    pub axes: Vec<Option<usize>>,
    pub contraction: Option<Contraction>,
    /// It feeds a product of the same kernel.
    feeds_product: bool,
}

pub(super) struct Cluster {
    /// The root, and then producers after their consumers.
    pub members: Vec<Member>,
    /// Axes of the root.
    pub shared: Vec<usize>,
    /// Scalar instructions.
    pub work: usize,
    /// The bytes of all members but the root.
    pub inner_bytes: usize,
    cost: usize,
}

impl Member {
    /// The root's axis that moves with one of the member's.
    pub fn root_axis(&self, own: usize, shared: &[usize]) -> Option<usize> {
        shared.iter().copied().find(|&axis| self.axes[axis] == Some(own))
    }
}

pub(super) fn choose(schedule: &Schedule, fusion: &Fusion, target: &Target, level: Level) -> Vec<Cluster> {
    let chooser = Chooser { schedule, fusion, target, level };
    let mut clusters: Vec<Cluster> = Vec::new();
    let mut homes: FxHashMap<StageId, usize> = FxHashMap::default();
    for id in
        schedule.ids().rev().filter(|&id| schedule[id].placement == Placement::Root && !schedule[id].stage().is_given())
    {
        let contraction = (level >= Level::Gemm).then(|| Contraction::of(schedule, fusion, id, target)).flatten();
        let mut hosts = fusion.uses[id.0].iter().map(|it| homes.get(&it.host).copied());
        let home = hosts.next().flatten().filter(|&first| hosts.all(|other| other == Some(first)));
        let member = match home {
            Some(home) => chooser.join(&mut clusters[home], id, contraction).map(|()| home),
            None => Err(contraction),
        };
        let home = member.unwrap_or_else(|contraction| {
            let stage = schedule[id].stage();
            let root =
                Member { id, axes: (0..stage.spatial_rank()).map(Some).collect(), contraction, feeds_product: false };
            clusters.push(Cluster {
                members: vec![root],
                shared: real_axes(stage),
                work: chooser.work(id),
                inner_bytes: 0,
                cost: fusion.cost[id.0],
            });
            clusters.len() - 1
        });
        homes.insert(id, home);
    }
    clusters
}

struct Chooser<'a> {
    schedule: &'a Schedule,
    fusion: &'a Fusion,
    target: &'a Target,
    level: Level,
}

impl Chooser<'_> {
    fn work(&self, id: StageId) -> usize {
        points(self.schedule[id].stage()).saturating_mul(self.fusion.cost[id.0].max(2))
    }

    /// Adds the stage to the cluster, or hands its contraction back.
    fn join(
        &self,
        cluster: &mut Cluster,
        id: StageId,
        contraction: Option<Contraction>,
    ) -> Result<(), Option<Contraction>> {
        let (scheduled, root) = (&self.schedule[id], cluster.members[0].id);
        let is_movable =
            !scheduled.is_output && scheduled.followers.is_empty() && scheduled.reason_to_stand_alone().is_none();
        let has_room = cluster.members.len() < MAX_MEMBERS && cluster.cost + self.fusion.cost[id.0] <= MAX_COST;
        let is_alike = self.fusion.is_fixed[id.0] == self.fusion.is_fixed[root.0]
            && !matches!(self.schedule[root].stage().form, Form::Pieces { .. } | Form::Update { .. })
            && self.schedule[root].stage().control.is_none();
        if self.level < Level::Reduce
            || !is_movable
            || !has_room
            || !is_alike
            || self.fusion.uses[id.0].len() > MAX_READS
        {
            return Err(contraction);
        }
        let hosts =
            || cluster.members.iter().filter(|member| self.fusion.uses[id.0].iter().any(|it| it.host == member.id));
        let rank = self.schedule[root].tensor.rank();
        let axes: Vec<Option<usize>> =
            (0..rank).map(|axis| cluster.shared.contains(&axis).then(|| self.follows(cluster, id, axis))?).collect();
        let shared: Vec<usize> = (0..rank).filter(|&axis| axes[axis].is_some()).collect();
        let feeds_product = hosts().any(|host| host.feeds_product || host.contraction.is_some());
        if hosts().any(|host| host.contraction.is_some()) && !self.may_feed_product(cluster, id) {
            return Err(contraction);
        }
        let member = Member { id, axes, contraction, feeds_product };
        if !self.is_worthwhile(cluster, &member, &shared) {
            return Err(member.contraction);
        }
        tracing::debug!(producer = scheduled.name, consumer = self.schedule[root].name, "fused");
        cluster.shared = shared;
        cluster.work = cluster.work.saturating_add(self.work(id));
        cluster.inner_bytes = cluster.inner_bytes.saturating_add(bytes(&scheduled.tensor));
        cluster.cost += self.fusion.cost[id.0];
        cluster.members.push(member);
        Ok(())
    }

    /// The stage's axis that every read of it moves along with the root's `axis`, in slices that do not overlap.
    fn follows(&self, cluster: &Cluster, id: StageId, axis: usize) -> Option<usize> {
        let mut found: Vec<(usize, i128)> = Vec::new();
        for own in &self.fusion.uses[id.0] {
            let host = var(cluster.members.iter().find(|member| member.id == own.host)?.axes[axis]?);
            let mut moving = own.indices.iter().enumerate().filter(|(_, index)| index.uses(host));
            let (Some((dimension, index)), None) = (moving.next(), moving.next()) else { return None };
            found.push((dimension, (index - host).as_constant()?));
        }
        let extent = estimate(self.schedule[cluster.members[0].id].tensor.shape()[axis].index()) as i128;
        let apart = |a: &(usize, i128), b: &(usize, i128)| a.0 == b.0 && (a.1 == b.1 || (a.1 - b.1).abs() >= extent);
        found.iter().all(|a| found.iter().all(|b| apart(a, b))).then(|| found[0].0)
    }

    /// Once in a kernel, a product may take in an operand that would fall out of the cache, or that is made row by row anyway.
    fn may_feed_product(&self, cluster: &Cluster, id: StageId) -> bool {
        let tensor = &self.schedule[id].tensor;
        let is_row_statistic = |input: &_| {
            let source = self.schedule.id_of(input);
            elements(input) < elements(tensor)
                && self.heft(source) >= elements(tensor)
                && !self.fusion.is_fixed[source.0]
        };
        let is_first = cluster.members.iter().all(|member| !member.feeds_product || member.contraction.is_none());
        let pays = bytes(tensor) > self.target.l2_bytes() / 2 || self.schedule.sources(id).iter().any(is_row_statistic);
        self.level == Level::Auto && is_first && pays
    }

    /// The points of the stage, or of a reduction that it finishes.
    fn heft(&self, id: StageId) -> usize {
        let tensor = &self.schedule[id].tensor;
        let finished = self.schedule.sources(id).into_iter().filter(|source| elements(source) == elements(tensor));
        finished.map(|source| points(source.stage())).fold(points(tensor.stage()), usize::max)
    }

    fn is_worthwhile(&self, cluster: &Cluster, member: &Member, shared: &[usize]) -> bool {
        let root = &self.schedule[cluster.members[0].id].tensor;
        if cluster.work.saturating_add(self.work(member.id)) <= SERIAL_WORK {
            return true;
        }
        let all = || cluster.members.iter().chain([member]);
        let blocks = product(shared.iter().map(|&axis| estimate(root.shape()[axis].index())));
        let rows = if all().any(|member| member.contraction.is_some()) { TILE_ROWS } else { 1 };
        let inner_bytes = cluster.inner_bytes.saturating_add(bytes(&self.schedule[member.id].tensor));
        let is_whole = cluster.shared.len() == real_axes(root.stage()).len();
        // Axes are given up once, and only for a stage that is a real part of the work.
        let keeps_axes = shared == cluster.shared || is_whole && self.heft(member.id) >= elements(root) / 2;
        let is_parallel =
            is_whole && shared == cluster.shared && !shared.is_empty() && root.stage().extents().len() == root.rank()
                || blocks >= 2 * rows * self.target.threads();
        let fits = (inner_bytes / blocks.max(1)).saturating_mul(rows) <= 4 * self.target.l2_bytes();
        // A product whose columns are not shared reads all of its right operand for each block of rows.
        let keeps_operand = |member: &Member| {
            member.contraction.as_ref().is_none_or(|it| {
                let stays_in_cache = it.operand_bytes <= self.target.l2_bytes() / 2;
                member.root_axis(it.column, shared).is_some()
                    || stays_in_cache
                    || inner_bytes.max(bytes(root)) / 8 >= it.operand_bytes
            })
        };
        keeps_axes && is_parallel && fits && all().all(keeps_operand)
    }
}
