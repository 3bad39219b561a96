//! Lets products skip the work that a triangular or banded mask hides.
//!
//! ```text
//! scores[i, j]  += q[i, e] * k[j, e]                       matters only where j <= i
//! weights[i, j]  = softmax of (scores[i, j] if j <= i, else -inf)
//! y[i, e]       += weights[i, j] * v[j, e]                 has terms of 0 where j > i
//! ```
//!
//! The pass finds such conditions ([`conditions`]), follows them forward to the sums whose terms vanish ([`vanishing`]), and
//! back to the results that no reader needs ([`needed`]). It notes both in [`Stage::relevant`], for lowering to shorten loops.

pub(super) mod conditions;
mod needed;
mod vanishing;

use tenweft_abi::Result;

use super::{Dataflow, Replacements, replace_stage};
use crate::Tensor;
use crate::stage::Stage;

pub(super) fn find_replacements(graph: &Dataflow) -> Result<Replacements> {
    let mut replacements = Replacements::default();
    let bodies = conditions::bodies_with_plain_masks(graph);
    if !bodies.has_masks() {
        return Ok(replacements);
    }
    let needed = needed::find(graph, &bodies);
    let mut hidden = vanishing::HiddenValues::default();
    for tensor in &graph.stages {
        let stage = tensor.stage();
        let Some(body) = bodies.of(stage) else { continue };
        hidden.note(stage, body);

        let mut remade: Stage = stage.remade(|_| body.clone(), Tensor::clone);
        if let Some(sum) = hidden.vanishing_sum(stage, body) {
            replacements.insert(tensor.clone(), sum.without_hidden_terms(remade)?);
            continue;
        }
        remade.relevant = needed.of_reduction(stage);
        if !remade.relevant.is_empty() || bodies.is_changed(stage) {
            replace_stage(&mut replacements, tensor, &remade.into());
        }
    }
    Ok(replacements)
}
