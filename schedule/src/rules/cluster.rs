//! Chooses which stored stages are computed inside a consumer's kernel.
//!
//! A kernel walks blocks of its root along the *shared* axes. A producer joins if each block of the root needs
//! a block of it that no other does. An epilogue shares every axis with its product; softmax shares the rows.

use rustc_hash::FxHashMap;
use tenweft_te::ir::{Form, Index};

use super::Level;
use super::choices::Picker;
use super::inline::{Fusion, MAX_COST};
use crate::Schedule;
use crate::estimate::{bytes, elements, estimate, points, real_axes, var};
use crate::schedule::{Placement, StageId};

const MAX_MEMBERS: usize = 16;
/// Each distinct read of a member may become a copy of its loops.
const MAX_READS: usize = 8;
/// Reads that are at most this far apart overlap, as a stencil's do, and share one copy of a member's loops.
const NEAR: u128 = 16;

/// What a kind of target gains from fusing.
pub(super) trait Policy {
    /// What it knows of a reduction that is shaped like a matrix product.
    type Product;
    /// How far a block of an element-wise member may reach into the next, as a stencil's does.
    const MAX_HALO: usize;

    fn product(&self, id: StageId) -> Option<Self::Product>;

    /// Whether `member` should join, which would leave `shared` axes.
    fn admits(&self, cluster: &Cluster<Self::Product>, member: &Member<Self::Product>, shared: &[usize]) -> bool;
}

pub(super) struct Member<P> {
    pub id: StageId,
    /// For each axis of the root, the member's axis that moves with it.
    pub axes: Vec<Option<usize>>,
    pub product: Option<P>,
    /// Scalar instructions.
    pub work: usize,
    /// How many times its loops stand in the kernel.
    copies: usize,
}

pub(super) struct Cluster<P> {
    /// The root, and then producers after their consumers.
    pub members: Vec<Member<P>>,
    /// Axes of the root.
    pub shared: Vec<usize>,
    /// For each axis of the root, how far the members' blocks reach past its own.
    pub halos: Vec<usize>,
    /// That of all members.
    pub work: usize,
    /// The bytes of all members but the root.
    pub inner_bytes: usize,
    cost: usize,
}

impl<P> Member<P> {
    /// The root's axis that moves with one of the member's.
    pub fn root_axis(&self, own: usize, shared: &[usize]) -> Option<usize> {
        shared.iter().copied().find(|&axis| self.axes[axis] == Some(own))
    }
}

pub(super) fn choose<T: Policy>(
    schedule: &Schedule,
    fusion: &Fusion,
    policy: &T,
    picker: &Picker<'_>,
    level: Level,
) -> Vec<Cluster<T::Product>> {
    let mut clusters: Vec<Cluster<T::Product>> = Vec::new();
    let mut homes: FxHashMap<StageId, usize> = FxHashMap::default();
    let is_stored = |id: &StageId| schedule[*id].placement == Placement::Root && schedule[*id].stage().has_loops();
    for id in schedule.ids_in_order().into_iter().rev().filter(is_stored) {
        let (stage, cost) = (schedule[id].stage(), fusion.cost[id.0]);
        let product = (level >= Level::Gemm).then(|| policy.product(id)).flatten();
        let work = points(stage).saturating_mul(cost.max(2));
        let mut member = Member { id, axes: Vec::new(), product, work, copies: 1 };
        let mut hosts = fusion.uses[id.0].iter().map(|it| homes.get(&it.host).copied());
        let home = hosts.next().flatten().filter(|&first| hosts.all(|other| other == Some(first)));
        if let Some(home) = home.filter(|&home| level >= Level::Reduce && clusters[home].may_hold(schedule, fusion, id))
        {
            let cluster = &mut clusters[home];
            let is_plain = matches!(stage.form, Form::Map(_)) && cluster.members.iter().all(|it| it.product.is_none());
            let most = if is_plain { T::MAX_HALO } else { 0 };
            let follows =
                |axis| cluster.shared.contains(&axis).then(|| cluster.follows(schedule, fusion, id, axis, most))?;
            let found: Vec<_> = (0..cluster.members[0].axes.len()).map(follows).collect();
            member.axes = found.iter().map(|it| it.map(|(own, _)| own)).collect();
            let shared: Vec<usize> = (0..member.axes.len()).filter(|&axis| member.axes[axis].is_some()).collect();
            if policy.admits(cluster, &member, &shared) && picker.pick(id, "fuse", true, [false]) {
                cluster.halos.iter_mut().zip(found).for_each(|(halo, own)| *halo += own.map_or(0, |(_, own)| own));
                tracing::debug!(producer = schedule[id].name, consumer = schedule[cluster.members[0].id].name, "fused");
                cluster.shared = shared;
                cluster.work = cluster.work.saturating_add(member.work);
                cluster.inner_bytes = cluster.inner_bytes.saturating_add(bytes(&schedule[id].tensor));
                cluster.cost += cost;
                member.copies = cluster.copies(fusion, id);
                cluster.members.push(member);
                homes.insert(id, home);
                continue;
            }
        }
        member.axes = (0..stage.spatial_rank()).map(Some).collect();
        homes.insert(id, clusters.len());
        clusters.push(Cluster {
            work: member.work,
            members: vec![member],
            shared: real_axes(stage),
            halos: vec![0; stage.spatial_rank()],
            inner_bytes: 0,
            cost,
        });
    }
    clusters
}

