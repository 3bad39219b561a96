//! Makes the loops that compute some results of a region by blocks. Each cut axis is one loop, around those of the next.

use rustc_hash::FxHashMap;
use tenweft_abi::{DType, Result};

use super::region::{Region, row_dimension};
use crate::code::{Builder, Kind, Node, Value};
use crate::index::{Facts, Index, Int, Var};
use crate::op::Op;
use crate::recurrence::open::{Open, stages_behind};
use crate::stage::{Form, Piece, Read, Stage};
use crate::{Expr, Size, Tensor, compute as compute_fixed, compute_dyn};

/// How the rows of a region are cut.
pub(super) struct Cut<'a> {
    pub region: &'a Region,
    /// The rows in a block. Any that are left over make one more block, after the loop.
    pub rows: Int,
}

/// One block's part of the rows of a region.
#[derive(Clone)]
struct Part<'a> {
    region: &'a Region,
    /// The first row, as an `i64` of rank 0.
    start: Tensor,
    rows: Index,
}

/// Tensors with the values of `results`.
pub(super) fn compute(results: &[Tensor], cuts: &[Cut<'_>]) -> Result<Vec<Tensor>> {
    within(results, cuts, &[])
}

/// The `results` for the `parts` of the outer cuts, by loops over the remaining `cuts`.
fn within<'a>(results: &[Tensor], cuts: &[Cut<'a>], parts: &[Part<'a>]) -> Result<Vec<Tensor>> {
    let Some((&Cut { region, rows }, inner_cuts)) = cuts.split_first() else { return Block::compute(results, parts) };
    let of_part =
        |start: Tensor, rows: Index| within(results, inner_cuts, &[parts, &[Part { region, start, rows }]].concat());

    // A hint is a power of two, which leaves no rows over. The last block gets a schedule for many rows only if it is never empty.
    let kept_for_last = Int::from(region.extent.as_constant().is_none());
    let steps = Size::from((&region.extent - kept_for_last).greater(0).floor_div(rows));
    let mut open = Open::new("blocks", steps.clone(), false);
    let start =
        open.add_sequence(&compute_fixed("block_start", &steps, |[step]| step * Size::from(Index::from(rows)))?);
    for (result, block) in results.iter().zip(of_part(start, rows.into())?) {
        if region.is_summed(result) {
            let zeros = compute_dyn(block.name(), block.shape(), |_| Expr::from(0).cast(block.dtype()))?;
            let position = open.add_state(&zeros);
            open.states[position].next = add(&open.states[position].current, &block)?;
        } else {
            open.outputs.push(block);
        }
    }
    let closed = open.close_as_it_is();

    let whole_rows = steps.index() * rows;
    let last_rows = (&region.extent - &whole_rows).lesser(rows);
    let mut last_blocks = Vec::new();
    if !last_rows.is(0) {
        let start = compute_fixed("block_start", (), |[]| Expr::from(Size::from(&whole_rows)).cast(DType::I64))?;
        last_blocks = of_part(start, last_rows)?;
    }

    let (mut sums, mut stacks) = (closed.states.iter(), closed.outputs.iter());
    let mut values = Vec::new();
    for (position, result) in results.iter().enumerate() {
        let last_block = last_blocks.get(position);
        let of_loop = if region.is_summed(result) { sums.next() } else { stacks.next() };
        let of_loop = of_loop.expect("the loop has a state or an output for each result");
        values.push(match last_block {
            Some(last_block) if region.is_summed(result) => add(of_loop, last_block)?,
            None if region.is_summed(result) => of_loop.copy(result.name())?,
            _ => joined(of_loop, last_block, region.axes[&result.stage().id], &region.extent),
        });
    }
    Ok(values)
}

fn add(first: &Tensor, second: &Tensor) -> Result<Tensor> {
    compute_dyn(second.name(), second.shape(), |index| first.at(index) + second.at(index))
}

/// The blocks in `stack`, and then the `last_block`, side by side along `axis`, which has `extent` rows in all.
fn joined(stack: &Tensor, last_block: Option<&Tensor>, axis: usize, extent: &Index) -> Tensor {
    let read_at = |tensor: &Tensor, outer: &[Index], row: Index| {
        let mut indices = Index::axes(stack.rank() - 1);
        indices[axis] = row;
        let mut builder = Builder::default();
        let element = builder.push_read(Read::unchecked(tensor.clone(), [outer, &indices].concat()));
        builder.finish(vec![element])
    };
    let (row, rows) = (Index::axis(axis), stack.shape()[axis + 1].index());
    let from_stack = read_at(stack, &[row.floor_div(rows)], row.floor_mod(rows));
    let form = match last_block {
        None => Form::Map(from_stack),
        Some(last_block) => {
            let seam = stack.shape()[0].index() * rows;
            let last = Piece { start: seam.clone(), end: extent.clone(), body: read_at(last_block, &[], row - &seam) };
            Form::Pieces { axis, pieces: vec![Piece { start: 0.into(), end: seam, body: from_stack }, last] }
        }
    };
    let mut shape = stack.shape()[1..].to_vec();
    shape[axis] = extent.into();
    Stage::new(stack.name(), &shape, vec![stack.dtype()], form).into()
}

/// The stages of one block.
struct Block<'a> {
    parts: &'a [Part<'a>],
    copies: FxHashMap<Tensor, Tensor>,
    /// The block's rows of each tensor from outside, by the tensor and its dimension along each part.
    slices: FxHashMap<(Tensor, Vec<Option<usize>>), Tensor>,
}

