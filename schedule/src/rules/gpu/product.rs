//! The loops of reductions that are shaped like a matrix product, convolutions among them, and of their epilogue.
//!
//! ```text
//! each block:   for each tile of the depth:    the operands' tiles are copied to shared memory, ahead of time
//!                 each thread or warp:         its part of the results stays in registers
//!               all threads: the epilogue      reads the results from shared memory
//! ```

use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Form, Index, Int, Read};

use super::operand;
use super::threads::{THREADS, bind_off, lanes, make_grid, split_off, spread};
use super::tiling::{Cut, Demand, Shape, Tiling};
use super::{Cluster, Member};
use crate::estimate::{estimate, product, real_axes, uses, var};
use crate::lower::PANEL;
use crate::rules::choices::Picker;
use crate::rules::steps::{fuse, reorder};
use crate::schedule::{StageId, suits_matrix_instruction};
use crate::{Binding, Loop, Schedule, Scope};

/// The most points of a convolution's window that one tile covers.
const MAX_WINDOW: usize = 49;
/// A tile has all elements between those that are read, so a larger stride or dilation would leave most of it unused.
const MAX_STEP: Int = 16;
/// A body that costs more is bound by arithmetic, and a large tile of it would only be more code.
const MAX_COST: usize = 4;
/// The most terms that are summed in a row. A longer depth, or a run-time one, goes through a tree.
const MAX_RUN: usize = 8192;
/// That tree's two lower levels: the terms in a chunk, and the chunks in a group.
const CHUNK_TERMS: usize = 512;
const GROUP_CHUNKS: usize = 128;

pub(super) struct Product {
    pub id: StageId,
    pub extents: Vec<Index>,
    /// The number of axes that it does not reduce.
    pub rank: usize,
    /// The axes that only the left operands move with, and those that only the right ones do.
    pub sides: [Vec<usize>; 2],
    /// The reduced axis that is cut into tiles.
    pub depth: usize,
    /// Short reduced axes that a tile covers whole. Any others are outside the tiles.
    pub window: Vec<usize>,
    pub operands: Vec<Read>,
    pub result_bytes: usize,
    cost: usize,
    /// It sums products of two `f16` or `bf16` operands.
    pub is_half: bool,
}

impl Product {
    pub fn of(schedule: &Schedule, id: StageId, target: &Target) -> Option<Self> {
        let stage = schedule[id].stage();
        let (Form::Reduce { body, combiner, .. }, None) = (&stage.form, &stage.control) else { return None };
        let (extents, rank) = (stage.extents(), stage.shape.len());
        let is_deep = |read: &&Read| (rank..extents.len()).any(|axis| uses(read, axis));
        let operands: Vec<Read> = body.reads().filter(is_deep).cloned().collect();
        // Only along such an axis is an operand's tile of a known and modest size.
        let is_linear = |axis: &usize| {
            let cached = body.reads().filter(|read| operands.iter().any(|it| it.tensor == read.tensor));
            cached.flat_map(|read| &read.indices).all(|index| {
                index.stride(var(*axis)).is_some_and(|it| it.as_constant().is_some_and(|step| step.abs() <= MAX_STEP))
            })
        };
        let users = |axis: usize| operands.iter().map(|read| uses(read, axis)).collect::<Vec<_>>();
        let axes: Vec<usize> = real_axes(stage).into_iter().filter(is_linear).collect();
        let right =
            axes.iter().map(|&axis| users(axis)).rfind(|users| users.contains(&true) && users.contains(&false))?;
        let left: Vec<bool> = right.iter().map(|is_right| !is_right).collect();
        let sides =
            [left, right].map(|side| axes.iter().copied().filter(|&axis| users(axis) == side).collect::<Vec<_>>());

        let reduced = || (rank..extents.len()).rev().filter(is_linear);
        let depth = reduced().max_by_key(|&axis| estimate(&extents[axis]))?;
        let mut room = MAX_WINDOW;
        let fits = |&axis: &usize| {
            let fits = axis != depth
                && extents[axis].as_constant().is_some()
                && (1..=room).contains(&estimate(&extents[axis]));
            room /= if fits { estimate(&extents[axis]) } else { 1 };
            fits
        };
        let mut window: Vec<usize> = reduced().filter(fits).collect();
        window.reverse();
        let is_half = suits_matrix_instruction(&tenweft_te::ir::Product::of(stage)?)
            && operands.len() == 2
            && operands.iter().all(|read| read.checks.is_empty());
        let is_tiled = !sides[0].is_empty() && body.lookups().next().is_none() && operands.len() <= 4;
        let product = is_tiled.then(|| Self {
            id,
            result_bytes: stage.dtypes.iter().map(|dtype| dtype.bytes()).sum(),
            cost: stage.without_padding_guards(body).map_or(body.cost(), |product| product.cost())
                + combiner.code.cost(),
            extents,
            rank,
            sides,
            depth,
            window,
            operands,
            is_half,
        });
        product.filter(|own| Tiling::is_possible(own, target))
    }

