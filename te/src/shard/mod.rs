//! Rewrites a graph into one rank's part of it, with the communication that this needs.
//!
//! Each tensor is either whole on every rank, or *split* evenly along one axis. Each stage is *partitioned* along at
//! most one of its own axes, which is chosen so that the stage reads split tensors where they lie ([`choice`]). What it
//! cannot read there is gathered ([`stage`]). For `y[i, j] = sum over k of x[i, k] * w[k, j]`:
//!
//! | split | partitioned axis | `y` on each rank |
//! |---|---|---|
//! | `x` along `i` | `i` | its rows of `y`, without communication |
//! | `x` and `w` along `k` | `k` | all of `y`, after an `all_reduce` of partial sums |
//! | `x` along `i`, and a smaller `w` along `j` | `i` | its rows of `y`, after an `all_gather` of `w` |
//!
//! Every rank must make the same choices, so that all ranks run the same collectives in the same order.

mod choice;
mod stage;

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::plan::Members;
use tenweft_abi::{HostArray, Result, bail, ensure, list};

use crate::collective::{Party, all_gather};
use crate::index::Index;
use crate::size::Requirement;
use crate::stage::{Form, Stage};
use crate::{Expr, Size, Tensor, compute_dyn};

/// What this rank has of a tensor of the original graph.
#[derive(Clone)]
struct Local {
    tensor: Tensor,
    /// The axis along which `tensor` is only this rank's part, or `None` if the tensor is whole.
    split_axis: Option<usize>,
}

/// One rank's version of each tensor of a graph.
#[derive(Clone)]
pub struct Sharding {
    party: Party,
    /// What this rank has of each tensor of the original graph.
    locals: FxHashMap<Tensor, Local>,
    /// The whole of each split tensor that has been gathered.
    gathered: FxHashMap<Tensor, Tensor>,
    /// Each run-time size that is split, as a multiple of the size of a part. For four ranks, `n` is 4 times a size
    /// `n/4`.
    split_sizes: FxHashMap<Arc<str>, Index>,
}

impl Sharding {
    /// Shards the graph of `outputs` among `members`. `splits` lists some tensors, each with the axis to split it
    /// along.
    pub fn new(outputs: &[Tensor], splits: &[(Tensor, usize)], members: &Members) -> Result<Self> {
        let stages = stages_with_surrogates(outputs);
        let requested_axes = requested_axes(&stages, splits)?;
        let mut sharding = Self::without_stages(splits, members)?;
        for first in &stages {
            let locals = if first.stage().is_given() {
                vec![sharding.given(first, requested_axes.get(first).copied())?]
            } else {
                sharding.computed(first)?
            };
            for (tensor, local) in first.siblings().into_iter().zip(locals) {
                sharding.locals.insert(tensor.clone(), local);
                // A computed tensor may have come out whole, or split along another axis than was asked for.
                if let Some(&axis) = requested_axes.get(&tensor) {
                    let part = sharding.as_part(&tensor, axis)?;
                    sharding.locals.insert(tensor, Local { tensor: part, split_axis: Some(axis) });
                }
            }
        }
        Ok(sharding)
    }

    /// A sharding that knows the split sizes and no tensors yet, or an error if a split axis does not divide evenly.
    fn without_stages(splits: &[(Tensor, usize)], members: &Members) -> Result<Self> {
        let count = members.count();
        let names = list(splits.iter().map(|(tensor, _)| format!("`{}`", tensor.name())));
        let axes = splits.iter().map(|&(_, axis)| axis.into()).collect();
        let party = Party::from(members).noting(format!("with {names} split along "), axes);
        let mut split_sizes = FxHashMap::default();
        for (tensor, axis) in splits {
            if let Some(name) = tensor.shape()[*axis].name()
                && count > 1
            {
                split_sizes.insert(name.clone(), Index::size(&format!("{name}/{count}")) * count);
            }
        }
        let sharding = Self { party, locals: FxHashMap::default(), gathered: FxHashMap::default(), split_sizes };
        for (tensor, axis) in splits {
            let divides = sharding.part_of(tensor.shape()[*axis].index()).is_some();
            ensure!(divides, "axis {axis} of {tensor} must be a multiple of {count}, or a run-time size alone");
        }
        Ok(sharding)
    }

    /// What this rank has of `tensor`, and the axis along which that is only a part. An input need not be in the graph.
    pub fn local(&self, tensor: &Tensor) -> Result<(Tensor, Option<usize>)> {
        let local = match self.locals.get(tensor) {
            Some(local) => local.clone(),
            None if tensor.stage().is_given() => self.given(tensor, None)?,
            None => bail!("{tensor} is not in the graph that was sharded"),
        };
        Ok((local.tensor, local.split_axis))
    }

    /// All of `tensor`, which is gathered from the ranks if it is split.
    pub fn whole(&self, tensor: &Tensor) -> Result<Tensor> {
        if let Some(whole) = self.gathered.get(tensor) {
            return Ok(whole.clone());
        }
        match self.local(tensor)? {
            (whole, None) => Ok(whole),
            (part, Some(axis)) => all_gather(&part, axis, &self.party),
        }
    }

