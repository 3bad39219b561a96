//! Chooses the tasks and blocks of a kernel that has a product.
//!
//! The kernel is a [`Cluster`]: a root, with *members* that are computed inside it. The root's *shared* axes are those along
//! which every member can be cut too. A *task* is the part of those axes that one thread takes at a time. A *block* is a
//! part of a task: the task runs its blocks one after another, and the members are computed once for each block.
//!
//! The kernel's largest product is the *main* one. It sorts the root's shared axes into rows, a column and batch axes. Batches
//! and columns are cut first, since tasks along those share no panel. Rows are cut too if that gives too few tasks, or if the
//! left operand does not stay in L2.

use num_integer::lcm;
use tenweft_te::ir::Index;

use super::blocks::{Cut, TASK_WORK};
use super::product::{MAX_EXTENT, PACKING_ROWS, Side, TiledProduct};
use super::{Cluster, Context, Member};
use crate::estimate::{estimate, product_of};

/// The rows over which packing a panel costs 3%.
const REPACKED_ROWS: usize = 32 * PACKING_ROWS;
/// The rows over which fetching a packed panel into L2 costs little.
const PANEL_ROWS: usize = 6 * PACKING_ROWS;
/// Rows are cut no finer than this for the sake of balance.
const MIN_BALANCED_ROWS: usize = 2 * PACKING_ROWS;
/// The work that a task of a product aims at. It is a tuning constant, twice that of other kernels.
const PRODUCT_TASK_WORK: usize = 2 * TASK_WORK;
/// The tasks for each thread that batches and columns should give.
const TASKS_PER_THREAD: usize = 4;
/// With this many tasks for each thread, an uneven last task does not matter.
const EVEN_TASKS_PER_THREAD: usize = 8;
/// The share of the time for which every thread must have a task.
const MIN_BALANCE: f64 = 0.93;
/// The members of a block stay in one part in this many of L2, beside the panel.
const MEMBERS_L2_SHARE: usize = 8;
/// A task's rows of the left operand stay in one part in this many of L2, while all panels pass by.
const LEFT_L2_SHARE: usize = 4;
/// A left operand of more than this many times L2 is walked once, even through windows.
const HUGE_LEFT_L2_RATIO: usize = 8;
/// The parts that rows of a run-time size get, where other axes give enough tasks.
const RUN_TIME_ROW_PARTS: usize = 4;
/// A right operand that does not stay in L2 is fetched for each block, so a block then has at least this many tiles of rows.
const MIN_TILES_PER_FETCH: usize = 4;

/// The cuts, outermost first, or `None` if the kernel has no product. `extents` are those of the root's axes.
pub(super) fn choose(cluster: &Cluster, context: &Context<'_>, extents: &[Index]) -> Option<Vec<Cut>> {
    let kernel = ProductKernel::new(cluster, context, extents)?;
    let wide_axes = [&kernel.batch[..], kernel.column.as_slice()].concat();
    let mut cuts = kernel.cut_into(&wide_axes, kernel.wanted_tasks());

    let finest_cuts = kernel.cut_into(&wide_axes, usize::MAX / 2);
    let can_cut_finer = kernel.task_count(&cuts) < kernel.task_count(&finest_cuts);
    let left_stays_in_cache = kernel.main.bytes(Side::Left) <= context.target.l2_bytes() / 2;
    if kernel.rows.is_empty() || (can_cut_finer && left_stays_in_cache) {
        return Some(cuts);
    }

    let are_rows_outside = kernel.should_put_rows_outside();
    let row_cuts = kernel.cut_rows(&cuts, are_rows_outside);
    let position = if are_rows_outside { kernel.batch.len() } else { cuts.len() };
    cuts.splice(position..position, row_cuts);
    Some(cuts)
}

/// The cluster's products, each with its member.
fn products(cluster: &Cluster) -> impl DoubleEndedIterator<Item = (&Member, &TiledProduct)> {
    cluster.members.iter().filter_map(|member| Some((member, member.product.as_ref()?)))
}

/// A kernel as its main product sees it. All axes here are shared axes of the root.
struct ProductKernel<'a> {
    cluster: &'a Cluster,
    context: &'a Context<'a>,
    extents: &'a [Index],
    main: &'a TiledProduct,
    rows: Vec<usize>,
    /// `None` if the main product's columns are not shared, so that each block needs all of them.
    column: Option<usize>,
    batch: Vec<usize>,
}

