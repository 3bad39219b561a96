//! The loops of a reduction that is shaped like a matrix product, whatever it multiplies and adds with.
//!
//! ```text
//! for each panel of columns, and block of the depth:   the panel, packed, stays in L2
//!   for each few rows:                                 their tile stays in registers
//!     for k: tile[rows, columns] += left[rows, k] * panel[k, columns]
//! ```
//!
//! A convolution is one too. Its columns are usually the filters, and its rows the places.

use std::fmt;

use rustc_hash::FxHashSet;
use tenweft_abi::Result;
use tenweft_te::Tensor;
use tenweft_te::ir::{Atom, Body, Form, Index, Kind, Node, Read};

use super::Context;
use super::kernel::{Inner, Outer};
use super::reduction::MAX_PHASES;
use super::register_tile::{Demand, Motion, Operand, Tile};
use crate::estimate::{elements, estimate, product, real_axes, stride, uses, var};
use crate::lower::lane_count;
use crate::rules::steps::{FAN_IN, reorder, rounds, tree};
use crate::schedule::{Placement, StageId};
use crate::{Loop, Schedule, Scope};

/// A body that costs more is bound by arithmetic, and a large tile of it would only be more code.
const MAX_COST: usize = 8;
/// The most terms in a block of the depth.
const MAX_DEPTH: usize = 1024;
/// The most that a tile sums in order. With 1,024, a sum of equal `f32` terms is already off by 1e-5.
const MAX_RUN: usize = 512;
/// The blocks of the depth in each partial sum, if a run-time size decides the depth.
/// Each level costs a pass over the tile even when the depth is short, so there are few and wide ones.
const WIDE_FAN_IN: usize = 256;

/// Windows jump about in memory, so that the processor cannot fetch ahead. Their part and the panel then share L1.
const WINDOW_PANEL_BYTES: usize = 16 << 10;
/// A run-time size, as tiles are chosen. Most tiles divide it, so it favours none.
const GUESSED_EXTENT: usize = 960;
/// A weight of this many elements is worth sharing between modules.
const LARGE_WEIGHT: usize = 1 << 16;
/// An operand that this many products read is packed once for them all.
const MANY_READERS: usize = 8;
/// A reduction of no more terms is written out, since its loops would cost as much as its arithmetic.
const MAX_UNROLLED_TERMS: usize = 9;
/// The panels over which it pays to pack a left operand that lies across the depth, if its lines collide and if they do not.
const COLLIDING_PANELS: usize = 4;
const LEFT_PANELS: usize = 48;
/// Writing out steps of the depth gains about 5%, and doubles the C compiler's time.
const MIN_UNROLLED_POINTS: usize = 1 << 20;
/// One step of a larger tile hides the cost of its loop.
const MAX_UNROLLED_VECTORS: usize = 16;

/// The right operands are those that move along a tile's columns.
pub(super) enum Side {
    Left,
    Right,
}

/// When an operand is copied into panels.
#[derive(Clone, Copy)]
enum Packing {
    Never,
    InTask,
    Once,
}

impl fmt::Display for Packing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Never => "never",
            Self::InTask => "in-task",
            Self::Once => "once",
        })
    }
}

pub(super) struct Contraction {
    pub id: StageId,
    pub demand: Demand,
    pub tile: Tile,
    /// That of each operand.
    tensors: Vec<Tensor>,
    /// Whether an operand is read through a window that slides, as a convolution's image is.
    pub has_windows: bool,
    /// The places along the innermost axis where a condition changes, as between the pieces of a concatenation.
    seams: Vec<Index>,
}

