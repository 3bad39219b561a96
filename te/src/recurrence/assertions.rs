//! Turns the checks of indices in a step into one check after the recurrence.
//!
//! The runtime reads an assertion once, at the end of a call. So each assertion of the step gets a state, which keeps
//! the first failure, and a new assertion reads that state's last value.

use tenweft_abi::plan::Failures;
use tenweft_abi::{DType, Result};

use super::State;
use super::open::Open;
use crate::stage::{Stage, copying};
use crate::{Expr, Operand, Tensor, elementwise};

/// A state that holds a failure's code.
pub(super) struct CarriedAssertion {
    state: usize,
    failures: Failures,
}

/// Adds a state for each assertion of the step. Copying the step then takes the assertions off their stages.
pub(super) fn carry(open: &mut Open) -> Result<Vec<CarriedAssertion>> {
    let no_failure = || Expr::from(Failures::NONE).cast(DType::I64);
    let mut carried = Vec::new();
    for assertion in open.stages() {
        let Some(failures) = assertion.stage().failure.clone() else { continue };
        let state = open.add_scalar_state(assertion.name(), no_failure())?;
        let State { current, next, .. } = &mut open.states[state];
        let codes = [Operand::from(&*current), Operand::from(&assertion)];
        *next = elementwise(assertion.name(), &codes, |codes| codes[1].when(codes[0].equal(no_failure()), &codes[0]))?;
        carried.push(CarriedAssertion { state, failures });
    }
    Ok(carried)
}

/// The assertion that fails the call if any step did. `states` are the last states.
pub(super) fn after_last_step(carried: Vec<CarriedAssertion>, states: &[Tensor]) -> Option<Tensor> {
    let mut last = None;
    for CarriedAssertion { state, failures } in carried {
        // A stage has room for one assertion, so each assertion holds the one before it.
        let mut stage = checked_copy(&states[state], last.as_ref());
        stage.failure = Some(failures);
        last = Some(stage.into());
    }
    last
}

/// A copy of `tensor` that no call computes without reading `assertion`.
pub(super) fn checked_copy(tensor: &Tensor, assertion: Option<&Tensor>) -> Stage {
    let form = copying(tensor);
    Stage::with_control(tensor.name(), tensor.shape(), vec![tensor.dtype()], form, None, assertion)
}
