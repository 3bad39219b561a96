//! Batch normalization.
//!
//! One graph serves both training and inference. A `bool` param picks either the batch's statistics or the running
//! statistics, and is [replaced by its value](crate::nn::mode) before the graph is compiled.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashSet;
use tenweft_abi::{HostArray, ensure};

use super::member;
use crate::nn::optimizer::check_amount;
use crate::nn::updates::ParamUpdate;
use crate::nn::{Init, Params};
use crate::prelude::*;

/// The options of [`BatchNorm2d::new_with`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct BatchNorm2dOptions {
    epsilon: f64,
    momentum: f64,
}

impl Default for BatchNorm2dOptions {
    fn default() -> Self {
        Self { epsilon: 1e-5, momentum: 0.1 }
    }
}

impl BatchNorm2dOptions {
    /// The default options: an epsilon of 1e-5, and a momentum of 0.1.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number that is added to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets the weight that each new batch has in the running statistics.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }
}

/// A layer that normalizes each channel, as PyTorch's `BatchNorm2d` does.
///
/// In a [`TrainStep`](crate::nn::TrainStep) the layer uses the batch's statistics, and updates the running statistics.
/// In [`Params::compile`] and an [`EvalStep`](crate::nn::EvalStep) the layer uses the running statistics, and computes no
/// others. With plain [`compile`](crate::compile), you choose by binding the `bool` param `name.training`.
#[derive(Clone, Debug)]
pub struct BatchNorm2d {
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    epsilon: f64,
    statistics: Statistics,
}

/// What a step needs to keep a layer's running statistics.
#[derive(Clone, Debug)]
pub(in crate::nn) struct Statistics {
    /// The `bool` param of rank 0 that is true where the layer uses the batch's statistics.
    pub is_training: Tensor,
    /// The position of `running_mean` in the `Params`.
    mean_position: usize,
    /// The position of `running_var` in the `Params`.
    variance_position: usize,
    /// The position of `num_batches_tracked` in the `Params`.
    tracked_position: usize,
    momentum: f64,
    /// Each call of `forward`, in any graph, adds a batch here. The layer and the `Params` share the list.
    batches: Arc<Mutex<Vec<Batch>>>,
}

/// The statistics of the input to one call of `forward`.
#[derive(Debug)]
struct Batch {
    mean: Tensor,
    variance: Tensor,
    /// The number of values in a channel.
    count: Size,
}

impl BatchNorm2d {
    /// Adds the parameters `name.weight` and `name.bias`, and the buffers `name.running_mean`, `name.running_var` and
    /// `name.num_batches_tracked`.
    pub fn new(params: &mut Params, name: &str, channels: usize) -> Result<Self> {
        Self::new_with(params, name, channels, BatchNorm2dOptions::new())
    }

    /// Like [`Self::new`], with another epsilon or momentum.
    pub fn new_with(params: &mut Params, name: &str, channels: usize, options: BatchNorm2dOptions) -> Result<Self> {
        let BatchNorm2dOptions { epsilon, momentum } = options;
        check_amount("epsilon", epsilon).map_err(|error| error.context(format!("`{name}`")))?;
        ensure!((0.0..=1.0).contains(&momentum), "`{name}`: the momentum must be from 0 to 1, not {momentum}");
        let weight = params.add(&member(name, "weight"), channels, Init::Constant(1.0))?;
        let bias = params.add(&member(name, "bias"), channels, Init::Constant(0.0))?;

        let zeros = HostArray::zeros(&[channels], DType::F32)?;
        let mean_position = params.add_buffer(&member(name, "running_mean"), zeros)?;
        let ones = HostArray::from_elements(&[channels], std::iter::repeat(1.0_f32))?;
        let variance_position = params.add_buffer(&member(name, "running_var"), ones)?;
        let no_batches = HostArray::zeros(&[], DType::I64)?;
        let tracked_position = params.add_buffer(&member(name, "num_batches_tracked"), no_batches)?;

        let statistics = Statistics {
            is_training: te::param(&member(name, "training"), (), DType::Bool)?,
            mean_position,
            variance_position,
            tracked_position,
            momentum,
            batches: Arc::default(),
        };
        params.statistics.push(statistics.clone());
        let running_mean = params.tensor_at(mean_position).clone();
        let running_variance = params.tensor_at(variance_position).clone();
        Ok(Self { weight, bias, running_mean, running_variance, epsilon, statistics })
    }

