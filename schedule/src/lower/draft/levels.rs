//! Turns each of a stage's scheduled loops into one or two levels of a nest, as the loop's mode says.
//!
//! | a loop `i` of 20 | levels | value of `i` | tail |
//! |---|---|---|---|
//! | serial or unrolled | `i < 20` | `i` | |
//! | vectorized, with 8 lanes | `i < 3`, `i_lane < 8` | `8 * i + i_lane` | `8 * i + i_lane < 20` |
//! | bound to 16 threads | `i < 2` | `16 * i + thread` | `16 * i + thread < 20` |
//! | parallel, or bound to blocks | `i < 20`, which the task's number sets | `i` | |

use tenweft_abi::{DType, Target};
use tenweft_te::ir::{Body, Index, Kind, Op, Var};

use super::gpu::Threads;
use super::symbols::Variables;
use crate::lower::ir::{For, LoopKind, Stmt};
use crate::schedule::{LoopId, Mode, Nest, Scheduled};

/// A vectorized loop of up to this many vectors is written out, so that a tile can stay in registers.
const MAX_UNROLLED_VECTORS: usize = 8;
/// Without a tile, such a loop is written out only while the copies cost at most this many instructions.
const MAX_UNROLLED_COST: usize = 64;
/// On a GPU, a vectorized loop of up to this many iterations is one vector.
const MAX_GPU_LANES: usize = 16;
/// The lanes of a longer vectorized loop on a GPU. That many `f32` are its widest access.
const GPU_LANES: usize = 4;
/// A `bool` is computed with as a mask of this width, and narrow integers are divided in it.
const MASK_LANE_BYTES: usize = 4;
/// The routines for parts of vectors take no more lanes than this.
const MAX_LANES: usize = 16;

/// One level of an instance's nest.
#[derive(Clone)]
pub(super) struct Level {
    /// A level of one iteration has no variable.
    pub var: Option<Var>,
    /// The most iterations.
    pub limit: Index,
    /// This is `None` if the number of the task sets the variable, or a matrix instruction runs over it.
    pub kind: Option<LoopKind>,
    /// The level runs over an axis of the reduction.
    pub reduces: bool,
    /// The schedule's loop, at which producers may be computed or cached.
    pub source: Option<LoopId>,
    /// The threads among which the iterations are shared out.
    pub thread: Option<Var>,
}

/// A loop over all values below `limit`, with no tail cut off.
#[derive(Clone)]
pub(super) struct FullLoop {
    pub var: Var,
    pub limit: Index,
    pub kind: LoopKind,
}

impl Level {
    /// The loop that the level becomes, if it becomes one.
    pub fn as_loop(&self) -> Option<FullLoop> {
        Some(FullLoop { var: self.var?, limit: self.limit.clone(), kind: self.kind? })
    }

    /// The variable of [`Self::as_loop`].
    pub fn loop_var(&self) -> Option<Var> {
        self.kind.and(self.var)
    }
}

impl FullLoop {
    pub fn lanes(var: Var, count: usize) -> Self {
        Self { var, limit: count.into(), kind: LoopKind::Lanes(count) }
    }

    pub fn around(&self, body: Stmt) -> Stmt {
        Stmt::For(For::new(self.var, self.limit.clone(), self.kind, vec![body]))
    }
}

