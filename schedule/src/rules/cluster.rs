//! Chooses which stored stages are computed inside a consumer's kernel. The stages of one kernel are a *cluster*.
//!
//! A kernel walks blocks of its *root* along the *shared* axes. A producer can join if each block of the root needs a block of
//! the producer that no other block does. An epilogue shares every axis with its product, and softmax shares the rows:
//!
//! ```text
//! for i, j: top[i] = max(x[i, j])             for each block of rows:
//! for i, j: y[i, j] = exp(x[i, j] - top[i])     for i, j: top[i] = max(x[i, j])
//!                                               for i, j: y[i, j] = exp(x[i, j] - top[i])
//! ```
//!
//! This file finds what *can* join, and a target's [`Policy`] says what *should*. Neither changes the schedule.

use std::cell::OnceCell;

use rustc_hash::FxHashMap;
use tenweft_te::ir::{Body, Form, Index, Int, Stage};

use super::Level;
use super::choices::Picker;
use super::fusion::{Fusion, MAX_BODY_COST};
use super::inline::MAX_PIECES;
use crate::Schedule;
use crate::estimate::{bytes, elements, estimate, is_run_time, only_dimension, parallel_axes, points, var};
use crate::schedule::{Placement, StageId};

/// The most stages with loops of their own in one kernel.
const MAX_MEMBERS: usize = 16;
/// Each distinct read of a member may become a copy of its loops.
const MAX_COPIES: usize = 8;
/// Reads that are at most this far apart overlap, as a stencil's do, and share one copy of a member's loops.
const MAX_OVERLAP_GAP: u128 = 16;

/// What a kind of target gains from fusing.
pub(super) trait Policy {
    /// What the target's rules keep of a reduction that they tile as a product.
    type Product;
    /// How far a block of an element-wise member may reach into the next block, as a stencil's does.
    const MAX_HALO: usize;

    /// `None` if the member is not tiled as a product.
    fn product(&self, member: &Member<Self::Product>) -> Option<Self::Product>;

    /// Whether `member` should join, which would leave only the root's axes in `shared` shared.
    fn admits(&self, cluster: &Cluster<Self::Product>, member: &Member<Self::Product>, shared: &[usize]) -> bool;
}

/// A stage with loops of its own in a kernel. `P` is a [`Policy::Product`].
pub(super) struct Member<P> {
    pub id: StageId,
    /// For each axis of the root, the member's axis that moves with it.
    pub axes: Vec<Option<usize>>,
    pub product: Option<P>,
    /// The scalar instructions that its loops run in all.
    pub work: usize,
    /// How many times its loops stand in the kernel.
    copies: usize,
    body: OnceCell<Body>,
}

impl<P> Member<P> {
    /// The root's axis among `shared` that moves with the member's `axis`.
    pub fn root_axis(&self, axis: usize, shared: &[usize]) -> Option<usize> {
        shared.iter().copied().find(|&root_axis| self.axes[root_axis] == Some(axis))
    }

    /// The member's code with all inlined stages expanded. For a stage of several pieces it is that of the first.
    ///
    /// Expanding costs more than any rule's own reasoning, so it happens once. A rule must first ask before it gives the member a
    /// cache, and then always sees the reads of the cached tensor itself.
    pub fn body(&self, schedule: &Schedule) -> &Body {
        self.body.get_or_init(|| schedule.resolved(self.id).swap_remove(0))
    }
}

/// The stages of one kernel.
pub(super) struct Cluster<P> {
    /// The root, and then producers after their consumers.
    pub members: Vec<Member<P>>,
    /// The root's axes that every member follows, and along which the kernel may therefore be cut into blocks.
    pub shared: Vec<usize>,
    /// For each axis of the root, how far the members' blocks reach past the root's block.
    pub halos: Vec<usize>,
    /// The work of all members.
    pub work: usize,
    /// The bytes of all members but the root.
    pub inner_bytes: usize,
    /// The instructions in the bodies of all members.
    cost: usize,
}

/// How a producer follows one axis of the root.
#[derive(Clone, Copy)]
struct Following {
    /// The producer's axis that moves in step.
    axis: usize,
    /// How far the producer's block reaches past the root's.
    halo: usize,
}

/// Where one read of a producer lies, relative to an axis of the root.
#[derive(Clone, Copy)]
struct Shift {
    /// The producer's axis that moves in step.
    axis: usize,
    offset: Int,
}

