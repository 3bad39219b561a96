//! Rewrites a graph into one rank's part of it, with the communication that this needs.
//!
//! Each tensor is either whole on every rank, or split evenly along one axis. A stage runs on a part of one of its own
//! axes, if that lets it read split tensors where they lie ([`choice`]); what it cannot read so is gathered.

mod choice;
mod stage;

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::plan::Members;
use tenweft_abi::{Error, HostArray, Result, ensure, list};

use crate::collective::{Party, all_gather};
use crate::index::Index;
use crate::stage::{Form, Stage};
use crate::{Expr, Size, Tensor, compute_dyn};

/// What a rank has of a tensor.
#[derive(Clone)]
struct Placed {
    tensor: Tensor,
    /// `None` if it is whole.
    axis: Option<usize>,
}

/// One rank's version of each tensor of a graph.
#[derive(Clone)]
pub struct Sharding {
    party: Party,
    placed: FxHashMap<Tensor, Placed>,
    /// The split tensors that have been gathered.
    gathered: FxHashMap<Tensor, Tensor>,
    /// Each run-time size that is split, as a multiple of that of a part.
    sizes: FxHashMap<Arc<str>, Index>,
}

impl Sharding {
    /// `splits` gives some tensors, each with the axis along which it is split.
    pub fn new(outputs: &[Tensor], splits: &[(Tensor, usize)], members: &Members) -> Result<Self> {
        let (count, stages) = (members.count(), stages_with_surrogates(outputs));
        let (placed, gathered, sizes) = Default::default();
        let names = list(splits.iter().map(|(tensor, _)| format!("`{}`", tensor.name())));
        let party = Party::from(members)
            .noting(format!("with {names} split along "), splits.iter().map(|it| it.1.into()).collect());
        let mut own = Self { party, placed, gathered, sizes };
        let (mut axes, needed): (_, FxHashSet<u64>) =
            (FxHashMap::default(), stages.iter().map(|it| it.stage().id).collect());
        for (tensor, axis) in splits {
            ensure!(needed.contains(&tensor.stage().id), "the outputs do not depend on {tensor}");
            ensure!(axes.insert(tensor, *axis).is_none(), "{tensor} is listed twice");
            if let Some(name) = tensor.shape()[*axis].name().filter(|_| count > 1) {
                own.sizes.insert(name.clone(), Index::size(&format!("{name}/{count}")) * count);
            }
        }
        for (tensor, axis) in splits {
            let size = tensor.shape()[*axis].index();
            ensure!(
                own.part_of(size).is_some(),
                "axis {axis} of {tensor} must be a multiple of {count}, or a run-time size alone"
            );
        }
        for first in stages {
            let wanted = |tensor: &Tensor| axes.get(tensor).copied();
            let made =
                if first.stage().is_given() { vec![own.given(&first, wanted(&first))?] } else { own.stage(&first)? };
            for (tensor, placed) in first.siblings().into_iter().zip(made) {
                own.placed.insert(tensor.clone(), placed);
                if let Some(axis) = wanted(&tensor) {
                    let placed = Placed { tensor: own.as_part(&tensor, axis)?, axis: Some(axis) };
                    own.placed.insert(tensor, placed);
                }
            }
        }
        Ok(own)
    }

    /// What this rank has of a tensor, and the axis along which that is a part. An input need not be in the graph.
    pub fn local(&self, tensor: &Tensor) -> Result<(Tensor, Option<usize>)> {
        let placed = match self.placed.get(tensor) {
            Some(placed) => placed.clone(),
            None if tensor.stage().is_given() => self.given(tensor, None)?,
            None => return Err(Error::invalid(format!("{tensor} is not in the graph that was sharded"))),
        };
        Ok((placed.tensor, placed.axis))
    }

    /// All of a tensor.
    pub fn whole(&self, tensor: &Tensor) -> Result<Tensor> {
        match (self.local(tensor)?, self.gathered.get(tensor)) {
            (_, Some(whole)) => Ok(whole.clone()),
            ((own, None), _) => Ok(own),
            ((own, Some(axis)), _) => all_gather(&own, axis, &self.party),
        }
    }

