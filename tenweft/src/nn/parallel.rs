//! What a data-parallel step adds: the ranks start from the same values, and average their gradients.

use super::{Optimizer, Params};
use crate::dist::{self, Group, Reduce};
use crate::prelude::*;

/// The most elements that small tensors add up to in one collective. At 10 GB/s this many `f32` take 400 µs, beside
/// which the start of a collective costs little.
const BUCKET_ELEMENTS: usize = 1 << 20;

/// Describes a step with a line for each parameter. All ranks must come to the same description.
///
/// `changed` holds the positions of the parameters that the step changes.
pub(super) fn describe(params: &Params, changed: &[usize], optimizer: &Optimizer) -> String {
    let mut text = format!("a step by {optimizer:?}");
    for (position, entry) in params.entries.iter().enumerate() {
        let role = if changed.contains(&position) { "changes" } else { "keeps" };
        if entry.is_local {
            // The shape of a local parameter may differ between ranks, so the line has only the name.
            text += &format!("\na step that {role} its own `{}`", entry.tensor.name());
        } else {
            text += &format!("\na step that {role} {}", entry.tensor);
        }
    }
    text
}

/// Gives every rank the first rank's values of the parameters that are not local.
pub(super) fn broadcast(params: &mut Params, group: &Group) -> Result<()> {
    if group.size() == 1 {
        return Ok(());
    }
    for entry in &mut params.entries {
        if !entry.is_local {
            let first_value = group.broadcast(&*entry.value.host()?)?;
            entry.value = NdArray::from_host(first_value).moved_to(entry.value.location())?;
        }
    }
    Ok(())
}

/// Replaces each float tensor by its mean over the ranks. The tensors' sizes must be numbers.
pub(super) fn average(tensors: Vec<&mut Tensor>, group: &Group) -> Result<()> {
    if group.size() == 1 {
        return Ok(());
    }
    for bucket in fill_buckets(tensors) {
        average_bucket(bucket, group)?;
    }
    Ok(())
}

/// Cuts the float tensors into runs that share a collective. A tensor above [`BUCKET_ELEMENTS`] has a bucket to itself.
fn fill_buckets(tensors: Vec<&mut Tensor>) -> Vec<Vec<&mut Tensor>> {
    let mut buckets: Vec<Vec<&mut Tensor>> = Vec::new();
    let mut last_bucket_elements: usize = 0;
    for tensor in tensors {
        if !tensor.dtype().is_float() {
            continue;
        }
        let elements = element_count(tensor);
        if let Some(bucket) = buckets.last_mut()
            && last_bucket_elements.saturating_add(elements) <= BUCKET_ELEMENTS
        {
            bucket.push(tensor);
            last_bucket_elements += elements;
        } else {
            buckets.push(vec![tensor]);
            last_bucket_elements = elements;
        }
    }
    buckets
}

/// Averages the tensors with one all-reduce: they are flattened and concatenated before it, and cut apart after it.
fn average_bucket(mut bucket: Vec<&mut Tensor>, group: &Group) -> Result<()> {
    let rank_weight = 1.0 / group.size() as f64;
    if let [tensor] = &mut bucket[..] {
        **tensor = dist::all_reduce(&**tensor, Reduce::Sum, group)? * rank_weight;
        return Ok(());
    }
    let mut flattened = Vec::new();
    for tensor in &bucket {
        flattened.push(topi::reshape(&**tensor, element_count(tensor))?);
    }
    let sums = dist::all_reduce(topi::concatenate(flattened, 0)?, Reduce::Sum, group)?;
    let mut start = 0;
    for tensor in bucket {
        let elements = element_count(tensor);
        let flat_mean = te::compute(tensor.name(), elements, |[i]| sums.at(i + Size::from(start)) * rank_weight)?;
        *tensor = topi::reshape(flat_mean, tensor.shape())?;
        start += elements;
    }
    Ok(())
}

fn element_count(tensor: &Tensor) -> usize {
    tensor.shape().iter().filter_map(Size::as_usize).product()
}
