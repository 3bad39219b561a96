//! Multiplies the operands of an `einsum` in a cheaper order.
//!
//! ```text
//! t[i, k] = sum(j: a[i, j] * b[j, k])        t[j] = sum(k: b[j, k] * v[k])
//! y[i]    = sum(k: t[i, k] * v[k])      →    y[i] = sum(j: a[i, j] * t[j])
//! ```
//!
//! `einsum` defines its stages from the left, since stored traces name those stages, and marks all but the last as
//! *partial products*. The adjoints of partial products have the mark too. Only marked stages are taken apart, so a
//! product that a user has written in some order keeps that order.
//!
//! A *root* is a product that stays, and that reads a partial product. Each root is expanded into its factors, and gets
//! an order of its own. A gradient has several roots that share partial products, so such a *group* of roots is
//! changed only as a whole, and only if that saves enough.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::Result;

use super::{Dataflow, Replacements};
use crate::code::{Builder, Kind, Value};
use crate::compute::MAX_RANK;
use crate::contraction_order::{ASSUMED_SIZE, Labels, Network, Node, Step, step_cost, volume};
use crate::index::{Index, Int};
use crate::op::Op;
use crate::stage::{Body, Combiner, Form, Read, Stage};
use crate::{Size, Tensor};

/// A new order must be this many times as cheap, since the costs are rough.
const MIN_GAIN: f64 = 1.25;
/// A new order must also lose little if the run-time sizes turn out to be this small, as a batch often is.
const SMALL_SIZE: Int = 4;
/// The limit on the factors of one root, which bounds the time of a search.
const MAX_FACTORS: usize = 256;

pub(super) fn find_replacements(graph: &Dataflow) -> Result<Replacements> {
    let mut replacements = Replacements::default();
    let removable = removable_products(graph);
    if removable.is_empty() {
        return Ok(replacements);
    }
    let fixed = fixed_stages(graph);
    for group in groups(graph, &removable) {
        let roots = group.iter().filter(|tensor| !removable.contains(**tensor));
        let plans: Option<Vec<Plan<'_>>> = roots.map(|root| Plan::new(root, &removable, &fixed)).collect();
        let Some(plans) = plans else { continue };
        let gain = |assumed_size: Int| {
            let old_cost: f64 = group.iter().map(|tensor| cost(tensor, &fixed, assumed_size)).sum();
            let new_cost: f64 = plans.iter().map(|plan| plan.network.cost(&plan.steps, assumed_size)).sum();
            old_cost / new_cost
        };
        if gain(ASSUMED_SIZE) >= MIN_GAIN && gain(SMALL_SIZE) >= 1.0 / MIN_GAIN {
            replacements.extend(plans.iter().map(|plan| (plan.root.clone(), plan.build())));
        }
    }
    Ok(replacements)
}

fn cost(tensor: &Tensor, fixed: &FxHashSet<u64>, assumed_size: Int) -> f64 {
    let points = volume(&tensor.stage().extents(), assumed_size);
    step_cost(points, volume(&tensor.extents(), assumed_size), fixed.contains(&tensor.stage().id))
}

/// The ids of the stages whose values are the same in every call.
fn fixed_stages(graph: &Dataflow) -> FxHashSet<u64> {
    let mut fixed = FxHashSet::default();
    for stage in graph.stages.iter().map(Tensor::stage) {
        let can_be_fixed =
            !matches!(stage.form, Form::Input | Form::StepInput | Form::Exchange { .. }) && stage.sizes().is_empty();
        if can_be_fixed && stage.inputs.iter().all(|input| fixed.contains(&input.stage().id)) {
            fixed.insert(stage.id);
        }
    }
    fixed
}

/// The partial products that only products of the same dtype read.
fn removable_products(graph: &Dataflow) -> FxHashSet<Tensor> {
    let is_candidate = |tensor: &&Tensor| tensor.stage().is_partial_product && factors_of(tensor).is_some();
    let mut removable: FxHashSet<Tensor> = graph.stages.iter().filter(is_candidate).cloned().collect();
    for reader in &graph.stages {
        for input in &reader.stage().inputs {
            if removable.contains(input) && (input.dtype() != reader.dtype() || factors_of(reader).is_none()) {
                removable.remove(input);
            }
        }
    }
    for output in &graph.outputs {
        removable.remove(output);
    }
    removable
}

/// The sets of stages that removable products connect. Each holds some of those products, and all of their readers.
fn groups<'a>(graph: &'a Dataflow, removable: &FxHashSet<Tensor>) -> Vec<Vec<&'a Tensor>> {
    let mut neighbours: FxHashMap<&Tensor, Vec<&Tensor>> = FxHashMap::default();
    for reader in &graph.stages {
        for input in reader.stage().inputs.iter().filter(|input| removable.contains(*input)) {
            neighbours.entry(reader).or_default().push(input);
            neighbours.entry(input).or_default().push(reader);
        }
    }
    let mut groups = Vec::new();
    for first in &graph.stages {
        let mut group = Vec::new();
        let mut pending = vec![first];
        while let Some(tensor) = pending.pop() {
            if let Some(adjacent) = neighbours.remove(tensor) {
                group.push(tensor);
                pending.extend(adjacent);
            }
        }
        if !group.is_empty() {
            groups.push(group);
        }
    }
    groups
}