    /// Normalizes `x: [batch, channels, height, width]`. The result has the shape of `x`.
    pub fn forward(&self, x: impl AsRef<Tensor>) -> Result<Tensor> {
        let x = x.as_ref();
        let [batch, channels, height, width] = x.dims().map_err(|error| error.context("batch_norm"))?;
        tenweft_te::same_size(&channels, &self.weight.shape()[0], || {
            format!("batch_norm: {x} must have one channel for each element of {}", self.weight)
        })?;
        let x = x.cast(x.dtype().promote(DType::F32))?;

        let count = &batch * &height * &width;
        let batch_mean = te::compute("mean", &channels, |[c]| {
            te::sum((&batch, &height, &width), |[n, i, j]| x.at((n, c, i, j))) / &count
        })?;
        let batch_variance = te::compute("variance", &channels, |[c]| {
            te::sum((&batch, &height, &width), |[n, i, j]| (x.at((n, c, i, j)) - batch_mean.at(c)).pow(2)) / &count
        })?;

        let is_training = &self.statistics.is_training;
        let mean = topi::select(is_training, &batch_mean, &self.running_mean)?;
        let variance = topi::select(is_training, &batch_variance, &self.running_variance)?;
        let y = topi::batch_norm(&x, &self.weight, &self.bias, mean, variance, self.epsilon)?;
        self.statistics.lock_batches().push(Batch { mean: batch_mean, variance: batch_variance, count });
        Ok(y)
    }

    /// The scale of each channel.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The shift of each channel.
    pub fn bias(&self) -> &Tensor {
        &self.bias
    }
}

impl Statistics {
    /// Whether any of the layer's buffers is frozen. A frozen layer uses its running statistics in training too.
    pub fn is_frozen(&self, params: &Params) -> bool {
        let positions = [self.mean_position, self.variance_position, self.tracked_position];
        positions.iter().any(|&position| params.entries[position].is_frozen)
    }

    /// Defines the buffers' next values, which take in each use of the layer that is among the `needed` tensors.
    pub fn updates(&self, params: &Params, needed: &FxHashSet<Tensor>) -> Result<Vec<ParamUpdate>> {
        let batches = self.lock_batches();
        let used_batches: Vec<&Batch> = batches.iter().filter(|batch| needed.contains(&batch.mean)).collect();
        if used_batches.is_empty() || self.is_frozen(params) {
            return Ok(Vec::new());
        }
        let mut mean = params.tensor_at(self.mean_position).clone();
        let mut variance = params.tensor_at(self.variance_position).clone();
        let too_few = format!("to update {variance}, a batch needs more than one value in each channel");
        for batch in &used_batches {
            let count = &batch.count;
            let channels = mean.shape()[0].requiring(&(count - 2), || too_few.clone())?;
            mean = te::compute("running_mean", &channels, |[c]| self.blend(mean.at(c), batch.mean.at(c)))?;
            // The running variance is unbiased, and the batch's variance is not.
            variance = te::compute("running_var", &channels, |[c]| {
                self.blend(variance.at(c), batch.variance.at(c) * count / (count - 1))
            })?;
        }
        let tracked = params.tensor_at(self.tracked_position) + used_batches.len();
        Ok(vec![
            ParamUpdate { position: self.mean_position, next: mean },
            ParamUpdate { position: self.variance_position, next: variance },
            ParamUpdate { position: self.tracked_position, next: tracked },
        ])
    }

    /// Takes one step of a moving average.
    fn blend(&self, old: Expr, new: Expr) -> Expr {
        (old * (1.0 - self.momentum) + new * self.momentum).cast(DType::F32)
    }

    fn lock_batches(&self) -> MutexGuard<'_, Vec<Batch>> {
        self.batches.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
