//! What differs between training and inference: the switches that layers choose by, and the seeds of random numbers.
//!
//! A model has one graph, in which the switches and the seeds are params. Before the graph is compiled, each switch is
//! replaced by its value. So a module computes only the side that its mode takes.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_te::ir::substitute;

use super::Params;
use super::updates::needed_for;
use crate::prelude::*;

/// The params through which a model's layers learn of their mode. Clones share them.
#[derive(Clone, Debug)]
pub(super) struct Mode {
    /// The `bool` param of rank 0 that is true in training.
    pub is_training: Tensor,
    /// An `i64` param of rank 0 for each use of random numbers, in any graph.
    seeds: Arc<Mutex<Vec<Tensor>>>,
}

impl Mode {
    pub fn new() -> Self {
        let is_training = te::param("step.training", (), DType::Bool).expect("a shape of rank 0 is valid");
        Self { is_training, seeds: Arc::default() }
    }

    /// A seed that differs from all others.
    pub fn new_seed(&self) -> Result<Tensor> {
        let mut seeds = self.seeds();
        let seed = te::param(&format!("step.seed{}", seeds.len()), (), DType::I64)?;
        seeds.push(seed.clone());
        Ok(seed)
    }

    /// The seeds among the `needed` tensors, oldest first.
    pub fn seeds_among(&self, needed: &FxHashSet<Tensor>) -> Vec<Tensor> {
        self.seeds().iter().filter(|seed| needed.contains(seed)).cloned().collect()
    }

    pub fn seeds(&self) -> MutexGuard<'_, Vec<Tensor>> {
        self.seeds.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Params {
    /// A `bool` of rank 0 that is true in a [`TrainStep`](super::TrainStep), and false in inference.
    ///
    /// With `topi::select(params.is_training(), a, b)`, a module computes only the side that it takes.
    pub fn is_training(&self) -> Tensor {
        self.mode.is_training.clone()
    }

    /// Makes a seed for random numbers: an `i64` of rank 0 that has a new value in each run of a
    /// [`TrainStep`](super::TrainStep). Each call makes another seed. In inference a seed's value is fixed.
    pub fn step_seed(&self) -> Result<Tensor> {
        self.mode.new_seed()
    }

    /// The switch of the whole model, and then that of each batch normalization.
    pub(super) fn switches(&self) -> impl Iterator<Item = &Tensor> {
        let of_layers = self.statistics.iter().map(|statistics| &statistics.is_training);
        [&self.mode.is_training].into_iter().chain(of_layers)
    }

    /// The value that each seed of `outputs` has outside a training step.
    pub(super) fn fixed_seeds(&self, outputs: &[Tensor]) -> Vec<(Tensor, i64)> {
        let mut values = Vec::new();
        for (number, seed) in self.mode.seeds_among(&needed_for(outputs)).into_iter().enumerate() {
            values.push((seed, self.first_fixed_seed.wrapping_add(number as i64)));
        }
        values
    }

    /// `outputs` as inference computes them.
    pub(super) fn for_inference(&self, inputs: &[Tensor], outputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut substitutes = FxHashMap::default();
        for switch in self.switches() {
            substitutes.insert(switch.clone(), topi::full((), false, DType::Bool)?);
        }
        for (seed, value) in self.fixed_seeds(outputs) {
            substitutes.insert(seed, topi::full((), value, DType::I64)?);
        }
        Ok(substitute_unlisted(inputs, outputs, substitutes))
    }

    /// `outputs` as training computes them. `seeds` has each seed with the tensor that computes its value.
    pub(super) fn for_training(
        &self,
        inputs: &[Tensor],
        outputs: &[Tensor],
        seeds: &[(Tensor, Tensor)],
    ) -> Result<Vec<Tensor>> {
        let mut substitutes: FxHashMap<Tensor, Tensor> = seeds.iter().cloned().collect();
        substitutes.insert(self.is_training(), topi::full((), true, DType::Bool)?);
        for statistics in &self.statistics {
            let is_training = !statistics.is_frozen(self);
            substitutes.insert(statistics.is_training.clone(), topi::full((), is_training, DType::Bool)?);
        }
        Ok(substitute_unlisted(inputs, outputs, substitutes))
    }
}

/// A switch or a seed that is listed among the inputs gets its value from each call, so it is not replaced.
fn substitute_unlisted(
    inputs: &[Tensor],
    outputs: &[Tensor],
    mut substitutes: FxHashMap<Tensor, Tensor>,
) -> Vec<Tensor> {
    for input in inputs {
        substitutes.remove(input);
    }
    substitute(outputs, &substitutes)
}
