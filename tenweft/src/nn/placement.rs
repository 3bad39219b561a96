//! How the values of a parameter, or of an array that belongs to it, are spread over the ranks.

use tenweft_abi::{HostArray, ensure};

use super::Params;
use crate::dist::Group;
use crate::prelude::*;

/// What each rank has of an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    /// All ranks have the same values.
    Shared,
    /// Each rank has separate values.
    Local,
    /// Each rank has an equal part along this axis.
    Split(usize),
}

impl Params {
    /// The axis and the group, if an array with this placement is split.
    fn split_of(&self, placement: Placement) -> Option<(usize, &Group)> {
        let Placement::Split(axis) = placement else { return None };
        Some((axis, self.group.as_ref()?))
    }

    /// All of a split array, which every rank must ask for, or `None` if the array is whole already.
    pub(super) fn gathered(&self, name: &str, part: &NdArray, placement: Placement) -> Result<Option<NdArray>> {
        let Some((axis, group)) = self.split_of(placement) else { return Ok(None) };
        let part = group.agree(&format!("gathering `{name}`"), part.host())?;
        Ok(Some(NdArray::from_host(group.all_gather(&part, axis)?)))
    }

    /// For each parameter in order, all of its values if the parameter is split.
    pub(super) fn gather_all(&self) -> Result<Vec<Option<NdArray>>> {
        self.entries.iter().map(|entry| self.gathered(entry.tensor.name(), &entry.value, entry.placement)).collect()
    }

    /// Copies this rank's share of the whole array `new` to the dtype and the device of `old`, which it is to replace.
    pub(super) fn replacement(
        &self,
        name: &str,
        old: &NdArray,
        placement: Placement,
        new: &NdArray,
    ) -> Result<NdArray> {
        let split = self.split_of(placement);
        let mut shape = old.shape().to_vec();
        if let Some((axis, group)) = split {
            shape[axis] *= group.size();
        }
        ensure!(new.shape() == shape, "`{name}` must have the shape {shape:?}, not {:?}", new.shape());
        let mut values = converted(new, old.dtype())?;
        if let Some((axis, group)) = split {
            values = group.part(&values, axis)?;
        }
        NdArray::from_host(values).moved_to(old.location())
    }
}

/// Copies an array to the host, and converts the elements to `dtype`.
pub(super) fn converted(array: &NdArray, dtype: DType) -> Result<HostArray> {
    let array = array.host()?;
    if array.dtype() == dtype {
        return array.try_clone();
    }
    let mut copy = HostArray::zeros(array.shape(), dtype)?;
    for position in 0..array.shape().iter().product() {
        copy.set(position, array.get(position));
    }
    Ok(copy)
}
