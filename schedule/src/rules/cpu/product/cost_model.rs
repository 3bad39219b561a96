//! Predicts the cycles that a product takes with a given register tile.
//!
//! ```text
//! cycles = (steps · cycles of a step + tiles · cycles to store a tile + cycles to pack the operands) · penalties
//! ```
//!
//! Only the order of the predictions matters. A changed weight can change which tile is chosen, and so the last bits of a sum.

use tenweft_abi::{CpuFeature, Target};

use super::demand::{Demand, LINE, Operand, PAGE, Tile};

/// A tile whose vectors lie across the result's rows is stored through transposes, if it has this many elements along a row.
const MIN_TRANSPOSED_STORE: usize = 4;

/// An extent that is a multiple of this is likely to be shared among threads in powers of two.
const EVENLY_SHARED: usize = 8;

/// The rows that one set of an 8-way L1 holds beside the other operand's lines.
const MAX_ROWS_IN_SET: usize = 6;

/// The weights of the prediction, for one kind of core.
pub(super) struct CostModel {
    /// The vector instructions of arithmetic that start in each cycle.
    arithmetic_units: f64,
    /// The loads that start in each cycle.
    load_units: f64,
    /// The cycles until a multiply-add's result can be used.
    latency: f64,
    /// The cycles that a vector takes to come from L2.
    streamed_vector_cycles: f64,
    /// The cycles that a cache line of scalars takes to come from L2.
    streamed_line_cycles: f64,
    /// The cycles that each instruction costs even where another unit is the limit.
    issue_cycles: f64,
    /// The instructions that the loop itself adds to a step.
    loop_instructions: f64,

    /// The loads that a contiguous vector is worth if it is read in place. A vector of a packed panel is worth one.
    unpacked_vector_loads: f64,
    /// The loads that a vector of every other element is worth.
    every_other_vector_loads: f64,
    /// The loads that one lane of a gather is worth: it goes through the stack, and the vector waits for it there.
    gathered_lane_loads: f64,
    /// The further loads that a partial vector is worth.
    partial_vector_loads: f64,

    /// The cycles to start and to end a tile, whatever its size.
    tile_cycles: f64,
    /// The cycles to store a vector that lies along the result's rows.
    contiguous_store_cycles: f64,
    /// The cycles to combine the lanes of a vector that lies along the depth, and to store that.
    combining_store_cycles: f64,
    /// The cycles to store a vector through a transpose in registers.
    transposed_store_cycles: f64,
    /// The cycles for each lane of a vector that is stored lane by lane.
    scattered_lane_cycles: f64,

    /// The cycles to pack a contiguous vector.
    contiguous_packing_cycles: f64,
    /// The cycles to pack any other vector.
    strided_packing_cycles: f64,
    /// The cycles for each element of a transposed left operand whose lines evict each other.
    colliding_element_cycles: f64,

    /// The factor for vectors along another axis than the result's last.
    outer_axis_penalty: f64,
    /// The factor if that axis has a run-time size. Such a size may turn out to be 1, and one that is not the last often does.
    /// It is also the factor for rows along such an axis, if the result has two further axes inside it, as an image has.
    run_time_outer_axis_penalty: f64,
    /// The factor for a width that is no power of two. Such widths split cache lines, and the slices that an epilogue takes.
    odd_width_penalty: f64,
    /// The factor for a third axis, which takes pointers, and more lines of the cache.
    third_axis_penalty: f64,
    /// The factor for a tile of a recurrence's step that does not divide an axis's halves and quarters. Threads share a step
    /// in such small parts that each would end in a tail, and the tile must not depend on the number of threads.
    uneven_step_penalty: f64,
    /// The factor for a tile with so many rows, whole pages apart, that they and the panel overflow a set of L1.
    crowded_set_penalty: f64,
}

impl CostModel {
    /// A core with two multiply-add units and two load units.
    ///
    /// The small weights break ties in the way that timings of the benchmarks' products on AVX2 and AVX-512 did.
    const TWO_WIDE_CORE: Self = Self {
        arithmetic_units: 2.0,
        load_units: 2.0,
        latency: 4.0,
        streamed_vector_cycles: 1.5,
        streamed_line_cycles: 2.0,
        issue_cycles: 0.15,
        loop_instructions: 3.0,

        unpacked_vector_loads: 2.0,
        every_other_vector_loads: 5.0,
        gathered_lane_loads: 8.0,
        partial_vector_loads: 1.0,

        tile_cycles: 10.0,
        contiguous_store_cycles: 1.5,
        combining_store_cycles: 8.0,
        transposed_store_cycles: 5.0,
        scattered_lane_cycles: 1.5,

        contiguous_packing_cycles: 2.0,
        strided_packing_cycles: 5.0,
        colliding_element_cycles: 2.0,

        outer_axis_penalty: 1.03,
        run_time_outer_axis_penalty: 1.5,
        odd_width_penalty: 1.08,
        third_axis_penalty: 1.06,
        uneven_step_penalty: 1.2,
        crowded_set_penalty: 1.5,
    };

