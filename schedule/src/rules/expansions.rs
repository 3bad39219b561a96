//! Keeps a stage out of memory that is far larger than what it is made from, as the pairs of some points are.
//!
//! If one reduction reads it, a kernel can make it a row at a time. If a trial of the rules still stores it, its
//! elements are computed wherever they are read.

use rustc_hash::FxHashSet;
use tenweft_abi::Result;
use tenweft_te::Tensor;
use tenweft_te::ir::Form;

use super::cluster::heft;
use crate::Schedule;
use crate::estimate::{bytes, elements, estimate, product};
use crate::schedule::{Placement, StageId};

/// An expansion has this many times the elements of its sources, as the pairs of a thousand points in four dimensions do.
const MIN_RATIO: usize = 256;
/// A smaller stage may be stored, which is faster than computing it twice.
const HUGE_BYTES: usize = 64 << 20;
/// The terms of one result whose operands a kernel can hold in a cache.
const MAX_ROW_TERMS: usize = 1 << 18;

/// Gives each row its own partial result, where a reduction over several axes reads the results of a large other one.
///
/// The two then share the axis of the rows, along which one kernel can walk them both.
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
    let (Form::Reduce { extents, .. }, None, None) = (&stage.form, &stage.control, &stage.failure) else {
        return false;
    };
    let terms = product(extents.iter().map(estimate));
    let points = terms.saturating_mul(elements(&schedule[id].tensor));
    // Behind such an operand is a reduction with a result for each of these points.
    let is_reduced = |input: &_| elements(input) == points && heft(schedule, schedule.id_of(input)) > points;
    extents.len() > 1 && terms > MAX_ROW_TERMS && stage.shape.len() < 15 && stage.inputs.iter().any(is_reduced)
}

/// The stages that are cheap to compute, and far larger than their sources.
pub(super) struct Expansions {
    all: FxHashSet<StageId>,
    /// Those that would take most of a call's memory.
    costly: Vec<StageId>,
}

impl Expansions {
    pub fn of(schedule: &Schedule) -> Self {
        let largest_output = schedule.outputs().iter().map(bytes).max().unwrap_or(0);
        let mut found = Self { all: FxHashSet::default(), costly: Vec::new() };
        let mut source_elements = vec![0; schedule.stages.len()];
        for id in schedule.ids_in_order() {
            let (tensor, stage) = (&schedule[id].tensor, schedule[id].stage());
            let size = elements(tensor);
            let largest_source = stage.inputs.iter().map(|input| source_elements[schedule.id_of(input).0]).max();
            let is_cheap = matches!(stage.form, Form::Map(_)) || stage.written_out().is_some();
            source_elements[id.0] = if is_cheap { largest_source.unwrap_or(0).min(size) } else { size };
            if size / MIN_RATIO >= source_elements[id.0].max(1) {
                found.all.insert(id);
                if is_huge(tensor) && bytes(tensor) / 4 > largest_output {
                    found.costly.push(id);
                }
            }
        }
        found
    }

    pub fn has_costly_ones(&self) -> bool {
        !self.costly.is_empty()
    }

    /// The costly ones that a finished schedule stores, and those that they are made from.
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

/// Whether it is too large to store without need, or a run-time size may make it so.
pub(super) fn is_huge(tensor: &Tensor) -> bool {
    bytes(tensor) >= HUGE_BYTES || tensor.extents().iter().any(|extent| extent.as_constant().is_none())
}
