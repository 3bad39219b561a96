//! Copies a product's operands into the order in which its tiles read them.
//!
//! ```text
//! b[k, j]       becomes       packed[j / width, k, j % width]
//! ```
//!
//! A cache in global scope is filled by a launch of its own, which `bind` runs if the operand is a weight. A cache in local scope
//! is filled by each task.

use std::fmt;

use tenweft_abi::Result;
use tenweft_te::Tensor;
use tenweft_te::ir::{Int, Read};

use super::TiledProduct;
use super::demand::Operand;
use crate::estimate::{elements, var};
use crate::rules::cpu::Context;
use crate::rules::cpu::elementwise::TRANSPOSED_LOADS;
use crate::rules::steps::reorder;
use crate::schedule::Placement;
use crate::{Loop, Schedule, Scope};

/// A weight of this many elements is worth sharing between modules.
const LARGE_WEIGHT: usize = 1 << 16;
/// The panels over which it pays to pack a left operand that lies across the depth.
const LEFT_PACKING_PANELS: usize = 48;
/// The same, if that operand's lines evict each other or lie in different pages.
const COLLIDING_LEFT_PACKING_PANELS: usize = 4;

/// The kernel's loops around a block, at which a product may pack an operand.
pub(in crate::rules::cpu) struct PackingLoops {
    /// The loop around the whole kernel.
    pub kernel: Loop,
    /// A loop around several blocks that all read the same part of the right operand.
    pub around_blocks: Option<Loop>,
}

/// When an operand is copied into panels.
#[derive(Clone, Copy)]
enum Packing {
    Never,
    InTask,
    Once,
}

/// Tuning records hold this form.
impl fmt::Display for Packing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Never => "never",
            Self::InTask => "in-task",
            Self::Once => "once",
        })
    }
}

/// How a cache is laid out and filled.
struct Panels {
    /// The dimension that is cut into panels, and becomes the innermost.
    dimension: usize,
    width: usize,
    /// Whether a source that lies the other way is transposed in registers. That is more code, and faster.
    may_transpose: bool,
}

impl TiledProduct {
    /// Packs the operands that move along the tile's vectors, where that pays.
    pub(super) fn pack_panels(
        &self,
        schedule: &mut Schedule,
        context: &Context<'_>,
        kernel_loops: &PackingLoops,
        each_panel: Loop,
        each_depth_block: Loop,
    ) -> Result<()> {
        if self.tile.is_along_depth() {
            return Ok(());
        }
        let reader = self.tensor(schedule);
        for (operand, read) in self.demand.operands.iter().zip(&self.reads) {
            let Some(dimension) = operand.motions[self.tile.vector].dimension else { continue };
            let source = &read.tensor;
            let is_stored = is_stored_whole(schedule, source);
            // A weight is packed when it is bound, where speed does not matter.
            let is_weight = context.fusion.is_weight(schedule.id_of(source));
            let panels = Panels { dimension, width: self.tile.width(), may_transpose: !is_weight };
            match self.choose_packing(context, operand, is_stored) {
                Packing::Never => {}
                Packing::Once if is_weight && self.can_use_common_panels(context, read, dimension) => {
                    let cache = schedule.cache_read(&reader, source, Scope::Global, kernel_loops.kernel)?;
                    let over_panels =
                        lay_out(schedule, &cache, read, Panels { width: self.demand.common_width(), ..panels })?;
                    schedule.parallel(over_panels)?;
                }
                Packing::Once => {
                    let cache = schedule.cache_read(&reader, source, Scope::Global, each_panel)?;
                    lay_out(schedule, &cache, read, panels)?;
                }
                Packing::InTask => {
                    let at = match kernel_loops.around_blocks {
                        Some(around_blocks) if is_stored => around_blocks,
                        _ => each_depth_block,
                    };
                    let cache = schedule.cache_read(&reader, source, Scope::Local, at)?;
                    lay_out(schedule, &cache, read, panels)?;
                }
            }
        }
        Ok(())
    }

    fn choose_packing(&self, context: &Context<'_>, operand: &Operand, is_stored: bool) -> Packing {
        let default = if !self.demand.is_packed(operand, &self.tile) {
            Packing::Never
        } else if is_stored && operand.is_lasting {
            Packing::Once
        } else {
            Packing::InTask
        };
        let mut options = vec![Packing::InTask];
        if is_stored {
            options.push(Packing::Once);
        }
        if operand.motions[self.tile.vector].stride == Some(1) {
            options.push(Packing::Never);
        }
        context.picker.pick(self.id, "pack", default, options)
    }

