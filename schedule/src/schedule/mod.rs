//! A schedule describes each stage's loops, and where the stage is computed. Only `lower` makes the loops.
//!
//! `stage` and `nest` hold that description. The primitives that change it are in `loops`, `placement`, `cache`,
//! `storage`, `rfactor`, `tensorize` and `teams`. `legality` says what must hold afterwards, and `trace` records each primitive.

mod cache;
mod handles;
mod legality;
mod listing;
mod loops;
mod names;
mod nest;
mod outdated;
mod placement;
mod position;
mod print;
mod recurrences;
mod replay;
mod resolve;
mod rewrites;
mod rfactor;
mod stage;
mod storage;
mod teams;
mod tensorize;
mod trace;
mod words;

use std::collections::BTreeSet;

use indexmap::IndexMap;
use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::{Result, ensure};
use tenweft_te::Tensor;
use tenweft_te::ir::{Form, Graph, owned};

pub use handles::Loop;
pub(crate) use nest::{LoopId, Mode, Nest};
use position::Position;
use recurrences::Recurrences;
pub use rewrites::RewrittenGraph;
pub(crate) use stage::{Accumulator, Placement, Scheduled, StageId};
pub(crate) use storage::Alignment;
pub(crate) use tensorize::suits_matrix_instruction;
pub use trace::Trace;
pub use words::{Binding, Scope};

/// How to compute some tensors. A schedule changes speed, and the order of float reductions, and nothing else.
///
/// A new schedule gives each stage a plain loop nest and a buffer of its own. A primitive that would make the schedule
/// wrong returns an error, and changes nothing.
#[derive(Clone)]
pub struct Schedule {
    outputs: Vec<Tensor>,
    /// The graph's stages in order, and then the stages that primitives added.
    pub(crate) stages: Vec<Scheduled>,
    /// Leads from the id of a tensor's `Stage` to its entry in `stages`. Stages from before a rewrite lead to their successors.
    by_stage: FxHashMap<u64, StageId>,
    /// Every stage by its unique name. The handles that `cache_write` returns are here too.
    names: IndexMap<String, Tensor>,
    /// The places of the collectives and the measurements in the graph's order, which no stage may be moved across.
    barriers: BTreeSet<usize>,
    recurrences: Recurrences,
    trace: Trace,
    /// Set by the replay of an outdated trace, until a primitive is applied.
    awaits_rules: bool,
}

impl std::ops::Index<StageId> for Schedule {
    type Output = Scheduled;

    fn index(&self, id: StageId) -> &Scheduled {
        &self.stages[id.0]
    }
}

impl Schedule {
    /// The plain schedule of `outputs` and all that they need.
    pub fn new(outputs: impl IntoIterator<Item: AsRef<Tensor>>) -> Result<Self> {
        let outputs = owned(outputs);
        Self::plain(distinct_outputs(&outputs)?, Trace::starting_with(&[])?)
    }

    fn plain(outputs: Vec<Tensor>, trace: Trace) -> Result<Self> {
        ensure!(!outputs.is_empty(), "a schedule needs at least one output");
        let mut schedule = Self {
            outputs: outputs.clone(),
            stages: Vec::new(),
            by_stage: FxHashMap::default(),
            names: IndexMap::new(),
            barriers: BTreeSet::new(),
            recurrences: Recurrences::default(),
            trace,
            awaits_rules: false,
        };
        for (number, tensor) in Graph::stages_of(&outputs).into_iter().enumerate() {
            let is_measurement = tensor.stage().measures.is_some();
            if is_measurement || tensor.stage().is_exchanged() {
                schedule.barriers.insert(number);
            }
            let id = schedule.add(tensor, Position::nth(number), number);
            schedule.edit(id).is_pinned = is_measurement;
        }
        for output in &outputs {
            let id = schedule.id_of(output);
            schedule.edit(id).is_output = true;
        }
        Ok(schedule)
    }

    /// The primitives that were applied, in order.
    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    /// The tensors that a module of this schedule gives. An output that is an input or a repeat is replaced by a copy.
    #[doc(hidden)]
    pub fn outputs(&self) -> &[Tensor] {
        &self.outputs
    }

