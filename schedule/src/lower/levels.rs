//! Gives each of a stage's loops its variables, as its mode says.

use tenweft_te::ir::{Body, Index, Var};

use super::draft::Draft;
use super::ir::LoopKind;
use crate::schedule::{LoopId, Mode, Placement, Scheduled};

/// A vectorized loop of up to this many vectors is written out, so that a tile can stay in registers.
const MAX_UNROLLED_VECTORS: usize = 8;
/// Without a tile, it is written out only while the copies cost less than this many instructions.
const MAX_UNROLLED_COST: usize = 64;

/// One loop. A vectorized loop is two: one over vectors, and one over lanes.
#[derive(Clone)]
pub(super) struct Level {
    /// `None` for a loop of one iteration.
    pub var: Option<Var>,
    /// `None` if the number of the task or of the thread sets the variable.
    pub kind: Option<LoopKind>,
    pub reduces: bool,
    /// The schedule's loop, at which things may be computed or cached.
    pub source: Option<LoopId>,
}

#[derive(Default)]
pub(super) struct Levels {
    pub levels: Vec<Level>,
    /// The variables that a task's number sets, slowest first.
    pub grid: Vec<Var>,
    /// The variables of a root's threads along x, y and z.
    pub threads: [Option<Var>; 3],
    /// The value of each live loop, by its id.
    pub values: Vec<Index>,
    /// They cut off the lanes and threads that lie past a loop's end.
    pub tails: Vec<Index>,
}

/// How many lanes make a vector of the widest value that `body` computes with.
pub(crate) fn lane_count(body: &Body, vector_bytes: usize) -> usize {
    vector_bytes / body.nodes.iter().map(|node| node.dtype.bytes()).fold(4, usize::max)
}

fn count(limit: &Index) -> Option<usize> {
    usize::try_from(limit.as_constant()?).ok()
}

impl Levels {
    /// `limits` has the most iterations of each loop, by its id.
    pub fn new(draft: &mut Draft<'_>, scheduled: &Scheduled, limits: &[Index], body: &Body) -> Self {
        let mut own = Self { values: vec![Index::default(); limits.len()], ..Self::default() };
        let (nest, mut grid) = (&scheduled.nest, Vec::new());
        let is_tiled = !scheduled.accumulators.is_empty() || nest.order.iter().any(|&id| nest[id].reduces);
        let is_plain_copy = scheduled.scope.is_some() && nest.is_plain() && scheduled.attached.is_empty() && !is_tiled;
        for &id in &nest.order {
            let (info, limit) = (&nest[id], &limits[id.0]);
            let mut level = |draft: &mut Draft<'_>, suffix: &str, limit: &Index, kind, source| {
                let var = (!limit.is(1)).then(|| draft.var(&format!("{}{suffix}", info.name), limit.clone()));
                own.levels.push(Level { var, kind, reduces: info.reduces, source });
                var.map_or_else(Index::default, Index::from)
            };
            let unrolled = |count: Option<usize>| Some(count.map_or(LoopKind::Serial, LoopKind::Unrolled));
            // A loop in steps of `width`, whose iterations within a step run at once.
            let steps = |width: usize| {
                let is_short = |&steps: &usize| {
                    steps <= MAX_UNROLLED_VECTORS && (is_tiled || steps * body.cost() <= MAX_UNROLLED_COST)
                };
                (limit.ceil_div(width), unrolled(count(&limit.ceil_div(width)).filter(is_short)))
            };
            let mode = if is_plain_copy && id == nest.innermost() { Mode::Vectorized } else { info.mode };
            let (value, covered) = match mode {
                Mode::Vectorized if !matches!(count(limit), Some(0 | 1)) && !draft.target.is_gpu() => {
                    let lanes = lane_count(body, draft.target.vector_bytes());
                    let (vectors, kind) = steps(lanes);
                    let first = level(draft, "", &vectors, kind, None) * lanes;
                    (first + level(draft, "_lane", &lanes.into(), Some(LoopKind::Lanes(lanes)), None), vectors * lanes)
                }
                // The block has the root's threads, however many iterations there are to share among them.
                Mode::Bound(binding) if scheduled.placement != Placement::Root => {
                    let thread = draft.threads[binding.axis()];
                    let width = thread.and_then(|thread| count(draft.limit(thread))).unwrap_or(1);
                    let (rounds, kind) = steps(width);
                    (
                        level(draft, "", &rounds, kind, Some(id)) * width
                            + thread.map_or_else(Index::default, Index::from),
                        rounds * width,
                    )
                }
                Mode::Parallel | Mode::Bound(_) => {
                    let value = level(draft, "", limit, None, Some(id));
                    match mode {
                        Mode::Bound(binding) if binding.is_thread() => own.threads[binding.axis()] = value.as_var(),
                        Mode::Bound(binding) => grid.push((3 - binding.axis(), value.as_var())),
                        _ => grid.push((0, value.as_var())),
                    }
                    (value, limit.clone())
                }
                Mode::Unrolled | Mode::Vectorized => {
                    (level(draft, "", limit, unrolled(count(limit)), Some(id)), limit.clone())
                }
                Mode::Serial => (level(draft, "", limit, Some(LoopKind::Serial), Some(id)), limit.clone()),
            };
            own.tails.extend((covered != *limit).then(|| limit - 1 - &value));
            own.values[id.0] = value;
        }
        grid.sort_by_key(|(pace, _)| *pace);
        own.grid = grid.into_iter().filter_map(|(_, var)| var).collect();
        own
    }
}
