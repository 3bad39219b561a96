//! Batch normalization. One graph serves training and inference: a switch, given to `bind`, picks the statistics.

use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHashSet;
use tenweft_abi::{HostArray, ensure};

use super::member;
use crate::nn::optimizer::check_amount;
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
    /// An epsilon of 1e-5, and a momentum of 0.1.
    pub fn new() -> Self {
        Self::default()
    }

    /// What is added to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The weight of each batch in the running statistics.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }
}

/// Normalizes each channel, as PyTorch's `BatchNorm2d`.
///
/// In a [`TrainStep`](crate::nn::TrainStep) it uses the batch's statistics, and updates the running ones.
/// In [`Params::compile`] it uses the running ones. Those two choose by a `bool` param, `name.training`, which a
/// module from plain [`compile`](crate::compile) must be bound to as well.
#[derive(Clone, Debug)]
pub struct BatchNorm2d {
    weight: Tensor,
    bias: Tensor,
    running: [Tensor; 2],
    epsilon: f64,
    statistics: Statistics,
}

/// What a step needs to keep a layer's running statistics.
#[derive(Clone, Debug)]
pub(in crate::nn) struct Statistics {
    /// A `bool` of rank 0.
    pub is_training: Tensor,
    /// Where the mean, the variance and the number of batches are in the `Params`.
    positions: [usize; 3],
    momentum: f64,
    /// One for each call of `forward`, in any graph.
    batches: Arc<Mutex<Vec<Batch>>>,
}

#[derive(Debug)]
struct Batch {
    mean: Tensor,
    variance: Tensor,
    /// The number of values in a channel.
    count: Size,
}

impl BatchNorm2d {
    /// Adds `name.weight`, `bias`, `running_mean`, `running_var` and `num_batches_tracked`.
    pub fn new(params: &mut Params, name: &str, channels: usize) -> Result<Self> {
        Self::new_with(params, name, channels, BatchNorm2dOptions::new())
    }

    /// [`Self::new`] with another epsilon or momentum.
    pub fn new_with(params: &mut Params, name: &str, channels: usize, options: BatchNorm2dOptions) -> Result<Self> {
        let BatchNorm2dOptions { epsilon, momentum } = options;
        check_amount("epsilon", epsilon).map_err(|error| error.context(format!("`{name}`")))?;
        ensure!((0.0..=1.0).contains(&momentum), "`{name}`: the momentum must be from 0 to 1, not {momentum}");
        let weight = params.add(&member(name, "weight"), channels, Init::Constant(1.0))?;
        let bias = params.add(&member(name, "bias"), channels, Init::Constant(0.0))?;
        let mut buffer = |own, value: HostArray| {
            params.insert(&te::param(&member(name, own), value.shape(), value.dtype())?, value, true)
        };
        let positions = [
            buffer("running_mean", HostArray::zeros(&[channels], DType::F32)?)?,
            buffer("running_var", HostArray::from_elements(&[channels], std::iter::repeat(1.0_f32))?)?,
            buffer("num_batches_tracked", HostArray::zeros(&[], DType::I64)?)?,
        ];
        let is_training = te::param(&member(name, "training"), (), DType::Bool)?;
        let statistics = Statistics { is_training, positions, momentum, batches: Arc::default() };
        params.statistics.push(statistics.clone());
        let running = [0, 1].map(|which| params.entries[positions[which]].tensor.clone());
        Ok(Self { weight, bias, running, epsilon, statistics })
    }

    /// Keeps the shape, `[batch, channels, height, width]`.
    pub fn forward(&self, x: impl AsRef<Tensor>) -> Result<Tensor> {
        let (x, Self { weight, bias, running, statistics, .. }) = (x.as_ref(), self);
        let [batch, channels, height, width] = x.dims().map_err(|error| error.context("batch_norm"))?;
        tenweft_te::same_size(&channels, &weight.shape()[0], || {
            format!("batch_norm: {x} must have one channel for each element of {weight}")
        })?;
        let (x, count) = (x.cast(x.dtype().promote(DType::F32))?, &batch * &height * &width);
        let average = |name, value: &dyn Fn(Expr, te::IndexVar) -> Expr| {
            te::compute(name, &channels, |[c]| {
                te::sum((&batch, &height, &width), |[n, i, j]| value(x.at((n, c, i, j)), c)) / &count
            })
        };
        let mean = average("mean", &|x, _| x)?;
        let variance = average("variance", &|x, c| (x - mean.at(c)).pow(2))?;
        let pick = |own, running| topi::select(&statistics.is_training, own, running);
        let y =
            topi::batch_norm(&x, weight, bias, pick(&mean, &running[0])?, pick(&variance, &running[1])?, self.epsilon)?;
        statistics.batches.lock().unwrap_or_else(PoisonError::into_inner).push(Batch { mean, variance, count });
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
    pub fn is_frozen(&self, params: &Params) -> bool {
        self.positions.iter().any(|&position| params.entries[position].is_frozen)
    }

    /// The buffers' positions and next values, after each use of the layer that is among the `needed` tensors.
    pub fn updates(&self, params: &Params, needed: &FxHashSet<Tensor>) -> Result<Vec<(usize, Tensor)>> {
        let batches = self.batches.lock().unwrap_or_else(PoisonError::into_inner);
        let used: Vec<&Batch> = batches.iter().filter(|batch| needed.contains(&batch.mean)).collect();
        if used.is_empty() || self.is_frozen(params) {
            return Ok(Vec::new());
        }
        let [mut mean, mut variance, tracked] = self.positions.map(|position| params.entries[position].tensor.clone());
        let too_few = format!("to update {variance}, a batch needs more than one value in each channel");
        for Batch { count, mean: own_mean, variance: own_variance } in &used {
            let channels = mean.shape()[0].requiring(&(count - 2), || too_few.clone())?;
            let blend = |old: Expr, new: Expr| (old * (1.0 - self.momentum) + new * self.momentum).cast(DType::F32);
            mean = te::compute("running_mean", &channels, |[c]| blend(mean.at(c), own_mean.at(c)))?;
            // The running variance is the unbiased one.
            variance = te::compute("running_var", &channels, |[c]| {
                blend(variance.at(c), own_variance.at(c) * count / (count - 1))
            })?;
        }
        Ok(self.positions.into_iter().zip([mean, variance, tracked + used.len()]).collect())
    }
}
