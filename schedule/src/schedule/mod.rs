//! A schedule describes each stage's loops and where it is computed. Only `lower` makes the loops.

mod cache;
mod legality;
mod loops;
mod nest;
mod placement;
mod position;
mod print;
mod resolve;
mod rfactor;
mod stage;
mod storage;
mod tensorize;
mod trace;
mod words;

use std::collections::BTreeSet;

use indexmap::IndexMap;
use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::plan::identifier;
use tenweft_abi::{Error, Result, bail, count, ensure, list};
use tenweft_te::Tensor;
use tenweft_te::ir::{Form, Graph};

pub(crate) use nest::{LoopId, Mode, Nest};
use position::Position;
pub(crate) use stage::{Accumulator, Placement, Scheduled, StageId};
pub(crate) use storage::Alignment;
pub(crate) use tensorize::suits_matrix_instruction;
pub use trace::Trace;
pub use words::{Binding, Scope};

/// How to compute some tensors. It changes speed, and the order of float reductions, and nothing else.
///
/// A new schedule gives each stage a plain loop nest and a buffer of its own. A primitive that
/// would make it wrong returns an error, and changes nothing.
#[derive(Clone)]
pub struct Schedule {
    outputs: Vec<Tensor>,
    /// The graph's stages in order, and then those that primitives added.
    pub(crate) stages: Vec<Scheduled>,
    by_stage: FxHashMap<u64, StageId>,
    /// Every stage by its unique name, those that `cache_write` returned included.
    names: IndexMap<String, Tensor>,
    /// The places of the collectives in the graph's order.
    exchanges: BTreeSet<usize>,
    trace: Trace,
}