/// Sorts all stored stages into clusters, from the outputs back.
pub(super) fn choose<T: Policy>(
    schedule: &Schedule,
    fusion: &Fusion,
    policy: &T,
    picker: &Picker<'_>,
    level: Level,
) -> Vec<Cluster<T::Product>> {
    let mut clusters: Vec<Cluster<T::Product>> = Vec::new();
    // The position of each placed stage's cluster.
    let mut homes: FxHashMap<StageId, usize> = FxHashMap::default();
    for id in schedule.ids_in_order().into_iter().rev() {
        let has_kernel_already = schedule.team_kernel(id).is_some();
        if schedule[id].placement != Placement::Root || !schedule[id].stage().has_loops() || has_kernel_already {
            continue;
        }
        let work = fusion.work(schedule, id);
        let mut member = Member { id, axes: Vec::new(), product: None, work, copies: 1, body: OnceCell::new() };
        if level >= Level::Gemm {
            member.product = policy.product(&member);
        }

        if level >= Level::Reduce
            && let Some(home) = home_of_all_readers(fusion, &homes, id)
            && clusters[home].can_hold(schedule, fusion, id)
        {
            let cluster = &mut clusters[home];
            let followings = cluster.followings(schedule, fusion, id, T::MAX_HALO);
            member.axes = followings.iter().map(|following| following.map(|following| following.axis)).collect();
            let shared: Vec<usize> = (0..followings.len()).filter(|&axis| followings[axis].is_some()).collect();
            if policy.admits(cluster, &member, &shared) && picker.pick(id, "fuse", true, [false]) {
                tracing::debug!(producer = schedule[id].name, consumer = schedule[cluster.root().id].name, "fused");
                cluster.shared = shared;
                cluster.add(schedule, fusion, member, &followings);
                homes.insert(id, home);
                continue;
            }
        }
        homes.insert(id, clusters.len());
        clusters.push(Cluster::new(schedule, fusion, member));
    }
    clusters
}

/// The position of the cluster that holds every reader of the stage, if one does.
fn home_of_all_readers(fusion: &Fusion, homes: &FxHashMap<StageId, usize>, id: StageId) -> Option<usize> {
    let uses = fusion.uses(id);
    let home = homes.get(&uses.first()?.host)?;
    if uses.iter().all(|read| homes.get(&read.host) == Some(home)) { Some(*home) } else { None }
}

impl<P> Cluster<P> {
    fn new(schedule: &Schedule, fusion: &Fusion, mut root: Member<P>) -> Self {
        let stage = schedule[root.id].stage();
        root.axes = (0..stage.spatial_rank()).map(Some).collect();
        Self {
            shared: parallel_axes(stage),
            halos: vec![0; stage.spatial_rank()],
            work: root.work,
            inner_bytes: 0,
            cost: fusion.cost(root.id),
            members: vec![root],
        }
    }

    fn add(&mut self, schedule: &Schedule, fusion: &Fusion, mut member: Member<P>, followings: &[Option<Following>]) {
        for (halo, following) in self.halos.iter_mut().zip(followings) {
            *halo += following.map_or(0, |following| following.halo);
        }
        self.work = self.work.saturating_add(member.work);
        self.inner_bytes = self.inner_bytes.saturating_add(bytes(&schedule[member.id].tensor));
        self.cost += fusion.cost(member.id);
        member.copies = self.copies(fusion, member.id);
        self.members.push(member);
    }

    /// The member whose results leave the kernel.
    pub fn root(&self) -> &Member<P> {
        &self.members[0]
    }

    /// The members that are computed inside the root's loops.
    pub fn producers(&self) -> &[Member<P>] {
        &self.members[1..]
    }

    pub fn has_product(&self) -> bool {
        self.members.iter().any(|member| member.product.is_some())
    }

    /// Whether all of the root's axes are shared.
    pub fn shares_all_axes(&self, schedule: &Schedule) -> bool {
        self.shared.len() == parallel_axes(schedule[self.root().id].stage()).len()
    }

    /// Whether the stage `id` is worth keeping only the axes in `shared`.
    ///
    /// Axes are given up once, and only for a stage that is a real part of the work.
    pub fn can_spare_axes(&self, schedule: &Schedule, id: StageId, shared: &[usize]) -> bool {
        let root = &schedule[self.root().id].tensor;
        shared == self.shared || (self.shares_all_axes(schedule) && points_behind(schedule, id) >= elements(root) / 2)
    }

    /// Whether the stage may be computed in this kernel at all, and the kernel's code would stay small enough.
    fn can_hold(&self, schedule: &Schedule, fusion: &Fusion, id: StageId) -> bool {
        let scheduled = &schedule[id];
        let is_movable =
            !scheduled.is_output && scheduled.followers.is_empty() && scheduled.reason_to_stand_alone().is_none();
        let root = schedule[self.root().id].stage();
        let root_takes_members =
            !matches!(root.form, Form::Pieces { .. } | Form::Update { .. }) && root.control.is_none();
        let has_room = self.members.len() < MAX_MEMBERS && self.cost + fusion.cost(id) <= MAX_BODY_COST;
        is_movable
            && !has_many_run_time_pieces(scheduled.stage())
            && root_takes_members
            && has_room
            && fusion.run_at_same_time(schedule, id, self.root().id)
            && fusion.uses(id).len() <= MAX_COPIES
            && self.copies(fusion, id) <= MAX_COPIES
    }

