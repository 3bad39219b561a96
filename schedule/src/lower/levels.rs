//! Gives each of a stage's loops its variables, as its mode says.

use tenweft_abi::Target;
use tenweft_te::ir::{Body, Index, Var};

use super::draft::Draft;
use super::ir::LoopKind;
use crate::schedule::{LoopId, Mode, Scheduled};

/// A vectorized loop of up to this many vectors is written out, so that a tile can stay in registers.
const MAX_UNROLLED_VECTORS: usize = 8;
/// Without a tile, it is written out only while the copies cost less than this many instructions.
const MAX_UNROLLED_COST: usize = 64;

/// One loop. A vectorized loop is two: one over vectors, and one over lanes.
#[derive(Clone)]
pub(super) struct Level {
    /// `None` for a loop of one iteration.
    pub var: Option<Var>,
    /// `None` if the number of the task sets the variable, or a matrix instruction runs over it.
    pub kind: Option<LoopKind>,
    pub reduces: bool,
    /// The schedule's loop, at which things may be computed or cached.
    pub source: Option<LoopId>,
    /// The threads among which its iterations are shared out.
    pub thread: Option<Var>,
}

#[derive(Default)]
pub(super) struct Levels {
    pub levels: Vec<Level>,
    /// The variables that a task's number sets, slowest first.
    pub grid: Vec<Var>,
    /// The value of each live loop, by its id.
    pub values: Vec<Index>,
    /// They cut off the lanes and threads that lie past a loop's end.
    pub tails: Vec<Index>,
}

/// How many lanes make a vector of the widest value that `body` computes with.
pub(crate) fn lane_count(body: &Body, vector_bytes: usize) -> usize {
    vector_bytes / body.nodes.iter().map(|node| node.dtype.bytes()).fold(4, usize::max)
}

/// The lanes of a vectorized loop. A GPU has no vector registers, so a short loop is one vector, whatever its length.
pub(super) fn lanes(target: &Target, body: &Body, limit: &Index) -> usize {
    if target.is_gpu() {
        count(limit).filter(|&count| count <= 16).map_or(4, usize::next_power_of_two)
    } else {
        lane_count(body, target.vector_bytes())
    }
}

pub(super) fn count(limit: &Index) -> Option<usize> {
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
            let thread = match info.mode {
                Mode::Bound(binding) if binding.is_thread() => draft.threads[binding.axis()],
                _ => None,
            };
            let mut level = |draft: &mut Draft<'_>, suffix: &str, limit: &Index, kind, source| {
                let var = (!limit.is(1)).then(|| draft.var(&format!("{}{suffix}", info.name), limit.clone()));
                own.levels.push(Level { var, kind, reduces: info.reduces, source, thread });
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
                Mode::Vectorized if !matches!(count(limit), Some(0 | 1)) => {
                    let lanes = lanes(draft.target, body, limit);
                    let (vectors, kind) = steps(lanes);
                    let first = level(draft, "", &vectors, kind, None) * lanes;
                    (first + level(draft, "_lane", &lanes.into(), Some(LoopKind::Lanes(lanes)), None), vectors * lanes)
                }
                // The block has its threads, however many iterations there are to share among them.
                Mode::Bound(binding) if binding.is_thread() => {
                    let width = draft.width(binding.axis());
                    let (rounds, kind) = steps(width);
                    let first = level(draft, "", &rounds, kind, Some(id)) * width;
                    (first + thread.map_or_else(Index::default, Index::from), rounds * width)
                }
                Mode::Parallel | Mode::Bound(_) => {
                    let value = level(draft, "", limit, None, Some(id));
                    grid.push((if let Mode::Bound(binding) = mode { 3 - binding.axis() } else { 0 }, value.as_var()));
                    (value, limit.clone())
                }
                Mode::Tensorized => (level(draft, "", limit, None, Some(id)), limit.clone()),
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
