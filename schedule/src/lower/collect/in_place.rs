//! Decides which assigned values are computed in their state's own array, and orders the roots so that this is right.
//!
//! ```text
//! as written:   copy = cache;  copy[n] = row;  output = copy         in place:   cache[n] = row
//! as written:   next = w - rate * g;  output = next                  in place:   w = w - rate * g
//! ```
//!
//! A value may *overwrite* an old tensor if its kernel reads that tensor only where it writes, and if every other reader
//! of the tensor has run. Otherwise the value gets an array of its own, and the assignment copies it at the end.
//!
//! All that needs no new value comes before the first overwrite, so a call can fail there with its states unchanged.

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_te::Tensor;
use tenweft_te::ir::{Form, Index, Kind};

use super::order::roots_read_by;
use crate::Schedule;
use crate::schedule::StageId;

/// How a schedule's assignments are done.
#[derive(Default)]
pub(super) struct InPlace {
    /// The roots that run, in order. The copies that have become needless are left out.
    pub roots: Vec<StageId>,
    /// The tensors that have the array of an assigned value, each with that value.
    pub shared_arrays: Vec<(Tensor, Tensor)>,
    /// The states and the values that live in an assignment's array, each with that assignment.
    pub homes: Vec<(Tensor, Tensor)>,
}

/// A stage that is computed in the array of an `old` tensor.
struct Overwrite {
    old: Tensor,
    new: StageId,
}

/// The overwrites that lead from a state to its new value, from the last back to the first.
struct Chain<'a> {
    assignment: &'a Tensor,
    state: &'a Tensor,
    value: &'a Tensor,
    overwrites: Vec<Overwrite>,
}

impl InPlace {
    /// `roots` are all roots, each after those that it reads.
    pub fn of(schedule: &Schedule, roots: Vec<StageId>) -> Self {
        let mut chains: Vec<Chain<'_>> =
            schedule.outputs().iter().filter_map(|output| Chain::of(schedule, output)).collect();
        if chains.is_empty() {
            return Self { roots, ..Self::default() };
        }
        let is_assignment = |root: &StageId| schedule[*root].stage().assignment().is_some();
        let (assignments, roots): (Vec<StageId>, Vec<StageId>) = roots.into_iter().partition(is_assignment);
        let homes = chains.iter().map(|chain| (chain.state.clone(), chain.assignment.clone())).collect();
        // A kernel that is shared by a new value and a checked index would write before the check could fail.
        let before_checks = needed_by_assertions(schedule, &roots);
        let delays_a_check = |overwrite: &Overwrite| {
            schedule[overwrite.new].is_in_group() && before_checks.contains(&schedule.leader(overwrite.new))
        };
        chains.retain(|chain| !chain.overwrites.iter().any(delays_a_check));
        let order = with_overwrites_last(schedule, &roots, &chains);
        let reads = Reads::of(schedule, order.as_ref().unwrap_or(&roots));

        let mut in_place = Self { homes, ..Self::default() };
        let mut needless = FxHashSet::default();
        let mut taken: FxHashSet<&Tensor> = schedule.outputs().iter().collect();
        for chain in &chains {
            let can_overwrite = order.is_some() && chain.overwrites.iter().all(|overwrite| reads.allow(overwrite));
            if !can_overwrite || chain.tensors(schedule).any(|tensor| taken.contains(tensor)) {
                continue;
            }
            taken.extend(chain.tensors(schedule));
            in_place.homes.extend(chain.tensors(schedule).map(|tensor| (tensor.clone(), chain.assignment.clone())));
            needless.insert(schedule.id_of(chain.assignment));
            for overwrite in &chain.overwrites {
                for tensor in [&overwrite.old, &schedule[overwrite.new].tensor] {
                    in_place.shared_arrays.push((tensor.clone(), chain.value.clone()));
                }
                if overwrite.is_plain_copy(schedule) {
                    needless.insert(overwrite.new);
                }
            }
        }
        in_place.roots = [order.unwrap_or(roots), assignments].concat();
        in_place.roots.retain(|root| !needless.contains(root));
        in_place
    }
}

impl<'a> Chain<'a> {
    /// `None` if `output` is not an assignment.
    fn of(schedule: &'a Schedule, output: &'a Tensor) -> Option<Self> {
        let (state, value) = output.stage().assignment()?;
        let mut overwrites = Vec::new();
        let mut latest = value.clone();
        loop {
            let (new, earlier_update) = match &latest.stage().form {
                // A scatter into the result of another scatter continues in the same array.
                Form::Update { base, .. } => {
                    let is_update = |source: &Tensor| matches!(source.stage().form, Form::Update { .. });
                    (schedule.id_of(base), copied_by(schedule, schedule.id_of(base)).filter(is_update))
                }
                _ => (schedule.id_of(&latest), None),
            };
            overwrites.push(Overwrite { old: earlier_update.as_ref().unwrap_or(state).clone(), new });
            let Some(earlier) = earlier_update else { break };
            latest = earlier;
        }
        Some(Self { assignment: output, state, value, overwrites })
    }