/// The one or two elements that a stage multiplies and sums, if it does nothing else and each index is an axis or 0.
fn factors_of(tensor: &Tensor) -> Option<Vec<&Read>> {
    let stage = tensor.stage();
    let body = match &stage.form {
        Form::Map(body) => body,
        Form::Reduce { body, combiner, .. } if combiner.is_sum() => body,
        _ => return None,
    };
    if !stage.stored_inputs.is_empty() || stage.control.is_some() || tensor.dtype() != tensor.dtype().arithmetic() {
        return None;
    }
    match &body.nodes[body.results[0].0].kind {
        Kind::Apply(Op::Mul, operands) => operands.iter().map(|&operand| plain_read(body, operand)).collect(),
        _ => Some(vec![plain_read(body, body.results[0])?]),
    }
}

/// The read that gives `value`, perhaps through a cast.
fn plain_read(body: &Body, mut value: Value) -> Option<&Read> {
    if let Kind::Apply(Op::Cast, operands) = &body.nodes[value.0].kind {
        value = operands[0];
    }
    let Kind::Read(read) = &body.nodes[value.0].kind else { return None };
    let is_plain = read.checks.is_empty() && read.indices.iter().all(|index| index.is(0) || index.as_var().is_some());
    if is_plain { Some(read) } else { None }
}

/// A root as one product of factors, and a new order for them.
struct Plan<'a> {
    root: &'a Tensor,
    /// The read of each factor, in which axis `n` stands for the label `n`. The first labels are the root's axes.
    reads: Vec<Read>,
    network: Network,
    steps: Vec<Step>,
}

impl<'a> Plan<'a> {
    /// `None` if the root has too many factors, or if the new order needs a tensor of too high a rank.
    fn new(root: &'a Tensor, removable: &FxHashSet<Tensor>, fixed: &FxHashSet<u64>) -> Option<Self> {
        let mut extents = root.extents();
        let mut reads = Vec::new();
        let mut pending = vec![Read::unchecked(root.clone(), Index::axes(root.rank()))];
        while let Some(read) = pending.pop() {
            if read.tensor != *root && !removable.contains(&read.tensor) {
                reads.push(read);
                continue;
            }
            // Each axis that the product sums over becomes a new label.
            let mut point = read.indices.clone();
            for extent in read.tensor.stage().extents().split_off(read.tensor.rank()) {
                point.push(Index::axis(extents.len()));
                extents.push(extent);
            }
            for factor in factors_of(&read.tensor)?.into_iter().rev() {
                pending.push(factor.map_indices(&|index| index.at(&point)));
            }
            if reads.len() + pending.len() > MAX_FACTORS {
                return None;
            }
        }
        let node = |read: &Read| Node { labels: labels_of(read), is_fixed: fixed.contains(&read.tensor.stage().id) };
        let network =
            Network { extents, factors: reads.iter().map(node).collect(), output: (0..root.rank()).collect() };
        let steps = network.order();
        if steps.iter().any(|step| step.result.labels.len() > MAX_RANK) {
            return None;
        }
        Some(Self { root, reads, network, steps })
    }

    /// Makes the stages of the new order. They are in bounds because the old stages were.
    fn build(&self) -> Tensor {
        let mut reads = self.reads.clone();
        let read_labels: Labels = reads.iter().flat_map(labels_of).collect();
        let mut product = self.root.clone();
        for (position, step) in self.steps.iter().enumerate() {
            let operands: Vec<&Read> = step.operands.iter().map(|&operand| &reads[operand]).collect();
            let mut labels: Labels = operands.iter().flat_map(|read| labels_of(read)).collect();
            let mut kept = &step.result.labels;
            let mut name = format!("{}_partial", self.root.name());
            if position + 1 == self.steps.len() {
                // A label that no factor has still repeats the result, or the terms of its sum.
                labels.extend((0..self.network.extents.len()).filter(|label| !read_labels.contains(label)));
                kept = &self.network.output;
                name = self.root.name().to_owned();
            }
            let axes: Vec<usize> = kept.iter().chain(labels.difference(kept)).copied().collect();
            product = self.product(&name, &operands, &axes, kept.len());
            reads.push(Read::unchecked(product.clone(), kept.iter().map(|&label| Index::axis(label)).collect()));
        }
        product
    }

    /// The stage that multiplies `operands` over the labels `axes`, and sums over all but the first `rank` of them.
    fn product(&self, name: &str, operands: &[&Read], axes: &[usize], rank: usize) -> Tensor {
        let dtype = self.root.dtype();
        let places: BTreeMap<u64, Index> =
            axes.iter().map(|&label| label as u64).zip(Index::axes(axes.len())).collect();
        let mut builder = Builder::default();
        let mut factors = Vec::new();
        for operand in operands {
            let element =
                builder.push_read(operand.map_indices(&|index| index.substitute(|var| places.get(&var.0).cloned())));
            factors.push(builder.cast(element, dtype));
        }
        let term = if factors.len() == 1 { factors[0] } else { builder.apply(Op::Mul, dtype, &factors) };
        let body = builder.finish(vec![term]);

        let mut extents: Vec<Index> = axes.iter().map(|&label| self.network.extents[label].clone()).collect();
        let summed = extents.split_off(rank);
        let shape: Vec<Size> = extents.iter().map(Size::from).collect();
        let form = if summed.is_empty() {
            Form::Map(body)
        } else {
            Form::Reduce { extents: summed, body, combiner: Combiner::of(Op::Add, dtype) }
        };
        Stage::new(name, &shape, vec![dtype], form).into()
    }
}

fn labels_of(read: &Read) -> Labels {
    read.indices.iter().filter_map(Index::as_var).map(|var| var.0 as usize).collect()
}
