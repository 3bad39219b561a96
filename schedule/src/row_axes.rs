//! Finds whether the step of a recurrence falls apart into *rows*, none of which ever needs a value of another.
//!
//! ```text
//! g[b, n] = sum over k of h[b, k] * w[k, n]         the rows are along b: along n, each row would need all of h
//! h[b, n] = tanh(g[b, n] + x[b, n])
//! ```
//!
//! The rules ask this to give each thread rows of its own. Lowering asks again, of whatever schedule it is given, before
//! it lets threads go through the steps without waiting for each other.

use rustc_hash::FxHashMap;
use tenweft_te::Tensor;
use tenweft_te::ir::{Form, Index, Recurrence};

use crate::Schedule;
use crate::estimate::{only_dimension, var};
use crate::schedule::{Placement, StageId};

/// A read, by a stage with loops, of something that the step writes.
struct Edge {
    reader: StageId,
    source: StageId,
    indices: Vec<Index>,
}

/// How the stages of one step read each other.
pub(crate) struct StepReads {
    /// The stages of the step that have loops of their own.
    pub hosts: Vec<StageId>,
    edges: Vec<Edge>,
}

impl StepReads {
    /// `None` if the step has something that mixes all rows: a stop, another recurrence, or a place that comes from data.
    pub fn of(schedule: &Schedule, recurrence: &Recurrence) -> Option<Self> {
        if recurrence.running.is_some() {
            return None;
        }
        // What a step finds as a state is what the step before it wrote.
        let writer = |tensor: &Tensor| {
            let state = recurrence.states.iter().find(|state| state.current == *tensor);
            let id = schedule.leader(schedule.id_of(state.map_or(tensor, |state| &state.next)));
            (schedule.within(id) == Some(recurrence.id) && schedule[id].stage().has_loops()).then_some(id)
        };
        let mut reads = Self { hosts: Vec::new(), edges: Vec::new() };
        for id in schedule.ids().filter(|&id| schedule.within(id) == Some(recurrence.id)) {
            let stage = schedule[id].stage();
            if matches!(stage.form, Form::Recurrence(_) | Form::Update { .. }) || stage.control.is_some() {
                return None;
            }
            if !stage.has_loops() || !matches!(schedule[id].placement, Placement::Root | Placement::At(..)) {
                continue;
            }
            reads.hosts.push(id);
            for body in schedule.resolved(id) {
                if body.lookups().any(|read| writer(&read.tensor).is_some()) {
                    return None;
                }
                for read in body.reads() {
                    if let Some(source) = writer(&read.tensor) {
                        reads.edges.push(Edge { reader: id, source, indices: read.indices.clone() });
                    }
                }
            }
        }
        Some(reads)
    }

    /// The axis along the rows of every host, given that of some hosts. `None` if there are no such rows.
    pub fn row_axes(
        &self,
        schedule: &Schedule,
        mut axes: FxHashMap<StageId, usize>,
    ) -> Option<FxHashMap<StageId, usize>> {
        loop {
            let known = axes.len();
            for Edge { reader, source, indices } in &self.edges {
                let (reader_axis, source_axis) = match (axes.get(reader), axes.get(source)) {
                    (None, None) => continue,
                    (Some(&axis), _) => (axis, only_dimension(indices, axis)?),
                    (None, Some(&axis)) => (indices.get(axis)?.as_var()?.0 as usize, axis),
                };
                let is_same_row = indices[source_axis] == var(reader_axis).into();
                if !is_same_row || *axes.entry(*source).or_insert(source_axis) != source_axis {
                    return None;
                }
                axes.insert(*reader, reader_axis);
            }
            if axes.len() == known {
                break;
            }
        }
        let has_rows = |host: &StageId| {
            let stage = schedule[*host].stage();
            let is_joined_along =
                |axis: usize| matches!(stage.form, Form::Pieces { axis: joined, .. } if joined == axis);
            axes.get(host).is_some_and(|&axis| axis < stage.shape.len() && !is_joined_along(axis))
        };
        if self.hosts.iter().all(has_rows) { Some(axes) } else { None }
    }
}
