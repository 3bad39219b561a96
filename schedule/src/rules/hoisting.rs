//! Finds the stages that could be computed when params are bound, but would make a module hold more than its params.
//!
//! Weights are kept narrow to save memory, so a stage that widens or repeats them belongs in each call.

use tenweft_te::ir::Form;

use super::estimate::bytes;
use crate::Schedule;
use crate::schedule::StageId;

/// A stage of this size may be kept whatever it is made from, as the scales of a half-precision norm are.
const NEGLIGIBLE_BYTES: usize = 64 << 10;

/// Padding a weight by up to one part in this many does not count, since packing it pads it too.
const PADDING_SHARE: usize = 8;

impl Schedule {
    /// For each stage, whether it is larger than the params that it is made from, and a call would read it.
    ///
    /// `is_fixed` says which stages depend on no input.
    pub(crate) fn enlarged_params(&self, is_fixed: &[bool]) -> Vec<bool> {
        let order: Vec<StageId> = self.ids_in_order().into_iter().filter(|id| is_fixed[id.0]).collect();
        // The bytes of the params behind each stage. It takes the largest operand's, so that no param counts twice,
        // except that the parts of a concatenation add up.
        let mut param_bytes = vec![0; is_fixed.len()];
        for &id in &order {
            let stage = self[id].stage();
            let of_inputs = stage.inputs.iter().map(|input| param_bytes[self.id_of(input).0]);
            param_bytes[id.0] = match stage.form {
                Form::Param(_) => bytes(&self[id].tensor),
                Form::Pieces { .. } => of_inputs.fold(0, usize::saturating_add),
                _ => of_inputs.max().unwrap_or(0),
            };
        }
        let mut is_enlarged = vec![false; is_fixed.len()];
        for &id in order.iter().rev() {
            let allowed = param_bytes[id.0].saturating_add(param_bytes[id.0] / PADDING_SHARE).max(NEGLIGIBLE_BYTES);
            let is_larger = param_bytes[id.0] > 0 && bytes(&self[id].tensor) > allowed;
            let is_in_call = |consumer: &StageId| !is_fixed[consumer.0] || is_enlarged[consumer.0];
            is_enlarged[id.0] = is_larger && (self[id].is_output || self[id].consumers.iter().any(is_in_call));
        }
        is_enlarged
    }
}