    /// The tensors that would move into the state's array.
    fn tensors(&self, schedule: &'a Schedule) -> impl Iterator<Item = &'a Tensor> {
        let between = self.overwrites.iter().filter(|overwrite| overwrite.old != *self.state);
        between.map(|overwrite| &schedule[schedule.id_of(&overwrite.old)].tensor).chain([self.value])
    }
}

impl Overwrite {
    fn is_plain_copy(&self, schedule: &Schedule) -> bool {
        copied_by(schedule, self.new).is_some_and(|source| source == self.old)
    }
}

/// The stored tensor that the kernel of the stage `id` copies, if that kernel does nothing else.
pub(super) fn copied_by(schedule: &Schedule, id: StageId) -> Option<Tensor> {
    if !matches!(schedule[id].stage().form, Form::Map(_))
        || schedule[id].is_in_group()
        || !schedule[id].attached.is_empty()
    {
        return None;
    }
    let body = schedule.resolved(id).swap_remove(0);
    let [node] = &body.nodes[..] else { return None };
    let Kind::Read(read) = &node.kind else { return None };
    is_same_element(&read.tensor, &read.indices, &schedule[id].tensor).then(|| read.tensor.clone())
}

/// Whether reading `source` at `indices` gives the place of the element of `written` that is being computed.
fn is_same_element(source: &Tensor, indices: &[Index], written: &Tensor) -> bool {
    let is_own_axis = |(axis, index): (usize, &Index)| *index == Index::axis(axis) || written.extents()[axis].is(1);
    source.shape() == written.shape() && indices.iter().enumerate().all(is_own_axis)
}

/// The assertions among `roots`, and all roots that must run before those.
fn needed_by_assertions(schedule: &Schedule, roots: &[StageId]) -> FxHashSet<StageId> {
    let mut needed = FxHashSet::default();
    for &root in roots.iter().rev() {
        if needed.contains(&root) || schedule[root].stage().failure.is_some() {
            needed.insert(root);
            needed.extend(roots_read_by(schedule, root));
        }
    }
    needed
}

/// The `roots`, with the overwrites and all that needs them last. `None` if that would move a collective or a measurement.
fn with_overwrites_last(schedule: &Schedule, roots: &[StageId], chains: &[Chain<'_>]) -> Option<Vec<StageId>> {
    let overwrites = chains.iter().flat_map(|chain| &chain.overwrites);
    let mut late: FxHashSet<StageId> = overwrites.map(|overwrite| schedule.leader(overwrite.new)).collect();
    for &root in roots {
        if roots_read_by(schedule, root).iter().any(|producer| late.contains(producer)) {
            late.insert(root);
        }
    }
    if late.iter().map(|&root| schedule[root].stage()).any(|stage| stage.is_exchanged() || stage.measures.is_some()) {
        return None;
    }
    let (late, early): (Vec<StageId>, Vec<StageId>) = roots.iter().partition(|root| late.contains(root));
    Some([early, late].concat())
}

/// When each root runs, and when each tensor is last read.
struct Reads<'a> {
    schedule: &'a Schedule,
    times: FxHashMap<StageId, usize>,
    last_reads: FxHashMap<Tensor, usize>,
}

impl<'a> Reads<'a> {
    fn of(schedule: &'a Schedule, roots: &[StageId]) -> Self {
        let mut last_reads = FxHashMap::default();
        for (time, &root) in roots.iter().enumerate() {
            let sources = schedule.nested_in(root).into_iter().flat_map(|id| schedule.sources(id));
            last_reads.extend(sources.map(|source| (source, time)));
        }
        Self { schedule, times: roots.iter().copied().zip(0..).collect(), last_reads }
    }

    fn allow(&self, Overwrite { old, new }: &Overwrite) -> bool {
        let schedule = self.schedule;
        let stage = schedule[*new].stage();
        let root = schedule.leader(*new);
        let Some(&time) = self.times.get(&root).filter(|_| stage.has_loops() && stage.dtypes.len() == 1) else {
            return false;
        };
        match self.last_reads.get(old) {
            Some(&last) if last > time => false,
            Some(&last) if last == time => {
                let is_read_inside = schedule.nested_in(root)[1..].iter().any(|&id| schedule.sources(id).contains(old));
                let body = schedule.resolved(root).swap_remove(0);
                let mut reads = body.reads().filter(|read| read.tensor == *old);
                matches!(stage.form, Form::Map(_))
                    && !is_read_inside
                    && body.lookups().all(|read| read.tensor != *old)
                    && reads.all(|read| is_same_element(old, &read.indices, &schedule[*new].tensor))
            }
            _ => true,
        }
    }
}
