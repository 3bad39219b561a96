//! What a module needs to keep state from call to call: outputs that take the place of inputs, and sizes as numbers.
//!
//! The graph stays a pure function. An *assignment* is a copy of the new value that names the input whose array it may
//! take, and lowering leaves the copy out wherever the value can be computed in that array.

use tenweft_abi::{DType, Result, ensure};

use crate::stage::{Form, Stage, copying};
use crate::{Tensor, compute_dyn, same_size};

/// An output that holds `value`, and may take the place of the input `state`, whose shape and dtype it must have.
///
/// `Module::run_in_place` is given one array for both, and changes only what it must: after a scatter into `state`, just
/// the scattered elements. `Module::run` leaves the input as it is, and gives a new array.
pub fn assign(state: impl AsRef<Tensor>, value: impl AsRef<Tensor>) -> Result<Tensor> {
    let state = state.as_ref();
    let value = value.as_ref();
    let is_input = state.stage().is_given() && state.stage().values().is_none() && !state.stage().is_size;
    ensure!(is_input, "assign: {state} must be an input that is given as an array");
    ensure!(value.stage().within.is_none(), "assign: {value} belongs to a loop's step; assign what the loop gives");
    let mismatch = || format!("assign: {value} must have the dtype and the shape of {state}");
    ensure!(value.dtype() == state.dtype() && value.rank() == state.rank(), "{}", mismatch());
    let mut shape = Vec::new();
    for (size, size_of_value) in state.shape().iter().zip(value.shape()) {
        shape.push(size.checked_with(&same_size(size, size_of_value, mismatch)?));
    }
    // The copy reads its value after other states have changed, so the value must not be one of those.
    let value = if value.stage().has_loops() && value.shape() == state.shape() {
        value.clone()
    } else {
        compute_dyn(value.name(), &shape, |index| value.at(index))?
    };
    let assignment = Stage::new(state.name(), &shape, vec![state.dtype()], copying(&value));
    Ok(assignment.assigning(state.original()).into())
}

/// Declares an input that gives the run-time size [`var(name)`](crate::var) as a number, and not as an array's dimension.
///
/// List the result among a module's inputs, and pass `NdArray::size(number)` for it. It cannot be read as a tensor.
pub fn size_placeholder(name: &str) -> Tensor {
    let mut stage = Stage::new(name, &[], vec![DType::I64], Form::Input);
    stage.is_size = true;
    stage.into()
}

impl Stage {
    /// This copy of a value, as an assignment to `state`.
    pub(crate) fn assigning(mut self, state: Tensor) -> Self {
        if !self.inputs.contains(&state) {
            self.inputs.push(state.clone());
        }
        self.assigns = Some(state);
        self
    }

    /// The state and the value, if the stage is an assignment.
    pub fn assignment(&self) -> Option<(&Tensor, &Tensor)> {
        Some((self.assigns.as_ref()?, &self.inputs[0]))
    }
}