impl<P> Cluster<P> {
    fn may_hold(&self, schedule: &Schedule, fusion: &Fusion, id: StageId) -> bool {
        let (scheduled, root) = (&schedule[id], self.members[0].id);
        let is_movable =
            !scheduled.is_output && scheduled.followers.is_empty() && scheduled.reason_to_stand_alone().is_none();
        let has_room = self.members.len() < MAX_MEMBERS && self.cost + fusion.cost[id.0] <= MAX_COST;
        let is_alike = fusion.is_weight[id.0] == fusion.is_weight[root.0]
            && !matches!(schedule[root].stage().form, Form::Pieces { .. } | Form::Update { .. })
            && schedule[root].stage().control.is_none();
        is_movable
            && has_room
            && is_alike
            && fusion.uses[id.0].len() <= MAX_READS
            && self.copies(fusion, id) <= MAX_READS
    }

    /// How many times the stage's loops would stand in the kernel: once for each slice that each copy of a reader reads.
    fn copies(&self, fusion: &Fusion, id: StageId) -> usize {
        let uses = &fusion.uses[id.0];
        let mut slices: Vec<Vec<Index>> = Vec::new();
        for read in uses {
            let start: Vec<Index> = read.indices.iter().map(|index| index.substitute(|_| Some(0.into()))).collect();
            let is_near =
                |(a, b): (&Index, &Index)| (a - b).as_constant().is_some_and(|gap| gap.unsigned_abs() <= NEAR);
            if !slices.iter().any(|slice| slice.iter().zip(&start).all(is_near)) {
                slices.push(start);
            }
        }
        let readers = self.members.iter().filter(|member| uses.iter().any(|read| read.host == member.id));
        slices.len() * readers.map(|reader| reader.copies).max().unwrap_or(1)
    }

    /// The stage's axis that every read of it moves along with the root's `axis`, and the halo.
    ///
    /// The reads must be of slices that do not overlap, or else lie within `max_halo` of each other.
    fn follows(
        &self,
        schedule: &Schedule,
        fusion: &Fusion,
        id: StageId,
        axis: usize,
        max_halo: usize,
    ) -> Option<(usize, usize)> {
        let mut found: Vec<(usize, i128)> = Vec::new();
        for own in &fusion.uses[id.0] {
            let host = var(self.members.iter().find(|member| member.id == own.host)?.axes[axis]?);
            let mut moving = own.indices.iter().enumerate().filter(|(_, index)| index.uses(host));
            let (Some((dimension, index)), None) = (moving.next(), moving.next()) else { return None };
            found.push((dimension, (index - host).as_constant()?));
        }
        let extent = estimate(schedule[self.members[0].id].tensor.shape()[axis].index()) as i128;
        let apart = |a: &(usize, i128), b: &(usize, i128)| a.0 == b.0 && (a.1 == b.1 || (a.1 - b.1).abs() >= extent);
        if found.iter().all(|a| found.iter().all(|b| apart(a, b))) {
            return Some((found[0].0, 0));
        }
        let (first, last) = (found.iter().min()?, found.iter().max()?);
        (first.0 == last.0 && last.1 - first.1 <= max_halo as i128).then(|| (first.0, (last.1 - first.1) as usize))
    }

    /// Axes are given up once, and only for a stage that is a real part of the work.
    pub fn can_spare_axes(&self, schedule: &Schedule, id: StageId, shared: &[usize]) -> bool {
        let root = &schedule[self.members[0].id].tensor;
        shared == self.shared || self.is_whole(schedule) && heft(schedule, id) >= elements(root) / 2
    }

    /// Whether all of the root's axes are shared.
    pub fn is_whole(&self, schedule: &Schedule) -> bool {
        self.shared.len() == real_axes(schedule[self.members[0].id].stage()).len()
    }
}

/// The points of the stage, or of a reduction that it finishes, if only a few stages lie between.
pub(super) fn heft(schedule: &Schedule, id: StageId) -> usize {
    let (own, mut behind, mut next) = (elements(&schedule[id].tensor), vec![id], 0);
    while let Some(&stage) = behind.get(next).filter(|_| next < MAX_MEMBERS) {
        let is_map = matches!(schedule[stage].stage().form, Form::Map(_));
        let inputs = schedule[stage].stage().inputs.iter().filter(|input| is_map && elements(input) == own);
        behind.extend(inputs.map(|input| schedule.id_of(input)));
        next += 1;
    }
    behind.into_iter().map(|stage| points(schedule[stage].stage())).fold(0, usize::max)
}
