//! Keeps images with their channels last between convolutions.
//!
//! ```text
//! a[n, f, y, x] += image[n, c, y + i, x + j] * w[f, c, i, j]        a[n, y, x, f] += image[n, c, y + i, x + j] * w[f, c, i, j]
//! r[n, f, y, x] = max(a[n, f, y, x], 0)                             r[n, y, x, f] = max(a[n, y, x, f], 0)
//! b[n, g, y, x] += r[n, f, y + i, x + j] * v[g, f, i, j]            b[n, g, y, x] += r[n, y + i, x + j, f] * v[g, f, i, j]
//! ```
//!
//! A register tile then has its vectors along memory however short the image's rows are, and the next product finds its depth
//! in a few cache lines. A *filter* is any reduction with a weight that moves along one outer axis of the result, which is the
//! axis of the *channels*. The stages that read a moved tensor channel by channel move too, as long as a filter follows.
//!
//! A moved tensor is replaced by a view of its new stage, so that every other reader stays as it is.

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::Result;

use super::{Dataflow, Replacements};
use crate::code::Kind;
use crate::index::{Index, Var};
use crate::stage::{Body, Form, Read, Stage};
use crate::{Size, Tensor, compute_dyn};

/// Fewer channels than this would leave vectors half empty.
const MIN_CHANNELS: usize = 16;
/// One long axis of places fills vectors by itself. The places of an image lie in rows, which are short.
const MIN_AXES_OF_PLACES: usize = 2;

/// For some tensors, the axis of their channels.
type Channels = FxHashMap<Tensor, usize>;

pub(super) fn find_replacements(graph: &Dataflow) -> Result<Replacements> {
    let weights = graph.weights();
    let filters: Channels =
        graph.stages.iter().filter_map(|tensor| Some((tensor.clone(), filter_axis(tensor, &weights)?))).collect();
    let moved = worth_moving(graph, &filters, movable(graph, &filters));

    let mut replacements = Replacements::default();
    for tensor in &graph.stages {
        let stage = tensor.stage();
        let channels = moved.get(tensor).copied();
        let depth = if filters.contains_key(tensor) { reduced_channels(stage, &moved) } else { None };
        if channels.is_none() && depth.is_none() {
            continue;
        }
        let rank = tensor.rank();
        let order = [with_last(0..rank, channels), with_last(rank..stage.extents().len(), depth)].concat();
        let reordered = Tensor::from(with_axes_in_order(stage, &order));
        let view = compute_dyn(tensor.name(), tensor.shape(), |axes| reordered.at(picked(axes, &order[..rank])))?;
        replacements.insert(tensor.clone(), view);
    }
    Ok(replacements)
}

/// Whether the stage is one tensor of its own formula, with no index from data.
fn is_plain(stage: &Stage) -> bool {
    let has_formula = matches!(stage.form, Form::Map(_) | Form::Reduce { .. } | Form::Pieces { .. });
    has_formula && stage.dtypes.len() == 1 && stage.control.is_none() && stage.stored_inputs.is_empty()
}

/// The axes among `axes` that have several iterations, and that `index` uses.
fn axes_of(index: &Index, stage: &Stage, axes: impl Iterator<Item = usize>) -> Vec<usize> {
    let extents = stage.extents();
    axes.filter(|&axis| !extents[axis].is(1) && index.uses(Var(axis as u64))).collect()
}

fn can_be_channels(tensor: &Tensor, axis: usize) -> bool {
    let has_enough = tensor.shape()[axis].as_usize().is_some_and(|channels| channels >= MIN_CHANNELS);
    let axes_of_places = tensor.extents()[axis + 1..].iter().filter(|extent| !extent.is(1)).count();
    has_enough && axes_of_places >= MIN_AXES_OF_PLACES
}

/// The axis of the channels, if the tensor is the result of a filter.
fn filter_axis(tensor: &Tensor, weights: &FxHashSet<&Tensor>) -> Option<usize> {
    let stage = tensor.stage();
    let Form::Reduce { body, .. } = &stage.form else { return None };
    if !is_plain(stage) || weights.contains(tensor) {
        return None;
    }
    let of_weights = body.reads().filter(|read| weights.contains(&read.tensor)).flat_map(|read| &read.indices);
    let mut axes: Vec<usize> = of_weights.flat_map(|index| axes_of(index, stage, 0..tensor.rank())).collect();
    axes.dedup();
    if let [axis] = axes[..] { Some(axis) } else { None }
}

