//! What a data-parallel step adds: the ranks start from the same values, and average their gradients.

use super::params::Entry;
use super::{Optimizer, Params};
use crate::dist::{self, Group, Reduce};
use crate::prelude::*;

/// At 10 GB/s this many `f32` take 400 µs, beside which the start of a collective costs little.
const BUCKET_ELEMENTS: usize = 1 << 20;

/// What the ranks of a step must agree on, a line for each parameter. `changed` are the positions of those that it changes.
pub(super) fn describe(params: &Params, changed: &[usize], optimizer: &Optimizer) -> String {
    let line = |(position, entry): (usize, &Entry)| {
        let role = if changed.contains(&position) { "changes" } else { "keeps" };
        if entry.is_local {
            format!("\na step that {role} its own `{}`", entry.tensor.name())
        } else {
            format!("\na step that {role} {}", entry.tensor)
        }
    };
    params.entries.iter().enumerate().map(line).fold(format!("a step by {optimizer:?}"), |text, line| text + &line)
}

/// Gives each rank the first one's values, but for those that are local.
pub(super) fn broadcast(params: &mut Params, group: &Group) -> Result<()> {
    for entry in params.entries.iter_mut().filter(|entry| !entry.is_local && group.size() > 1) {
        let first = group.broadcast(&*entry.value.host()?)?;
        entry.value = NdArray::from_host(first).moved_to(entry.value.location())?;
    }
    Ok(())
}

/// Replaces each of the `tensors`, whose sizes are numbers, by its mean over the ranks. Small ones share a collective.
pub(super) fn average<'a>(tensors: impl Iterator<Item = &'a mut Tensor>, group: &Group) -> Result<()> {
    let elements = |tensor: &Tensor| tensor.shape().iter().filter_map(Size::as_usize).product::<usize>();
    let mut buckets: Vec<Vec<&mut Tensor>> = Vec::new();
    let mut filled = usize::MAX;
    for tensor in tensors.filter(|tensor| tensor.dtype().is_float() && group.size() > 1) {
        filled = filled.saturating_add(elements(tensor));
        match buckets.last_mut().filter(|_| filled <= BUCKET_ELEMENTS) {
            Some(bucket) => bucket.push(tensor),
            None => {
                filled = elements(tensor);
                buckets.push(vec![tensor]);
            }
        }
    }
    let share = 1.0 / group.size() as f64;
    for mut bucket in buckets {
        if let [alone] = &mut bucket[..] {
            **alone = dist::all_reduce(&**alone, Reduce::Sum, group)? * share;
            continue;
        }
        let flat =
            bucket.iter().map(|tensor| topi::reshape(&**tensor, elements(tensor))).collect::<Result<Vec<_>>>()?;
        let (sums, mut start) = (dist::all_reduce(topi::concatenate(flat, 0)?, Reduce::Sum, group)?, 0);
        for tensor in bucket {
            let own = te::compute(tensor.name(), elements(tensor), |[i]| sums.at(i + Size::from(start)) * share)?;
            start += elements(tensor);
            *tensor = topi::reshape(own, tensor.shape())?;
        }
    }
    Ok(())
}
