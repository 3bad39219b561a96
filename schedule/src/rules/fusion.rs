//! What is known of each stage once inlining is decided: where it is read, and what its loops compute.
//!
//! A *host* is a stage that has loops of its own. It computes the stages that are inlined into it, and the rest of its group.
//! [`inline`](super::inline) fills a [`Fusion`] in from the outputs back, and every later rule reads it.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use tenweft_te::ir::{Body, Index, Stage};

use crate::Schedule;
use crate::estimate::points;
use crate::hoisting::Hoisting;
use crate::schedule::StageId;

/// Fusion stops at this many instructions in a body, since the C compiler's time grows faster than the code.
pub(super) const MAX_BODY_COST: usize = 400;

/// Even a copy has a load and a store.
const MIN_POINT_COST: usize = 2;

/// A read of a stage from a host, through any inlined stages.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Use {
    pub host: StageId,
    /// The element that is read, over the host's axes.
    pub indices: Vec<Index>,
}

pub(super) struct Fusion {
    /// For each stage, its distinct uses.
    uses: Vec<IndexSet<Use, FxBuildHasher>>,
    /// For each host, the instructions in its body, those of inlined stages included.
    costs: Vec<usize>,
    hoisting: Hoisting,
}

impl Fusion {
    /// With no stage placed yet.
    pub fn new(schedule: &Schedule) -> Self {
        let count = schedule.stages.len();
        Self { uses: vec![IndexSet::default(); count], costs: vec![0; count], hoisting: Hoisting::assumed(schedule) }
    }

    /// The distinct reads of a stage. They are complete once all of the stage's readers are placed.
    pub fn uses(&self, id: StageId) -> &IndexSet<Use, FxBuildHasher> {
        &self.uses[id.0]
    }

    pub fn is_read_by(&self, id: StageId, host: StageId) -> bool {
        self.uses(id).iter().any(|read| read.host == host)
    }

    /// The instructions in a host's body.
    pub fn cost(&self, host: StageId) -> usize {
        self.costs[host.0]
    }

    /// The scalar instructions that a host's loops run in all.
    pub fn work(&self, schedule: &Schedule, host: StageId) -> usize {
        points(schedule[host].stage()).saturating_mul(self.cost(host).max(MIN_POINT_COST))
    }

    /// See [`Hoisting::is_weight`].
    pub fn is_weight(&self, id: StageId) -> bool {
        self.hoisting.is_weight(id)
    }

    /// Whether one kernel may compute both stages. A weight that shared a kernel with another stage would be made on each call.
    pub fn run_at_same_time(&self, schedule: &Schedule, first: StageId, second: StageId) -> bool {
        self.is_weight(first) == self.is_weight(second) && schedule.within(first) == schedule.within(second)
    }

    /// Notes that a host computes the element of stage `id` that `place` names, by evaluating `bodies`.
    pub fn note_computed(&mut self, schedule: &Schedule, id: StageId, bodies: &[&Body], place: &Use) {
        self.costs[place.host.0] += cost_with_loads(schedule[id].stage(), bodies);
        for read in bodies.iter().flat_map(|body| body.reads()) {
            let indices = read.indices.iter().map(|index| index.at(&place.indices)).collect();
            self.uses[schedule.id_of(&read.tensor).0].insert(Use { host: place.host, indices });
        }
    }
}

/// The instructions in a stage's definition, apart from reads.
pub(super) fn arithmetic_cost(stage: &Stage) -> usize {
    stage.form.bodies().iter().map(|body| body.cost()).sum()
}

/// What `bodies` of the stage add to a host, with a load for each operand after the first.
pub(super) fn cost_with_loads(stage: &Stage, bodies: &[&Body]) -> usize {
    bodies.iter().map(|body| body.cost()).sum::<usize>() + stage.inputs.len().saturating_sub(1)
}

/// The indices of the element that a stage is computing. They are 0 along axes of size 1, as broadcasting reads them.
pub(super) fn identity_indices(stage: &Stage) -> Vec<Index> {
    let extents = stage.extents();
    let axes = Index::axes(extents.len());
    axes.into_iter().zip(extents).map(|(axis, extent)| if extent.is(1) { 0.into() } else { axis }).collect()
}
