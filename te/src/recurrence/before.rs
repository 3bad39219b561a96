//! Moves work that needs no state to before the recurrence, where all steps share one large product.
//!
//! ```text
//! for t: h = f(xs[t] @ w + h @ u)        projected = xs @ w
//!                                        for t: h = f(projected[t] + h @ u)
//! ```
//!
//! Only products with weights and lookups in tables move, with what they read. Other work stays, since its results would
//! be stored for all steps at no gain. A product with a concatenation of a state and a row is first cut in two.

use rustc_hash::FxHashSet;

use super::batch::Batcher;
use super::copy::{Substitutes, copy_step};
use super::open::{Open, is_product_with_weight};
use crate::Tensor;
use crate::code::{Builder, Kind};
use crate::index::{Index, Var};
use crate::op::Op;
use crate::stage::{Body, Form, Piece, Read, Stage};

pub(super) fn move_out(open: &mut Open) {
    cut_mixed_products(open);
    let stages = open.stages();
    let free = open.free_of_states(&stages);
    let mut batcher = Batcher::new(open);
    let mut rows = Substitutes::default();
    for first in &stages {
        let stage = first.stage();
        let mut lookups = stage.form.bodies().into_iter().flat_map(Body::lookups);
        let reads_table = lookups.any(|read| !open.id.contains(&read.tensor));
        if free.contains(&stage.id) && (reads_table || is_product_with_weight(open.id, first)) {
            for tensor in first.siblings() {
                let row = open.add_sequence(&batcher.stacked(&tensor));
                rows.insert(tensor, row);
            }
        }
    }
    if !rows.is_empty() {
        copy_step(open, open.id, rows);
    }
}

/// Turns each product over a concatenation of which only some parts need a state into a sum of one product for each part.
fn cut_mixed_products(open: &mut Open) {
    // One product is cut at a time, since a later one may read it.
    loop {
        let stages = open.stages();
        let free = open.free_of_states(&stages);
        let mut products = stages.iter().filter(|tensor| tensor.stage().within == Some(open.id));
        let Some((product, sum)) = products.find_map(|tensor| Some((tensor, cut(open, tensor, &free)?))) else {
            return;
        };
        copy_step(open, open.id, Substitutes::from_iter([(product.clone(), sum)]));
    }
}

/// `product` as a sum of products, if it sums along a concatenation of parts that are and are not `free` of states.
fn cut(open: &Open, product: &Tensor, free: &FxHashSet<u64>) -> Option<Tensor> {
    let stage = product.stage();
    let Form::Reduce { combiner, .. } = &stage.form else { return None };
    if !combiner.is_sum() || !stage.stored_inputs.is_empty() || !is_product_with_weight(open.id, product) {
        return None;
    }
    let is_free = |tensor: &Tensor| !open.id.contains(tensor) || free.contains(&tensor.stage().id);
    let mut needing_states = stage.written_body()?.reads().filter(|read| !is_free(&read.tensor));
    let joined = needing_states.next().filter(|_| needing_states.next().is_none())?;
    let Form::Pieces { axis, pieces } = &joined.tensor.stage().form else { return None };
    let depth = joined.indices[*axis].as_var()?;
    let sums_all_parts = depth.0 as usize >= product.rank()
        && stage.extents()[depth.0 as usize] == *joined.tensor.shape()[*axis].index();
    if !sums_all_parts || !joined.tensor.stage().inputs.iter().any(is_free) {
        return None;
    }

    let mut builder = Builder::default();
    let mut total = None;
    for piece in pieces {
        let part = part_of_product(stage, joined, depth, piece)?;
        let value = builder.push_read(Read::unchecked(part, Index::axes(product.rank())));
        total = Some(total.map_or(value, |total| builder.apply(Op::Add, product.dtype(), &[total, value])));
    }
    let form = Form::Map(builder.finish(vec![total?]));
    Some(Stage::new(product.name(), product.shape(), vec![product.dtype()], form).into())
}

/// The terms of `product` for which the read `joined` falls into `piece`, as its axis `depth` goes along the pieces.
fn part_of_product(product: &Stage, joined: &Read, depth: Var, piece: &Piece) -> Option<Tensor> {
    let Form::Reduce { extents, combiner, .. } = &product.form else { return None };
    let [node] = &piece.body.nodes[..] else { return None };
    let part = node.read()?;
    let shifted = |index: &Index| index.with(depth, &piece.start + depth);
    let read_part = |read: &Read| {
        let mut shifted_read = read.map_indices(&shifted);
        if read == joined {
            shifted_read.tensor = part.tensor.clone();
            shifted_read.indices = part.indices.iter().map(|index| index.at(&shifted_read.indices)).collect();
        }
        Kind::Read(shifted_read)
    };
    let body = product.written_body()?.map(|leaf| leaf.map_leaf(shifted, read_part));
    let mut extents = extents.clone();
    extents[depth.0 as usize - product.shape.len()] = &piece.end - &piece.start;
    let form = Form::Reduce { extents, body, combiner: combiner.clone() };
    let mut stage = Stage::new(&product.name, &product.shape, product.dtypes.clone(), form);
    stage.requirements = [&product.requirements[..], &joined.tensor.stage().requirements].concat();
    stage.axis_names.clone_from(&product.axis_names);
    Some(stage.into())
}