impl Contraction {
    pub fn of(schedule: &Schedule, context: &Context<'_>, id: StageId) -> Option<Self> {
        let (stage, target) = (schedule[id].stage(), context.target);
        let (Form::Reduce { combiner, .. }, None) = (&stage.form, &stage.control) else { return None };
        let (body, extents, spatial) = (schedule.resolved(id).remove(0), stage.extents(), real_axes(stage));
        let body = stage.without_padding_guards(&body).unwrap_or(body);
        let reduced: Vec<usize> = (stage.shape.len()..extents.len()).filter(|&axis| !extents[axis].is(1)).collect();
        let deep: Vec<&Read> = body.reads().filter(|read| reduced.iter().any(|&axis| uses(read, axis))).collect();
        // The axes along which one operand moves while another is used again.
        let sides = spatial.iter().filter(|&&axis| deep.iter().any(|read| uses(read, axis)));
        let sides = sides.filter(|&&axis| deep.iter().any(|read| period(read, axis) != 1)).count();
        // An operand that stays in place only over the phases of a stride is not used often enough for a tile.
        let stays = |read: &&Read, axis: usize| !(1..=MAX_PHASES).contains(&period(read, axis));
        if sides == 0 || !spatial.iter().any(|&axis| deep.iter().any(|read| stays(read, axis))) {
            return None;
        }
        let operand = |(number, read): (usize, &&Read)| {
            let is_alike = |other: &&Read| (0..extents.len()).all(|axis| uses(other, axis) == uses(read, axis));
            let source = schedule.id_of(&read.tensor);
            let hosts: FxHashSet<StageId> = context.fusion.uses[source.0].iter().map(|it| it.host).collect();
            let products = hosts.iter().filter(|&&host| matches!(schedule[host].stage().form, Form::Reduce { .. }));
            Operand {
                motions: (0..extents.len()).map(|axis| motion(&body, read, axis, stage.shape.len())).collect(),
                elements: elements(&read.tensor),
                is_alternative: !read.checks.is_empty()
                    && deep[..number].iter().any(|it| !it.checks.is_empty() && is_alike(it)),
                is_lasting: context.fusion.is_weight[source.0] || products.count() >= MANY_READERS,
            }
        };
        let is_guessed: Vec<bool> = extents.iter().map(|extent| extent.as_constant().is_none()).collect();
        let extent =
            |(extent, &is_guessed)| if is_guessed { GUESSED_EXTENT } else { estimate(extent).clamp(1, 1 << 30) };
        // Lowering cuts the loops where a condition on indices changes.
        let cost =
            body.cost().saturating_sub(2 * body.nodes.iter().filter(|it| matches!(it.kind, Kind::Holds(_))).count());
        let is_fused = combiner.is_sum() && cost == 1 && stage.dtypes[0].is_float();
        let demand = Demand {
            extents: extents.iter().zip(&is_guessed).map(extent).collect(),
            is_guessed,
            spatial,
            reduced,
            operands: deep.iter().enumerate().map(operand).collect(),
            instructions: if is_fused { 1 } else { cost + combiner.code.cost() },
            lanes: lane_count(&body, target.vector_bytes()),
            registers: if cost > MAX_COST { 8 } else { target.vector_registers() } / stage.dtypes.len(),
        };
        let mut tiles = context.tiles(&demand).into_iter();
        // Rows that are summed against one vector are fused with their neighbours as any other rows are.
        let best = tiles.next().filter(|tile| tile.vector == tile.column || sides > 1)?;
        let tile = context.picker.pick(id, "tile", best, tiles);
        let tensors = deep.iter().map(|read| read.tensor.clone()).collect();
        let has_windows = deep.iter().any(|read| slides(read, &demand));
        Some(Self { id, demand, tile, tensors, has_windows, seams: seams(&body, extents.len() - 1) })
    }

    pub fn points(&self) -> usize {
        product(self.demand.extents.iter().copied())
    }

    /// The bytes of the operands on one side, for one iteration of the axes that are neither rows nor the column.
    pub fn bytes(&self, side: Side) -> usize {
        let is_right = matches!(side, Side::Right);
        let Self { demand, tile, .. } = self;
        let rows: Vec<usize> = demand.rows(tile).collect();
        let of_operand = |(operand, tensor): (&Operand, &Tensor)| {
            let is_batch =
                |axis: &&usize| **axis != tile.column && !rows.contains(axis) && operand.motions[**axis].period == 1;
            let batch = product(demand.spatial.iter().filter(is_batch).map(|&axis| demand.extents[axis]));
            (operand.elements / batch).saturating_mul(tensor.dtype().bytes())
        };
        let side = demand.operands.iter().zip(&self.tensors).filter(|(it, _)| demand.is_right(it, tile) == is_right);
        side.map(of_operand).fold(0, usize::saturating_add)
    }

    /// Whether each block of rows packs its panel anew.
    pub fn repacks(&self) -> bool {
        self.demand.operands.iter().any(|it| !it.is_lasting && self.demand.is_packed(it, &self.tile))
    }