    /// Whether the default rules should take this schedule's place, once the target is known. See [`Self::replay`].
    #[doc(hidden)]
    pub fn awaits_rules(&self) -> bool {
        self.awaits_rules
    }

    /// The same schedule, in which each of some tensors has the array of another. Only lowering may ask for that.
    pub(crate) fn with_shared_arrays(&self, pairs: &[(Tensor, Tensor)]) -> Self {
        let mut schedule = self.clone();
        for (tensor, other) in pairs {
            schedule.edit(self.id_of(tensor)).updated_by = Some(other.clone());
        }
        schedule
    }

    /// Adds a stage with plain loops, as a consumer of the stages that it reads.
    fn add(&mut self, tensor: Tensor, position: Position, level: usize) -> StageId {
        let id = StageId(self.stages.len());
        for input in &tensor.stage().inputs {
            let producer = self.id_of(input);
            self.edit(producer).consumers.push(id);
        }
        let is_part_of_recurrence = matches!(tensor.stage().form, Form::Recurrence(_) | Form::Stack(_));
        for input in &tensor.stage().stored_inputs {
            let producer = self.id_of(input);
            if is_part_of_recurrence {
                self.edit(producer).is_output = true;
            } else {
                self.edit(producer).is_pinned = true;
            }
        }
        if let Some((_, value)) = tensor.stage().assignment() {
            let producer = self.id_of(value);
            self.edit(producer).is_output = true;
        }
        self.note_recurrence(&tensor, id);
        if let Form::Update { base, .. } = &tensor.stage().form {
            let base = self.id_of(base);
            self.edit(base).updated_by = Some(tensor.clone());
        }
        let name = self.register(&tensor, id);
        self.by_stage.entry(tensor.stage().origin).or_insert(id);
        self.stages.push(Scheduled::new(tensor, name, position, level));
        id
    }

    fn edit(&mut self, id: StageId) -> &mut Scheduled {
        &mut self.stages[id.0]
    }

    /// Every stage, in the order in which the stages were added.
    pub(crate) fn ids(&self) -> impl DoubleEndedIterator<Item = StageId> + use<> {
        (0..self.stages.len()).map(StageId)
    }

    /// Every stage, producers before consumers.
    pub(crate) fn ids_in_order(&self) -> Vec<StageId> {
        let mut ids: Vec<StageId> = self.ids().collect();
        ids.sort_by_key(|&id| &self[id].position);
        ids
    }

    /// The stage of a tensor that is known to be in the schedule.
    pub(crate) fn id_of(&self, tensor: &Tensor) -> StageId {
        self.by_stage[&tensor.stage().id]
    }

    /// The stage whose loops compute this one: the leader of its group, or else the stage itself.
    pub(crate) fn leader(&self, id: StageId) -> StageId {
        match self[id].placement {
            Placement::Follows(leader) => leader,
            _ => id,
        }
    }

    /// A stage, and the followers in its group.
    pub(crate) fn members(&self, leader: StageId) -> impl Iterator<Item = StageId> {
        [leader].into_iter().chain(self[leader].followers.iter().copied())
    }

    /// Runs a primitive, and records it in the trace.
    ///
    /// `apply` gives the primitive's result, and the rest of its line in the trace. It must change nothing if it fails.
    fn primitive<T>(&mut self, name: &'static str, apply: impl FnOnce(&mut Self) -> Result<(T, String)>) -> Result<T> {
        let (result, arguments) = apply(self).map_err(|error| error.context(name))?;
        self.trace.push(&format!("{name} {arguments}"));
        self.awaits_rules = false;
        Ok(result)
    }
}

/// Each output needs an array of its own, so an output that is an input or a repeat is copied.
fn distinct_outputs(outputs: &[Tensor]) -> Result<Vec<Tensor>> {
    Graph::check_are_outside_loops(outputs)?;
    let mut seen = FxHashSet::default();
    let mut distinct = Vec::new();
    for output in outputs {
        let needs_copy = !(output.stage().has_loops() || output.stage().is_exchanged()) || !seen.insert(output);
        distinct.push(if needs_copy { output.copy(output.name())? } else { output.clone() });
    }
    Ok(distinct)
}