/// How many lanes make a vector of the widest value of `body` that differs along one of `axes`. Other values stay scalars.
pub(crate) fn lane_count(body: &Body, axes: &[usize], vector_bytes: usize) -> usize {
    let mut varies: Vec<bool> = Vec::new();
    for node in &body.nodes {
        let uses_axis = |index: &Index| axes.iter().any(|&axis| index.uses(Var(axis as u64)));
        let varies_itself = match &node.kind {
            Kind::Index(index) | Kind::Holds(index) => uses_axis(index),
            Kind::Read(read) | Kind::Lookup(read, _) => read.indices.iter().chain(&read.checks).any(uses_axis),
            Kind::Constant(_) | Kind::Apply(..) => false,
        };
        varies.push(varies_itself || node.operands().iter().any(|operand| varies[operand.0]));
    }
    for result in &body.results {
        varies[result.0] = true;
    }
    let vectors = body.nodes.iter().zip(varies).filter(|(_, varies)| *varies);
    let lane_bytes = vectors.map(|(node, _)| {
        let is_widened = node.dtype == DType::Bool || matches!(node.kind, Kind::Apply(Op::FloorDiv | Op::FloorMod, _));
        node.dtype.bytes().max(if is_widened { MASK_LANE_BYTES } else { 1 })
    });
    (vector_bytes / lane_bytes.max().unwrap_or(MASK_LANE_BYTES)).min(MAX_LANES)
}

/// The lanes of the vectorized loop `id`. A GPU has no vector registers, so a short loop is one vector, whatever its length.
pub(super) fn lanes_of_loop(target: &Target, body: &Body, nest: &Nest, id: LoopId, limit: &Index) -> usize {
    if !target.is_gpu() {
        return lane_count(body, &nest.axes_of(id), target.vector_bytes());
    }
    match as_count(limit) {
        Some(count) if count <= MAX_GPU_LANES => count.next_power_of_two(),
        _ => GPU_LANES,
    }
}

/// The value of a limit that is a constant.
pub(super) fn as_count(limit: &Index) -> Option<usize> {
    usize::try_from(limit.as_constant()?).ok()
}

/// The levels of one instance.
#[derive(Default)]
pub(super) struct Levels {
    /// Outermost first.
    pub levels: Vec<Level>,
    /// The variables that a task's number sets, slowest first.
    pub grid: Vec<Var>,
    /// The value of each live loop, by its id.
    pub values: Vec<Index>,
    /// The conditions that cut off the lanes and threads which lie past a loop's end.
    pub tails: Vec<Index>,
}

impl Levels {
    /// `limits` has the most iterations of each loop, by its id.
    pub fn new(
        scheduled: &Scheduled,
        body: &Body,
        limits: &[Index],
        threads: Threads,
        target: &Target,
        vars: &mut Variables,
    ) -> Self {
        let nest = &scheduled.nest;
        let has_tile = !scheduled.accumulators.is_empty() || nest.order.iter().any(|&id| nest[id].reduces);
        // A cache that the schedule has said nothing more about is copied in vectors.
        let is_plain_copy = scheduled.scope.is_some() && nest.is_plain() && scheduled.attached.is_empty() && !has_tile;
        let mut builder = LevelBuilder {
            scheduled,
            body,
            threads,
            target,
            vars,
            has_tile,
            grid: Vec::new(),
            result: Self { values: vec![Index::default(); limits.len()], ..Self::default() },
        };
        for &id in &nest.order {
            let mode = if is_plain_copy && id == nest.innermost() { Mode::Vectorized } else { nest[id].mode };
            builder.result.values[id.0] = builder.add_loop(id, mode, &limits[id.0]);
        }
        builder.grid.sort_by_key(|axis| axis.pace);
        Self { grid: builder.grid.iter().map(|axis| axis.var).collect(), ..builder.result }
    }
}

struct LevelBuilder<'a> {
    scheduled: &'a Scheduled,
    body: &'a Body,
    threads: Threads,
    target: &'a Target,
    vars: &'a mut Variables,
    /// The stage accumulates into a tile, which should stay in registers.
    has_tile: bool,
    grid: Vec<GridVar>,
    result: Levels,
}

struct GridVar {
    var: Var,
    /// A variable of a greater pace changes faster from task to task. Blocks along x are the fastest.
    pace: usize,
}

