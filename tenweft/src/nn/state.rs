//! The arrays that a training step carries from run to run, and the call that gives them their next values.
//!
//! The module [assigns](te::assign) the next values, so the arrays change in place. They are lent to the call as its outputs.

use ndarray::arr0;
use tenweft_runtime::Location;

use super::Params;
use super::placement::Placement;
use crate::prelude::*;

/// The position of the number of steps among the arrays of the state.
pub(super) const STEP_COUNT: usize = 0;

/// What an array of the state is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// The number of steps, or an array that the optimizer keeps for a parameter.
    Optimizer,
    /// The number of batches since the last update, or the sum of a parameter's gradients over those batches.
    Accumulation,
    /// The first seed that is still unused.
    Random,
}

impl Role {
    /// The value of an array before the first step. Only the random state does not start at 0.
    pub fn initial_value(self, shape: &[usize], dtype: DType, location: Location, first_seed: i64) -> Result<NdArray> {
        if self == Self::Random { location.upload(&arr0(first_seed)) } else { location.zeros(shape, dtype) }
    }
}

/// One array of a step's state.
pub(super) struct StateArray {
    pub name: String,
    pub role: Role,
    pub placement: Placement,
    pub value: NdArray,
}

/// A module that updates parameters and state, and that state.
///
/// ```text
/// inputs:  the batch, the parameters that are only read, the learning rates, the changed parameters, the state
/// outputs: the reports, and then the assignments to the changed parameters and to the state
/// ```
pub(super) struct Updater {
    module: Module,
    /// The positions of the parameters that the module reads and does not change.
    read_params: Vec<usize>,
    /// The positions of the parameters that the module changes.
    pub changed_params: Vec<usize>,
    pub state: Vec<StateArray>,
    /// The reports, and then a stand-in without elements for each array that is lent. The list is empty until the first
    /// call.
    results: Vec<NdArray>,
    /// The shapes of the batch that `results` were allocated for. This is `None` if `results` fit every batch.
    batch_shapes: Option<Vec<Vec<usize>>>,
}

impl Updater {
    /// `reports` are the module's first outputs, which are not carried to the next call.
    pub fn new(
        module: Module,
        reports: &[Tensor],
        read_params: Vec<usize>,
        changed_params: Vec<usize>,
        state: Vec<StateArray>,
    ) -> Self {
        let depends_on_batch = reports.iter().flat_map(Tensor::shape).any(|size| size.as_usize().is_none());
        let batch_shapes = if depends_on_batch { Some(Vec::new()) } else { None };
        Self { module, read_params, changed_params, state, results: Vec::new(), batch_shapes }
    }

    /// Calls the module once. A call that fails changes neither the parameters nor the state.
    pub fn run(&mut self, params: &mut Params, batch: &[&NdArray], rates: &[NdArray]) -> Result<()> {
        let shapes = batch.iter().map(|array| array.shape());
        let results_fit = self.batch_shapes.as_ref().is_none_or(|last_shapes| shapes.clone().eq(last_shapes));
        if self.results.is_empty() || !results_fit {
            self.run_with_new_results(params, batch, rates)?;
            if let Some(last_shapes) = &mut self.batch_shapes {
                *last_shapes = shapes.map(<[usize]>::to_vec).collect();
            }
            return Ok(());
        }
        self.swap_changed_arrays(params);
        let read_params = self.read_params.iter().map(|&position| &params.entries[position].value);
        let outcome =
            self.module.run_in_place(batch.iter().copied().chain(read_params).chain(rates), &mut self.results);
        self.swap_changed_arrays(params);
        outcome
    }

    /// Like [`Self::run`], where the reports need new arrays.
    fn run_with_new_results(&mut self, params: &mut Params, batch: &[&NdArray], rates: &[NdArray]) -> Result<()> {
        let value = |&position: &usize| &params.entries[position].value;
        let arguments = (batch.iter().copied())
            .chain(self.read_params.iter().map(value))
            .chain(rates)
            .chain(self.changed_params.iter().map(value))
            .chain(self.state.iter().map(|array| &array.value));
        self.results = self.module.run(arguments)?;
        self.swap_changed_arrays(params);
        let report_count = self.report_count();
        for old in &mut self.results[report_count..] {
            *old = Location::Host.zeros(&[0], old.dtype())?;
        }
        Ok(())
    }

    /// The reports of the last call. There are none before the first call.
    pub fn reports(&self) -> &[NdArray] {
        &self.results[..self.report_count()]
    }

    fn report_count(&self) -> usize {
        self.results.len().saturating_sub(self.changed_params.len() + self.state.len())
    }

    /// Swaps the changed parameters and the state with the results that follow the reports.
    fn swap_changed_arrays(&mut self, params: &mut Params) {
        let report_count = self.report_count();
        let (next_params, next_state) = self.results[report_count..].split_at_mut(self.changed_params.len());
        for (&position, next) in self.changed_params.iter().zip(next_params) {
            std::mem::swap(&mut params.entries[position].value, next);
        }
        for (array, next) in self.state.iter_mut().zip(next_state) {
            std::mem::swap(&mut array.value, next);
        }
    }
}