/// The filters with channels enough, and the stages that read such results channel by channel, directly or not.
fn movable(graph: &Dataflow, filters: &Channels) -> Channels {
    let updated = graph.updated_tensors();
    let mut movable = Channels::default();
    for tensor in graph.stages.iter().filter(|tensor| is_plain(tensor.stage()) && !updated.contains(tensor)) {
        let axis = filters.get(tensor).copied().or_else(|| inherited_axis(tensor, &movable));
        if let Some(axis) = axis.filter(|&axis| can_be_channels(tensor, axis)) {
            movable.insert(tensor.clone(), axis);
        }
    }
    movable
}

/// The axis of the tensor that walks the channels of a `moved` tensor of the same rank.
fn inherited_axis(tensor: &Tensor, moved: &Channels) -> Option<usize> {
    let stage = tensor.stage();
    stage.form.reads().filter(|read| read.tensor.rank() == tensor.rank()).find_map(|read| {
        let axis = *moved.get(&read.tensor)?;
        (axes_of(&read.indices[axis], stage, 0..tensor.rank()) == [axis]).then_some(axis)
    })
}

/// Leaves out the tensors that nothing gains from, since they lead to no filter and no sum over their places.
///
/// The last filter before such tensors stores its tiles transposed, which costs less than a pass that transposes.
fn worth_moving(graph: &Dataflow, filters: &Channels, mut movable: Channels) -> Channels {
    let mut wanted: FxHashSet<&Tensor> = FxHashSet::default();
    let mut feeds_filter = false;
    for tensor in graph.stages.iter().rev() {
        let stage = tensor.stage();
        if !wanted.contains(tensor) {
            movable.remove(tensor);
        }
        let is_filter = filters.contains_key(tensor);
        let sums_places = matches!(stage.form, Form::Reduce { .. }) && !tensor.shape().is_empty();
        if is_filter || movable.contains_key(tensor) || (sums_places && keeps_channels(stage, &movable)) {
            wanted.extend(&stage.inputs);
            feeds_filter |= is_filter && stage.inputs.iter().any(|input| movable.contains_key(input));
        }
    }
    if feeds_filter { movable } else { Channels::default() }
}

/// Whether a reduction gives a result for each channel of a `moved` tensor.
fn keeps_channels(stage: &Stage, moved: &Channels) -> bool {
    let walks_channels =
        |read: &Read, axis: usize| !axes_of(&read.indices[axis], stage, 0..stage.shape.len()).is_empty();
    stage.form.reads().any(|read| moved.get(&read.tensor).is_some_and(|&axis| walks_channels(read, axis)))
}

/// The reduced axis that walks the channels of a `moved` tensor. It should be the innermost, since it follows memory.
fn reduced_channels(stage: &Stage, moved: &Channels) -> Option<usize> {
    let reduced = stage.shape.len()..stage.extents().len();
    stage.form.reads().find_map(|read| axes_of(&read.indices[*moved.get(&read.tensor)?], stage, reduced.clone()).pop())
}

fn with_last(axes: impl Iterator<Item = usize>, last: Option<usize>) -> Vec<usize> {
    axes.filter(|&axis| Some(axis) != last).chain(last).collect()
}

fn picked<T: Clone>(items: &[T], positions: &[usize]) -> Vec<T> {
    positions.iter().map(|&position| items[position].clone()).collect()
}

/// A stage whose axis number `n` is the axis `order[n]` of `stage`. Spatial axes must stay before reduced axes.
fn with_axes_in_order(stage: &Stage, order: &[usize]) -> Stage {
    let new_position = |axis: usize| order.iter().position(|&old| old == axis).expect("the order has every axis");
    let new_axes: Vec<Index> = (0..order.len()).map(|axis| Index::axis(new_position(axis))).collect();
    let place = |index: &Index| index.at(&new_axes);
    let new_body = |body: &Body| body.map(|leaf| leaf.map_leaf(place, |read| Kind::Read(read.map_indices(&place))));

    let (spatial, reduced) = order.split_at(stage.shape.len());
    let mut form = stage.form.mapped(&new_body, &Tensor::clone);
    match &mut form {
        Form::Reduce { extents, .. } => *extents = picked(&stage.extents(), reduced),
        Form::Pieces { axis, .. } => *axis = new_position(*axis),
        _ => {}
    }
    let shape: Vec<Size> = picked(&stage.shape, spatial);
    let mut reordered = Stage::new(&stage.name, &shape, stage.dtypes.clone(), form);
    reordered.within = reordered.within.max(stage.within);
    reordered.requirements.clone_from(&stage.requirements);
    if !stage.axis_names.is_empty() {
        reordered.axis_names = picked(&stage.axis_names, order);
    }
    reordered
}
