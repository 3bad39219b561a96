//! Keeps a narrow array narrow, by decoding its elements where they are read.
//!
//! A *decoded* tensor is a cheap element-wise formula that widens a large given array, as `w = cast(q, f32) * scale` does.
//! The rules decode it a panel at a time inside its one reader. In two cases they would have to store all of it, which
//! this pass avoids:
//!
//! - **Data indexes it.** The lookup moves to the arrays below: `w[i[n], k]` becomes `cast(q[i[n], k], f32) * scale[i[n]]`.
//! - **A few stages read it**, and it is a large weight. Each reader gets a copy of the stages that decode it.

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::{DType, Result, Scalar};

use super::formulas::{cheap_body, has_cheap_body, placed, written_out};
use super::{Dataflow, Replacements, replace_stage};
use crate::code::{Builder, Kind, Node, Value};
use crate::graph::Graph;
use crate::index::{Facts, Index, Var};
use crate::op::Op;
use crate::stage::{Body, Form, Read};
use crate::{Size, Tensor};

/// A smaller array costs little to store in any dtype.
const MIN_SOURCE_BYTES: usize = 64 << 10;
/// A smaller decoded tensor stays in a cache, where reading it again is faster than decoding it again.
const MIN_REPEATED_BYTES: usize = 16 << 20;
/// Tied weights have two readers, and three with a gradient. The steps of a recurrence do better to share one decoding.
const MAX_READERS: usize = 3;

/// What a tensor that is given, or a cheap formula, is made from.
#[derive(Clone, Copy)]
struct Origin {
    /// The fewest bytes that an element of a large given array below the tensor has.
    narrowest: Option<usize>,
    /// Whether no placeholder is below the tensor. This only picks out weights: what `bind` computes is decided later.
    has_only_params: bool,
}

pub(super) fn find_replacements(graph: &Dataflow) -> Result<Replacements> {
    let origins = find_origins(graph);
    let is_decoded = |tensor: &Tensor| {
        let narrowest = origins.get(tensor).and_then(|origin| origin.narrowest);
        narrowest.is_some_and(|bytes| bytes < tensor.dtype().bytes())
    };
    let is_large_weight = |tensor: &Tensor| {
        let is_large = byte_count(tensor).is_some_and(|bytes| bytes >= MIN_REPEATED_BYTES);
        is_large && is_decoded(tensor) && origins[tensor].has_only_params
    };
    let shared = with_few_readers(graph, is_large_weight);

    let mut replacements = Replacements::default();
    for reader in &graph.stages {
        let stage = reader.stage();
        if !stage.has_loops() || is_decoded(reader) || !stage.inputs.iter().any(is_decoded) {
            continue;
        }
        let is_reduction = matches!(stage.form, Form::Reduce { .. });
        let without_lookups = stage.remade(|body| with_lookups_moved(body, is_reduction, is_decoded), Tensor::clone);
        let mut copies = Replacements::default();
        for input in &without_lookups.inputs {
            if shared.contains(input) && !without_lookups.stored_inputs.contains(input) {
                copies.insert(input.clone(), private_copy(input, is_decoded));
            }
        }
        if without_lookups.stored_inputs != stage.stored_inputs || !copies.is_empty() {
            let copy_or_same = |input: &Tensor| copies.get(input).unwrap_or(input).clone();
            let new_reader = without_lookups.with_inputs_mapped(copy_or_same);
            replace_stage(&mut replacements, reader, &new_reader.into());
        }
    }
    Ok(replacements)
}

/// The origin of each given tensor, and of each tensor that is a cheap formula of such tensors.
fn find_origins(graph: &Dataflow) -> FxHashMap<Tensor, Origin> {
    let updated = graph.updated_tensors();
    let mut origins: FxHashMap<Tensor, Origin> = FxHashMap::default();
    for tensor in &graph.stages {
        let stage = tensor.stage();
        if stage.is_given() {
            let may_be_large = byte_count(tensor).is_none_or(|bytes| bytes >= MIN_SOURCE_BYTES);
            let narrowest = may_be_large.then(|| tensor.dtype().bytes());
            origins.insert(tensor.clone(), Origin { narrowest, has_only_params: !matches!(stage.form, Form::Input) });
        } else if cheap_body(stage).is_some()
            && !updated.contains(tensor)
            && let Some(sources) = stage.inputs.iter().map(|input| origins.get(input)).collect::<Option<Vec<_>>>()
        {
            let narrowest = sources.iter().filter_map(|source| source.narrowest).min();
            let has_only_params = sources.iter().all(|source| source.has_only_params);
            origins.insert(tensor.clone(), Origin { narrowest, has_only_params });
        }
    }
    origins
}

/// `None` if the tensor has a run-time size.
fn byte_count(tensor: &Tensor) -> Option<usize> {
    let shape: Vec<usize> = tensor.shape().iter().map(Size::as_usize).collect::<Option<_>>()?;
    tenweft_abi::byte_count(&shape, tensor.dtype())
}

/// The chosen tensors that have from 2 to [`MAX_READERS`] readers. The tensors of one chain count their readers together.
fn with_few_readers(graph: &Dataflow, is_chosen: impl Fn(&Tensor) -> bool) -> FxHashSet<Tensor> {
    // Going backwards, each tensor counts the stages that read it, directly or through later chosen tensors.
    let mut counts: FxHashMap<&Tensor, usize> = FxHashMap::default();
    for tensor in graph.stages.iter().rev() {
        let readers = counts.get(tensor).copied().unwrap_or(1);
        for input in tensor.stage().inputs.iter().filter(|input| is_chosen(input)) {
            let count = counts.entry(input).or_default();
            *count = count.saturating_add(readers);
        }
    }
    // Going forwards, each tensor takes the greatest count of those that it is made from.
    for tensor in graph.stages.iter().filter(|tensor| is_chosen(tensor)) {
        let sources = tensor.stage().inputs.iter().chain([tensor]);
        let greatest = sources.filter_map(|source| counts.get(source).copied()).max();
        counts.insert(tensor, greatest.unwrap_or(1));
    }
    counts.retain(|_, count| (2..=MAX_READERS).contains(count));
    counts.into_keys().cloned().collect()
}

