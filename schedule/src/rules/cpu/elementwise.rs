//! The loops, within a block, of a stage that does not reduce.
//!
//! The last axis is vectorized. These stages get more than that:
//!
//! - A long chain of arithmetic computes several vectors side by side, to hide each instruction's latency.
//! - A map that reads a large operand across its rows works on small tiles, which are transposed in registers.
//! - A map that divides its last axis takes one period of it at a time.
//! - A map whose rows are shorter than a vector takes several rows in each vector.
//! - A scan along the last axis takes several rows side by side.

use std::ops::Range;

use num_integer::lcm;
use tenweft_abi::Result;
use tenweft_te::ir::{Atom, Body, Dependence, Form, Index, Int, Read};

use super::kernel::MemberLoops;
use super::{Context, Member, SERIAL_WORK};
use crate::estimate::{elements, estimate, is_contiguous, parallel_axes, stride, var};
use crate::lower::lane_count;
use crate::rules::steps::reorder;
use crate::{Loop, Schedule};

/// A block that is transposed has whole cache lines both ways.
pub(super) const TRANSPOSED_GRAIN: usize = 16;
/// This many strided loads that lie side by side are one transpose in registers.
pub(super) const TRANSPOSED_LOADS: usize = 4;
/// The vectors that are computed side by side, if each is one long chain.
pub(super) const CHAINS: usize = 4;
/// A longer period would make tasks too long.
const PERIODS: Range<usize> = 2..1 << 16;
/// The most instructions in the vectors that are written out, until a pattern of lanes repeats.
const MAX_PATTERN_COST: usize = 600;
/// The cost of a body that is one long chain: a function or two, and little else.
const CHAIN_COSTS: Range<usize> = 16..40;
/// Chains are for rows that have at least this many steps of [`CHAINS`] vectors.
const MIN_CHAINED_STEPS: usize = 4;
/// A stage with less work than this gets no chains.
const MIN_CHAINED_WORK: usize = SERIAL_WORK / 8;

/// The axis along which a large operand of a map lies in memory, if that is not the map's last axis.
pub(super) fn transposed_axis(schedule: &Schedule, member: &Member) -> Option<usize> {
    let stage = schedule[member.id].stage();
    if !matches!(stage.form, Form::Map(_)) {
        return None;
    }
    let mut axes = parallel_axes(stage);
    let last = axes.pop()?;
    let reads = member.body(schedule).reads();
    let strided = reads.filter(|read| stride(read, last).is_some_and(|stride| estimate(&stride) >= TRANSPOSED_LOADS));
    let largest = strided.max_by_key(|read| elements(&read.tensor))?;
    let extents = stage.extents();
    axes.into_iter().rfind(|&axis| is_contiguous(largest, axis) && estimate(&extents[axis]) >= TRANSPOSED_LOADS)
}

/// Fuses neighbouring loops of a map that every read walks as one loop, so that short rows still fill vectors.
pub(super) fn fuse_contiguous(schedule: &mut Schedule, member: &Member, nest: &mut MemberLoops) -> Result<()> {
    let stage = schedule[member.id].stage();
    let mut axes = parallel_axes(stage);
    let bodies = match stage.form {
        Form::Map(_) => vec![member.body(schedule).clone()],
        Form::Pieces { axis: joined, .. } => {
            axes.retain(|&axis| axis > joined);
            schedule.resolved(member.id)
        }
        _ => return Ok(()),
    };
    let shape = nest.extents.clone();
    // From the outside in, so that each index is a remainder of a quotient of the fused one. Those add up to it again,
    // also after it is split into vectors that cross the ends of rows.
    for pair in axes.windows(2) {
        let outer = pair[0];
        let inner = pair[1];
        if !bodies.iter().all(|body| is_one_walk(body, outer, inner, &shape[inner])) {
            continue;
        }
        // Axes of one iteration between the two are fused too.
        let fused = outer - (shape.len() - nest.extents.len());
        for _ in outer..inner {
            let next = nest.loops.remove(fused + 1);
            nest.loops[fused] = schedule.fuse(nest.loops[fused], next)?;
            nest.extents[fused] = nest.extents.remove(fused + 1) * &nest.extents[fused];
            if let Some(position) = &mut nest.transposed
                && *position > fused
            {
                *position -= 1;
            }
        }
    }
    Ok(())
}