impl<'a> Block<'a> {
    fn compute(results: &[Tensor], parts: &'a [Part<'a>]) -> Result<Vec<Tensor>> {
        let mut block = Self { parts, copies: FxHashMap::default(), slices: FxHashMap::default() };
        let region = parts[0].region;
        let is_inside = |tensor: &Tensor| results.contains(tensor) || region.is_computed_for_readers(tensor);
        for tensor in stages_behind(results, &is_inside) {
            let copy = block.copy(tensor.stage())?;
            block.copies.insert(tensor, copy);
        }
        Ok(results.iter().map(|result| block.copies[result].clone()).collect())
    }

    fn copy(&mut self, stage: &Stage) -> Result<Tensor> {
        let axes: Vec<usize> = self.parts.iter().map(|part| part.region.axes[&stage.id]).collect();
        let mut extents = stage.extents();
        for (part, &axis) in self.parts.iter().zip(&axes) {
            extents[axis] = part.rows.clone();
        }

        let original = stage.form.bodies()[0];
        let mut sources = FxHashMap::default();
        for read in original.reads() {
            sources.insert(read, self.source(read, &axes)?);
        }
        let mut builder = Builder::default();
        let results = builder.splice(original, |builder, leaf| match &leaf.kind {
            Kind::Read(read) => builder.push_read(Read { tensor: sources[read].clone(), ..read.clone() }),
            _ => self.shifted(builder, leaf, stage, &axes),
        });
        let body = builder.finish(results);

        let reduced = extents.split_off(stage.shape.len());
        let form = match &stage.form {
            Form::Reduce { combiner, .. } => Form::Reduce { extents: reduced, body, combiner: combiner.clone() },
            _ => Form::Map(body),
        };
        let shape: Vec<Size> = extents.iter().map(Size::from).collect();
        Ok(Stage::new(&stage.name, &shape, stage.dtypes.clone(), form).into())
    }

    /// The tensor that the block has for `read`, whose reader has `axes` along the parts.
    fn source(&mut self, read: &Read, axes: &[usize]) -> Result<Tensor> {
        let tensor = &read.tensor;
        let follows_rows = self.parts.iter().zip(axes).all(|(part, &axis)| part.region.has_rows_of(read, axis));
        if let Some(copy) = self.copies.get(tensor).filter(|_| follows_rows) {
            return Ok(copy.clone());
        }
        let dimensions: Vec<Option<usize>> = axes.iter().map(|&axis| row_dimension(read, axis)).collect();
        if dimensions.iter().all(Option::is_none) {
            return Ok(tensor.clone());
        }
        let key = (tensor.clone(), dimensions);
        if let Some(slice) = self.slices.get(&key) {
            return Ok(slice.clone());
        }
        let cut_dimensions = || self.parts.iter().zip(&key.1).filter_map(|(part, &dimension)| Some((part, dimension?)));
        let mut shape = tensor.shape().to_vec();
        for (part, dimension) in cut_dimensions() {
            shape[dimension] = Size::from(&part.rows);
        }
        let slice = compute_dyn(&format!("{}_rows", tensor.name()), shape, |index| {
            let mut indices: Vec<Expr> = index.iter().map(Expr::from).collect();
            for (part, dimension) in cut_dimensions() {
                indices[dimension] = part.start.at(()) + index[dimension];
            }
            tensor.at_checked_elsewhere(indices)
        })?;
        self.slices.insert(key, slice.clone());
        Ok(slice)
    }

    /// Adds a leaf of `stage` that is not a read. A row's number becomes its number in the block, plus the block's start.
    fn shifted(&self, builder: &mut Builder<Read>, leaf: &Node<Read>, stage: &Stage, axes: &[usize]) -> Value {
        let (index, dtype) = match &leaf.kind {
            Kind::Index(index) => (index, leaf.dtype),
            Kind::Holds(condition) => (condition, narrowest_dtype(condition, stage)),
            _ => return builder.push(leaf.dtype, leaf.kind.clone()),
        };
        if !axes.iter().any(|&axis| index.uses(Var(axis as u64))) {
            return builder.push(leaf.dtype, leaf.kind.clone());
        }
        let mut value = builder.push(dtype, Kind::Index(index.clone()));
        for (part, &axis) in self.parts.iter().zip(axes) {
            let Some(stride) = index.stride(Var(axis as u64)).filter(|stride| !stride.is(0)) else { continue };
            let start = builder.push_read(Read::unchecked(part.start.clone(), Vec::new()));
            let factors = [builder.cast(start, dtype), builder.push(dtype, Kind::Index(stride))];
            let shift = builder.apply(Op::Mul, dtype, &factors);
            value = builder.apply(Op::Add, dtype, &[value, shift]);
        }
        if leaf.dtype != DType::Bool {
            return value;
        }
        let zero = builder.push(dtype, Kind::Index(0.into()));
        builder.apply(Op::Le, DType::Bool, &[zero, value])
    }
}

/// `i32`, which fits twice as many lanes, if it holds every value of an index of `stage`.
fn narrowest_dtype(index: &Index, stage: &Stage) -> DType {
    let facts = Facts::of_axes(&stage.extents());
    let bounds = [facts.constant_lower_bound(index), facts.constant_upper_bound(index)];
    let fits = |bound: Option<Int>| bound.is_some_and(|bound| i32::try_from(bound).is_ok());
    if bounds.into_iter().all(fits) { DType::I32 } else { DType::I64 }
}