    /// The most results that a thread should hold.
    pub fn max_registers(&self, shape: &Shape) -> usize {
        match self.result_bytes {
            _ if self.cost > MAX_COST => 16,
            // A chunk's sums and a group's are both in registers.
            ..=4 if self.is_chunked(shape) => {
                if self.window.is_empty() {
                    64
                } else {
                    32
                }
            }
            ..=4 if self.window.is_empty() => 128,
            ..=4 => 64,
            _ => 16,
        }
    }

    fn window_points(&self) -> usize {
        product(self.window.iter().map(|&axis| estimate(&self.extents[axis])))
    }

    /// The part of its depth axis in one tile.
    pub fn tile_depth(&self, shape: &Shape) -> usize {
        let least = if shape.uses_tensor_cores() { 16 } else { shape.depth_threads };
        let whole = estimate(&self.extents[self.depth]).clamp(1, shape.depth);
        (shape.depth / self.window_points()).min(whole).next_power_of_two().max(least)
    }

    /// Whether its sum is so long that it must go through more than one accumulator.
    pub fn is_chunked(&self, shape: &Shape) -> bool {
        let depth = &self.extents[self.depth];
        !shape.uses_tensor_cores() && (depth.as_constant().is_none() || estimate(depth) > MAX_RUN)
    }

    /// The most bytes of the operands' tiles in one slot, for tiles of `sizes` along its axes.
    pub fn operand_bytes(&self, shape: &Shape, sizes: &[usize]) -> usize {
        self.operands
            .iter()
            .map(|read| operand::bytes(self, read, shape, sizes))
            .fold(0, usize::saturating_add)
            .min(1 << 40)
    }

    pub fn suits_tensor_cores(&self, shape: &Shape) -> bool {
        let (depth, tile) = (&self.extents[self.depth], self.tile_depth(shape));
        let is_plain = |read: &Read, axis: usize| operand::plain_dimension(self, read, axis);
        // Only the end of a tensor can be the end of a partial tile.
        let has_harmless_tail = |read: &Read| {
            is_plain(read, self.depth).is_some_and(|dimension| {
                depth.floor_mod(tile).is(0)
                    || read.indices[dimension] == var(self.depth).into() && read.tensor.extents()[dimension] == *depth
            })
        };
        let suits = |read: &Read| {
            let own = self.own_axis(read);
            let steps =
                read.indices.iter().filter_map(|index| index.stride(var(own))?.as_constant()).filter(|&step| step != 0);
            has_harmless_tail(read)
                && steps.map(|step| step > 0).eq([true])
                && (is_plain(read, own).is_some() || !shape.uses_warpgroups())
        };
        // Two reads of one tensor get one layout.
        let is_alike = self.operands[0].tensor != self.operands[1].tensor
            || self.operands.iter().all(|read| operand::is_matrix(self, read));
        self.is_half
            && (depth.as_constant().is_none() || estimate(depth) >= 16)
            && (!shape.uses_warpgroups()
                || self.window_points() == 1
                    && tile == PANEL
                    && self.operands.iter().all(|read| operand::is_matrix(self, read)))
            && is_alike
            && self.operands.iter().all(suits)
    }