impl LevelBuilder<'_> {
    /// Adds the levels of one scheduled loop, and returns the loop's value.
    fn add_loop(&mut self, id: LoopId, mode: Mode, limit: &Index) -> Index {
        let level = Level {
            var: None,
            limit: limit.clone(),
            kind: None,
            reduces: self.scheduled.nest[id].reduces,
            source: Some(id),
            thread: None,
        };
        match mode {
            Mode::Vectorized if !matches!(as_count(limit), Some(0 | 1)) => {
                let lanes = lanes_of_loop(self.target, self.body, &self.scheduled.nest, id, limit);
                let level = Level { source: None, ..level };
                let first_lane = self.add_steps(id, level.clone(), lanes);
                let lane_level = Level { limit: lanes.into(), kind: Some(LoopKind::Lanes(lanes)), ..level };
                let value = first_lane + self.add_level(id, "_lane", lane_level);
                self.cut_off_tail(&value, limit, lanes);
                value
            }
            // The block has its threads, however many iterations there are to share among them.
            Mode::Bound(binding) if binding.is_thread() => {
                let width = self.threads.width(binding.axis());
                let thread = self.threads.var(binding.axis());
                let value = self.add_steps(id, Level { thread, ..level }, width) + value_of(thread);
                self.cut_off_tail(&value, limit, width);
                value
            }
            Mode::Parallel => self.add_grid_level(id, level, 0),
            Mode::Bound(binding) => self.add_grid_level(id, level, 3 - binding.axis()),
            Mode::Tensorized if self.target.is_gpu() => self.add_level(id, "", level),
            // Even a loop of one iteration gets a variable, by which the instruction's axes are told apart.
            Mode::Tensorized => {
                let var = self.vars.add(&self.scheduled.nest[id].name, limit.clone());
                let kind = crate::estimate::limit(limit).map_or(LoopKind::Serial, LoopKind::Tensorized);
                self.result.levels.push(Level { var: Some(var), kind: Some(kind), ..level });
                var.into()
            }
            Mode::Unrolled | Mode::Vectorized => {
                let kind = as_count(limit).map_or(LoopKind::Serial, LoopKind::Unrolled);
                self.add_level(id, "", Level { kind: Some(kind), ..level })
            }
            Mode::Serial => self.add_level(id, "", Level { kind: Some(LoopKind::Serial), ..level }),
        }
    }

    /// Gives `level` a variable if it needs one, and returns its value.
    fn add_level(&mut self, id: LoopId, suffix: &str, mut level: Level) -> Index {
        if !level.limit.is(1) {
            let name = format!("{}{suffix}", self.scheduled.nest[id].name);
            level.var = Some(self.vars.add(&name, level.limit.clone()));
        }
        let value = value_of(level.var);
        self.result.levels.push(level);
        value
    }

    fn add_grid_level(&mut self, id: LoopId, level: Level, pace: usize) -> Index {
        let value = self.add_level(id, "", level);
        if let Some(var) = value.as_var() {
            self.grid.push(GridVar { var, pace });
        }
        value
    }

    /// Adds a level that runs through `level` in steps of `width` iterations. Returns the first iteration of a step.
    fn add_steps(&mut self, id: LoopId, level: Level, width: usize) -> Index {
        let steps = level.limit.ceil_div(width);
        let kind = match as_count(&steps) {
            Some(count) if self.is_worth_unrolling(count) => LoopKind::Unrolled(count),
            _ => LoopKind::Serial,
        };
        self.add_level(id, "", Level { limit: steps, kind: Some(kind), ..level }) * width
    }

    fn is_worth_unrolling(&self, steps: usize) -> bool {
        steps <= MAX_UNROLLED_VECTORS && (self.has_tile || steps * self.body.cost() <= MAX_UNROLLED_COST)
    }

    /// Requires `value < limit`, unless steps of `width` cover the limit exactly.
    fn cut_off_tail(&mut self, value: &Index, limit: &Index, width: usize) {
        if limit.ceil_div(width) * width != *limit {
            self.result.tails.push(limit - 1 - value);
        }
    }
}

/// The variable, or 0 for that of a single iteration or thread.
pub(super) fn value_of(var: Option<Var>) -> Index {
    var.map_or_else(Index::default, Index::from)
}