/// Whether the body walks the axes `outer` and `inner` as it would walk one axis. The second has `inner_extent` iterations.
pub(super) fn is_one_walk(body: &Body, outer: usize, inner: usize, inner_extent: &Index) -> bool {
    let goes_on =
        |read: &Read| stride(read, inner).is_some_and(|step| stride(read, outer) == Some(step * inner_extent));
    body.reads().all(goes_on) && !is_tested(body, outer) && !is_tested(body, inner)
}

/// The number by which a map's reads divide its last axis, as those of `tile` and `repeat` do, if it is among the [`PERIODS`].
///
/// Within one period, each such read is contiguous or stays in place.
pub(super) fn period(schedule: &Schedule, member: &Member) -> Option<usize> {
    let stage = schedule[member.id].stage();
    if !matches!(stage.form, Form::Map(_)) {
        return None;
    }
    let last = parallel_axes(stage).pop()?;
    let uneven_reads = member.body(schedule).reads().filter(|read| stride(read, last).is_none());
    let terms = uneven_reads.flat_map(|read| &read.indices).flat_map(Index::terms);
    let divisors = terms.flat_map(|term| &term.atoms).filter_map(|atom| match atom {
        Atom::Div(dividend, divisor) | Atom::Mod(dividend, divisor) if *dividend == var(last).into() => {
            usize::try_from(divisor.as_constant()?).ok()
        }
        _ => None,
    });
    divisors.min().filter(|period| PERIODS.contains(period))
}

/// The axis whose rows a scan along its last axis takes side by side, so that their steps do not wait for each other.
pub(super) fn interleaved_axis(schedule: &Schedule, member: &Member) -> Option<usize> {
    let stage = schedule[member.id].stage();
    let extents = stage.extents();
    let last = extents.iter().rposition(|extent| !extent.is(1))?;
    if !matches!(stage.form, Form::Update { .. }) || stage.dependence(last) != Dependence::Carried {
        return None;
    }
    let is_independent = |&axis: &usize| stage.dependence(axis) == Dependence::None;
    (0..last)
        .rfind(|&axis| !extents[axis].is(1))
        .filter(is_independent)
        .filter(|&axis| estimate(&extents[axis]) >= CHAINS)
}

/// Whether the body uses `axis` as a value or in a condition. A fused loop would need a division to get the axis back.
fn is_tested(body: &Body, axis: usize) -> bool {
    let checks = body.reads().flat_map(|read| &read.checks);
    body.index_values().chain(checks).any(|index| index.uses(var(axis)))
}

