//! The kernel of a [`Stream`](tenweft_te::ir::Stream). A block takes some rows, and walks all of their terms. For attention that is:
//!
//! ```text
//! copy the block's tile of q to shared memory
//! for each tile of the terms that a mask does not hide:
//!   the next tiles of k and v start on their way
//!   s = q · kᵀ                      in registers
//!   p = the weights, from s         in registers; see `terms`
//!   y += p · v                      in registers
//! the epilogue
//! ```

use tenweft_abi::{DType, Scalar};
use tenweft_te::ir::{Body, Facts, Index, StreamResult, Var};

use super::epilogue::Epilogue;
use super::products::{self, Left, Product};
use super::terms::{self, Terms, combine_across_row};
use super::tiles::SharedTile;
use super::writer::{Element, Registers, Writer, at};
use crate::estimate::var;
use crate::gpu_facts::aligned_lanes;
use crate::lower::draft::attach::zero_unless;
use crate::lower::draft::gpu::Prefetch;
use crate::lower::draft::{Draft, DraftKernel};
use crate::lower::ir::{BufferId, For, LoopKind, Stmt};
use crate::schedule::StageId;
use crate::teams::{STREAM_SLOTS, StreamLayout};

/// A kernel's registers.
pub(super) struct State {
    /// A tile of each inner product.
    pub inner: Vec<Registers>,
    /// There is one for each of the stream's results.
    pub results: Vec<Held>,
    /// For an online stream, the registers of the first result.
    pub peak: Option<BufferId>,
    /// Whether there are weights, and all are rounded for a matrix instruction. Their last bits then do not matter.
    pub rounds_weights: bool,
}

/// What a thread has of a result so far.
pub(super) enum Held {
    /// The combination of the thread's own terms, in each of its rows.
    Statistic(BufferId),
    Product {
        sums: Registers,
        weights: Weights,
    },
}

/// Where a tile of weights waits for its product.
pub(super) enum Weights {
    Held(Registers),
    Shared(SharedTile),
}

/// The part of the stream that a block computes in one step.
struct Step {
    /// The stream's axes at the block's first row and the step's first term. The width is 0.
    first: Vec<Index>,
    /// The step's number within the block, and how many steps the block has.
    var: Var,
    count: Index,
}

struct Kernel<'k, 'w, 'a> {
    writer: Writer<'w, 'a>,
    id: StageId,
    layout: &'k StreamLayout<'k>,
    /// The extents of the stream's axes, of the features, and of one row that stands in for an axis of rows if there is none.
    extents: Vec<Index>,
    rows: usize,
}

/// `id` is the stream's stage.
pub(super) fn build(draft: &mut Draft<'_>, id: StageId, layout: &StreamLayout<'_>, epilogue: &Epilogue) -> DraftKernel {
    let stream = layout.stream;
    let extents = [&stream.extents[..], &[0.into(), 1.into()]].concat();
    let writer = Writer::new(draft, layout.tile.spread(), layout.tile.teams);
    let mut kernel = Kernel { writer, id, layout, rows: stream.rows.unwrap_or(extents.len() - 1), extents };

    let (grid, first) = kernel.grid();
    let step = kernel.steps(first);
    let state = kernel.state();
    let mut body = kernel.start(&state);
    let mut buffers = state.lasting_buffers();

    let mut prefetch = Prefetch::with_slots(step.var, STREAM_SLOTS);
    let mut tiles = Vec::new();
    for (position, operand) in stream.operands.iter().enumerate() {
        let (tile, fill) = kernel.operand(position, &step);
        if operand.moves_with_terms {
            prefetch.take_over(vec![tile.buffer], vec![fill]);
        } else {
            buffers.push(tile.buffer);
            body.push(fill);
        }
        tiles.push(tile);
    }
    let main_loop = For::new(step.var, step.count.clone(), LoopKind::Serial, vec![kernel.step(&state, &tiles, &step)]);
    body.push(prefetch.around(main_loop, &mut kernel.writer.draft.vars));
    body.extend(kernel.finish(&state, &step, epilogue));
    kernel.writer.kernel(epilogue.root, grid, vec![Stmt::allocate(buffers, body)])
}

impl State {
    /// The buffers that are needed from one step to the next.
    fn lasting_buffers(&self) -> Vec<BufferId> {
        let mut buffers = Vec::new();
        for held in &self.results {
            match held {
                Held::Statistic(buffer) => buffers.push(*buffer),
                Held::Product { sums, weights: Weights::Held(_) } => buffers.push(sums.buffer),
                Held::Product { sums, weights: Weights::Shared(tile) } => buffers.extend([sums.buffer, tile.buffer]),
            }
        }
        buffers
    }

