//! Computes huge stages a block at a time, in a loop, if no single kernel could keep them out of memory.
//!
//! ```text
//! scores = q @ kᵀ                         for each block of rows:
//! d_scores = f(scores, d_y @ vᵀ)            scores = q[rows] @ kᵀ
//! d_q = d_scores @ k                        d_scores = f(scores, d_y[rows] @ vᵀ)
//! d_k = d_scoresᵀ @ q                       d_q[rows] = d_scores @ k
//!                                           d_k += d_scoresᵀ @ q[rows]
//! ```
//!
//! A [`region`] is some huge stages that read each other, and the small results that leave them. Results that need earlier
//! results, as a gradient needs the output, are a later *phase*, whose loop computes the huge stages again. [`loops`] makes the
//! loops of one phase.

mod loops;
mod region;

use rustc_hash::FxHashSet;
use tenweft_abi::Result;

use super::{Dataflow, Readers, Replacements};
use crate::Tensor;
use crate::contraction_order::ASSUMED_SIZE;
use crate::index::{Index, Int};
use loops::Cut;
use region::Region;

/// A smaller stage is stored whole, which is faster than computing it twice.
const HUGE_BYTES: f64 = (64 << 20) as f64;
/// A few blocks of this size stay in the last cache, and each gives all threads work.
const BLOCK_BYTES: f64 = (4 << 20) as f64;
/// The rows over which it costs little to fetch an operand that all rows share, or to add to a sum over all rows.
const MIN_SHARING_ROWS: f64 = 256.0;

pub(super) fn find_replacements(graph: &Dataflow) -> Result<Replacements> {
    let mut replacements = Replacements::default();
    if !graph.stages.iter().any(region::can_start) {
        return Ok(replacements);
    }
    let readers = Readers::of(graph);
    let mut seen: FxHashSet<u64> = FxHashSet::default();
    for first in graph.stages.iter().filter(|tensor| region::can_start(tensor)) {
        if seen.contains(&first.stage().id) {
            continue;
        }
        let mut found = (0..first.rank()).filter_map(|axis| Region::find(graph, &readers, first, axis));
        let Some(outermost) = found.next() else { continue };
        let mut regions: Vec<Region> = found.filter(|region| region.is_like(&outermost)).collect();
        regions.insert(0, outermost);
        seen.extend(regions[0].axes.keys());

        let cuts = choose_cuts(first, &regions);
        for (number, results) in regions[0].phases.iter().enumerate() {
            // The rules compute one result by blocks of its own, inside its kernel.
            let fuses =
                number == 0 && results.len() == 1 && regions.iter().all(|region| !region.is_summed(&results[0]));
            if !fuses && !cuts.is_empty() {
                replacements.extend(results.iter().cloned().zip(loops::compute(results, &cuts)?));
            }
        }
    }
    Ok(replacements)
}

/// Cuts the axes from the outermost in, until a block of `first` is small enough. There is a region for each axis.
fn choose_cuts<'a>(first: &Tensor, regions: &'a [Region]) -> Vec<Cut<'a>> {
    let mut cuts = Vec::new();
    let mut block_bytes = bytes(first);
    for (position, region) in regions.iter().enumerate() {
        let extent = expected(&region.extent);
        let sharing_inside = regions[position + 1..].iter().filter(|inner| inner.shares_work);
        let rows_inside: f64 = sharing_inside.map(|inner| expected(&inner.extent)).product();
        let least = if region.shares_work { MIN_SHARING_ROWS / rows_inside } else { 1.0 };
        let wanted = (extent * BLOCK_BYTES / block_bytes).max(least).max(1.0);
        if 2.0 * wanted > extent {
            continue;
        }
        let rows = even_rows(&region.extent, wanted as Int);
        block_bytes *= rows as f64 / extent;
        cuts.push(Cut { region, rows });
    }
    cuts
}

/// A number of rows near `wanted`. One that divides the extent is better, since the last rows then need no kernels of their own.
fn even_rows(extent: &Index, wanted: Int) -> Int {
    let Some(extent) = extent.as_constant() else { return wanted };
    let divisors = (wanted / 2 + 1..2 * wanted).filter(|rows| extent % rows == 0);
    divisors.min_by_key(|rows| (rows - wanted).abs()).unwrap_or(wanted)
}

fn expected(extent: &Index) -> f64 {
    extent.expected(ASSUMED_SIZE as Int).max(1) as f64
}

fn elements(tensor: &Tensor) -> f64 {
    tensor.extents().iter().map(expected).product()
}

fn bytes(tensor: &Tensor) -> f64 {
    elements(tensor) * tensor.dtype().bytes() as f64
}
