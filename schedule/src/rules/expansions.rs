//! Keeps *expansions* out of memory. Those are stages that are cheap to compute, and far larger than what they are made from.
//!
//! ```text
//! distances[i, j] = sum(k: (points[i, k] - points[j, k]) ** 2)
//! ```
//!
//! If one reduction reads an expansion, a kernel can make the expansion a row at a time, which [`reduce_by_rows`] prepares. If a
//! trial of the rules still stores it, its elements are computed wherever they are read.

use rustc_hash::FxHashSet;
use tenweft_abi::Result;
use tenweft_te::Tensor;
use tenweft_te::ir::{FACTORED_RANK_LIMIT, Form};

use super::cluster::points_behind;
use crate::Schedule;
use crate::estimate::{bytes, elements, estimate, is_run_time, product_of};
use crate::schedule::{Placement, StageId};

/// An expansion has this many times the elements of its sources, as the pairs of a thousand points in four dimensions do.
const MIN_RATIO: usize = 256;
/// A smaller stage may be stored, which is faster than computing it twice.
const HUGE_BYTES: usize = 64 << 20;
/// An expansion with more than this many times the bytes of the largest output would take most of a call's memory.
const COSTLY_OUTPUT_RATIO: usize = 4;
/// The terms of one result whose operands a kernel can hold in a cache.
const MAX_ROW_TERMS: usize = 1 << 18;

/// Gives each row its own partial result, where a reduction over several axes reads the results of another large reduction.
///
/// The two reductions then share the axis of the rows, along which one kernel can walk them both.
pub(super) fn reduce_by_rows(schedule: &mut Schedule) -> Result<()> {
    for mut id in schedule.ids() {
        while has_large_rows(schedule, id) {
            let tensor = schedule[id].tensor.clone();
            let rows = schedule.all_loops(&tensor)?[tensor.rank()];
            let partial = schedule.rfactor(rows)?;
            id = schedule.id_of(&partial);
        }
    }
    Ok(())
}

fn has_large_rows(schedule: &Schedule, id: StageId) -> bool {
    let stage = schedule[id].stage();
    let Form::Reduce { extents, .. } = &stage.form else { return false };
    let can_factor = stage.control.is_none() && stage.failure.is_none() && stage.shape.len() < FACTORED_RANK_LIMIT;
    let terms = product_of(extents.iter().map(estimate));
    if !can_factor || extents.len() < 2 || terms <= MAX_ROW_TERMS {
        return false;
    }
    // Behind such an input is a reduction with a result for each of this stage's points.
    let points = terms.saturating_mul(elements(&schedule[id].tensor));
    stage
        .inputs
        .iter()
        .any(|input| elements(input) == points && points_behind(schedule, schedule.id_of(input)) > points)
}

/// The expansions of a graph.
pub(super) struct Expansions {
    all: FxHashSet<StageId>,
    /// Those that would take most of a call's memory.
    costly: Vec<StageId>,
}

impl Expansions {
    pub fn of(schedule: &Schedule) -> Self {
        let largest_output = schedule.outputs().iter().map(bytes).max().unwrap_or(0);
        let mut expansions = Self { all: FxHashSet::default(), costly: Vec::new() };
        // For each stage, the elements of the largest tensor from which cheap stages alone lead to it.
        let mut source_elements = vec![0; schedule.stages.len()];
        for id in schedule.ids_in_order() {
            let tensor = &schedule[id].tensor;
            let stage = schedule[id].stage();
            let size = elements(tensor);
            let is_cheap = matches!(stage.form, Form::Map(_)) || stage.written_out().is_some();
            source_elements[id.0] = if is_cheap {
                let of_inputs = stage.inputs.iter().map(|input| source_elements[schedule.id_of(input).0]);
                of_inputs.max().unwrap_or(0).min(size)
            } else {
                size
            };
            if size / MIN_RATIO >= source_elements[id.0].max(1) {
                expansions.all.insert(id);
                if is_huge(tensor) && bytes(tensor) / COSTLY_OUTPUT_RATIO > largest_output {
                    expansions.costly.push(id);
                }
            }
        }
        expansions
    }

    pub fn has_costly_ones(&self) -> bool {
        !self.costly.is_empty()
    }

    /// The costly expansions that a finished schedule stores, and the expansions that those are made from.
    pub fn stored_by(&self, schedule: &Schedule) -> FxHashSet<StageId> {
        let is_stored = |id: &StageId| matches!(schedule[*id].placement, Placement::Root | Placement::Follows(_));
        let mut pending: Vec<StageId> = self.costly.iter().copied().filter(is_stored).collect();
        let mut found = FxHashSet::default();
        while let Some(id) = pending.pop() {
            if self.all.contains(&id) && found.insert(id) {
                pending.extend(schedule[id].stage().inputs.iter().map(|input| schedule.id_of(input)));
            }
        }
        found
    }
}

/// Whether the tensor is too large to store without need, or a run-time size may make it so.
pub(super) fn is_huge(tensor: &Tensor) -> bool {
    bytes(tensor) >= HUGE_BYTES || tensor.extents().iter().any(is_run_time)
}