    pub fn apply(&self, schedule: &mut Schedule, context: &Context<'_>, inner: &Inner, around: &Outer) -> Result<()> {
        let (Self { id, demand, tile, .. }, tensor) = (self, schedule[self.id].tensor.clone());
        let (mut extents, mut outer, mut within) = (tensor.stage().extents(), inner.loops.clone(), Vec::new());
        let rows: Vec<usize> = demand.rows(tile).collect();
        let others = || (0..tensor.rank()).filter(|axis| *axis != tile.column && !rows.contains(axis));
        let depth_lanes = (tile.vector != tile.column).then_some(tile.vector);
        for axis in rows.iter().copied().chain(others()).chain([tile.column]).chain(depth_lanes) {
            if tile.sizes[axis] > 1 {
                let (own, part) = schedule.split(outer[axis], tile.sizes[axis])?;
                (outer[axis], extents[axis]) = (own, extents[axis].ceil_div(tile.sizes[axis]));
                within.push(part);
            }
        }
        let step_bytes = tile.sizes[tile.vector] * context.target.vector_bytes() / demand.lanes;
        let panel_bytes = if self.has_windows { WINDOW_PANEL_BYTES } else { context.target.l2_bytes() / 2 };
        let leaf = (panel_bytes / step_bytes).clamp(FAN_IN, MAX_DEPTH);
        let leaf = context.picker.pick(*id, "depth", leaf, [512, 256, MAX_DEPTH]);
        let mut reduced = outer.iter().copied().zip(extents).skip(tensor.rank()).collect();
        let (unrolled, terms) = self.unrolled_depth(schedule, context, &mut reduced)?;
        let is_guessed = demand.reduced.iter().any(|&axis| demand.is_guessed[axis]);
        let fan_in = if is_guessed { WIDE_FAN_IN } else { FAN_IN };
        let assumed = leaf / terms * WIDE_FAN_IN * WIDE_FAN_IN;
        let mut levels = tree(schedule, reduced, [leaf / terms, fan_in], assumed)?;
        let mut depth = levels.pop().unwrap_or_default();
        let run = shorten_runs(schedule, &mut depth, MAX_RUN / terms)?;

        let panel = outer[tile.column];
        let mut order: Vec<Loop> = others().map(|axis| outer[axis]).chain([panel]).chain(levels.concat()).collect();
        let block = order[order.len() - 1];
        order.extend(rows.iter().map(|&axis| outer[axis]));
        let each_tile = order[order.len() - 1];
        let mut accumulators = vec![each_tile];
        accumulators.extend(run);
        accumulators.extend(levels.iter().rev().skip(1).filter_map(|level| level.last()));
        // Blocks of the depth gather in the tile's own layout, so that it is transposed once.
        // The passes of a run-time depth's levels stay out of the result too, whose rows lie far apart.
        if !levels.is_empty() && (demand.spatial.last() != Some(&tile.vector) || is_guessed) {
            accumulators.push(panel);
        }
        reorder(schedule, &[order, depth, unrolled.clone(), within.clone()].concat())?;
        accumulators.into_iter().try_for_each(|at| schedule.cache_write(&tensor, Scope::Local, at).map(drop))?;
        within.pop().into_iter().try_for_each(|lanes| schedule.vectorize(lanes))?;
        unrolled.into_iter().chain(within).try_for_each(|own| schedule.unroll(own))?;

        for (operand, source) in demand.operands.iter().zip(&self.tensors) {
            let motion = operand.motions[tile.vector];
            let Some(dimension) = motion.dimension.filter(|_| depth_lanes.is_none()) else { continue };
            let is_stored = schedule[schedule.leader(schedule.id_of(source))].placement == Placement::Root;
            let default = match demand.is_packed(operand, tile) {
                true if is_stored && operand.is_lasting => Packing::Once,
                true => Packing::InTask,
                false => Packing::Never,
            };
            let others =
                [(true, Packing::InTask), (is_stored, Packing::Once), (motion.stride == Some(1), Packing::Never)];
            let others = others.into_iter().filter_map(|(is_possible, name)| is_possible.then_some(name));
            let mut width = tile.sizes[tile.vector];
            let (scope, at) = match context.picker.pick(*id, "pack", default, others) {
                Packing::Never => continue,
                Packing::Once if self.can_use_common_panels(schedule, context, source, dimension) => {
                    width = demand.common_width();
                    (Scope::Global, around.kernel)
                }
                Packing::Once => (Scope::Global, panel),
                Packing::InTask => (Scope::Local, around.reused.filter(|_| is_stored).unwrap_or(block)),
            };
            let packed = schedule.cache_read(&tensor, source, scope, at)?;
            let is_timed = !context.fusion.is_weight[schedule.id_of(source).0];
            let panels = pack(schedule, &packed, dimension, width, is_timed)?;
            if at == around.kernel && scope == Scope::Global {
                schedule.parallel(panels)?;
            }
        }
        self.pack_left(schedule, context, each_tile)
    }