    /// The statistics, apart from an online stream's peak.
    fn statistics(&self) -> Vec<BufferId> {
        let buffers = self
            .results
            .iter()
            .filter_map(|held| if let Held::Statistic(buffer) = held { Some(*buffer) } else { None });
        buffers.filter(|&buffer| Some(buffer) != self.peak).collect()
    }
}

impl Kernel<'_, '_, '_> {
    /// The conditions outside which a term changes nothing, anywhere along the width.
    fn relevant(&self) -> Vec<Index> {
        let mut conditions = self.writer.draft.schedule[self.id].stage().relevant.clone();
        conditions.retain(|condition| self.layout.stream.width.is_none_or(|width| !condition.uses(var(width))));
        conditions
    }

    /// The condition that keeps an axis within its extent.
    fn is_inside(&self, axis: usize) -> Index {
        &self.extents[axis] - 1 - var(axis)
    }

    /// The variables of the grid, and the axes at a block's first row. The reduced axes are 0.
    fn grid(&mut self) -> (Vec<Var>, Vec<Index>) {
        let stage = self.writer.draft.schedule[self.id].stage();
        let mut grid = Vec::new();
        let mut first = vec![Index::default(); self.extents.len()];
        for (axis, start) in first[..stage.shape.len()].iter_mut().enumerate() {
            if axis != self.rows && Some(axis) != self.layout.stream.width && !self.extents[axis].is(1) {
                grid.push(self.writer.draft.vars.add(&stage.axis_name(axis), self.extents[axis].clone()));
                *start = grid[grid.len() - 1].into();
            }
        }
        let block_rows = self.layout.tile.block_rows();
        let blocks = self.extents[self.rows].ceil_div(block_rows);
        let block = self.writer.draft.vars.add("rows", blocks.clone());
        grid.push(block);

        // Under a causal mask the last rows have the most terms. They start first, so that short blocks fill the gaps at the end.
        let has_more_terms_later =
            |condition: &Index| condition.stride(var(self.rows)).is_some_and(|stride| stride.is(1));
        let number = if self.relevant().iter().any(has_more_terms_later) { blocks - 1 - block } else { block.into() };
        first[self.rows] = number * block_rows;
        (grid, first)
    }

    /// The steps of a block whose axes start at `first`. They leave out the tiles in which no term matters to any of its rows.
    fn steps(&mut self, mut first: Vec<Index>) -> Step {
        let terms = self.layout.stream.terms;
        let rank = self.writer.draft.schedule[self.id].tensor.rank();
        let other_axes: Vec<usize> = (rank..self.layout.stream.extents.len()).filter(|&axis| axis != terms).collect();

        let mut start = Index::default();
        let mut end = self.extents[terms].clone();
        for condition in self.relevant() {
            let stride = condition.stride(var(terms)).and_then(|stride| stride.as_constant());
            if other_axes.iter().any(|&axis| condition.uses(var(axis))) {
                continue;
            }
            let (in_tile, facts) = self.over_tile(&condition.with(var(terms), 0), &first);
            match (stride, facts.upper_bound(&in_tile)) {
                (Some(-1), Some(at_best)) => end = end.lesser(at_best + 1),
                (Some(1), Some(at_best)) => start = start.greater(-at_best),
                _ => {}
            }
        }
        let tile_terms = self.layout.tile.terms;
        let first_tile = start.floor_div(tile_terms);
        let mut count = (end.ceil_div(tile_terms) - &first_tile).greater(0);
        let mut most = self.extents[terms].ceil_div(tile_terms);
        for &axis in &other_axes {
            count = count * &self.extents[axis];
            most = most * &self.extents[axis];
        }

        let step = self.writer.draft.vars.add("step", most);
        let mut rest = Index::from(step);
        for &axis in &other_axes {
            first[axis] = rest.floor_mod(&self.extents[axis]);
            rest = rest.floor_div(&self.extents[axis]);
        }
        first[terms] = (first_tile + rest) * tile_terms;
        Step { first, var: step, count }
    }

    /// `condition` at any element of the tile that starts at `first`, and the ranges of that element's row and column.
    fn over_tile(&mut self, condition: &Index, first: &[Index]) -> (Index, Facts) {
        let mut facts = Facts::default();
        let [row, column] = [self.layout.tile.block_rows(), self.layout.tile.terms].map(|count| {
            let var = self.writer.draft.vars.add("within_tile", count.into());
            facts.declare(var, &0.into(), &count.into());
            Index::from(var)
        });
        (condition.at(&self.axes(first, &row, &column)), facts)
    }

    /// The axes so many rows and terms past `first`.
    fn axes(&self, first: &[Index], row: &Index, term: &Index) -> Vec<Index> {
        moved(first, [(self.rows, row), (self.layout.stream.terms, term)])
    }

    fn state(&mut self) -> State {
        let stream = self.layout.stream;
        let terms = self.layout.tile.terms;
        let tensor = &self.writer.draft.schedule[self.id].tensor;
        let inner = stream
            .inner_products
            .iter()
            .map(|inner| self.writer.registers(inner.tensor.name(), DType::F32, terms))
            .collect();

        let mut results = Vec::new();
        for (result, tensor) in stream.results.iter().zip(tensor.siblings()) {
            let &StreamResult::Product { digits, right, .. } = result else {
                results.push(Held::Statistic(self.writer.row_registers("statistic", tensor.dtype())));
                continue;
            };
            let weights = match self.layout.instruction([digits, right.digits]) {
                Some(instruction) => Weights::Held(self.writer.registers("weights", instruction.left.dtype, terms)),
                None => Weights::Shared(SharedTile::new(&mut self.writer, "weights", self.layout.weights_shape(), 1)),
            };
            results
                .push(Held::Product { sums: self.writer.registers("sums", DType::F32, self.layout.width()), weights });
        }
        let peak = match results[0] {
            Held::Statistic(buffer) if stream.exponential.is_some() => Some(buffer),
            _ => None,
        };
        let has_shared_weights =
            results.iter().any(|held| matches!(held, Held::Product { weights: Weights::Shared(_), .. }));
        State { inner, results, peak, rounds_weights: stream.outer_product_count() > 0 && !has_shared_weights }
    }

    /// Sets each result to its identity.
    fn start(&mut self, state: &State) -> Vec<Stmt> {
        let identity = self.layout.stream.statistics_combiner.identity.iter().copied();
        let of_peak = state.peak.map(|peak| (peak, Scalar::Float(f64::NEG_INFINITY)));
        let mut body = Vec::new();
        for (buffer, value) in state.statistics().into_iter().zip(identity).chain(of_peak) {
            body.push(self.writer.each_row(|writer, row| vec![writer.set(at(buffer, row), value)]));
        }
        for held in &state.results {
            if let Held::Product { sums, .. } = held {
                body.push(products::clear(&mut self.writer, *sums));
            }
        }
        body
    }

    /// The tile that an operand has in `step`, and the loops that fill it. It has zeros past the operand's ends.
    fn operand(&mut self, position: usize, step: &Step) -> (SharedTile, Stmt) {
        let stream = self.layout.stream;
        let operand = &stream.operands[position];
        let (element, shape) = &self.layout.operands[position];
        let feature_axis = stream.extents.len();
        let line_axis = if operand.moves_with_terms { stream.terms } else { self.rows };

        let mut limits = vec![self.is_inside(line_axis), -Index::axis(feature_axis) + (operand.features - 1)];
        let name = element.reads().next().map_or("operand", |read| read.tensor.name());
        let mut tile =
            SharedTile::new(&mut self.writer, name, *shape, if operand.moves_with_terms { STREAM_SLOTS } else { 1 });
        if operand.moves_with_terms {
            limits.extend_from_slice(&stream.guards);
            tile = tile.in_slot(Index::from(step.var).floor_mod(STREAM_SLOTS));
        }
        let [_, row_length] = shape.in_memory_order(self.extents[line_axis].clone(), operand.features.into());
        let lanes = aligned_lanes(shape.dtype.bytes(), &row_length);
        let axes = |line: &Index, feature: &Index| moved(&step.first, [(line_axis, line), (feature_axis, feature)]);
        let fill = tile.fill(&mut self.writer, &zero_unless(element, &limits), lanes, &axes);
        (tile, fill)
    }

    fn step(&mut self, state: &State, tiles: &[SharedTile], step: &Step) -> Stmt {
        let layout = self.layout;
        let mut buffers = Vec::new();
        let mut body = Vec::new();

        let mut inner_products = Vec::new();
        for (inner, &sums) in layout.stream.inner_products.iter().zip(&state.inner) {
            buffers.push(sums.buffer);
            body.push(products::clear(&mut self.writer, sums));
            let digits = [inner.left.digits, inner.right.digits];
            inner_products.push(Product {
                sums,
                left: Left::Tile(&tiles[inner.left.operand]),
                right: &tiles[inner.right.operand],
                has_lines_along_depth: false,
                depth: layout.stream.operands[inner.left.operand].features,
                digits,
                instruction: layout.instruction(digits),
            });
        }
        body.extend(products::complete(&mut self.writer, &inner_products));
        body.extend(self.terms(state, step));

        let mut outer_products = Vec::new();
        for (result, held) in layout.stream.results.iter().zip(&state.results) {
            let (&StreamResult::Product { digits, right, .. }, Held::Product { sums, weights }) = (result, held) else {
                continue;
            };
            let left = match weights {
                Weights::Held(registers) => {
                    buffers.push(registers.buffer);
                    Left::Held(*registers)
                }
                Weights::Shared(tile) => Left::Tile(tile),
            };
            let digits = [digits, right.digits];
            outer_products.push(Product {
                sums: *sums,
                left,
                right: &tiles[right.operand],
                has_lines_along_depth: true,
                depth: layout.tile.terms,
                digits,
                instruction: layout.instruction(digits),
            });
        }
        if outer_products.iter().any(|product| product.instruction.is_none()) {
            body.push(Stmt::BARRIER);
        }
        body.extend(products::complete(&mut self.writer, &outer_products));
        Stmt::allocate(buffers, body)
    }

    /// The [`Terms`] of a step. A tile that lies wholly inside the tensors and the masks takes a version that tests neither.
    fn terms(&mut self, state: &State, step: &Step) -> Vec<Stmt> {
        let stream = self.layout.stream;
        let code: Body = self.writer.draft.schedule.resolve(self.id, &terms::code_of(stream));
        let limits = [&[self.is_inside(self.rows), self.is_inside(stream.terms)], &stream.guards[..]].concat();

        let mut assumed = Vec::new();
        let mut is_plain = Index::default();
        for condition in [limits.clone(), self.relevant()].concat() {
            let (in_tile, facts) = self.over_tile(&condition, &step.first);
            if let Some(at_worst) = facts.lower_bound(&in_tile) {
                is_plain = if assumed.is_empty() { at_worst } else { is_plain.lesser(at_worst) };
                assumed.push(condition);
            }
        }
        let rows = self.rows;
        let axes = |element: &Element| moved(&step.first, [(rows, &element.row), (stream.terms, &element.column)]);
        let mut body = Vec::new();
        for (condition, assumed) in [(is_plain.clone(), &assumed[..]), (is_plain.complement(), &[])] {
            let version = Terms::new(stream, state, &code, &limits, assumed, &axes).build(&mut self.writer);
            body.extend(Stmt::guarded([condition], version));
        }
        body
    }

    /// Combines the statistics of the threads that share a row, and stores the outputs.
    fn finish(&mut self, state: &State, step: &Step, epilogue: &Epilogue) -> Vec<Stmt> {
        let stream = self.layout.stream;
        let mut body = Vec::new();
        if !state.statistics().is_empty() {
            body.push(combine_across_row(&mut self.writer, &state.statistics(), &stream.statistics_combiner.code));
        }
        let rows = self.rows;
        let row_is_inside = self.is_inside(rows);
        let place_of = |element: &Element| {
            let mut axes = moved(&step.first, [(rows, &element.row)]);
            if let Some(width) = stream.width {
                axes[width] = element.column.clone();
            }
            let is_inside = vec![-&element.column + (stream.width_extent() - 1), row_is_inside.at(&axes)];
            (axes, is_inside)
        };
        let held = |writer: &Writer<'_, '_>, element: &Element, output: usize| match &state.results[output] {
            Held::Statistic(buffer) => at(*buffer, &element.row_in_thread),
            Held::Product { sums, .. } => writer.at(*sums, element),
        };
        body.push(epilogue.store(&mut self.writer, self.layout.width(), &place_of, &held));
        body
    }
}

/// `axes`, with each of the given ones moved by the distance beside it.
fn moved<const N: usize>(axes: &[Index], distances: [(usize, &Index); N]) -> Vec<Index> {
    let mut axes = axes.to_vec();
    for (axis, distance) in distances {
        axes[axis] = &axes[axis] + distance;
    }
    axes
}