    /// This rank's part of an array along an axis.
    pub fn cut(&self, array: &HostArray, axis: usize) -> Result<HostArray> {
        let (mut shape, count) = (array.shape().to_vec(), self.party.count());
        let divides = shape.get(axis).is_some_and(|size| size.is_multiple_of(count));
        ensure!(divides, "axis {axis} of {}{shape:?} does not divide among {count} ranks", array.dtype());
        shape[axis] /= count;
        let mut part = HostArray::zeros(&shape, array.dtype())?;
        let run = (shape[axis..].iter().product::<usize>() * array.dtype().bytes()).max(1);
        let runs = array.bytes().chunks(run).skip(self.party.members.position).step_by(count);
        part.bytes_mut().chunks_mut(run).zip(runs).for_each(|(to, from)| to.copy_from_slice(from));
        Ok(part)
    }

    /// [`Self::whole`], with one gather for all readers.
    fn as_whole(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let whole = self.whole(tensor)?;
        self.gathered.extend(self.placed[tensor].axis.map(|_| (tensor.clone(), whole.clone())));
        Ok(whole)
    }

    /// This rank's part of a tensor along an axis that divides.
    fn as_part(&mut self, tensor: &Tensor, axis: usize) -> Result<Tensor> {
        if self.placed[tensor].axis == Some(axis) {
            return Ok(self.placed[tensor].tensor.clone());
        }
        let (whole, shape) = (self.as_whole(tensor)?, self.shape(tensor.stage(), Some(axis)));
        compute_dyn(tensor.name(), &shape, |index| {
            let mut index: Vec<Expr> = index.iter().map(Expr::from).collect();
            index[axis] = &index[axis] + &shape[axis] * self.party.members.position;
            whole.at(index)
        })
    }

    fn resized(&self, index: &Index) -> Index {
        index.substitute_sizes(|name| self.sizes.get(name).cloned())
    }

    /// `None` unless the extent is certain to divide.
    fn part_of(&self, extent: &Index) -> Option<Index> {
        self.resized(extent).exact_div(&self.party.count().into())
    }

    /// All `extents`, or with a part of the one along `axis`.
    fn extents(&self, extents: &[Index], axis: Option<usize>) -> Vec<Index> {
        let own = |(position, extent)| {
            self.part_of(extent).filter(|_| Some(position) == axis).unwrap_or_else(|| self.resized(extent))
        };
        extents.iter().enumerate().map(own).collect()
    }

    fn shape(&self, stage: &Stage, axis: Option<usize>) -> Vec<Size> {
        let whole: Vec<Index> = stage.shape.iter().map(|size| size.index().clone()).collect();
        self.extents(&whole, axis).into_iter().map(Size::from).collect()
    }

    fn given(&self, tensor: &Tensor, axis: Option<usize>) -> Result<Placed> {
        let (stage, shape) = (tensor.stage(), self.shape(tensor.stage(), axis));
        if shape == tensor.shape() {
            return Ok(Placed { tensor: tensor.clone(), axis });
        }
        let form = match (&stage.form, stage.values().zip(axis)) {
            (_, Some((values, axis))) => Form::Param(Some(self.cut(values, axis)?.into())),
            (Form::Input, _) => Form::Input,
            _ => Form::Param(None),
        };
        Ok(Placed {
            tensor: self.like(stage, Stage::new(&stage.name, &shape, stage.dtypes.clone(), form)).into(),
            axis,
        })
    }
}

/// The first tensor of each stage that `outputs` or their gradients need, after those that it reads.
fn stages_with_surrogates(outputs: &[Tensor]) -> Vec<Tensor> {
    let (mut pending, mut stages) = (outputs.iter().collect::<Vec<_>>(), std::collections::BTreeMap::new());
    while let Some(tensor) = pending.pop() {
        if stages.insert(tensor.stage().id, tensor.siblings().swap_remove(0)).is_none() {
            pending.extend(tensor.stage().inputs.iter().chain(&tensor.stage().surrogate));
        }
    }
    stages.into_values().collect()
}