    /// Whether `source` is a large weight that can be packed whole, in panels of the common width along `dimension`.
    ///
    /// That layout does not depend on the product's rows, so modules for different batch sizes share one copy of it.
    fn can_use_common_panels(
        &self,
        schedule: &Schedule,
        context: &Context<'_>,
        source: &Tensor,
        dimension: usize,
    ) -> bool {
        let width = self.demand.common_width();
        let body = schedule.resolved(self.id).remove(0);
        let mut reads = body.reads().filter(|read| read.tensor == *source);
        // A reader that takes a slice of the product must not start it within a panel.
        let mut columns = context.fusion.uses[self.id.0].iter().map(|read| &read.indices[self.tile.column]);
        context.fusion.is_weight[schedule.id_of(source).0]
            && elements(source) >= LARGE_WEIGHT
            && self.tile.sizes[self.tile.vector].is_multiple_of(width)
            && reads.all(|read| read.indices[dimension] == var(self.tile.vector).into())
            && columns.all(|column| column.sizes().is_empty() && column.constant() % width as i128 == 0)
    }

    /// Copies a left operand that lies across the depth, as a transposed one does, into strips of a tile's rows.
    fn pack_left(&self, schedule: &mut Schedule, context: &Context<'_>, each_tile: Loop) -> Result<()> {
        let Self { id, demand, tile, .. } = self;
        // Each block of a run-time depth would take the room of a full one.
        let is_fixed = demand.reduced.iter().all(|&axis| !demand.is_guessed[axis]);
        for (operand, source) in demand.operands.iter().zip(&self.tensors).filter(|_| is_fixed && !self.has_windows) {
            let is_stored = schedule[schedule.leader(schedule.id_of(source))].placement == Placement::Root;
            let Some(row) = demand.across(operand, tile).filter(|_| is_stored) else { continue };
            let Some(dimension) = operand.motions[row].dimension else { continue };
            let panels = demand.extents[tile.column].div_ceil(tile.sizes[tile.column]);
            let pays = panels >= if demand.collides(operand) { COLLIDING_PANELS } else { LEFT_PANELS };
            if context.picker.pick(*id, "pack-left", pays, [!pays]) {
                let packed = schedule.cache_read(schedule[*id].tensor.clone(), source, Scope::Global, each_tile)?;
                pack(schedule, &packed, dimension, tile.sizes[row], false)?;
            }
        }
        Ok(())
    }

    /// Takes the loops that are written out from the end of `reduced`. Gives them, and their iterations.
    fn unrolled_depth(
        &self,
        schedule: &mut Schedule,
        context: &Context<'_>,
        reduced: &mut Vec<(Loop, Index)>,
    ) -> Result<(Vec<Loop>, usize)> {
        let is_fixed = reduced.iter().all(|(_, extent)| extent.as_constant().is_some());
        let terms = product(reduced.iter().map(|(_, extent)| estimate(extent)));
        let Some((own, extent)) = reduced.last_mut().filter(|_| !is_fixed || terms > MAX_UNROLLED_TERMS) else {
            return Ok((reduced.drain(..).map(|(own, _)| own).collect(), 1));
        };
        let is_window = estimate(extent) <= MAX_UNROLLED_TERMS;
        let mut factors = if is_window { vec![estimate(extent)] } else { vec![4, 2] };
        // A loop can be cut at a seam only between its iterations.
        factors.retain(|&factor| {
            is_window || self.seams.iter().all(|seam| seam.as_constant().is_some_and(|it| it % factor as i128 == 0))
        });
        let is_small = is_window || self.demand.accumulators(&self.tile) <= MAX_UNROLLED_VECTORS;
        let pays = self.points() >= MIN_UNROLLED_POINTS && is_fixed && is_small && self.demand.instructions == 1;
        let default = factors.first().copied().filter(|_| pays).unwrap_or(1);
        let factor = context.picker.pick(self.id, "unroll", default, factors.into_iter().chain([1]));
        if factor < 2 {
            return Ok((Vec::new(), 1));
        }
        let (outer, part) = schedule.split(*own, factor)?;
        (*own, *extent) = (outer, extent.ceil_div(factor));
        Ok((vec![part], factor))
    }
}