    /// Whether `weight` is large, and can be packed whole, in panels of the common width along `dimension`.
    ///
    /// That layout does not depend on the product's rows, so modules for different batch sizes share one copy of it.
    fn can_use_common_panels(&self, context: &Context<'_>, weight: &Read, dimension: usize) -> bool {
        let width = self.demand.common_width();
        // A reader that takes a slice of the product must not start that slice within a panel.
        let mut columns = context.fusion.uses(self.id).iter().map(|read| &read.indices[self.tile.column]);
        elements(&weight.tensor) >= LARGE_WEIGHT
            && self.tile.width().is_multiple_of(width)
            && weight.indices[dimension] == var(self.tile.vector).into()
            && columns.all(|column| column.sizes().is_empty() && column.constant() % width as Int == 0)
    }

    /// Copies each left operand that lies across the depth, as a transposed one does, into strips of a tile's rows.
    pub(super) fn pack_left_operands(
        &self,
        schedule: &mut Schedule,
        context: &Context<'_>,
        kernel_loops: &PackingLoops,
        each_tile: Loop,
    ) -> Result<()> {
        if self.has_windows {
            return Ok(());
        }
        let panel_count = self.demand.extents[self.tile.column].div_ceil(self.tile.sizes[self.tile.column]);
        for (operand, read) in self.demand.operands.iter().zip(&self.reads) {
            let Some(row) = self.demand.transposed_row(operand, &self.tile) else { continue };
            let Some(dimension) = operand.motions[row].dimension else { continue };
            // Each block of a run-time depth would take the room of a full block, so the operand is then packed whole.
            let is_packed_whole = self.demand.has_run_time_depth();
            let strips_match_tiles = !is_packed_whole || read.indices[dimension] == var(row).into();
            if !is_stored_whole(schedule, &read.tensor) || !strips_match_tiles {
                continue;
            }
            let collides = self.demand.has_colliding_lines(operand) || self.demand.has_a_page_per_step(operand);
            let pays = panel_count >= if collides { COLLIDING_LEFT_PACKING_PANELS } else { LEFT_PACKING_PANELS };
            if context.picker.pick(self.id, "pack-left", pays, [!pays]) {
                let at = if is_packed_whole { kernel_loops.kernel } else { each_tile };
                let cache = schedule.cache_read(self.tensor(schedule), &read.tensor, Scope::Global, at)?;
                let strips = Panels { dimension, width: self.tile.sizes[row], may_transpose: false };
                let over_strips = lay_out(schedule, &cache, read, strips)?;
                if is_packed_whole {
                    schedule.parallel(over_strips)?;
                }
            }
        }
        Ok(())
    }
}

/// Whether all of `source` exists before the kernel starts, rather than being computed inside the kernel.
fn is_stored_whole(schedule: &Schedule, source: &Tensor) -> bool {
    schedule[schedule.leader(schedule.id_of(source))].placement == Placement::Root
}

/// Lays the cache of `read` out in panels. Gives the loop over the panels.
fn lay_out(schedule: &mut Schedule, cache: &Tensor, read: &Read, panels: Panels) -> Result<Loop> {
    let loops = schedule.all_loops(cache)?;
    let (over_panels, lanes) = schedule.split(loops[panels.dimension], panels.width)?;
    let mut others: Vec<usize> = (0..loops.len()).filter(|&dimension| dimension != panels.dimension).collect();
    // A tile then walks a panel from its start to its end, in whichever order the reduced axes are.
    others.sort_by_key(|&dimension| read.indices[dimension].vars().pop());
    let within_panel: Vec<Loop> = others.iter().map(|&dimension| loops[dimension]).collect();
    reorder(schedule, &[&[over_panels], &within_panel[..], &[lanes]].concat())?;
    schedule.vectorize(lanes)?;

    if panels.may_transpose
        && let Some(along_memory) = cache.extents().iter().rposition(|extent| !extent.is(1))
        && along_memory != panels.dimension
    {
        // A cache's layout follows its loops until it is aligned. This fixes the layout before a loop is split again.
        schedule.storage_align(over_panels, 1, 0)?;
        let (_, loads) = schedule.split(loops[along_memory], TRANSPOSED_LOADS)?;
        schedule.unroll(loads)?;
    }
    Ok(over_panels)
}