/// The same values, from new copies of all decoded tensors at and below `tensor`.
fn private_copy(tensor: &Tensor, is_decoded: impl Fn(&Tensor) -> bool) -> Tensor {
    let mut copies = Replacements::default();
    for original in Graph::stages_of(std::slice::from_ref(tensor)).into_iter().filter(|below| is_decoded(below)) {
        let copy_or_same = |input: &Tensor| copies.get(input).unwrap_or(input).clone();
        let copy = original.stage().with_inputs_mapped(copy_or_same);
        copies.insert(original, copy.into());
    }
    copies[tensor].clone()
}

/// The body with each lookup in a decoded tensor replaced by that tensor's formula, where that can be done.
fn with_lookups_moved(body: &Body, is_reduction: bool, is_decoded: impl Fn(&Tensor) -> bool) -> Body {
    let mut builder = Builder::default();
    let mut values: Vec<Value> = Vec::new();
    for (position, node) in body.nodes.iter().enumerate() {
        let moved = match &node.kind {
            Kind::Lookup(start, offset) if is_decoded(&start.tensor) => {
                move_lookup(&mut builder, start, values[offset.0])
            }
            _ => None,
        };
        values.push(match moved {
            Some(term) if is_reduction && body.results.contains(&Value(position)) => rounded(&mut builder, term),
            Some(value) => value,
            None => builder.copy(node, &values, |builder, leaf| builder.push(leaf.dtype, leaf.kind.clone())),
        });
    }
    builder.finish(body.results.iter().map(|result| values[result.0]).collect())
}

/// A sum does not round a term that is a product, but the table's element was rounded. Adding -0 rounds, and does no more.
fn rounded(builder: &mut Builder<Read>, term: Value) -> Value {
    match builder.node(term).clone() {
        Node { dtype, kind: Kind::Apply(Op::Mul, factors) } if dtype.is_float() => {
            let negative_zero = builder.push(dtype, Kind::Constant(Scalar::Float(-0.0)));
            builder.apply(Op::Fma, dtype, &[factors[0], factors[1], negative_zero])
        }
        _ => term,
    }
}

/// An axis of a table along which data may give the position. A lookup starts at 0 along each such axis.
struct DataAxis {
    var: Var,
    extent: Index,
    /// The elements of the table between two positions.
    stride: Index,
}

/// Adds the element of a decoded table that lies `offset` past `start`. `None` unless the formula uses each axis from data
/// only to step evenly through its arrays.
fn move_lookup(builder: &mut Builder<Read>, start: &Read, offset: Value) -> Option<Value> {
    let formula = written_out(cheap_body(start.tensor.stage())?, has_cheap_body)?;
    let axes = data_axes(start);
    if formula.index_values().any(|index| axes.iter().any(|axis| index.uses(axis.var))) {
        return None;
    }
    let mut strides_of_reads: FxHashMap<&Read, Vec<Index>> = FxHashMap::default();
    for read in formula.reads() {
        strides_of_reads.insert(read, axes.iter().map(|axis| even_stride(read, axis.var)).collect::<Option<_>>()?);
    }
    let results = builder.splice(&formula, |builder, leaf| {
        let value = builder.push(leaf.dtype, placed(leaf, start));
        let Kind::Read(read) = &leaf.kind else { return value };
        match offset_in_source(builder, offset, &axes, &strides_of_reads[read]) {
            Some(offset) => builder.lookup(value, offset),
            None => value,
        }
    });
    Some(results[0])
}

fn data_axes(start: &Read) -> Vec<DataAxis> {
    let mut axes = Vec::new();
    let mut stride = Index::from(1);
    for (axis, extent) in start.tensor.extents().into_iter().enumerate().rev() {
        let next_stride = &stride * &extent;
        if start.indices[axis].is(0) && !extent.is(1) {
            axes.push(DataAxis { var: Var(axis as u64), extent, stride });
        }
        stride = next_stride;
    }
    axes
}

/// By how many elements a read moves forward when `var` grows by 1, if that is the same everywhere.
fn even_stride(read: &Read, var: Var) -> Option<Index> {
    let stride = Index::offset(&read.indices, &read.tensor.extents()).stride(var)?;
    (stride.vars().is_empty() && Facts::default().proves(&stride)).then_some(stride)
}

/// Turns an offset in a table into the offset in an array that has these `strides` along the same axes. `None` stands for 0.
fn offset_in_source(builder: &mut Builder<Read>, offset: Value, axes: &[DataAxis], strides: &[Index]) -> Option<Value> {
    if axes.iter().map(|axis| &axis.stride).eq(strides) {
        return Some(offset);
    }
    let apply = |builder: &mut Builder<Read>, op: Op, value: Value, size: &Index| {
        let size = builder.push(DType::I64, Kind::Index(size.clone()));
        builder.apply(op, DType::I64, &[value, size])
    };
    let mut total = None;
    for (axis, stride) in axes.iter().zip(strides).filter(|(_, stride)| !stride.is(0)) {
        let mut position = apply(builder, Op::FloorDiv, offset, &axis.stride);
        if axes.len() > 1 {
            position = apply(builder, Op::FloorMod, position, &axis.extent);
        }
        let step = apply(builder, Op::Mul, position, stride);
        total = Some(total.map_or(step, |total| builder.apply(Op::Add, DType::I64, &[total, step])));
    }
    total
}
