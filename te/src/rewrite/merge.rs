//! Makes equal stages one.
//!
//! ```text
//! a = sum(exp(x))        a = sum(exp(x))
//! b = sum(exp(x))   →    y = a / a
//! y = a / b
//! ```
//!
//! This is value numbering: two stages get the same number if their definitions are the same but for names, and read
//! tensors with the same numbers.
//!
//! An *expansion*, such as the scores of all pairs of some points, stays apart from its equal. With one reader it is made a
//! part at a time, and with two it would be stored whole. Its equal readers are still merged.

use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::Result;

use super::{Dataflow, Replacements, replace_stage};
use crate::index::Int;
use crate::stage::{Description, Form, Stage};
use crate::{Size, Tensor};

/// An expansion has at least this many times the elements of the largest array that it is made from.
const MIN_EXPANSION: usize = 64;
/// A stage with fewer elements, which are 64 MiB of `f32`, costs less to store than to compute twice.
const MIN_EXPANSION_ELEMENTS: usize = 16 << 20;
/// Run-time sizes are taken to be this large, so that all pairs along one count as an expansion.
const ASSUMED_SIZE: Int = 4096;

pub(super) fn find_replacements(graph: &Dataflow) -> Result<Replacements> {
    let updated = graph.updated_tensors();
    let expansions = find_expansions(graph);
    // A stage's number is the id of the first stage that is equal to it.
    let mut numbers: FxHashMap<u64, u64> = FxHashMap::default();
    let mut firsts: FxHashMap<(Description, bool), &Tensor> = FxHashMap::default();
    let mut replacements = Replacements::default();
    let mut saves_work = false;
    for tensor in &graph.stages {
        let stage = tensor.stage();
        // Inputs are never equal, and every rank must take part in each collective that the others run.
        if !stage.has_loops() {
            numbers.insert(stage.id, stage.id);
            continue;
        }
        let mut description = Description::default();
        description.add_definition(stage, |input| numbers[&input.stage().id]);
        // Equal bases get one number, so that equal updates of them are found, but each update keeps a base of its own.
        let is_updated = updated.contains(tensor);
        stage.within.hash(&mut description);
        let first = *firsts.entry((description, is_updated)).or_insert(tensor);
        numbers.insert(stage.id, first.stage().id);
        if first != tensor && !is_updated && !expansions.contains(&stage.id) {
            replace_stage(&mut replacements, tensor, first);
            saves_work |= !only_moves_elements(stage);
        }
    }
    // The rules inline views, so merging nothing but views would change the trace and not the kernels.
    Ok(if saves_work { replacements } else { Replacements::default() })
}

/// The ids of the stages that are huge, and far larger than the arrays that they are made from.
fn find_expansions(graph: &Dataflow) -> FxHashSet<u64> {
    // For each stage, the elements of the largest array below it, or its own elements if those are fewer.
    let mut source_elements: FxHashMap<u64, usize> = FxHashMap::default();
    let mut expansions = FxHashSet::default();
    for tensor in &graph.stages {
        let stage = tensor.stage();
        let elements = assumed_elements(tensor);
        let largest_source = stage.inputs.iter().map(|input| source_elements[&input.stage().id]).max();
        let source = largest_source.unwrap_or(elements).min(elements);
        source_elements.insert(stage.id, source);
        if elements >= MIN_EXPANSION_ELEMENTS && elements / MIN_EXPANSION >= source {
            expansions.insert(stage.id);
        }
    }
    expansions
}

fn assumed_elements(tensor: &Tensor) -> usize {
    let assumed = |size: &Size| usize::try_from(size.index().with_sizes(|_| ASSUMED_SIZE).constant()).unwrap_or(0);
    tensor.shape().iter().map(assumed).fold(1, usize::saturating_mul)
}

fn only_moves_elements(stage: &Stage) -> bool {
    let is_elementwise = matches!(stage.form, Form::Map(_) | Form::Pieces { .. });
    is_elementwise && stage.form.bodies().iter().all(|body| body.cost() == 0)
}
