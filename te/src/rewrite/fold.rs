//! Replaces small stages that need no input or param by constants. The evaluator computes them, so they need no kernel.
//!
//! ```text
//! total = sum(arange(100))   →    total = a constant, 4950
//! y = x / total                   y = x / total
//! ```
//!
//! Three kinds of such stages are left as they are:
//!
//! - A formula of the indices, such as a mask, and a broadcast. They cost less inlined than stored.
//! - A stage that would keep the evaluator busy. Its kernel runs once, when the module is bound.
//! - A stage made with `exp` or the like. The evaluator's last bit may differ from a kernel's, and a value must be the same
//!   wherever it is computed: the gradient of a maximum compares the maximum with each term.

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::{Result, bail};

use super::{Dataflow, Replacements};
use crate::code::Kind;
use crate::graph::Graph;
use crate::index::Index;
use crate::op::Op;
use crate::stage::{Form, Stage};
use crate::{Tensor, constant, evaluate};

/// The evaluator gets through this many points in a few milliseconds, which is less than a C compiler needs for a kernel.
const MAX_POINTS: usize = 1 << 16;

/// What is known of a stage that the evaluator can compute.
#[derive(Clone, Copy, Default)]
struct Foldable {
    /// The points of the stage and of all stages below it. A stage that is reached in two ways counts twice.
    points: usize,
    /// The most elements that a constant or a reduction has, at the stage or below it. They are stored in any case.
    stored_elements: usize,
}

pub(super) fn find_replacements(graph: &Dataflow) -> Result<Replacements> {
    let chosen = choose(graph, &find_foldable(graph));
    if chosen.is_empty() {
        return Ok(Replacements::default());
    }
    let arrays =
        evaluate(&Graph::new(&[], &chosen)?, &[], &[], &[], &mut |_, _, _, _| bail!("a collective is not folded"))?;
    let mut replacements = Replacements::default();
    for (tensor, array) in chosen.into_iter().zip(arrays) {
        let folded = constant(array)?.named(tensor.name());
        replacements.insert(tensor, folded);
    }
    Ok(replacements)
}

/// The stages that the evaluator can compute quickly and exactly as a kernel would, by their ids.
fn find_foldable(graph: &Dataflow) -> FxHashMap<u64, Foldable> {
    let mut foldable = FxHashMap::default();
    for tensor in &graph.stages {
        if let Some(facts) = foldable_stage(tensor, &foldable) {
            foldable.insert(tensor.stage().id, facts);
        }
    }
    foldable
}

fn foldable_stage(tensor: &Tensor, earlier: &FxHashMap<u64, Foldable>) -> Option<Foldable> {
    let stage = tensor.stage();
    let mut facts = Foldable::default();
    for input in &stage.inputs {
        let of_input = earlier.get(&input.stage().id)?;
        facts.points += of_input.points;
        facts.stored_elements = facts.stored_elements.max(of_input.stored_elements);
    }
    let is_constant = stage.values().is_some();
    let is_exact = stage.has_loops() && !stage.is_read_by_host() && !uses_real_functions(stage);
    if !(is_constant || is_exact) || !stage.sizes().is_empty() {
        return None;
    }
    // An empty reduction has no points, and still fills its elements.
    let elements = product(&tensor.extents())?;
    facts.points = facts.points.saturating_add(product(&stage.extents())?.max(elements));
    if is_constant || matches!(stage.form, Form::Reduce { .. }) {
        facts.stored_elements = facts.stored_elements.max(elements);
    }
    (facts.points <= MAX_POINTS).then_some(facts)
}

/// The tensors to fold: the last ones that are no larger than what would be stored for them anyway.
fn choose(graph: &Dataflow, foldable: &FxHashMap<u64, Foldable>) -> Vec<Tensor> {
    let updated = graph.updated_tensors();
    let mut needed: FxHashSet<u64> = graph.outputs.iter().map(|output| output.stage().id).collect();
    let mut chosen = Vec::new();
    for tensor in graph.stages.iter().rev() {
        let stage = tensor.stage();
        if !needed.contains(&stage.id) || stage.is_given() {
            continue;
        }
        let is_worth_folding = foldable.get(&stage.id).is_some_and(|facts| {
            product(&tensor.extents()).is_some_and(|elements| (1..=facts.stored_elements).contains(&elements))
        });
        if is_worth_folding && !updated.contains(tensor) {
            chosen.extend(tensor.siblings());
        } else {
            needed.extend(stage.inputs.iter().map(|input| input.stage().id));
        }
    }
    chosen
}

fn uses_real_functions(stage: &Stage) -> bool {
    let is_real = |op: Op| op.is_real_function() || op == Op::Pow;
    if let Form::Reduce { combiner, .. } = &stage.form
        && combiner.code.nodes.iter().any(|node| matches!(node.kind, Kind::Apply(op, _) if is_real(op)))
    {
        return true;
    }
    let bodies = stage.form.bodies();
    let mut nodes = bodies.into_iter().chain(&stage.control).flat_map(|body| &body.nodes);
    nodes.any(|node| matches!(node.kind, Kind::Apply(op, _) if is_real(op)))
}

/// `None` if an extent is not a number, or the product overflows.
fn product(extents: &[Index]) -> Option<usize> {
    let mut product: usize = 1;
    for extent in extents {
        product = product.checked_mul(usize::try_from(extent.as_constant()?).ok()?)?;
    }
    Some(product)
}