impl<'a> ProductKernel<'a> {
    fn new(cluster: &'a Cluster, context: &'a Context<'a>, extents: &'a [Index]) -> Option<Self> {
        // Among equal products, the one nearest to the root is the main one.
        let (member, main) = products(cluster).rev().max_by_key(|(_, product)| product.points())?;
        let shared = &cluster.shared;
        let column = member.root_axis(main.tile.column, shared);
        let rows: Vec<usize> = main.rows().filter_map(|row| member.root_axis(row, shared)).collect();
        let batch = shared.iter().copied().filter(|&axis| !rows.contains(&axis) && Some(axis) != column).collect();
        Some(Self { cluster, context, extents, main, rows, column, batch })
    }

    fn size(&self, axis: usize) -> usize {
        estimate(&self.extents[axis]).clamp(1, MAX_EXTENT)
    }

    /// The least length along `axis` that is a whole number of every product's tiles.
    fn grain(&self, axis: usize) -> usize {
        let tile_sizes =
            products(self.cluster).filter_map(|(member, product)| Some(product.tile.sizes[member.axes[axis]?]));
        tile_sizes.fold(1, lcm)
    }

    /// Cuts `axes` into about `parts` even parts in all. An inner axis is cut only once those outside it are down to their grain.
    fn cut_into(&self, axes: &[usize], mut parts: usize) -> Vec<Cut> {
        let mut cuts = Vec::new();
        for &axis in axes {
            let size = self.size(axis);
            let grain = self.grain(axis);
            // A batch of an unknown size may be 1, so it is not relied on to give any parts.
            if grain == 1 && self.extents[axis].is_guessed() && self.has_much_work_within(axis) {
                cuts.push(Cut { axis, task: 1, block: None });
                let for_guessed_batch = parts.div_ceil(size);
                let for_batch_of_one = parts.min(TASKS_PER_THREAD * self.context.target.threads());
                parts = for_guessed_batch.max(for_batch_of_one);
                continue;
            }
            let task_length = size.div_ceil(parts).next_multiple_of(grain);
            cuts.push(Cut { axis, task: task_length, block: None });
            if task_length > grain {
                // This axis has given all the parts that were wanted.
                parts = 1;
            } else {
                parts = parts.div_ceil(size.div_ceil(task_length));
            }
        }
        cuts
    }

    /// Whether one iteration of the axis has enough work for several tasks, whatever the run-time sizes are.
    fn has_much_work_within(&self, axis: usize) -> bool {
        let has_other_guess =
            self.cluster.shared.iter().any(|&other| other != axis && self.extents[other].is_guessed());
        !has_other_guess && self.cluster.work / self.size(axis) >= TASKS_PER_THREAD * PRODUCT_TASK_WORK
    }

    fn task_count(&self, cuts: &[Cut]) -> usize {
        product_of(cuts.iter().map(|cut| self.size(cut.axis).div_ceil(cut.task)))
    }

    /// The bytes that the members of a block may have.
    fn member_room(&self) -> usize {
        self.context.target.l2_bytes() / MEMBERS_L2_SHARE
    }

    /// Enough tasks that each is short, that every thread has several, and that the members of each stay in the cache.
    fn wanted_tasks(&self) -> usize {
        let for_work = self.cluster.work / PRODUCT_TASK_WORK;
        let for_threads = TASKS_PER_THREAD * self.context.target.threads();
        let for_cache = self.cluster.inner_bytes / self.member_room();
        for_work.max(for_threads).max(for_cache)
    }

    /// Whether the loop over the rows' tasks goes outside the loop over the panels.
    ///
    /// The operand of the inner loop is read again and again, so that should be the smaller operand.
    fn should_put_rows_outside(&self) -> bool {
        if self.column.is_none() {
            return false;
        }
        let l2_bytes = self.context.target.l2_bytes();
        let left = self.main.bytes(Side::Left);
        let right = self.main.bytes(Side::Right);
        let is_tall =
            (left > right.max(l2_bytes / 2) && !self.main.has_windows) || left > HUGE_LEFT_L2_RATIO * l2_bytes;
        self.context.picker.pick(self.main.id, "rows-first", is_tall, [!is_tall])
    }

    /// The points of the shared rows.
    fn height(&self) -> usize {
        product_of(self.rows.iter().map(|&axis| self.size(axis)))
    }

