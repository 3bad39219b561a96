//! What a schedule records of one stage.

use tenweft_te::Tensor;
use tenweft_te::ir::{Form, Stage};

use super::{Alignment, LoopId, Nest, Position, Scope};
use crate::teams::TeamKernel;

/// A position in a schedule's list of stages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct StageId(pub usize);

/// Where a stage is computed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Placement {
    /// In a kernel of its own, or given by the caller.
    Root,
    /// Wherever it is read.
    Inline,
    /// At the start of each iteration of another stage's loop.
    At(StageId, LoopId),
    /// In the loops of its group's leader.
    Follows(StageId),
}

impl Placement {
    /// The stage at whose loop this is.
    pub fn host(self) -> Option<StageId> {
        match self {
            Self::At(host, _) => Some(host),
            _ => None,
        }
    }
}

/// A stage of the graph, with all that primitives have said about it.
#[derive(Clone)]
pub(crate) struct Scheduled {
    /// The stage's first tensor, as its consumers know it.
    pub tensor: Tensor,
    /// The tensor whose definition is computed. It is `tensor`, unless `rfactor` has replaced the definition.
    pub(super) definition: Tensor,
    /// The name in traces, which is unique in the schedule.
    pub name: String,
    pub position: Position,
    /// A stage's level is at least that of each stage that it needs, and all members of a group have the same level.
    /// Levels bound the search for a cycle through a group.
    pub(super) level: usize,
    /// The stages whose definitions read this stage.
    pub consumers: Vec<StageId>,
    /// Whether all of the stage is stored for the caller, for an assignment, or for a recurrence.
    pub is_output: bool,
    /// Whether the stage is indexed by data, exchanged or updated. If so, a kernel of its own stores all of it.
    pub is_pinned: bool,
    /// The update that changes this stage in place. The two then share one array.
    pub updated_by: Option<Tensor>,
    pub nest: Nest,
    pub placement: Placement,
    /// The stages that are computed at this stage's loops.
    pub attached: Vec<StageId>,
    /// The other members of the group that this stage leads.
    pub followers: Vec<StageId>,
    /// The buffers that `cache_write` has added.
    pub accumulators: Vec<Accumulator>,
    /// Each tensor that this stage reads through a cache, with that cache.
    pub redirects: Vec<(Tensor, Tensor)>,
    /// Set if the stage is a cache that `cache_read` made.
    pub scope: Option<Scope>,
    /// Set by `storage_align`.
    pub alignment: Option<Alignment>,
    /// For how many iterations of its loop a cache has room.
    pub slots: usize,
    /// Set by `stream` and by `pipeline`.
    pub teams: Option<TeamKernel>,
}

/// A fresh buffer in which the results of each iteration of a loop gather.
#[derive(Clone)]
pub(crate) struct Accumulator {
    pub at: LoopId,
    pub scope: Scope,
    /// The tensor that `cache_write` returned, which stands for the part of the stage inside the loop. No stage reads it.
    pub(super) handle: Tensor,
    pub(super) name: String,
}

impl Scheduled {
    /// A stage with plain loops, in a kernel of its own.
    pub(super) fn new(tensor: Tensor, name: String, position: Position, level: usize) -> Self {
        Self {
            nest: Nest::new(tensor.stage()),
            definition: tensor.clone(),
            tensor,
            name,
            position,
            level,
            consumers: Vec::new(),
            is_output: false,
            is_pinned: false,
            updated_by: None,
            placement: Placement::Root,
            attached: Vec::new(),
            followers: Vec::new(),
            accumulators: Vec::new(),
            redirects: Vec::new(),
            scope: None,
            alignment: None,
            slots: 1,
            teams: None,
        }
    }

    /// The definition that is computed.
    pub fn stage(&self) -> &Stage {
        self.definition.stage()
    }

    pub fn accumulator_at(&self, at: LoopId) -> Option<&Accumulator> {
        self.accumulators.iter().find(|accumulator| accumulator.at == at)
    }

    /// The accumulator that `tensor` is the handle of, if there is one.
    pub(super) fn accumulator_of(&self, tensor: &Tensor) -> Option<&Accumulator> {
        self.accumulators.iter().find(|accumulator| accumulator.handle == *tensor)
    }

    pub fn is_in_group(&self) -> bool {
        matches!(self.placement, Placement::Follows(_)) || !self.followers.is_empty()
    }

    /// Why a kernel of its own must store all of the stage, if that is so.
    pub fn reason_to_stand_alone(&self) -> Option<&'static str> {
        match self.stage().form {
            Form::Update { .. } => Some("is a scatter or a scan"),
            _ if self.tensor.stage().assignment().is_some() => Some("is an assignment"),
            _ if self.tensor.stage().failure.is_some() => Some("checks indices"),
            _ if self.tensor.stage().measures.is_some() => Some("gives a size"),
            _ => self.is_pinned.then_some("is indexed by data, exchanged, or updated in place"),
        }
    }

    /// Whether the threads of a GPU block compute the stage together, inside another stage.
    pub fn is_shared(&self) -> bool {
        self.placement.host().is_some()
            && (self.scope == Some(Scope::Shared)
                || self.nest.bindings().next().is_some()
                || self.nest.tensorized().is_some())
    }

    /// The tensor that an update changes in place, if the update also reads that tensor.
    pub fn read_base(&self) -> Option<&Tensor> {
        let Form::Update { base, body, .. } = &self.stage().form else { return None };
        body.reads().any(|read| read.tensor == *base).then_some(base)
    }

    /// Whether a GPU's threads may write one element of a scatter at once. Either any one of them wins, or they combine
    /// their values atomically.
    pub fn tolerates_collisions(&self) -> bool {
        self.read_base().is_none_or(|base| base.dtype().bytes() >= 4)
    }

    /// Whether all threads of a GPU block run the stage's loops.
    pub fn is_cooperative(&self) -> bool {
        self.placement == Placement::Root || self.is_shared()
    }
}
