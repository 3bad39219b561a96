//! The options of a training step.

use std::fmt;

use tenweft_abi::ensure;

use super::gradients::{Gradient, Transform};
use super::groups::ParamGroup;
use super::{Optimizer, parallel::Ranks};
use crate::Result;
use crate::dist::{Group, Sharded};

/// The options of [`TrainStep::new_with`](super::TrainStep::new_with).
///
/// Clipping and hooks apply in the order in which they are set. They see the gradients that the optimizer would get:
/// averaged over the ranks and over the accumulated batches, and without any loss scale.
#[non_exhaustive]
pub struct StepOptions<'a> {
    pub(super) transforms: Vec<Transform<'a>>,
    pub(super) param_groups: Vec<ParamGroup>,
    pub(super) batches_per_update: usize,
    data_parallel: Option<Group>,
    sharded: Option<Sharded>,
}

impl Default for StepOptions<'_> {
    fn default() -> Self {
        Self {
            transforms: Vec::new(),
            param_groups: Vec::new(),
            batches_per_update: 1,
            data_parallel: None,
            sharded: None,
        }
    }
}

impl<'a> StepOptions<'a> {
    /// The default options: one process updates all parameters alike after each batch, with the gradients as they are.
    pub fn new() -> Self {
        Self::default()
    }

    /// Scales all gradients down by one factor, so that their Euclidean norm together is at most `max_norm`, as
    /// PyTorch's `clip_grad_norm_` does.
    pub fn clip_norm(mut self, max_norm: f64) -> Self {
        self.transforms.push(Transform::ClipNorm(max_norm));
        self
    }

    /// Limits each element of each gradient to `±max_value`, as PyTorch's `clip_grad_value_` does.
    pub fn clip_value(mut self, max_value: f64) -> Self {
        self.transforms.push(Transform::ClipValue(max_value));
        self
    }

    /// Lets `hook` replace any of the gradients by other tensors.
    ///
    /// The hook is called once, while the step is made, and the tensors that it defines become a part of the step. In a
    /// data-parallel step they must have the same values on all ranks, so they must not depend on the batch.
    pub fn gradient_hook(mut self, hook: impl FnOnce(&mut [Gradient]) -> Result<()> + 'a) -> Self {
        self.transforms.push(Transform::Hook(Box::new(hook)));
        self
    }

    /// Trains some parameters with an optimizer of their own. Each name is that of a parameter or of a whole layer.
    ///
    /// A parameter may be in one group at most. The step's optimizer trains those that are in no group.
    pub fn param_group(mut self, names: impl IntoIterator<Item: AsRef<str>>, optimizer: impl Into<Optimizer>) -> Self {
        let names = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
        self.param_groups.push(ParamGroup { names, optimizer: optimizer.into() });
        self
    }

    /// Updates the parameters only in every run whose number is a multiple of `batches`, with the mean gradient of the
    /// runs since the last update.
    pub fn accumulate(self, batches: usize) -> Self {
        Self { batches_per_update: batches, ..self }
    }

    /// Makes the step [data-parallel](super::TrainStep::data_parallel) over the ranks of `group`.
    pub fn data_parallel(self, group: &Group) -> Self {
        Self { data_parallel: Some(group.clone()), ..self }
    }

    /// Splits the step over the ranks as `sharded` splits the model. All ranks must make the step.
    ///
    /// The step's inputs and outputs are tensors of the original graph, and its results are those of one process. All
    /// ranks start from the first rank's values. From then on, a rank keeps only its part of each split parameter and of
    /// that parameter's state.
    pub fn sharded(self, sharded: &Sharded) -> Self {
        Self { sharded: Some(sharded.clone()), ..self }
    }

    pub(super) fn ranks(&self) -> Result<Ranks> {
        ensure!(
            self.data_parallel.is_none() || self.sharded.is_none(),
            "a step cannot be both data-parallel and sharded, but `shard` can split the batch"
        );
        Ok(match (&self.data_parallel, &self.sharded) {
            (Some(group), _) => Ranks::DataParallel(group.clone()),
            (None, Some(sharded)) => Ranks::Sharded(sharded.splits().clone()),
            (None, None) => Ranks::Separate,
        })
    }
}

impl fmt::Debug for StepOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The ranks of a step compare this text, so it must not say which rank this is.
        f.debug_struct("StepOptions")
            .field("transforms", &self.transforms)
            .field("param_groups", &self.param_groups)
            .field("accumulate", &self.batches_per_update)
            .finish_non_exhaustive()
    }
}
