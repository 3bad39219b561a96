//! Parameter groups: which optimizer trains each parameter, and at which learning rate.
//!
//! Group 0 has the step's optimizer, and the parameters that no other group names.

use ndarray::arr0;
use tenweft_abi::{count, ensure};

use super::optimizer::check_amount;
use super::{Optimizer, Params};
use crate::prelude::*;

/// A group as the user states it.
#[derive(Debug)]
pub(super) struct ParamGroup {
    pub names: Vec<String>,
    pub optimizer: Optimizer,
}

/// All groups of a step.
pub(super) struct Groups {
    pub optimizers: Vec<Optimizer>,
    /// The placeholder for each group's learning rate.
    pub rates: Vec<Tensor>,
    /// The number of each parameter's group, by the parameter's position in the `Params`.
    pub group_of_param: Vec<usize>,
}

impl Groups {
    pub fn new(params: &Params, optimizer: Optimizer, others: &[ParamGroup]) -> Result<Self> {
        let mut optimizers = vec![optimizer];
        let mut group_of_param = vec![0; params.entries.len()];
        for group in others {
            let number = optimizers.len();
            let loss_scale = group.optimizer.loss_scale();
            ensure!(
                loss_scale.is_none() || loss_scale == optimizer.loss_scale(),
                "a step has one loss scale, so a parameter group cannot have another"
            );
            for name in &group.names {
                for position in params.positions_under(name)? {
                    let is_free = [0, number].contains(&group_of_param[position]);
                    ensure!(is_free, "{} is in two parameter groups", params.tensor_at(position));
                    group_of_param[position] = number;
                }
            }
            optimizers.push(group.optimizer);
        }
        let mut rates = Vec::new();
        for optimizer in &optimizers {
            check_amount("learning rate", optimizer.learning_rate())?;
            optimizer.check()?;
            rates.push(te::placeholder("learning_rate", (), DType::F32)?);
        }
        Ok(Self { optimizers, rates, group_of_param })
    }

    pub fn loss_scale(&self) -> Option<f64> {
        self.optimizers[0].loss_scale()
    }
}

/// The learning rate of each group.
pub(super) struct LearningRates {
    /// The rates of the optimizers that the step was made with.
    initial: Vec<f64>,
    pub values: Vec<f64>,
    /// The values as arrays on the device.
    pub arrays: Vec<NdArray>,
}

impl LearningRates {
    pub fn new(groups: &Groups, device: &Device) -> Result<Self> {
        let initial: Vec<f64> = groups.optimizers.iter().map(Optimizer::learning_rate).collect();
        let arrays = initial.iter().map(|&rate| device.upload(&arr0(rate as f32))).collect::<Result<_>>()?;
        Ok(Self { values: initial.clone(), initial, arrays })
    }

    /// The rates that go with this rate of group 0: each group keeps the ratio to group 0 that it started with.
    pub fn in_proportion_to(&self, first_rate: f64) -> Vec<f64> {
        let mut rates = vec![first_rate];
        for (&initial, &present) in self.initial.iter().zip(&self.values).skip(1) {
            rates.push(if initial == self.initial[0] {
                first_rate
            } else if self.initial[0] == 0.0 {
                // There is no ratio to a rate of 0.
                present
            } else {
                first_rate * (initial / self.initial[0])
            });
        }
        rates
    }

    pub fn check(&self, rates: &[f64]) -> Result<()> {
        let expected = count(self.values.len(), "learning rate");
        ensure!(rates.len() == self.values.len(), "the step has {expected}, not {}", rates.len());
        for &rate in rates {
            check_amount("learning rate", rate)?;
        }
        Ok(())
    }

    pub fn set(&mut self, rates: &[f64]) -> Result<()> {
        self.check(rates)?;
        let location = self.arrays[0].location();
        self.arrays = rates.iter().map(|&rate| location.upload(&arr0(rate as f32))).collect::<Result<_>>()?;
        self.values = rates.to_vec();
        Ok(())
    }
}