    /// The innermost axis of the side that an operand moves with.
    pub fn own_axis(&self, read: &Read) -> usize {
        let side = &self.sides[usize::from(!uses(read, self.sides[0][0]))];
        side[side.len() - 1]
    }

    /// Gives it its loops within a block. `cuts` and `loops` are by its own axes.
    fn tile(
        &self,
        schedule: &mut Schedule,
        loops: &[Loop],
        cuts: &[Cut],
        tiling: &Tiling,
        sizes: &[usize],
    ) -> Result<()> {
        let (tensor, shape) = (schedule[self.id].tensor.clone(), &tiling.shape);
        // From the outside in: loops that run once, the threads of each side, and each thread's own loops.
        let (mut once, mut threads, mut own, mut instruction) =
            (Vec::new(), [Vec::new(), Vec::new()], Vec::new(), Vec::new());
        once.extend((0..tensor.rank()).filter(|axis| !self.sides.concat().contains(axis)).map(|axis| loops[axis]));
        for (side, axes) in self.sides.iter().enumerate() {
            for &axis in axes {
                let (mut rest, cut) = (loops[axis], cuts[axis]);
                let step = if Some(&axis) == axes.last() { shape.instruction[side] } else { 1 };
                instruction.extend(split_off(schedule, &mut rest, step)?);
                let inner = split_off(schedule, &mut rest, cut.inner / step)?;
                threads[side].extend(split_off(schedule, &mut rest, cut.threads)?);
                own.extend(split_off(schedule, &mut rest, cut.outer)?.into_iter().chain(inner));
                once.push(rest);
            }
        }

        let mut tiles = loops[self.depth];
        instruction.extend(split_off(schedule, &mut tiles, if shape.uses_tensor_cores() { 16 } else { 1 })?);
        let steps = split_off(
            schedule,
            &mut tiles,
            sizes[self.depth] / shape.depth_threads / if shape.uses_tensor_cores() { 16 } else { 1 },
        )?;
        let shared = bind_off(schedule, &mut tiles, shape.depth_threads, Binding::ThreadZ)?;
        let is_outside = |axis: &usize| *axis != self.depth && !self.window.contains(axis);
        let mut outside: Vec<Loop> = (tensor.rank()..loops.len()).filter(is_outside).map(|axis| loops[axis]).collect();
        let mut order = [once, threads.concat()].concat();
        let mut accumulators = vec![order[order.len() - 1]];
        if self.is_chunked(shape) {
            let chunks;
            (chunks, tiles) = schedule.split(tiles, CHUNK_TERMS.div_ceil(sizes[self.depth]))?;
            accumulators = <[Loop; 2]>::from(schedule.split(chunks, GROUP_CHUNKS)?).to_vec();
            outside.extend(&accumulators);
        }
        let window: Vec<Loop> = self.window.iter().map(|&axis| loops[axis]).collect();
        order.extend(outside.into_iter().chain([tiles]).chain(shared).chain(steps));
        reorder(schedule, &[&order[..], &window, &own, &instruction].concat())?;

        for at in accumulators {
            schedule.cache_write(&tensor, Scope::Local, at)?;
        }
        let bindings = if shape.uses_tensor_cores() { [THREADS[1], THREADS[2]] } else { [THREADS[1], THREADS[0]] };
        for (threads, binding) in threads.iter().zip(bindings) {
            fuse(schedule, threads)?.into_iter().try_for_each(|threads| schedule.bind(threads, binding))?;
        }
        let has_run = !shape.uses_tensor_cores() && self.sides[1].last().is_some_and(|&axis| cuts[axis].inner > 1);
        own.pop_if(|_| has_run).into_iter().try_for_each(|run| schedule.vectorize(run))?;
        // A window's innermost loop reuses what it loads. All of them would be too much code.
        let unrolled = window.last().copied().filter(|_| self.window_points() > 1).or(steps);
        own.into_iter().chain(unrolled).try_for_each(|own| schedule.unroll(own))?;
        instruction.first().map_or(Ok(()), |&rows| schedule.tensorize(rows))?;
        for (position, read) in self.operands.iter().enumerate() {
            if self.operands[..position].iter().all(|earlier| earlier.tensor != read.tensor) {
                operand::cache(schedule, self, read, tiles, tiling, sizes)?;
            }
        }
        Ok(())
    }
}

