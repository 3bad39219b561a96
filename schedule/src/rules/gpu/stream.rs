//! The rules for a [`Stream`]: how many parts its terms are split into, which stages share its kernel, and its tile.

use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Form, Stream};

use crate::Schedule;
use crate::estimate::{elements, estimate, is_run_time};
use crate::rules::choices::Picker;
use crate::schedule::{Placement, StageId};
use crate::teams::{StreamLayout, StreamTile, epilogue_axes};

const fn tile(teams: usize, rows: usize, terms: usize) -> StreamTile {
    StreamTile { teams, rows, terms }
}

/// The tiles of warps, best first. More rows for a warp reuse what it loads, and more warps reuse what the block copies.
#[rustfmt::skip]
const TILES: [StreamTile; 17] = [
    tile(4, 32, 64), tile(4, 32, 32), tile(4, 16, 64), tile(4, 16, 32), tile(4, 16, 16), tile(2, 16, 64), tile(2, 16, 32), tile(2, 16, 16),
    tile(1, 16, 64), tile(1, 16, 32), tile(1, 8, 32), tile(1, 4, 32), tile(1, 2, 32), tile(1, 1, 32), tile(8, 16, 64), tile(8, 16, 32),
    SMALLEST_TILE,
];
/// Every stream has room for this.
const SMALLEST_TILE: StreamTile = tile(1, 16, 16);
/// The tiles of warpgroups. Only the tuner takes them, since they have not run on hardware.
const TUNERS_TILES: [StreamTile; 3] = [tile(2, 64, 128), tile(2, 64, 64), tile(1, 64, 64)];

/// Of a thread's 255 registers, the products may have this many. NVRTC spills with more.
const MAX_PRODUCT_REGISTERS: usize = 160;
/// The instructions that one version of a step's terms may have, which keeps the step in the instruction cache.
const MAX_STEP_COST: usize = 2048;
/// The rows of the smallest block that still copies its operands seldom enough.
const BUSY_BLOCK_ROWS: usize = 64;
/// A part of the terms is a multiple of this, which is long enough to pay for storing its results.
const PART_TERMS: usize = 256;
/// A stream that is split gets this many blocks for each multiprocessor, since they have few warps.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;

/// The blocks of a stream with so many rows in each.
fn block_count(schedule: &Schedule, id: StageId, stream: &Stream<'_>, block_rows: usize) -> usize {
    let rows = row_count(stream);
    (elements(&schedule[id].tensor) / stream.width_extent() / rows).saturating_mul(rows.div_ceil(block_rows))
}

fn row_count(stream: &Stream<'_>) -> usize {
    stream.rows.map_or(1, |axis| estimate(&stream.extents[axis])).max(1)
}

/// The terms of a part, if the stream has too few rows to fill the GPU, as it has for one query.
pub(super) fn part_length(schedule: &Schedule, id: StageId, stream: &Stream<'_>, target: &Target) -> Option<usize> {
    let blocks = block_count(schedule, id, stream, BUSY_BLOCK_ROWS).max(1);
    // With a run-time number of rows, the parts' results could grow with the square of a length.
    let has_fixed_rows = stream.rows.is_none_or(|axis| !is_run_time(&stream.extents[axis]));
    if 2 * blocks > target.threads() || !has_fixed_rows {
        return None;
    }
    let extent = &stream.extents[stream.terms];
    let parts = BLOCKS_PER_MULTIPROCESSOR * target.threads() / blocks;
    let length = estimate(extent).div_ceil(parts).max(1).next_multiple_of(PART_TERMS);
    let is_worth_a_launch =
        if is_run_time(extent) { row_count(stream) < BUSY_BLOCK_ROWS } else { estimate(extent) > 2 * length };
    is_worth_a_launch.then_some(length)
}

