//! The kernel of a [`Pipeline`]. There is at most one block for each multiprocessor, and it takes one tile after another.
//!
//! One thread, the *producer*, only asks for operands. So it fetches those of the next tile while the teams store this one.
//! Each slot of shared memory has two barriers, and no thread waits for the whole block.
//!
//! ```text
//! the producer, for each step of each tile:       each team, for each step of each tile:
//!   wait until the slot is `empty`                  wait until the slot is `full`
//!   ask for both operands' tiles, whose             start the products
//!   arrival makes the slot `full`                   once the step before has ended, its slot is `empty`
//! ```

use tenweft_abi::DType;
use tenweft_te::ir::{Digits, Index};

use super::epilogue::Epilogue;
use super::products::{self, Left, Product};
use super::tiles::SharedTile;
use super::writer::{Element, Registers, Writer, at};
use crate::gpu_facts::WARP;
use crate::lower::draft::{Draft, DraftKernel};
use crate::lower::ir::{Access, BufferId, Call, For, LoopKind, Stmt, Sync};
use crate::teams::{PANEL_WIDTH, Pipeline, PipelineOperand, PipelineTile};

/// The room for an operand's *tensor map*, which describes it to the accelerator. A map has 128 bytes, and is aligned to as many.
const MAP_ROOM_BYTES: usize = 256;
/// Tiles are taken in bands of this many rows of tiles, so that those which run at the same time share operands in L2.
const BAND_TILES: usize = 8;

struct Kernel<'k, 'w, 'a> {
    writer: Writer<'w, 'a>,
    pipeline: &'k Pipeline,
    tile: PipelineTile,
    /// The block's number, and how many blocks there are.
    block: Index,
    blocks: Index,
    /// The first slot of each operand.
    operands: [SharedTile; 2],
    full: BufferId,
    empty: BufferId,
    /// Each block's tensor maps, in global memory.
    maps: BufferId,
}

/// One step of one of a block's tiles.
struct Step {
    slot: Index,
    /// How often the block has used the slot before. A barrier tells only whether that number is odd.
    round: Index,
}

pub(super) fn build(
    draft: &mut Draft<'_>,
    pipeline: &Pipeline,
    tile: PipelineTile,
    epilogue: &Epilogue,
) -> DraftKernel {
    let most_blocks = draft.target.threads();
    let blocks = tile_counts(pipeline).into_iter().product::<Index>().lesser(most_blocks);
    let block = draft.vars.add("block", blocks.clone());
    let maps = draft.buffers.add("tensor_maps", DType::U8, vec![(most_blocks * 2 * MAP_ROOM_BYTES).into()]);
    let mut shared = |name: &str, dtype: DType, length: usize| {
        let buffer = draft.buffers.add(name, dtype, vec![length.into()]);
        draft.buffers[buffer].is_shared = true;
        buffer
    };
    let full = shared("full", DType::U64, tile.slots);
    let empty = shared("empty", DType::U64, tile.slots);
    let drafts = shared("map_drafts", DType::U8, 2 * MAP_ROOM_BYTES);

    // The producer is the first thread of one more team.
    let mut writer = Writer::new(draft, tile.spread(), tile.teams + 1);
    let operands = pipeline
        .operands
        .each_ref()
        .map(|operand| SharedTile::new(&mut writer, operand.read.tensor.name(), operand.shape, tile.slots));
    let buffers = vec![operands[0].buffer, operands[1].buffer, full, empty, drafts];
    let is_producers_team = writer.team() - tile.teams;
    let is_first_warp = -writer.thread() + (WARP - 1);
    let is_first_thread = -writer.thread();
    let mut kernel =
        Kernel { writer, pipeline, tile, block: block.into(), blocks: most_blocks.into(), operands, full, empty, maps };

    let mut body = Stmt::guarded([is_first_thread.clone(), is_producers_team.clone()], vec![kernel.start_barriers()]);
    body.push(Stmt::BARRIER);
    let mut producer = kernel.describe_operands(drafts);
    producer.extend(Stmt::guarded([is_first_thread], vec![kernel.produce()]));
    body.extend(Stmt::guarded([is_first_warp, is_producers_team.clone()], producer));
    body.extend(Stmt::guarded([is_producers_team.complement()], vec![kernel.consume(epilogue)]));
    kernel.writer.kernel(epilogue.root, vec![block], vec![Stmt::allocate(buffers, body)])
}

/// How many tiles there are along each axis of the result.
fn tile_counts(pipeline: &Pipeline) -> Vec<Index> {
    let mut counts = pipeline.extents[..pipeline.extents.len() - 1].to_vec();
    for operand in &pipeline.operands {
        counts[operand.axis] = counts[operand.axis].ceil_div(operand.shape.lines);
    }
    counts
}

