//! The loops of an element-wise stage that reads a large operand across its rows. A shared tile turns it around.

use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Form, Read};

use super::threads::{WARP, make_grid, spread, usual_threads};
use crate::estimate::{elements, estimate, real_axes, var};
use crate::schedule::StageId;
use crate::{Schedule, Scope};

/// Each thread then has 16 elements in flight. Both ways, a warp's access is within a row.
const TILE: usize = 64;

/// Says whether the stage is such a one. If not, nothing changes.
pub(super) fn apply(schedule: &mut Schedule, id: StageId, target: &Target) -> Result<bool> {
    let (root, stage) = (schedule[id].tensor.clone(), schedule[id].stage());
    let (Form::Map(_), Some(&last)) = (&stage.form, real_axes(stage).last()) else { return Ok(false) };
    let (body, extents) = (schedule.resolved(id).remove(0), stage.extents());
    let is_long = |axis: usize| estimate(&extents[axis]) >= TILE / 4;
    // The axis that is its last index, and its dimension along the stage's last axis.
    let crossing = |read: &Read| {
        let axis = (0..last).find(|&axis| read.indices.last() == Some(&var(axis).into()))?;
        let dimension = read.indices.iter().position(|index| *index == var(last).into())?;
        let moving = read.indices.iter().filter(|index| index.uses(var(axis)) || index.uses(var(last)));
        let is_only_use =
            body.reads().filter(|other| other.tensor == read.tensor).count() == 1 && body.lookups().next().is_none();
        let is_large = elements(&read.tensor) >= elements(&root) / 2 && is_long(axis) && is_long(last);
        (moving.count() == 2 && is_only_use && is_large).then(|| (read.tensor.clone(), axis, dimension))
    };
    let Some((source, axis, dimension)) = body.reads().find_map(crossing) else { return Ok(false) };

    let has_room = TILE * (TILE + 1) * source.dtype().bytes() <= target.limits().shared_bytes;
    let side = if has_room { TILE } else { TILE / 2 };
    let tile: Vec<_> = (0..extents.len()).map(|own| Some(if own == axis || own == last { side } else { 1 })).collect();
    let (mut loops, whole) = (schedule.all_loops(&root)?, schedule.whole(&root)?);
    let block = make_grid(schedule, &mut loops, &tile, whole)?;
    let cache = schedule.cache_read(&root, source, Scope::Shared, block)?;
    let cache_loops = schedule.all_loops(&cache)?;
    schedule.storage_align(cache_loops[dimension], WARP, 1)?;
    for loops in [loops, cache_loops] {
        spread(schedule, &loops, 1, [usual_threads(target), 1, 1])?
            .into_iter()
            .try_for_each(|rounds| schedule.unroll(rounds))?;
    }
    Ok(true)
}