impl Member {
    /// The root's axes along its rows and its columns, if it is a product.
    pub(super) fn sides(&self, shared: &[usize]) -> Option<[Vec<usize>; 2]> {
        let of_root = |axes: &Vec<usize>| axes.iter().filter_map(|&axis| self.root_axis(axis, shared)).collect();
        self.product.as_ref().map(|own| own.sides.each_ref().map(of_root))
    }
}

/// `instances` is the number of tiles that the root reads.
pub(super) fn apply(
    schedule: &mut Schedule,
    cluster: &Cluster,
    instances: usize,
    picker: &Picker<'_>,
    target: &Target,
) -> Result<()> {
    let root = schedule[cluster.members[0].id].tensor.clone();
    let root_axes = |member: &Member| {
        (0..schedule[member.id].tensor.rank()).map(|axis| member.root_axis(axis, &cluster.shared)).collect()
    };
    let products: Vec<(&Product, Vec<Option<usize>>)> =
        cluster.members.iter().filter_map(|member| Some((member.product.as_ref()?, root_axes(member)))).collect();
    let sides = cluster.members.iter().find_map(|member| member.sides(&cluster.shared)).unwrap_or_default();
    let (best, others) =
        Demand { extents: &root.extents(), sides: &sides, products: &products, instances }.rank(target);
    let tiling = picker.pick(products[0].0.id, "tile", best, others);

    let (mut root_loops, whole) = (schedule.all_loops(&root)?, schedule.whole(&root)?);
    let tile: Vec<Option<usize>> = tiling.cuts.iter().map(|cut| Some(cut.size())).collect();
    let block = make_grid(schedule, &mut root_loops, &tile, whole)?;
    for (own, axes) in &products {
        let (tensor, mut loops) = (schedule[own.id].tensor.clone(), root_loops.clone());
        let cuts: Vec<Cut> = axes.iter().map(|axis| axis.map_or(Cut::SINGLE, |axis| tiling.cuts[axis])).collect();
        if tensor != root {
            schedule.compute_at(&tensor, block)?;
            loops = schedule.all_loops(&tensor)?;
            if tiling.shape.uses_tensor_cores() {
                // A fragment is stored 8 rows at a time, which must be on different banks.
                let mut stored = loops[..tensor.rank()].to_vec();
                let [rows, columns] = own.sides.each_ref().map(|axes| loops[axes[axes.len() - 1]]);
                stored.sort_by_key(|&it| (it == columns, it == rows));
                reorder(schedule, &stored)?;
                schedule.storage_align(rows, 32, 8)?;
            }
        }
        own.tile(schedule, &loops, &cuts, &tiling, &tiling.sizes(own, axes))?;
    }
    if cluster.members[0].product.is_none() {
        let last = cluster.shared[cluster.shared.len() - 1];
        let per_thread = product(tile.iter().flatten().copied()) / product(tiling.block);
        let lanes = lanes(root.dtype().bytes(), &root.extents()[last]).min(tiling.cuts[last].size()).min(per_thread);
        // An axis of one iteration stays out, or the threads past the end would seem to read its next box.
        let (many, single): (Vec<_>, Vec<_>) = root_loops.iter().zip(&tiling.cuts).partition(|(_, cut)| cut.size() > 1);
        let [many, single] = [many, single].map(|loops| loops.into_iter().map(|(&own, _)| own).collect::<Vec<_>>());
        reorder(schedule, &[&single[..], &many].concat())?;
        spread(schedule, &many, lanes, tiling.block)?;
    }
    Ok(())
}
