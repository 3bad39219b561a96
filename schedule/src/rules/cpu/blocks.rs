//! Chooses the blocks of a kernel's root, which are its tasks.

use tenweft_te::ir::Index;

use super::contraction::Side;
use super::register_tile::PACKING_ROWS;
use super::{Cluster, Context};
use crate::estimate::{estimate, product};

/// Scalar instructions in a task: about two microseconds, against tens of nanoseconds to claim it.
const TASK_WORK: usize = 1 << 16;
/// What a block's members may hold together: half of any L1.
const BLOCK_BYTES: usize = 16 << 10;
/// A block is this many times as long as its halo, so that little is computed twice.
const HALO_RATIO: usize = 8;
/// The rows over which packing a panel costs 3%.
const REPACKED_ROWS: usize = 32 * PACKING_ROWS;
/// The rows over which fetching a packed panel into L2 costs little.
const PANEL_ROWS: usize = 6 * PACKING_ROWS;
/// With this many tasks for each thread, an uneven last one does not matter.
const EVEN_TASKS: usize = 8;
/// The share of the time for which every thread must have a task.
const MIN_BALANCE: f64 = 0.93;

/// How one of the root's loops is cut up.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    /// Its position among the root's loops.
    pub axis: usize,
    /// The iterations in a task.
    pub task: usize,
    /// The iterations in a block, if a task has several.
    pub block: Option<usize>,
}

/// Blocks that are filled from the innermost shared axis out, until they hold a task's work or fill the L1 cache.
///
/// Along each axis a block is a multiple of its `grain`.
pub(super) fn plain(
    cluster: &Cluster,
    context: &Context<'_>,
    shared: &[usize],
    extents: &[Index],
    grains: &[usize],
) -> Vec<Cut> {
    let points = product(shared.iter().map(|&axis| estimate(&extents[axis]))).max(1);
    let fitting = |bytes: usize| bytes.checked_div(cluster.inner_bytes.div_ceil(points)).unwrap_or(usize::MAX);
    let grain = |axis: usize| grains[axis].max(HALO_RATIO * cluster.halos.get(axis).unwrap_or(&0));
    let has_halo = shared.iter().any(|&axis| grain(axis) > grains[axis]);
    // Long rows, which the processor fetches ahead, are worth more than staying in L1.
    let room = if has_halo {
        fitting(context.target.l2_bytes() / 3).min(points / context.target.threads() / 4)
    } else {
        fitting(BLOCK_BYTES).min(TASK_WORK / (cluster.work / points).max(1))
    };
    let least = product(shared.iter().map(|&axis| grain(axis).min(estimate(&extents[axis])).max(1)));
    let (mut room, mut cuts) = (context.picker.scale(cluster.members[0].id, "task", room) / least, Vec::new());
    for &axis in shared.iter().rev() {
        let grains = estimate(&extents[axis]).div_ceil(grain(axis)).max(1);
        // A power of two leaves the members' short vectors whole.
        let count =
            if room >= grains && extents[axis].as_constant().is_some() { grains } else { 1 << room.max(1).ilog2() };
        room /= count.min(grains);
        cuts.insert(0, Cut { axis, task: count * grain(axis), block: None });
    }
    cuts
}