    /// This rank's part of `array` along `axis`, among `members`.
    pub fn cut(array: &HostArray, axis: usize, members: &Members) -> Result<HostArray> {
        let count = members.count();
        let mut shape = array.shape().to_vec();
        let divides = shape.get(axis).is_some_and(|size| size.is_multiple_of(count));
        ensure!(divides, "axis {axis} of {}{shape:?} does not divide among {count} ranks", array.dtype());
        shape[axis] /= count;
        let mut part = HostArray::zeros(&shape, array.dtype())?;
        // In memory, the ranks' parts take turns in runs of this many bytes.
        let run_bytes = (shape[axis..].iter().product::<usize>() * array.dtype().bytes()).max(1);
        let runs = array.bytes().chunks(run_bytes).skip(members.position).step_by(count);
        for (destination, run) in part.bytes_mut().chunks_mut(run_bytes).zip(runs) {
            destination.copy_from_slice(run);
        }
        Ok(part)
    }

    /// Like [`Self::whole`], and remembers the result, so that all readers share one gather.
    fn as_whole(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let whole = self.whole(tensor)?;
        if self.locals[tensor].split_axis.is_some() {
            self.gathered.insert(tensor.clone(), whole.clone());
        }
        Ok(whole)
    }

    /// This rank's part of `tensor` along `axis`, whose size must divide evenly.
    fn as_part(&mut self, tensor: &Tensor, axis: usize) -> Result<Tensor> {
        if self.locals[tensor].split_axis == Some(axis) {
            return Ok(self.locals[tensor].tensor.clone());
        }
        let whole = self.as_whole(tensor)?;
        let shape = self.local_shape(tensor, Some(axis));
        compute_dyn(tensor.name(), &shape, |index| {
            let mut source: Vec<Expr> = index.iter().map(Expr::from).collect();
            source[axis] = &source[axis] + &shape[axis] * self.party.members.position;
            whole.at(source)
        })
    }

    /// This rank's part of `tensor` along `split_axis`, or all of the tensor if there is no such axis.
    fn split_along(&mut self, tensor: &Tensor, split_axis: Option<usize>) -> Result<Tensor> {
        match split_axis {
            Some(axis) => self.as_part(tensor, axis),
            None => self.as_whole(tensor),
        }
    }

    /// The same index, in terms of the run-time sizes that this rank's arrays give.
    fn in_local_sizes(&self, index: &Index) -> Index {
        index.substitute_sizes(|name| self.split_sizes.get(name).cloned())
    }

    /// The length of each rank's part of `extent`, or `None` unless the extent is certain to divide evenly.
    fn part_of(&self, extent: &Index) -> Option<Index> {
        self.in_local_sizes(extent).exact_div(&self.party.count().into())
    }

    /// `extents` as this rank has them, with only a part along `split_axis`.
    fn local_extents(&self, extents: &[Index], split_axis: Option<usize>) -> Vec<Index> {
        let mut local: Vec<Index> = extents.iter().map(|extent| self.in_local_sizes(extent)).collect();
        if let Some(axis) = split_axis
            && let Some(part) = self.part_of(&extents[axis])
        {
            local[axis] = part;
        }
        local
    }

    fn local_shape(&self, tensor: &Tensor, split_axis: Option<usize>) -> Vec<Size> {
        self.local_extents(&tensor.extents(), split_axis).into_iter().map(Size::from).collect()
    }

    /// What this rank has of an input, a param or a constant.
    fn given(&self, tensor: &Tensor, split_axis: Option<usize>) -> Result<Local> {
        let shape = self.local_shape(tensor, split_axis);
        if shape == tensor.shape() {
            return Ok(Local { tensor: tensor.clone(), split_axis });
        }
        let stage = tensor.stage();
        let form = match (&stage.form, split_axis) {
            (Form::Param(Some(values)), Some(axis)) => {
                Form::Param(Some(Self::cut(values, axis, &self.party.members)?.into()))
            }
            (Form::Input, _) => Form::Input,
            _ => Form::Param(None),
        };
        let mut local = Stage::new(&stage.name, &shape, stage.dtypes.clone(), form);
        self.inherit(stage, &mut local);
        Ok(Local { tensor: local.into(), split_axis })
    }

    /// Gives `local` the requirements and the axis names of the stage `original`.
    fn inherit(&self, original: &Stage, local: &mut Stage) {
        for Requirement { slack, message } in &original.requirements {
            local.requirements.push(Requirement { slack: self.in_local_sizes(slack), message: message.clone() });
        }
        local.axis_names.clone_from(&original.axis_names);
        local.within = local.within.max(original.within);
    }
}

/// `splits` as a map, or an error unless its tensors are distinct and among `stages`.
fn requested_axes<'a>(stages: &[Tensor], splits: &'a [(Tensor, usize)]) -> Result<FxHashMap<&'a Tensor, usize>> {
    let stage_ids: FxHashSet<u64> = stages.iter().map(|tensor| tensor.stage().id).collect();
    let mut axes = FxHashMap::default();
    for (tensor, axis) in splits {
        ensure!(stage_ids.contains(&tensor.stage().id), "the outputs do not depend on {tensor}");
        ensure!(axes.insert(tensor, *axis).is_none(), "{tensor} is listed twice");
    }
    Ok(axes)
}

/// The first tensor of each stage that `outputs` or their gradients need. A stage comes after the stages that it reads.
fn stages_with_surrogates(outputs: &[Tensor]) -> Vec<Tensor> {
    let mut pending: Vec<&Tensor> = outputs.iter().collect();
    let mut stages = BTreeMap::new();
    while let Some(tensor) = pending.pop() {
        if stages.insert(tensor.stage().id, tensor.sibling(0)).is_none() {
            pending.extend(tensor.stage().inputs.iter().chain(&tensor.stage().surrogate));
        }
    }
    stages.into_values().collect()
}