/// Cuts the loops of a block of the depth into runs of up to `most` iterations. Gives the loop around a run, if there are several.
fn shorten_runs(schedule: &mut Schedule, block: &mut Vec<Loop>, most: usize) -> Result<Option<Loop>> {
    let Some(&first) = block.first() else { return Ok(None) };
    let stage = &schedule[first.stage];
    let extents = stage.nest.extents(&stage.stage().extents());
    let loops: Vec<(Loop, Index)> = block.iter().map(|&each| (each, extents[each.id.0].clone())).collect();
    if !rounds(schedule, first.stage) {
        return Ok(None);
    }
    let mut levels = tree(schedule, loops, [most, usize::MAX], MAX_DEPTH)?;
    *block = levels.concat();
    levels.pop();
    Ok(levels.concat().pop())
}

/// Lays a cache out in panels of `width` along `dimension`. If its speed matters, a source that lies the other way is transposed.
///
/// Gives the loop over the panels.
fn pack(schedule: &mut Schedule, cache: &Tensor, dimension: usize, width: usize, is_timed: bool) -> Result<Loop> {
    let mut loops = schedule.all_loops(cache)?;
    let along_memory = cache.extents().iter().rposition(|extent| !extent.is(1)).filter(|&axis| axis != dimension);
    let along_memory = along_memory.map(|axis| loops[axis]).filter(|_| is_timed);
    let (panels, lanes) = schedule.split(loops.remove(dimension), width)?;
    reorder(schedule, &[&[panels], &loops[..], &[lanes]].concat())?;
    schedule.vectorize(lanes)?;
    if let Some(own) = along_memory {
        schedule.storage_align(panels, 1, 0)?;
        let (_, columns) = schedule.split(own, super::kernel::TRANSPOSED)?;
        schedule.unroll(columns)?;
    }
    Ok(panels)
}

/// Whether several results read each element of `read` at different terms.
fn slides(read: &Read, demand: &Demand) -> bool {
    let moves = |index: &Index, axes: &[usize]| axes.iter().any(|&axis| index.uses(var(axis)));
    let visits = product((0..demand.extents.len()).filter(|&axis| uses(read, axis)).map(|axis| demand.extents[axis]));
    read.indices.iter().any(|index| moves(index, &demand.spatial) && moves(index, &demand.reduced))
        && visits / 2 > elements(&read.tensor)
}

fn seams(body: &Body, axis: usize) -> Vec<Index> {
    let seam = |node: &Node<Read>| match &node.kind {
        Kind::Holds(condition) if condition.uses(var(axis)) => {
            let is_rising = condition.stride(var(axis)).is_some_and(|it| it.is(1));
            Some(condition.with(var(axis), 0) + usize::from(!is_rising))
        }
        _ => None,
    };
    body.nodes.iter().filter_map(seam).collect()
}

/// The length of the aligned runs of `axis` over which `read` stays in place, as over a group of filters. 0 if it never moves.
fn period(read: &Read, axis: usize) -> usize {
    let atoms = read.indices.iter().flat_map(Index::terms).flat_map(|term| &term.atoms);
    let of_atom = |atom: &Atom| match atom {
        Atom::Div(own, by) if own.as_var() == Some(var(axis)) => by.as_constant().map_or(1, |by| by as usize),
        _ => usize::from(Index::from(atom.clone()).uses(var(axis))),
    };
    atoms.map(of_atom).fold(0, |a, b| if a == 0 || b == 0 || a == b { a.max(b) } else { 1 })
}

fn motion(body: &Body, read: &Read, axis: usize, rank: usize) -> Motion {
    let mut moving = read.indices.iter().enumerate().filter(|(_, index)| index.uses(var(axis)));
    // Only loops outside the panel's may shift it.
    let is_in_step = |index: &Index| {
        (index - var(axis)).vars().iter().all(|it| (it.0 as usize) < axis.min(rank))
            && index.stride(var(axis)).is_some_and(|it| it.is(1))
    };
    let is_only_use = body.reads().all(|other| other.tensor != read.tensor || other == read)
        && body.lookups().all(|other| other.tensor != read.tensor);
    let dimension = match (moving.next(), moving.next()) {
        (Some((dimension, index)), None) if is_in_step(index) && is_only_use => Some(dimension),
        _ => None,
    };
    let stride = stride(read, axis).map(|stride| estimate(&stride).max(estimate(&-stride)));
    Motion { period: period(read, axis), stride, dimension }
}