/// The blocks of a kernel that has a product: one panel wide, and as tall as keeps every thread busy.
pub(super) fn of_products(cluster: &Cluster, context: &Context<'_>, extents: &[Index]) -> Option<Vec<Cut>> {
    let products = || cluster.members.iter().filter_map(|member| Some((member, member.product.as_ref()?)));
    let (member, main) = products().rev().max_by_key(|(_, product)| product.points())?;
    let (shared, l2, threads) = (&cluster.shared, context.target.l2_bytes(), context.target.threads());
    let size = |axis: usize| estimate(&extents[axis]).clamp(1, 1 << 30);
    let grain = |axis: usize| {
        let sizes = products().filter_map(|(member, own)| Some(own.tile.sizes[member.axes[axis]?]));
        sizes.fold(1, |all, own| (1..=own).map(|times| all * times).find(|it| it.is_multiple_of(own)).unwrap_or(all))
    };
    let column = member.root_axis(main.tile.column, shared);
    let rows: Vec<usize> = main.demand.rows(&main.tile).filter_map(|row| member.root_axis(row, shared)).collect();
    let others: Vec<usize> =
        shared.iter().copied().filter(|axis| !rows.contains(axis) && Some(*axis) != column).collect();
    // Cuts `axes` into about as many even parts, from the outermost in.
    let parted = |axes: &[usize], mut parts: usize| -> Vec<Cut> {
        let cut = |&axis: &usize| {
            let task = size(axis).div_ceil(parts).next_multiple_of(grain(axis));
            parts = if task > grain(axis) { 1 } else { parts.div_ceil(size(axis).div_ceil(task)) };
            Cut { axis, task, block: None }
        };
        axes.iter().map(cut).collect()
    };
    let count = |cuts: &[Cut]| product(cuts.iter().map(|cut| size(cut.axis).div_ceil(cut.task)));
    let most_tasks = (cluster.work / TASK_WORK / 2).max(4 * threads).max(cluster.inner_bytes / (l2 / 8));
    let across = [&others[..], column.as_slice()].concat();
    let (mut cuts, finest) = (parted(&across, most_tasks), count(&parted(&across, usize::MAX >> 1)));
    if rows.is_empty() || count(&cuts) < finest && main.bytes(Side::Left) <= l2 / 2 {
        return Some(cuts);
    }

    let height = product(rows.iter().map(|&axis| size(axis)));
    let all_rows = product(main.demand.rows(&main.tile).map(|axis| main.demand.extents[axis]));
    let (left, right) = (main.bytes(Side::Left), main.bytes(Side::Right));
    // The smaller operand is the one that is read again and again.
    let is_tall = left > right.max(l2 / 2) && !main.has_windows || left > 8 * l2;
    let is_tall = column.is_some() && context.picker.pick(main.id, "rows-first", is_tall, [!is_tall]);
    let cached = left.div_ceil(l2 / 4).min(all_rows / if main.repacks() { REPACKED_ROWS } else { PANEL_ROWS });
    // The members of a block stay in L2, beside the panel.
    let blocks = (cluster.inner_bytes / count(&cuts)).div_ceil(l2 / 8).max(1);
    let fewest = if column.is_some() || rows.len() > 1 { blocks } else { 1 }.max(if is_tall { cached } else { 1 });
    let fewest = context.picker.scale(main.id, "tasks", fewest).min(height);
    let most = (all_rows / (2 * PACKING_ROWS)).min(height).clamp(fewest, fewest + EVEN_TASKS * threads);
    let balance = |&parts: &usize| {
        let all = [&cuts[..], &parted(&rows, parts)].concat();
        let full: f64 = all.iter().map(|cut| cut.task.min(size(cut.axis)) as f64 / size(cut.axis) as f64).product();
        let turns = count(&all).next_multiple_of(threads) as f64;
        if count(&all) >= EVEN_TASKS * threads { MIN_BALANCE } else { (1.0 / (full * turns)).min(MIN_BALANCE) }
    };
    let is_known = shared.iter().all(|&axis| extents[axis].as_constant().is_some());
    let best = (fewest..=most).rev().max_by(|a, b| balance(a).total_cmp(&balance(b))).unwrap_or(fewest);
    // A run-time size may be much smaller than its guess.
    let guessed = if count(&cuts) >= 4 * threads { 4 } else { most };
    let mut down = parted(&rows, if is_known { best } else { best.max(guessed) });
    if let ([row], None) = (&mut down[..], column) {
        // A right operand that does not stay in L2 is fetched for each block.
        let least = if products().map(|(_, own)| own.bytes(Side::Right)).sum::<usize>() > l2 / 2 { 4 } else { 1 };
        row.block = Some(
            context.picker.scale(main.id, "block", (height / blocks / grain(row.axis)).max(least)) * grain(row.axis),
        );
    }
    let place = if is_tall { others.len() } else { cuts.len() };
    cuts.splice(place..place, down);
    Some(cuts)
}