pub(super) fn apply(schedule: &mut Schedule, member: &Member, nest: &MemberLoops, context: &Context<'_>) -> Result<()> {
    let Some(last) = nest.extents.iter().rposition(|extent| !extent.is(1)) else { return Ok(()) };
    let row = nest.loops[last];
    if let Some(axis) = interleaved_axis(schedule, member) {
        let (_, rows) = schedule.split(nest.loops[axis], CHAINS)?;
        reorder(schedule, &[&nest.loops[axis + 1..], &[rows]].concat())?;
        return schedule.unroll(rows);
    }
    if schedule[member.id].nest[row.id].dependence != Dependence::None {
        return Ok(());
    }
    // The loops after the last real one have one iteration, and must not stay inside the vector.
    reorder(schedule, &[&nest.loops[last + 1..], &[row]].concat())?;
    let lanes =
        lane_count(member.body(schedule), &schedule[member.id].nest.axes_of(row.id), context.target.vector_bytes());

    if let Some(transposed) = nest.transposed
        && transposed < last
    {
        let width = context.picker.pick(member.id, "width", TRANSPOSED_GRAIN, [lanes, 2 * TRANSPOSED_GRAIN]);
        let (tiles_across, loads) = schedule.split(nest.loops[transposed], TRANSPOSED_LOADS)?;
        let (tiles_along, vector) = schedule.split(row, width)?;
        reorder(schedule, &[&nest.loops[transposed + 1..last], &[tiles_along, tiles_across, loads, vector]].concat())?;
        schedule.unroll(loads)?;
        return schedule.vectorize(vector);
    }

    if let Some(short_rows) = ShortRows::of(schedule, member, &nest.extents, lanes) {
        let (_, mut pattern) = schedule.split(nest.loops[short_rows.axis], short_rows.count)?;
        reorder(schedule, &[&[pattern], &nest.loops[short_rows.axis + 1..]].concat())?;
        for &inner in &nest.loops[short_rows.axis + 1..] {
            pattern = schedule.fuse(pattern, inner)?;
        }
        return write_out_vectors(schedule, pattern, lanes);
    }

    match period(schedule, member) {
        // The words of a layout are gathered from places that lie too far apart for a pattern.
        Some(period) if period >= lanes || schedule[member.id].stage().is_layout => {
            let (_, within_period) = schedule.split(row, period)?;
            return schedule.vectorize(within_period);
        }
        Some(period) if is_short_pattern(member.body(schedule), period, lanes) => {
            let (_, pattern) = schedule.split(row, lcm(period, lanes))?;
            return write_out_vectors(schedule, pattern, lanes);
        }
        _ => {}
    }

    let chains = chain_count(schedule, member, nest.extents[last].as_constant(), lanes, context);
    if chains == 1 {
        return schedule.vectorize(row);
    }
    let (_, step) = schedule.split(row, chains * lanes)?;
    write_out_vectors(schedule, step, lanes)
}

fn write_out_vectors(schedule: &mut Schedule, step: Loop, lanes: usize) -> Result<()> {
    let (vectors, vector) = schedule.split(step, lanes)?;
    schedule.unroll(vectors)?;
    schedule.vectorize(vector)
}

/// Whether so few vectors pass, until one starts where a `period` does, that they can all be written out.
fn is_short_pattern(body: &Body, period: usize, lanes: usize) -> bool {
    let cost_of_vector = body.cost() + lanes * (1 + body.reads().count());
    lcm(period, lanes) / lanes * cost_of_vector <= MAX_PATTERN_COST
}

/// Rows of a map that are shorter than a vector. Some of them together are whole vectors, in which each lane's place in its
/// row is a constant.
pub(super) struct ShortRows {
    /// The loop over the rows. A row is all the loops inside it.
    pub axis: usize,
    /// The rows that are whole vectors.
    pub count: usize,
}

impl ShortRows {
    /// `extents` are those of the member's loops.
    pub fn of(schedule: &Schedule, member: &Member, extents: &[Index], lanes: usize) -> Option<Self> {
        let mut length: usize = 1;
        for (axis, extent) in extents.iter().enumerate().rev() {
            if estimate(extent) >= lanes {
                let is_map = matches!(schedule[member.id].stage().form, Form::Map(_));
                let pays = is_map && length > 1 && is_short_pattern(member.body(schedule), length, lanes);
                return pays.then(|| Self { axis, count: lcm(length, lanes) / length });
            }
            length *= usize::try_from(extent.as_constant()?).ok().filter(|_| length <= 2 * lanes)?;
        }
        None
    }
}

/// How many vectors of a row are computed side by side. `row_length` is `None` for a run-time size.
fn chain_count(
    schedule: &Schedule,
    member: &Member,
    row_length: Option<Int>,
    lanes: usize,
    context: &Context<'_>,
) -> usize {
    let scheduled = &schedule[member.id];
    let cost = member.body(schedule).cost();
    let is_long = row_length.is_some_and(|length| length >= (MIN_CHAINED_STEPS * CHAINS * lanes) as Int);
    if !is_long || !CHAIN_COSTS.contains(&cost) || !matches!(scheduled.stage().form, Form::Map(_)) {
        return 1;
    }
    let chains = context.picker.pick(member.id, "chains", CHAINS, [2, 1]);
    if elements(&scheduled.tensor).saturating_mul(cost) < MIN_CHAINED_WORK { 1 } else { chains }
}
