//! From a graph for one process to each rank's part of it.

use std::fmt;

use tenweft_abi::ensure;
use tenweft_te::Sharding;
use tenweft_te::axes::position;

use super::Group;
use crate::build::owned;
use crate::topi::IntoAxis;
use crate::{NdArray, Result, Tensor};

/// This rank's graph. Its methods take tensors of the graph that was sharded.
#[derive(Clone)]
pub struct Sharded {
    sharding: Sharding,
    outputs: Vec<Tensor>,
}

/// This rank's graph for `outputs`, if each tensor in `splits` is split evenly over the group along its axis.
///
/// Those are mostly inputs and params, of which a rank then holds only its part. Every other input is whole on all ranks.
/// Stages that are split alike need no communication. An all-reduce is added where a split axis is reduced, and a gather
/// where a stage needs all of a tensor. To get the gradients that one process would, call [`grad`](crate::te::grad) first.
pub fn shard(
    outputs: impl IntoIterator<Item: AsRef<Tensor>>,
    splits: impl IntoIterator<Item = (impl AsRef<Tensor>, impl IntoAxis)>,
    group: &Group,
) -> Result<Sharded> {
    let split = |(tensor, axis): (_, _)| {
        let tensor: &Tensor = AsRef::as_ref(&tensor);
        Ok((tensor.clone(), position("shard", tensor, axis)?))
    };
    let (outputs, splits) = (owned(outputs), splits.into_iter().map(split).collect::<Result<Vec<_>>>()?);
    let sharding = Sharding::new(&outputs, &splits, &group.0).map_err(|error| error.context("shard"))?;
    let outputs = outputs.iter().map(|output| sharding.whole(output)).collect::<Result<_>>()?;
    Ok(Sharded { sharding, outputs })
}

impl Sharded {
    /// The outputs, whole on every rank. One that is split is gathered; [`Self::local`] gives its part instead.
    pub fn outputs(&self) -> &[Tensor] {
        &self.outputs
    }

    /// What this rank has of a tensor: its part, or all of it. Give these to `compile` for all inputs, split or not.
    pub fn local(&self, tensor: impl AsRef<Tensor>) -> Result<Tensor> {
        Ok(self.sharding.local(tensor.as_ref())?.0)
    }

    /// The axis along which a tensor is split. `None` if it is whole.
    pub fn axis(&self, tensor: impl AsRef<Tensor>) -> Result<Option<usize>> {
        Ok(self.sharding.local(tensor.as_ref())?.1)
    }

    /// A copy of what this rank needs of `array`, which holds all of `tensor`, on the same device.
    pub fn part(&self, tensor: impl AsRef<Tensor>, array: &NdArray) -> Result<NdArray> {
        let tensor = tensor.as_ref();
        let agrees = |(size, &own): (&crate::Size, _)| size.as_usize().is_none_or(|size| size == own);
        let fits = array.shape().len() == tensor.rank() && tensor.shape().iter().zip(array.shape()).all(agrees);
        ensure!(fits, "the array is {array:?}, and so is not all of {tensor}");
        match self.axis(tensor)? {
            Some(axis) => NdArray::from_host(self.sharding.cut(&*array.host()?, axis)?).moved_to(array.location()),
            None => array.to_device(array.location()),
        }
    }
}

impl fmt::Debug for Sharded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sharded").field("outputs", &self.outputs).finish_non_exhaustive()
    }
}