    /// The cuts of the rows, given the `wide_cuts` of the batches and the column.
    fn cut_rows(&self, wide_cuts: &[Cut], are_rows_outside: bool) -> Vec<Cut> {
        let member_bytes = self.cluster.inner_bytes / self.task_count(wide_cuts);
        let parts_for_members = member_bytes.div_ceil(self.member_room()).max(1);
        // With one axis of rows and no shared column, a task is cut further into blocks, which share its packed panels.
        let has_blocks = self.column.is_none() && self.rows.len() == 1;

        let mut fewest_parts = if has_blocks { 1 } else { parts_for_members };
        if are_rows_outside {
            fewest_parts = fewest_parts.max(self.parts_for_left_operand());
        }
        let fewest_parts = self.context.picker.scale(self.main.id, "tasks", fewest_parts).min(self.height());

        let mut cuts = self.cut_into(&self.rows, self.balanced_parts(wide_cuts, fewest_parts));
        if has_blocks {
            cuts[0].block = Some(self.block_rows(parts_for_members, cuts[0].task));
        }
        cuts
    }

    /// Into how many parts the rows must be cut for the left operand to stay in the cache, as far as that pays for more panels.
    fn parts_for_left_operand(&self) -> usize {
        let for_cache = self.main.bytes(Side::Left).div_ceil(self.context.target.l2_bytes() / LEFT_L2_SHARE);
        let least_rows = if self.main.packs_in_each_task() { REPACKED_ROWS } else { PANEL_ROWS };
        for_cache.min(self.main.row_count() / least_rows)
    }

    /// The least number of parts of the rows, from `fewest` on, that gives the best [`balance`](Self::balance).
    fn balanced_parts(&self, wide_cuts: &[Cut], fewest: usize) -> usize {
        let threads = self.context.target.threads();
        let finest = (self.main.row_count() / MIN_BALANCED_ROWS).min(self.height());
        let most = finest.clamp(fewest, fewest + EVEN_TASKS_PER_THREAD * threads);

        let mut best_parts = fewest;
        let mut best_balance = 0.0;
        for parts in fewest..=most {
            let balance = self.balance(&[wide_cuts, &self.cut_into(&self.rows, parts)].concat());
            if balance > best_balance {
                best_parts = parts;
                best_balance = balance;
            }
            if best_balance >= MIN_BALANCE {
                break;
            }
        }

        if !self.cluster.shared.iter().any(|&axis| self.extents[axis].is_guessed()) {
            return best_parts;
        }
        // A run-time size may be much smaller than its guess, and then leaves fewer tasks.
        let has_wide_tasks = self.task_count(wide_cuts) >= TASKS_PER_THREAD * threads;
        best_parts.max(if has_wide_tasks { RUN_TIME_ROW_PARTS } else { most })
    }

    /// The share of the threads' time that is spent on work, up to [`MIN_BALANCE`], beyond which more tasks gain nothing.
    fn balance(&self, cuts: &[Cut]) -> f64 {
        let threads = self.context.target.threads();
        let tasks = self.task_count(cuts);
        if tasks >= EVEN_TASKS_PER_THREAD * threads {
            return MIN_BALANCE;
        }
        let share_along = |cut: &Cut| cut.task.min(self.size(cut.axis)) as f64 / self.size(cut.axis) as f64;
        let share_of_full_task: f64 = cuts.iter().map(share_along).product();
        // Every thread waits for a full task in each turn, whether it has one or not.
        let time_of_all_threads = share_of_full_task * tasks.next_multiple_of(threads) as f64;
        (1.0 / time_of_all_threads).min(MIN_BALANCE)
    }

    /// The rows in a block, if the only axis of rows is cut into about `block_count` blocks.
    fn block_rows(&self, block_count: usize, task_rows: usize) -> usize {
        let grain = self.grain(self.rows[0]);
        let mut grains = self.height() / block_count / grain;
        let right_bytes: usize = products(self.cluster).map(|(_, product)| product.bytes(Side::Right)).sum();
        let least_grains = if right_bytes > self.context.target.l2_bytes() / 2 { MIN_TILES_PER_FETCH } else { 1 };
        grains = grains.max(least_grains);
        // The blocks of a task are even, so that the last is not a sliver.
        let task_grains = task_rows.div_ceil(grain);
        grains = task_grains.div_ceil(task_grains.div_ceil(grains));
        self.context.picker.scale(self.main.id, "block", grains) * grain
    }
}
