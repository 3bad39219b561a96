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

use rustc_hash::FxHashMap;
use tenweft_abi::Result;

use super::{Dataflow, Replacements, replace_stage};
use crate::Tensor;
use crate::stage::{Description, Form, Stage};

pub(super) fn find_replacements(graph: &Dataflow) -> Result<Replacements> {
    let updated = graph.updated_tensors();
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
        let first = *firsts.entry((description, is_updated)).or_insert(tensor);
        numbers.insert(stage.id, first.stage().id);
        if first != tensor && !is_updated {
            replace_stage(&mut replacements, tensor, first);
            saves_work |= !only_moves_elements(stage);
        }
    }
    // The rules inline views, so merging nothing but views would change the trace and not the kernels.
    Ok(if saves_work { replacements } else { Replacements::default() })
}

fn only_moves_elements(stage: &Stage) -> bool {
    let is_elementwise = matches!(stage.form, Form::Map(_) | Form::Pieces { .. });
    is_elementwise && stage.form.bodies().iter().all(|body| body.cost() == 0)
}
