//! What a schedule records of one stage.

use tenweft_abi::DType;
use tenweft_te::Tensor;
use tenweft_te::ir::{Form, Stage};

use super::{Alignment, LoopId, Nest, Position, Scope};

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

#[derive(Clone)]
pub(crate) struct Scheduled {
    /// The stage's first tensor.
    pub tensor: Tensor,
    /// The stage that computes it: the same, until `rfactor` replaces it.
    pub(super) definition: Tensor,
    /// Unique in the schedule.
    pub name: String,
    pub position: Position,
    /// At least that of each stage that it needs, and the same for all of a group. It bounds the search for cycles.
    pub(super) level: usize,
    pub consumers: Vec<StageId>,
    pub is_output: bool,
    /// Something indexes it with data or updates it, so it is stored whole, by a kernel of its own.
    pub is_pinned: bool,
    /// The update that changes it in place, and whose array it therefore writes.
    pub updated_by: Option<Tensor>,
    pub nest: Nest,
    pub placement: Placement,
    /// The stages that are computed at its loops.
    pub attached: Vec<StageId>,
    /// The rest of its group.
    pub followers: Vec<StageId>,
    pub accumulators: Vec<Accumulator>,
    /// Tensors that it reads through a cache, and the cache.
    pub redirects: Vec<(Tensor, Tensor)>,
    /// Set if the stage is a cache.
    pub scope: Option<Scope>,
    pub alignment: Option<Alignment>,
    /// For how many iterations of its loop a cache has room.
    pub slots: usize,
}

/// A fresh buffer in which the results of each iteration of a loop gather.
#[derive(Clone)]
pub(crate) struct Accumulator {
    pub at: LoopId,
    pub scope: Scope,
    /// Stands for the part of the stage inside the loop. Nothing reads it.
    pub(super) handle: Tensor,
    pub(super) name: String,
}

impl Scheduled {
    /// With plain loops, in a kernel of its own.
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
        }
    }

    pub fn stage(&self) -> &Stage {
        self.definition.stage()
    }

    pub fn accumulator_at(&self, at: LoopId) -> Option<&Accumulator> {
        self.accumulators.iter().find(|accumulator| accumulator.at == at)
    }

    /// The accumulator that `tensor` stands for, if it does.
    pub(super) fn accumulator_of(&self, tensor: &Tensor) -> Option<&Accumulator> {
        self.accumulators.iter().find(|accumulator| accumulator.handle == *tensor)
    }

    /// Why all of it must be stored by a kernel of its own, if it must.
    pub fn reason_to_stand_alone(&self) -> Option<&'static str> {
        match self.stage().form {
            Form::Update { .. } => Some("is a scatter or a scan"),
            _ if self.tensor.stage().failure.is_some() => Some("checks indices"),
            _ => self.is_pinned.then_some("is indexed by data, exchanged, or updated in place"),
        }
    }

    /// Whether the threads of a GPU block compute it together, inside another stage.
    pub fn is_shared(&self) -> bool {
        matches!(self.placement, Placement::At(..))
            && (self.scope == Some(Scope::Shared)
                || self.nest.bindings().next().is_some()
                || self.nest.tensorized().is_some())
    }

    /// The array that it changes in place, if it also reads that.
    pub fn read_base(&self) -> Option<&Tensor> {
        let Form::Update { base, body, .. } = &self.stage().form else { return None };
        body.reads().any(|read| read.tensor == *base).then_some(base)
    }

    /// Whether a GPU's threads may write one element of a scatter at once: any one wins, or they add atomically.
    pub fn tolerates_collisions(&self) -> bool {
        self.read_base().is_none_or(|base| matches!(base.dtype(), DType::F32 | DType::F64 | DType::I32 | DType::I64))
    }

    /// Whether all threads of a GPU block run its loops.
    pub fn is_cooperative(&self) -> bool {
        self.placement == Placement::Root || self.is_shared()
    }
}
