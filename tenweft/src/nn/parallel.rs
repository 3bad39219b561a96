//! What a step on several ranks adds: the ranks start from the same values, and data-parallel ranks average their
//! gradients.

use tenweft_abi::{HostArray, bail, ensure};

use super::Params;
use super::params::Entry;
use super::placement::Placement;
use crate::dist::{self, Group, Reduce, Splits};
use crate::prelude::*;

/// The most elements that small tensors add up to in one collective. At 10 GB/s this many `f32` take 400 µs, beside
/// which the start of a collective costs little.
const BUCKET_ELEMENTS: usize = 1 << 20;

/// How ranks share a step.
pub(super) enum Ranks {
    /// Each process has a step of its own, though the outputs may have collectives.
    Separate,
    /// Each rank has its own batches.
    DataParallel(Group),
    /// Each rank has its part of some tensors.
    Sharded(Splits),
}

impl Ranks {
    /// The ranks that take each step together.
    pub fn group(&self) -> Option<&Group> {
        if let Self::Sharded(splits) = self { Some(&splits.group) } else { self.data_parallel_group() }
    }

    pub fn data_parallel_group(&self) -> Option<&Group> {
        if let Self::DataParallel(group) = self { Some(group) } else { None }
    }

    /// The placement that a parameter has once the step is made.
    pub fn placement_of(&self, entry: &Entry) -> Placement {
        let Self::Sharded(splits) = self else { return entry.placement };
        splits.axis_of(&entry.tensor).map_or(Placement::Shared, Placement::Split)
    }

    /// Checks that the step can train the parameters as they are placed now.
    pub fn check(&self, params: &Params) -> Result<()> {
        let is_sharded = matches!(self, Self::Sharded(_));
        for Entry { tensor, placement, .. } in &params.entries {
            match placement {
                Placement::Local if is_sharded => bail!("a sharded step cannot have the local parameter {tensor}"),
                Placement::Split(_) if !is_sharded => {
                    let error = Error::invalid(format!("an earlier step has split {tensor} over the ranks"));
                    return Err(error.help("make this step with `StepOptions::sharded` too"));
                }
                _ => {}
            }
        }
        if let (Some(step_group), Some(params_group)) = (self.group(), &params.group) {
            let placed = if is_sharded { "split" } else { "local" };
            ensure!(step_group == params_group, "the parameters are {placed} in another group than the step's");
        }
        Ok(())
    }
}

/// Describes a step with a line for each parameter. All ranks must come to the same description.
///
/// `changed` holds the positions of the parameters that the step changes.
pub(super) fn describe(params: &Params, changed: &[usize], ranks: &Ranks) -> String {
    let mut text = String::new();
    for (position, entry) in params.entries.iter().enumerate() {
        let role = if changed.contains(&position) { "changes" } else { "keeps" };
        text += &match ranks.placement_of(entry) {
            Placement::Shared => format!("\na step that {role} {}", entry.tensor),
            // The shape of a local parameter may differ between ranks, so the line has only the name.
            Placement::Local => format!("\na step that {role} its own `{}`", entry.tensor.name()),
            Placement::Split(axis) => format!("\na step that {role} {}, split along axis {axis}", entry.tensor),
        };
    }
    text
}

/// The `seed` of the first rank.
pub(super) fn first_ranks_seed(seed: i64, group: &Group) -> Result<i64> {
    Ok(group.broadcast(&HostArray::from_elements(&[1], [seed])?)?.to_vec()?[0])
}

/// Gives every rank its share of the first rank's values of the parameters that are not local.
pub(super) fn distribute(params: &mut Params, ranks: &Ranks, group: &Group) -> Result<()> {
    for position in 0..params.entries.len() {
        let entry = &params.entries[position];
        let placement = ranks.placement_of(entry);
        if placement == entry.placement && (placement != Placement::Shared || group.size() == 1) {
            continue;
        }
        let gathered = params.gathered(entry.tensor.name(), &entry.value, entry.placement)?;
        let mut values = group.broadcast(&*gathered.as_ref().unwrap_or(&entry.value).host()?)?;
        if let Placement::Split(axis) = placement {
            values = group.part(&values, axis)?;
            params.group = Some(group.clone());
        }
        let entry = &mut params.entries[position];
        entry.value = NdArray::from_host(values).moved_to(&params.device)?;
        entry.placement = placement;
    }
    if params.entries.iter().all(|entry| entry.placement == Placement::Shared) {
        params.group = None;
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