/// One loop of one stage of a [`Schedule`]. Splitting or fusing it makes the handle stale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loop {
    serial: u64,
    pub(crate) stage: StageId,
    pub(crate) id: LoopId,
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
        // Each output has an array of its own, so an input or a repeat is copied.
        let mut seen = FxHashSet::default();
        let distinct = |output: &Tensor| {
            if output.stage().is_given() || !seen.insert(output.clone()) {
                output.copy(output.name())
            } else {
                Ok(output.clone())
            }
        };
        let outputs: Vec<Tensor> = outputs.into_iter().map(|output| output.as_ref().clone()).collect();
        let outputs = outputs.iter().map(distinct).collect::<Result<Vec<_>>>()?;
        ensure!(!outputs.is_empty(), "a schedule needs at least one output");
        let mut schedule = Self {
            outputs: outputs.clone(),
            stages: Vec::new(),
            by_stage: FxHashMap::default(),
            names: IndexMap::new(),
            exchanges: BTreeSet::new(),
            trace: Trace::empty()?,
        };
        for (position, tensor) in Graph::stages_of(&outputs).into_iter().enumerate() {
            schedule.exchanges.extend(tensor.stage().is_exchanged().then_some(position));
            schedule.add(tensor, Position::nth(position), position);
        }
        for output in &outputs {
            let id = schedule.id_of(output);
            schedule.edit(id).is_output = true;
        }
        Ok(schedule)
    }

    /// A stage's loops, outermost first, or an error if there are not `N`.
    ///
    /// At first there is one for each axis of the shape, and then one for each axis that is reduced.
    pub fn loops<const N: usize>(&self, stage: impl AsRef<Tensor>) -> Result<[Loop; N]> {
        self.all_loops(&stage)?.try_into().map_err(|loops: Vec<Loop>| {
            let names = list(loops.iter().map(|&it| self.loop_name(it)));
            Error::invalid(format!("`{}` has {} ({names}), not {N}", stage.as_ref().name(), count(loops.len(), "loop")))
        })
    }

    /// [`Self::loops`], however many there are.
    pub fn all_loops(&self, stage: impl AsRef<Tensor>) -> Result<Vec<Loop>> {
        let whole = self.whole(stage)?;
        let inside = &self[whole.stage].nest.order[self.locate(whole)? + 1..];
        Ok(inside.iter().map(|&id| self.handle(whole.stage, id)).collect())
    }

    /// A loop of one iteration around all of a stage's loops: a place to compute or cache things at.
    pub fn whole(&self, stage: impl AsRef<Tensor>) -> Result<Loop> {
        let id = self.with_loops(stage.as_ref())?;
        Ok(self.handle(id, self[id].accumulator_of(stage.as_ref()).map_or(self[id].nest.order[0], |it| it.at)))
    }

    /// A stage by the name that the schedule prints for it. This reaches the stages inside an operator.
    pub fn stage(&self, name: &str) -> Result<Tensor> {
        let unknown = || {
            Error::invalid(format!("no stage is called `{name}`")).suggest(name, self.names.keys().map(String::as_str))
        };
        self.names.get(name).cloned().ok_or_else(unknown)
    }

    /// The first tensor of every stage, inputs included: the graph's in order, and then those that primitives returned.
    pub fn stages(&self) -> Vec<Tensor> {
        self.names.values().cloned().collect()
    }

    /// The primitives that were applied, in order.
    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    /// The outputs. One that is an input or a repeat is replaced by a copy.
    #[doc(hidden)]
    pub fn outputs(&self) -> &[Tensor] {
        &self.outputs
    }

    fn add(&mut self, tensor: Tensor, position: Position, level: usize) -> StageId {
        let id = StageId(self.stages.len());
        for input in &tensor.stage().inputs {
            let producer = self.id_of(input);
            self.edit(producer).consumers.push(id);
        }
        for input in &tensor.stage().stored_inputs {
            let producer = self.id_of(input);
            self.edit(producer).is_pinned = true;
        }
        if let Form::Update { base, .. } = &tensor.stage().form {
            let base = self.id_of(base);
            self.edit(base).updated_by = Some(tensor.clone());
        }
        let name = self.register(&tensor, id);
        self.stages.push(Scheduled::new(tensor, name, position, level));
        id
    }

    /// Gives the tensor a unique name, and makes it lead to the stage.
    fn register(&mut self, tensor: &Tensor, id: StageId) -> String {
        let name = self.unused_name(&identifier(tensor.name()));
        self.names.insert(name.clone(), tensor.clone());
        self.by_stage.insert(tensor.stage().id, id);
        name
    }

    /// `stem`, or else `stem_2` and so on. Only namesakes count, so that other stages can change under a stored trace.
    fn unused_name(&self, stem: &str) -> String {
        let nth = |number: usize| if number == 1 { stem.to_owned() } else { format!("{stem}_{number}") };
        let is_taken = |number: usize| number == 1 && stem.is_empty() || self.names.contains_key(&nth(number));
        // By bisection, since a long program has thousands of namesakes.
        let (mut taken, mut free) = (0, 1);
        while is_taken(free) {
            (taken, free) = (free, free * 2);
        }
        while free - taken > 1 {
            let middle = taken.midpoint(free);
            *if is_taken(middle) { &mut taken } else { &mut free } = middle;
        }
        nth(free)
    }

    /// How a trace writes a tensor.
    fn tensor_name(&self, tensor: &Tensor) -> String {
        let stage = &self[self.id_of(tensor)];
        let name = stage.accumulator_of(tensor).map_or(&stage.name, |accumulator| &accumulator.name);
        if tensor.output() == 0 { name.clone() } else { format!("{name}:{}", tensor.output()) }
    }

    fn edit(&mut self, id: StageId) -> &mut Scheduled {
        &mut self.stages[id.0]
    }

    pub(crate) fn ids(&self) -> impl DoubleEndedIterator<Item = StageId> + use<> {
        (0..self.stages.len()).map(StageId)
    }

    /// The stage of a tensor that is known to be in the schedule.
    pub(crate) fn id_of(&self, tensor: &Tensor) -> StageId {
        self.by_stage[&tensor.stage().id]
    }

    fn find(&self, tensor: &Tensor) -> Result<StageId> {
        let id = self.by_stage.get(&tensor.stage().id).copied();
        id.ok_or_else(|| Error::invalid(format!("{tensor} is not part of this schedule")))
    }

    fn computed(&self, tensor: &Tensor) -> Result<StageId> {
        let id = self.with_definition(tensor)?;
        ensure!(
            self[id].accumulator_of(tensor).is_none(),
            "`{}` is a part of `{}`",
            self.tensor_name(tensor),
            self[id].name
        );
        Ok(id)
    }

    fn with_definition(&self, tensor: &Tensor) -> Result<StageId> {
        ensure!(!tensor.stage().is_given(), "{tensor} is an input, and is not computed");
        ensure!(!tensor.stage().is_exchanged(), "{tensor} is a collective, and has no loops");
        self.find(tensor)
    }

    /// The stage whose loops compute `tensor`.
    fn with_loops(&self, tensor: &Tensor) -> Result<StageId> {
        let id = self.leader(self.with_definition(tensor)?);
        ensure!(self[id].placement != Placement::Inline, "`{}` is inlined, so it has no loops", self[id].name);
        Ok(id)
    }

    pub(crate) fn leader(&self, id: StageId) -> StageId {
        if let Placement::Follows(leader) = self[id].placement { leader } else { id }
    }

    /// Producers before consumers.
    pub(crate) fn ids_in_order(&self) -> Vec<StageId> {
        let mut ids: Vec<StageId> = self.ids().collect();
        ids.sort_by_key(|&id| &self[id].position);
        ids
    }

    /// A stage and its followers.
    pub(crate) fn members(&self, leader: StageId) -> impl Iterator<Item = StageId> {
        [leader].into_iter().chain(self[leader].followers.iter().copied())
    }

    fn handle(&self, stage: StageId, id: LoopId) -> Loop {
        Loop { serial: self[stage].nest[id].serial, stage, id }
    }

    /// A live loop's position in its stage's order.
    fn locate(&self, handle: Loop) -> Result<usize> {
        let known = self.stages.get(handle.stage.0).is_some_and(|it| it.nest.has(handle.id, handle.serial));
        ensure!(known, "the loop belongs to another schedule");
        let (stage, name) = (&self[handle.stage], self.loop_name(handle));
        match (stage.placement, stage.nest.position(handle.id)) {
            (Placement::Inline, _) => bail!("`{name}` is gone, since its stage is inlined"),
            (Placement::Follows(leader), _) => {
                bail!("`{name}` is gone: its group uses the loops of `{}`", self[leader].name)
            }
            (_, None) => Err(Error::invalid(format!("`{name}` was split, fused or factored out"))
                .help("use the loops that replaced it")),
            (_, Some(position)) => Ok(position),
        }
    }

    fn loop_name(&self, handle: Loop) -> String {
        format!("{}.{}", self[handle.stage].name, self[handle.stage].nest[handle.id].name)
    }

    /// Runs a primitive, which gives its result and its line in the trace. It must change nothing if it fails.
    fn primitive<T>(&mut self, name: &'static str, apply: impl FnOnce(&mut Self) -> Result<(T, String)>) -> Result<T> {
        let (result, arguments) = apply(self).map_err(|error| error.context(name))?;
        self.trace.push(&format!("{name} {arguments}"));
        Ok(result)
    }
}