fn call(routine: &'static str, written: Vec<Access>, read: Vec<Access>, numbers: Vec<Index>) -> Stmt {
    Stmt::Call(Call { routine, written, read, numbers })
}

impl Kernel<'_, '_, '_> {
    /// A slot is full once the producer has arrived with its bytes, and empty once each warp that multiplies has arrived.
    fn start_barriers(&mut self) -> Stmt {
        let warps = self.tile.teams * self.writer.spread.threads / WARP;
        let arrivals = [(self.full, 1), (self.empty, warps)];
        self.writer.each("slot", self.tile.slots, |_, slot| {
            arrivals
                .map(|(barriers, count)| {
                    call("start_barrier", vec![at(barriers, &slot)], Vec::new(), vec![count.into()])
                })
                .into()
        })
    }

    fn map(&self, side: usize) -> Access {
        at(self.maps, (&self.block * 2 + side) * MAP_ROOM_BYTES)
    }

    /// Each operand is described as a batch of matrices, which end where the product's axes do. The accelerator reads zeros past that.
    fn describe_operands(&mut self, drafts: BufferId) -> Vec<Stmt> {
        let pipeline = self.pipeline;
        let mut body = Vec::new();
        for (side, PipelineOperand { read, axis, shape }) in pipeline.operands.iter().enumerate() {
            let sizes = read.tensor.extents();
            let (leading, matrix) = sizes.split_at(sizes.len() - 2);
            let [majors, minors] =
                shape.in_memory_order(&pipeline.extents[*axis], &pipeline.extents[pipeline.extents.len() - 1]);
            let [box_majors, _] = shape.in_memory_order(shape.lines, shape.features);
            let batch: Index = leading.iter().product();
            let row_bytes = &matrix[1] * shape.dtype.bytes();
            let numbers = vec![
                minors.clone(),
                majors.clone(),
                batch,
                row_bytes.clone(),
                row_bytes * &matrix[0],
                box_majors.into(),
            ];

            let whole = self.writer.draft.buffers.whole(self.writer.draft.schedule, &read.tensor);
            let source = Access::new(whole, vec![Index::default(); sizes.len()]);
            body.push(call(
                "describe_tensor",
                vec![self.map(side), at(drafts, side * MAP_ROOM_BYTES)],
                vec![source],
                numbers,
            ));
        }
        body
    }

    /// The loop over the block's tiles. `body` is given the tile's number within the block, and the product's axes at its start.
    fn each_tile(&mut self, body: impl FnOnce(&mut Self, &Index, &[Index]) -> Vec<Stmt>) -> Stmt {
        let mut counts = tile_counts(self.pipeline);
        let tiles: Index = counts.iter().product();
        let var = self.writer.draft.vars.add("tile", tiles.ceil_div(&self.blocks));
        let mut rest = Index::from(var) * &self.blocks + &self.block;

        let [rows, columns] = &self.pipeline.operands;
        let band = (1..=BAND_TILES).rfind(|&band| counts[rows.axis].floor_mod(band).is(0)).unwrap_or(1);
        let row_in_band = rest.floor_mod(band);
        rest = rest.floor_div(band);
        counts[rows.axis] = counts[rows.axis].floor_div(band);
        let mut first = vec![Index::default(); self.pipeline.extents.len()];
        for (axis, count) in counts.iter().enumerate().rev() {
            first[axis] = rest.floor_mod(count);
            rest = rest.floor_div(count);
        }
        first[rows.axis] = (&first[rows.axis] * band + row_in_band) * rows.shape.lines;
        first[columns.axis] = &first[columns.axis] * columns.shape.lines;

        let end = (tiles - &self.block).ceil_div(&self.blocks);
        Stmt::For(For::new(var, end, LoopKind::Serial, body(self, &var.into(), &first)))
    }

    fn step_count(&self) -> Index {
        self.pipeline.extents[self.pipeline.extents.len() - 1].ceil_div(PANEL_WIDTH)
    }

    /// The loop over a tile's steps.
    fn each_step(&mut self, body: impl FnOnce(&mut Self, &Index) -> Vec<Stmt>) -> Stmt {
        let var = self.writer.draft.vars.add("step", self.step_count());
        Stmt::For(For::new(var, self.step_count(), LoopKind::Serial, body(self, &var.into())))
    }

    /// The step with this `number` in the block's `tile`.
    fn step(&self, tile: &Index, number: &Index) -> Step {
        let steps_before = tile * self.step_count() + number;
        Step { slot: steps_before.floor_mod(self.tile.slots), round: steps_before.floor_div(self.tile.slots) }
    }

    fn produce(&mut self) -> Stmt {
        self.each_tile(|kernel, tile, first| {
            vec![kernel.each_step(|kernel, number| {
                let Step { slot, round } = kernel.step(tile, number);
                let bytes: usize = kernel.operands.iter().map(|operand| operand.shape.bytes()).sum();
                // A new barrier counts as one whose odd phase has just ended, so the first round does not wait.
                let mut body = vec![
                    call("await_phase", Vec::new(), vec![at(kernel.empty, &slot)], vec![(round + 1).floor_mod(2)]),
                    call("expect_bytes", vec![at(kernel.full, &slot)], Vec::new(), vec![bytes.into()]),
                ];
                for side in 0..2 {
                    body.extend(kernel.fetch(side, first, &(number * PANEL_WIDTH), &slot));
                }
                body
            })]
        })
    }

    /// Asks for each panel of an operand's tile.
    fn fetch(&self, side: usize, first: &[Index], depth: &Index, slot: &Index) -> Vec<Stmt> {
        let PipelineOperand { read, axis, shape } = &self.pipeline.operands[side];
        let leading = read.indices.len() - 2;
        let matrix = Index::offset(&read.indices[..leading], &read.tensor.extents()[..leading]).at(first);
        let [major, minor] = shape.in_memory_order(&first[*axis], depth);
        let [_, minors] = shape.in_memory_order(shape.lines, shape.features);

        let mut body = Vec::new();
        for panel_start in (0..minors).step_by(PANEL_WIDTH) {
            let [line, feature] = shape.in_memory_order(Index::default(), panel_start.into());
            let written = vec![self.operands[side].in_slot(slot.clone()).at(&line, &feature), at(self.full, slot)];
            body.push(call(
                "fetch_tile",
                written,
                vec![self.map(side)],
                vec![minor + panel_start, major.clone(), matrix.clone()],
            ));
        }
        body
    }

    fn consume(&mut self, epilogue: &Epilogue) -> Stmt {
        let pipeline = self.pipeline;
        let sums = self.writer.registers("sums", DType::F32, self.tile.columns);
        self.each_tile(|kernel, tile, first| {
            let settled = products::settle(&mut kernel.writer, sums, pipeline.instruction);
            let mut body = vec![products::clear(&mut kernel.writer, sums)];
            body.extend(settled.clone());
            body.push(kernel.each_step(|kernel, number| kernel.multiply(sums, tile, number)));
            body.push(Stmt::Sync(Sync::AwaitProducts(0)));
            body.extend(kernel.release(&kernel.step(tile, &(kernel.step_count() - 1))));
            body.extend(settled);

            let place_of = |element: &Element| {
                let mut axes = first.to_vec();
                let mut is_inside = Vec::new();
                for (operand, distance) in pipeline.operands.iter().zip([&element.row, &element.column]) {
                    axes[operand.axis] = &axes[operand.axis] + distance;
                    is_inside.push(&pipeline.extents[operand.axis] - 1 - &axes[operand.axis]);
                }
                (axes, is_inside)
            };
            body.push(
                epilogue
                    .store(&mut kernel.writer, sums.columns, &place_of, &|writer, element, _| writer.at(sums, element)),
            );
            vec![Stmt::allocate(vec![sums.buffer], body)]
        })
    }

    /// Starts the products of one step, and waits for those of the step before.
    fn multiply(&mut self, sums: Registers, tile: &Index, number: &Index) -> Vec<Stmt> {
        let Step { slot, round } = self.step(tile, number);
        let [left, right] = self.operands.each_ref().map(|operand| operand.in_slot(slot.clone()));
        let product = Product {
            sums,
            left: Left::Tile(&left),
            right: &right,
            has_lines_along_depth: false,
            depth: PANEL_WIDTH,
            digits: [Digits::Of(left.shape.dtype); 2],
            instruction: Some(self.pipeline.instruction),
        };
        let mut body = vec![call("await_phase", Vec::new(), vec![at(self.full, &slot)], vec![round.floor_mod(2)])];
        body.extend(product.start(&mut self.writer));
        body.push(Stmt::Sync(Sync::AwaitProducts(1)));
        body.extend(Stmt::guarded([number - 1], self.release(&self.step(tile, &(number - 1)))));
        body
    }

    /// Tells the producer that this warp is done with the slot of `step`.
    fn release(&self, step: &Step) -> Vec<Stmt> {
        let is_first_of_warp = -self.writer.thread().floor_mod(WARP);
        Stmt::guarded(
            [is_first_of_warp],
            vec![call("arrive_at", vec![at(self.empty, &step.slot)], Vec::new(), Vec::new())],
        )
    }
}
