//! Decides which stages depend only on params, so that `bind` can compute them once instead of every call.
//!
//! ```text
//! param w; input x
//! t = transpose(w)      made from a param: `bind` computes it
//! y = x @ t             needs an input: each call computes it
//! ```
//!
//! Weights are kept narrow to save memory, so a stage that widens or repeats them stays in each call too.
//!
//! The rules and lowering both ask [`Hoisting`]. Lowering then keeps a few more launches in the call, for reasons that only
//! launches have: they write an output, or their loops depend on an input's size.

use rustc_hash::FxHashSet;
use tenweft_te::Tensor;
use tenweft_te::ir::{Form, Graph};

use crate::Schedule;
use crate::estimate::bytes;
use crate::schedule::StageId;

/// A stage of this size may be kept whatever it is made from, as the scales of a half-precision norm are.
const NEGLIGIBLE_BYTES: usize = 64 << 10;

/// Padding a weight by up to one part in this many does not count as enlarging it, since packing it pads it too.
const PADDING_SHARE: usize = 8;

/// What a stage's values are made from. A stage has the greatest origin among its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    /// Indices and numbers alone, as a causal mask is.
    Indices,
    /// At least one param or constant, and nothing that a call gives.
    Params,
    /// Something that only a call has: an input, an input's size, or what comes of a collective or a recurrence, which `bind`
    /// does not run.
    Call,
}

/// For each stage of a schedule, whether it can be computed when the params are bound.
pub(crate) struct Hoisting {
    origins: Vec<Origin>,
    /// Whether the stage is larger than the params that it is made from, and a call reads it.
    is_enlarged: Vec<bool>,
}

impl Hoisting {
    /// For the rules, which do not know how the module will be called. They assume that `bind` gives every param and its sizes.
    pub fn assumed(schedule: &Schedule) -> Self {
        Self::new(schedule, &|_| false)
    }

    /// For lowering. The `graph` may list a param among the inputs of each call, and it knows which sizes the params give.
    pub fn of(schedule: &Schedule, graph: &Graph) -> Self {
        let call_inputs: FxHashSet<&Tensor> = graph.inputs.iter().collect();
        Self::new(schedule, &|id| {
            call_inputs.contains(&schedule[id].tensor)
                || schedule[id].stage().sizes().iter().any(|size| !graph.sizes_of_params.contains(size))
        })
    }

    /// `needs_call` tells of stages that need a call although their form and their operands do not say so.
    fn new(schedule: &Schedule, needs_call: &dyn Fn(StageId) -> bool) -> Self {
        let order = schedule.ids_in_order();
        let mut origins = vec![Origin::Indices; order.len()];
        for &id in &order {
            let stage = schedule[id].stage();
            let origin = match stage.form {
                Form::Input | Form::Exchange { .. } | Form::Recurrence(_) => Origin::Call,
                _ if stage.within.is_some() || stage.is_private || stage.measures.is_some() => Origin::Call,
                Form::Param(_) => Origin::Params,
                _ => stage.inputs.iter().map(|input| origins[schedule.id_of(input).0]).fold(Origin::Indices, Ord::max),
            };
            origins[id.0] = if origin == Origin::Call || needs_call(id) { Origin::Call } else { origin };
        }
        let is_enlarged = enlarged_stages(schedule, &order, &origins);
        Self { origins, is_enlarged }
    }

    /// Whether `bind` may compute the stage.
    pub fn can_run_at_bind(&self, id: StageId) -> bool {
        self.origins[id.0] != Origin::Call && !self.is_enlarged[id.0]
    }

    /// Whether the stage is a param, or `bind` may compute it from params. A stage that is made from indices alone is no weight.
    ///
    /// The keys of tuning records contain this answer, so changing it for a stage loses the records of that stage's readers.
    pub fn is_weight(&self, id: StageId) -> bool {
        self.origins[id.0] == Origin::Params && !self.is_enlarged[id.0]
    }
}

/// For each stage, whether it is larger than the params that it is made from, and a call would read it.
fn enlarged_stages(schedule: &Schedule, order: &[StageId], origins: &[Origin]) -> Vec<bool> {
    let from_params: Vec<StageId> = order.iter().copied().filter(|id| origins[id.0] == Origin::Params).collect();

    // The bytes of the params behind each stage. A stage takes those of its largest operand, so that no param counts twice,
    // except that the parts of a concatenation add up.
    let mut param_bytes = vec![0; origins.len()];
    for &id in &from_params {
        let stage = schedule[id].stage();
        let of_operands = stage.inputs.iter().map(|input| param_bytes[schedule.id_of(input).0]);
        param_bytes[id.0] = match stage.form {
            Form::Param(_) => bytes(&schedule[id].tensor),
            Form::Pieces { .. } => of_operands.fold(0, usize::saturating_add),
            _ => of_operands.max().unwrap_or(0),
        };
    }

    let mut is_enlarged = vec![false; origins.len()];
    for &id in from_params.iter().rev() {
        let scheduled = &schedule[id];
        let allowed = param_bytes[id.0].saturating_add(param_bytes[id.0] / PADDING_SHARE).max(NEGLIGIBLE_BYTES);
        let is_larger = param_bytes[id.0] > 0 && !scheduled.stage().is_layout && bytes(&scheduled.tensor) > allowed;
        let runs_in_call = |consumer: &StageId| origins[consumer.0] == Origin::Call || is_enlarged[consumer.0];
        is_enlarged[id.0] = is_larger && (scheduled.is_output || scheduled.consumers.iter().any(runs_in_call));
    }
    is_enlarged
}

#[cfg(test)]
mod tests {
    use tenweft_abi::{DType, Result};
    use tenweft_te::{compute, param, placeholder};

    use super::*;

    #[test]
    fn only_what_needs_no_call_and_grows_no_weight_is_hoisted() -> Result<()> {
        const LENGTH: usize = 1 << 16;
        let x = placeholder("x", LENGTH, DType::F32)?;
        let w = param("w", LENGTH, DType::F32)?;
        let narrow = param("narrow", LENGTH, DType::I8)?;
        let doubled = compute("doubled", LENGTH, |[i]| w.at(i) * 2.0)?;
        let widened = narrow.cast(DType::F32)?;
        let ones = compute("ones", LENGTH, |[_]| 1.0_f32)?;
        let y = compute("y", LENGTH, |[i]| x.at(i) + doubled.at(i) + widened.at(i) + ones.at(i))?;
        let outputs = [y.clone()];
        let schedule = Schedule::new(&outputs)?;
        let answers = |hoisting: &Hoisting, tensor: &Tensor| {
            let id = schedule.id_of(tensor);
            (hoisting.can_run_at_bind(id), hoisting.is_weight(id))
        };

        let assumed = Hoisting::assumed(&schedule);
        assert_eq!(answers(&assumed, &doubled), (true, true));
        assert_eq!(answers(&assumed, &ones), (true, false));
        assert_eq!(answers(&assumed, &widened), (false, false));
        assert_eq!(answers(&assumed, &y), (false, false));

        let with_w_in_each_call = Hoisting::of(&schedule, &Graph::new(&[x, w], &outputs)?);
        assert_eq!(answers(&with_w_in_each_call, &doubled), (false, false));
        assert_eq!(answers(&with_w_in_each_call, &narrow), (true, true));
        Ok(())
    }
}