    /// How many times the stage's loops would stand in the kernel: once for each slice that each copy of a reader reads.
    fn copies(&self, fusion: &Fusion, id: StageId) -> usize {
        let mut slice_starts: Vec<Vec<Index>> = Vec::new();
        for read in fusion.uses(id) {
            let start: Vec<Index> = read.indices.iter().map(|index| index.substitute(|_| Some(0.into()))).collect();
            if !slice_starts.iter().any(|other| are_near(other, &start)) {
                slice_starts.push(start);
            }
        }
        let readers = self.members.iter().filter(|member| fusion.is_read_by(id, member.id));
        slice_starts.len() * readers.map(|reader| reader.copies).max().unwrap_or(1)
    }

    /// For each axis of the root, how the stage follows it, if it is shared and can stay so.
    fn followings(&self, schedule: &Schedule, fusion: &Fusion, id: StageId, max_halo: usize) -> Vec<Option<Following>> {
        let may_overlap = matches!(schedule[id].stage().form, Form::Map(_)) && !self.has_product();
        let max_halo = if may_overlap { max_halo } else { 0 };
        let root = &schedule[self.root().id].tensor;
        let mut followings = vec![None; self.root().axes.len()];
        for &axis in &self.shared {
            let Some(shifts) = self.shifts(fusion, id, axis) else { continue };
            let extent = root.shape()[axis].index();
            // Behind padding, a reduction's blocks would be cut off at both ends, and each kind of end is a copy of its code.
            let is_padded = is_run_time(extent) && shifts.iter().any(|shift| shift.offset < 0);
            if !is_padded || matches!(schedule[id].stage().form, Form::Map(_)) {
                followings[axis] = following(&shifts, estimate(extent), max_halo);
            }
        }
        followings
    }

    /// The shift of each read of the stage. `None` unless every read has exactly one index that is `root_axis` plus a constant.
    fn shifts(&self, fusion: &Fusion, id: StageId, root_axis: usize) -> Option<Vec<Shift>> {
        let mut shifts = Vec::new();
        for read in fusion.uses(id) {
            let reader = self.members.iter().find(|member| member.id == read.host)?;
            let reader_axis = reader.axes[root_axis]?;
            let axis = only_dimension(&read.indices, reader_axis)?;
            let offset = (&read.indices[axis] - var(reader_axis)).as_constant()?;
            shifts.push(Shift { axis, offset });
        }
        Some(shifts)
    }
}

/// Whether the stage joins many pieces that end at run-time positions. Inside another stage's block, each piece would have
/// loops whose bounds compare the piece's ends with the block's, and those are slow to compile.
fn has_many_run_time_pieces(stage: &Stage) -> bool {
    let Form::Pieces { pieces, .. } = &stage.form else { return false };
    pieces.iter().filter(|piece| is_run_time(&piece.end)).count() > MAX_PIECES
}

/// How a stage that is read at `shifts` follows an axis of the root, which has `extent` iterations.
///
/// The reads must be of slices that do not overlap, or else lie within `max_halo` of each other.
fn following(shifts: &[Shift], extent: usize, max_halo: usize) -> Option<Following> {
    let axis = shifts.first()?.axis;
    if shifts.iter().any(|shift| shift.axis != axis) {
        return None;
    }
    let mut offsets: Vec<Int> = shifts.iter().map(|shift| shift.offset).collect();
    offsets.sort_unstable();
    offsets.dedup();
    if offsets.windows(2).all(|pair| pair[1] - pair[0] >= extent as Int) {
        return Some(Following { axis, halo: 0 });
    }
    let halo = offsets[offsets.len() - 1] - offsets[0];
    if halo <= max_halo as Int { Some(Following { axis, halo: halo as usize }) } else { None }
}

fn are_near(first: &[Index], second: &[Index]) -> bool {
    first
        .iter()
        .zip(second)
        .all(|(a, b)| (a - b).as_constant().is_some_and(|gap| gap.unsigned_abs() <= MAX_OVERLAP_GAP))
}

/// The points of the stage, or of a reduction that it finishes, if only a few element-wise stages lie between the two.
///
/// So a mean counts as much as the sum that it divides.
pub(super) fn points_behind(schedule: &Schedule, id: StageId) -> usize {
    let size = elements(&schedule[id].tensor);
    let mut behind = vec![id];
    let mut next = 0;
    while next < behind.len().min(MAX_MEMBERS) {
        let stage = schedule[behind[next]].stage();
        if matches!(stage.form, Form::Map(_)) {
            let same_size = stage.inputs.iter().filter(|input| elements(input) == size);
            behind.extend(same_size.map(|input| schedule.id_of(input)));
        }
        next += 1;
    }
    behind.into_iter().map(|stage| points(schedule[stage].stage())).fold(0, usize::max)
}
