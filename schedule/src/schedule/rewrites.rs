//! Schedules of a graph that has been [rewritten](tenweft_te::rewrite).

use tenweft_abi::{Result, Target};
use tenweft_te::Tensor;
use tenweft_te::rewrite::{Dataflow, PASSES, Pass, Replacements};

use super::{Schedule, Trace, distinct_outputs};

/// A graph after some passes, from which a schedule can start.
pub struct RewrittenGraph {
    graph: Dataflow,
    /// The passes that changed the graph, in order.
    applied: Vec<&'static str>,
    /// What those passes made of the tensors as written. The graphs in between are not kept, since each is as large.
    successors: Replacements,
}

impl RewrittenGraph {
    /// The graph of `outputs` after all passes for the target, which is where the default rules start.
    pub fn new(outputs: &[Tensor], target: &Target) -> Result<Self> {
        Self::after(outputs, PASSES.iter().filter(|pass| (pass.is_for)(target)))
    }

    /// The graph of `outputs` before any pass.
    pub fn as_written(outputs: &[Tensor]) -> Result<Self> {
        Self::after(outputs, [])
    }

    pub(crate) fn after<'a>(outputs: &[Tensor], passes: impl IntoIterator<Item = &'a Pass>) -> Result<Self> {
        let graph = Dataflow::new(distinct_outputs(outputs)?);
        let successors = graph.stages.iter().map(|tensor| (tensor.clone(), tensor.clone())).collect();
        let mut current = Self { graph, applied: Vec::new(), successors };
        for pass in passes {
            if let Some(rewritten) = pass.run(&current.graph)? {
                tracing::debug!(pass = pass.name, stages = rewritten.graph.stages.len(), "rewritten");
                current.graph = rewritten.graph;
                current.applied.push(pass.name);
                current.successors.retain(|old, latest| {
                    // A tensor that was folded into a constant has no stage to schedule.
                    let is_same_kind = |new: &&Tensor| {
                        old.stage().is_given() == new.stage().is_given() && old.output() == new.output()
                    };
                    rewritten.successors.get(latest).filter(is_same_kind).map(|new| latest.clone_from(new)).is_some()
                });
            }
        }
        Ok(current)
    }

    /// The tensors that a module of this graph gives.
    pub fn outputs(&self) -> &[Tensor] {
        &self.graph.outputs
    }

    /// The plain schedule. Its primitives also take the tensors of the graph as written, where those are still computed.
    pub(crate) fn plain_schedule(&self) -> Result<Schedule> {
        let mut schedule = Schedule::plain(self.graph.outputs.clone(), Trace::starting_with(&self.applied)?)?;
        for (old, new) in &self.successors {
            if let Some(&id) = schedule.by_stage.get(&new.stage().id) {
                schedule.by_stage.insert(old.stage().id, id);
            }
        }
        Ok(schedule)
    }
}
