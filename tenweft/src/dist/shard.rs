//! Turns a graph for one process into each rank's part of that graph. `tenweft_te::Sharding` does the work.

use std::fmt;

use tenweft_abi::ensure;
use tenweft_te::Sharding;
use tenweft_te::axes::position;
use tenweft_te::ir::owned;

use super::Group;
use crate::topi::IntoAxis;
use crate::{NdArray, Result, Tensor};

/// This rank's part of a graph. The methods take tensors of the original graph, which was given to [`shard`].
#[derive(Clone)]
pub struct Sharded {
    sharding: Sharding,
    outputs: Vec<Tensor>,
    splits: Splits,
}

/// Some tensors, each with the axis along which it is split over a group.
#[derive(Clone)]
pub(crate) struct Splits {
    pub group: Group,
    pub axes: Vec<(Tensor, usize)>,
}

impl Splits {
    pub fn axis_of(&self, tensor: &Tensor) -> Option<usize> {
        self.axes.iter().find(|(split, _)| split == tensor).map(|&(_, axis)| axis)
    }

    /// Replaces a module's arguments and results by this rank's, with the tensors of `further_axes` split too.
    ///
    /// A result is this rank's part if it is among `further_axes`, and otherwise whole.
    pub fn localize(
        &self,
        arguments: &mut [Tensor],
        results: &mut [Tensor],
        further_axes: &[(Tensor, usize)],
    ) -> Result<()> {
        let axes = [&self.axes[..], further_axes].concat();
        // The results need not depend on every tensor that is split.
        let mut roots = results.to_vec();
        roots.extend(axes.iter().map(|(tensor, _)| tensor.clone()));
        let sharding = Sharding::new(&roots, &axes, &self.group.0).map_err(|error| error.context("shard"))?;
        for argument in arguments {
            *argument = sharding.local(argument)?.0;
        }
        for result in results {
            let stays_split = further_axes.iter().any(|(tensor, _)| tensor == result);
            *result = if stays_split { sharding.local(result)?.0 } else { sharding.whole(result)? };
        }
        Ok(())
    }
}

/// Makes this rank's graph for `outputs`, with each tensor in `splits` split evenly over the group along its axis.
/// An axis that the group does not divide evenly is an error.
///
/// A rank holds only its part of a split input or param. A computed tensor may be listed too. Every other input is whole
/// on all ranks. Stages that are split alike need no communication. An all-reduce is added where a split axis is
/// reduced, and an all-gather where a stage needs all of a tensor.
///
/// To get the gradients that one process would compute, call [`grad`](crate::te::grad) before `shard`. To train
/// split weights, give the result to [`StepOptions::sharded`](crate::nn::StepOptions::sharded).
pub fn shard(
    outputs: impl IntoIterator<Item: AsRef<Tensor>>,
    splits: impl IntoIterator<Item = (impl AsRef<Tensor>, impl IntoAxis)>,
    group: &Group,
) -> Result<Sharded> {
    let outputs = owned(outputs);
    let mut split_axes = Vec::new();
    for (tensor, axis) in splits {
        let tensor = tensor.as_ref();
        let axis_from_front = position("shard", tensor, axis)?;
        split_axes.push((tensor.clone(), axis_from_front));
    }
    let sharding = Sharding::new(&outputs, &split_axes, &group.0).map_err(|error| error.context("shard"))?;
    let outputs = outputs.iter().map(|output| sharding.whole(output)).collect::<Result<_>>()?;
    Ok(Sharded { sharding, outputs, splits: Splits { group: group.clone(), axes: split_axes } })
}

impl Sharded {
    /// The outputs, whole on every rank. An output that is split is gathered. [`Self::local`] gives this rank's part
    /// instead.
    pub fn outputs(&self) -> &[Tensor] {
        &self.outputs
    }

    /// What this rank has of a tensor: its part if the tensor is split, and otherwise the whole tensor.
    ///
    /// Give `compile` the local tensor of every input, whether the input is split or not.
    pub fn local(&self, tensor: impl AsRef<Tensor>) -> Result<Tensor> {
        let (local, _) = self.sharding.local(tensor.as_ref())?;
        Ok(local)
    }

    /// The axis along which a tensor is split, or `None` if the tensor is whole.
    pub fn axis(&self, tensor: impl AsRef<Tensor>) -> Result<Option<usize>> {
        let (_, axis) = self.sharding.local(tensor.as_ref())?;
        Ok(axis)
    }

    /// Copies what this rank needs of `array`, which holds all of `tensor`. The copy is on the same device as `array`.
    pub fn part(&self, tensor: impl AsRef<Tensor>, array: &NdArray) -> Result<NdArray> {
        let tensor = tensor.as_ref();
        ensure!(has_shape_of(array, tensor), "the array is {array:?}, and so is not all of {tensor}");
        let Some(axis) = self.axis(tensor)? else { return array.to_device(array.location()) };
        let part = self.splits.group.part(&*array.host()?, axis)?;
        NdArray::from_host(part).moved_to(array.location())
    }

    pub(crate) fn splits(&self) -> &Splits {
        &self.splits
    }
}

/// Whether the array has the tensor's shape. A run-time size matches any size.
fn has_shape_of(array: &NdArray, tensor: &Tensor) -> bool {
    let mut sizes = tensor.shape().iter().zip(array.shape());
    array.shape().len() == tensor.rank()
        && sizes.all(|(declared, &actual)| declared.as_usize().is_none_or(|number| number == actual))
}

impl fmt::Debug for Sharded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sharded").field("outputs", &self.outputs).finish_non_exhaustive()
    }
}