    /// A core with four multiply-add units and three load units for vectors of 16 bytes, as Apple's are, and Graviton's from 3 on.
    ///
    /// It needs 16 accumulators to be busy, which does a narrower core no harm. These weights have not been timed.
    const FOUR_WIDE_CORE: Self = Self {
        arithmetic_units: 4.0,
        load_units: 3.0,
        streamed_vector_cycles: 0.5,
        issue_cycles: 0.1,
        ..Self::TWO_WIDE_CORE
    };

    /// The kinds of cores that may have the target's instructions, the likeliest first.
    pub fn of(target: &Target) -> &'static [Self] {
        if target.instructions().has(CpuFeature::Neon) {
            &[Self::FOUR_WIDE_CORE, Self::TWO_WIDE_CORE]
        } else {
            &[Self::TWO_WIDE_CORE]
        }
    }

    /// The cycles of the whole product.
    pub fn cycles(&self, demand: &Demand, tile: &Tile) -> f64 {
        let spanned_axes: Vec<usize> = (0..tile.sizes.len()).filter(|&axis| tile.sizes[axis] > 1).collect();
        let packing: f64 = demand.operands.iter().map(|operand| self.packing_cycles(demand, tile, operand)).sum();
        (self.loop_cycles(demand, tile, &spanned_axes) + packing) * self.penalty(demand, tile, &spanned_axes)
    }

    /// The cycles of all full tiles, and of the smaller tiles at the end of each spanned axis.
    fn loop_cycles(&self, demand: &Demand, tile: &Tile, spanned_axes: &[usize]) -> f64 {
        let other_axes = (0..tile.sizes.len()).filter(|&axis| tile.sizes[axis] == 1);
        let other_iterations: f64 = other_axes.map(|axis| demand.extents[axis] as f64).product();
        let steps_along = |&axis: &usize| demand.extents[axis].div_ceil(tile.sizes[axis]) as f64;
        let steps_per_tile: f64 = demand.reduced.iter().map(steps_along).product();

        let mut cycles = 0.0;
        let mut sizes = tile.sizes.clone();
        // Each set bit of `tails` stands for being in the tail of one spanned axis.
        for tails in 0..1_usize << spanned_axes.len() {
            let mut steps = other_iterations;
            for (bit, &axis) in spanned_axes.iter().enumerate() {
                if tails >> bit & 1 == 0 {
                    sizes[axis] = tile.sizes[axis];
                    steps *= (demand.extents[axis] / tile.sizes[axis]) as f64;
                } else {
                    sizes[axis] = demand.extents[axis] % tile.sizes[axis];
                }
            }
            if steps > 0.0 && !sizes.contains(&0) {
                let storing = self.store_cycles(demand, tile, &sizes) / steps_per_tile;
                cycles += steps * (self.step_cycles(demand, tile, &sizes) + storing);
            }
        }
        cycles
    }

    /// The cycles of one iteration of the reduction, for a tile or a tail of these `sizes`.
    fn step_cycles(&self, demand: &Demand, tile: &Tile, sizes: &[usize]) -> f64 {
        let mut loads = 0.0;
        let mut streaming_cycles = 0.0;
        let is_partial = !sizes[tile.vector].is_multiple_of(demand.lanes);
        let partial_loads = if is_partial { self.partial_vector_loads } else { 0.0 };
        for operand in demand.operands.iter().filter(|operand| !operand.is_alternative) {
            let values = demand.loads(operand, tile, sizes);
            if operand.motions[tile.vector].varies_over(tile.width()) {
                loads += values as f64 * self.vector_loads(demand, tile, operand) + partial_loads;
                streaming_cycles += values as f64 * self.streamed_vector_cycles;
            } else {
                let lines = fresh_lines(demand, operand, sizes, values);
                loads = loads + values as f64 + lines;
                streaming_cycles += self.streamed_line_cycles * lines;
            }
        }
        let arithmetic = (demand.accumulators(tile, sizes) * demand.instructions) as f64;
        let unit_cycles = (arithmetic / self.arithmetic_units).max(loads / self.load_units);
        unit_cycles.max(streaming_cycles).max(self.latency) + self.issue_cycles * (loads + self.loop_instructions)
    }

    /// The loads that one vector of the operand is worth.
    fn vector_loads(&self, demand: &Demand, tile: &Tile, operand: &Operand) -> f64 {
        if demand.is_packed(operand, tile) {
            return 1.0;
        }
        match operand.motions[tile.vector].stride {
            Some(1) => self.unpacked_vector_loads,
            Some(2) => self.every_other_vector_loads,
            _ => self.gathered_lane_loads * demand.lanes as f64,
        }
    }

    /// The cycles to store a tile or a tail of these `sizes`.
    fn store_cycles(&self, demand: &Demand, tile: &Tile, sizes: &[usize]) -> f64 {
        let vector_cycles = if tile.vector == demand.last_spatial() {
            self.contiguous_store_cycles
        } else if tile.is_along_depth() {
            self.combining_store_cycles
        } else if sizes[demand.last_spatial()] >= MIN_TRANSPOSED_STORE {
            self.transposed_store_cycles
        } else {
            self.scattered_lane_cycles * demand.lanes as f64
        };
        self.tile_cycles + vector_cycles * demand.accumulators(tile, sizes) as f64
    }

    /// The cycles that each call spends on packing the operand.
    fn packing_cycles(&self, demand: &Demand, tile: &Tile, operand: &Operand) -> f64 {
        let elements = operand.elements as f64;
        if demand.transposed_row(operand, tile).is_some() && demand.has_colliding_lines(operand) {
            return self.colliding_element_cycles * elements;
        }
        if operand.is_lasting || !demand.is_packed(operand, tile) {
            return 0.0;
        }
        let is_contiguous = operand.motions[tile.vector].stride == Some(1);
        let vector_cycles = if is_contiguous { self.contiguous_packing_cycles } else { self.strided_packing_cycles };
        vector_cycles * elements / demand.lanes as f64
    }

    /// The product of the penalties that apply to the tile.
    fn penalty(&self, demand: &Demand, tile: &Tile, spanned_axes: &[usize]) -> f64 {
        let mut penalty = if tile.vector == demand.last_spatial() {
            1.0
        } else if demand.is_guessed[tile.vector] {
            self.run_time_outer_axis_penalty
        } else {
            self.outer_axis_penalty
        };
        let outer_axes = &demand.spatial[..demand.spatial.len().saturating_sub(2)];
        if outer_axes.iter().any(|&axis| axis != tile.vector && tile.sizes[axis] > 1 && demand.is_guessed[axis]) {
            penalty *= self.run_time_outer_axis_penalty;
        }
        if !tile.width().is_power_of_two() && tile.width() < demand.extents[tile.vector] {
            penalty *= self.odd_width_penalty;
        }
        if spanned_axes.len() > 2 && !tile.is_along_depth() {
            penalty *= self.third_axis_penalty;
        }
        let is_uneven = |&axis: &usize| {
            let can_be_halved = !demand.is_guessed[axis] && demand.extents[axis].is_multiple_of(EVENLY_SHARED);
            can_be_halved && !tile.sizes[axis].is_power_of_two()
        };
        if demand.is_in_step && spanned_axes.iter().any(is_uneven) {
            penalty *= self.uneven_step_penalty;
        }
        let crowds_a_set = |&axis: &usize| {
            let mut strides = demand.operands.iter().filter_map(|operand| operand.motions[axis].stride);
            axis != tile.vector
                && tile.sizes[axis] > MAX_ROWS_IN_SET
                && strides.any(|stride| stride > 0 && stride.is_multiple_of(PAGE))
        };
        if spanned_axes.iter().any(crowds_a_set) {
            penalty *= self.crowded_set_penalty;
        }
        penalty
    }
}

/// The cache lines that a step is the first to touch, on average, of an operand of which it loads `scalars`.
fn fresh_lines(demand: &Demand, operand: &Operand, sizes: &[usize], scalars: usize) -> f64 {
    let stride_up_to_line = |axis: usize| operand.motions[axis].stride.map_or(LINE, |stride| stride.min(LINE));
    let far_axes = (0..sizes.len()).filter(|&axis| stride_up_to_line(axis) == LINE);
    let lines: usize = far_axes.map(|axis| sizes[axis]).product();
    let advance = demand.reduced.last().map_or(0, |&depth| stride_up_to_line(depth));
    (lines.min(scalars) * advance) as f64 / LINE as f64
}