/// Puts each stream's products inside it, and the stream inside its epilogue. This comes before inlining, which then respects it.
pub(in crate::rules) fn attach_streams(schedule: &mut Schedule) -> Result<()> {
    for id in schedule.ids() {
        let tensor = schedule[id].tensor.clone();
        let Some(stream) = Stream::of(schedule[id].stage()) else { continue };
        let products: Vec<_> = stream.inner_products.iter().map(|inner| inner.tensor.clone()).collect();
        let terms = schedule.all_loops(&tensor)?[stream.terms];
        for product in products {
            schedule.compute_at(product, terms)?;
        }

        let chain = epilogue(schedule, id);
        let Some((&root, inlined)) = chain.split_last() else { continue };
        for &stage in inlined {
            schedule.compute_inline(schedule[stage].tensor.clone())?;
        }
        schedule.compute_at(&tensor, schedule.whole(&schedule[root].tensor)?)?;
    }
    Ok(())
}

/// The element-wise stages after `id` of which each is the only reader of the one before, and has one element for each of those.
fn epilogue(schedule: &Schedule, mut id: StageId) -> Vec<StageId> {
    let mut chain = Vec::new();
    loop {
        let scheduled = &schedule[id];
        let Some((&reader_id, others)) = scheduled.consumers.split_first() else { return chain };
        let reader = &schedule[reader_id];
        let can_move = !scheduled.is_output
            && scheduled.reason_to_stand_alone().is_none()
            && others.iter().all(|&other| other == reader_id);
        // A stage that reads two streams is the root of the first one's kernel.
        let is_free = reader.placement == Placement::Root
            && reader.attached.is_empty()
            && reader.updated_by.is_none()
            && reader.reason_to_stand_alone().is_none();
        let Form::Map(body) = &reader.stage().form else { return chain };
        if !can_move
            || !is_free
            || schedule.within(id) != schedule.within(reader_id)
            || epilogue_axes(schedule, id, reader.stage(), body).is_none()
        {
            return chain;
        }
        chain.push(reader_id);
        id = reader_id;
    }
}

/// Gives each stream its tile.
pub(super) fn apply(schedule: &mut Schedule, picker: &Picker<'_>, target: &Target) -> Result<()> {
    for id in schedule.ids() {
        let Some(stream) = Stream::of(schedule[id].stage()) else { continue };
        let fitting = |tile: &StreamTile| StreamLayout::new(schedule, id, &stream, *tile, target).ok();
        let mut layouts: Vec<StreamLayout<'_>> = TILES.iter().chain(&TUNERS_TILES).filter_map(fitting).collect();
        layouts.retain(|layout| layout.shared_bytes() <= target.limits().shared_bytes);

        let suits = |layout: &&StreamLayout<'_>| suits(schedule, id, layout, target);
        let default = layouts.iter().find(suits).map_or(SMALLEST_TILE, |layout| layout.tile);
        // Warpgroups are likeliest to be faster, so they are offered first.
        layouts.sort_by_key(|layout| !layout.tile.spread().is_warpgroup());
        let StreamTile { teams, rows, terms } =
            picker.pick(id, "stream", default, layouts.iter().map(|layout| layout.tile));
        schedule.stream(schedule[id].tensor.clone(), teams, rows, terms)?;
    }
    Ok(())
}

/// Whether a tile fits every GPU that runs the target's source, and is not too large for the stream.
fn suits(schedule: &Schedule, id: StageId, layout: &StreamLayout<'_>, target: &Target) -> bool {
    let StreamLayout { stream, tile, .. } = layout;
    let spread = tile.spread();
    let uses_instructions = stream.digits_of_products().into_iter().any(|digits| layout.instruction(digits).is_some());
    // An instruction costs the same for fewer rows.
    let rows = row_count(stream).next_power_of_two().max(if uses_instructions { SMALLEST_TILE.rows } else { 1 });
    let fills_gpu = tile.block_rows() <= BUSY_BLOCK_ROWS
        || block_count(schedule, id, stream, tile.block_rows()) >= target.threads();

    !spread.is_warpgroup()
        && layout.shared_bytes() <= target.portable_shared_bytes()
        && layout.product_registers() <= MAX_PRODUCT_REGISTERS
        && spread.elements_per_thread(tile.terms) * stream.body.cost() <= MAX_STEP_COST
        && tile.block_rows() <= rows
        && tile.terms <= estimate(&stream.extents[stream.terms]).next_power_of_two()
        && fills_gpu
}
