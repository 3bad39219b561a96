//! Rewrites one stage for this rank.

use tenweft_abi::plan::Reduce;
use tenweft_abi::{DType, Result};

use super::{Placed, Sharding};
use crate::Tensor;
use crate::code::{Builder, Kind};
use crate::collective::{Party, all_reduce, stacked};
use crate::index::{Index, Var};
use crate::op::Op;
use crate::size::Requirement;
use crate::stage::{Body, Combiner, Form, Piece, Read, Stage};

impl Sharding {
    /// One for each of the stage's tensors.
    pub(super) fn stage(&mut self, first: &Tensor) -> Result<Vec<Placed>> {
        let stage = first.stage();
        let is_kept = |input: &Tensor| self.placed[input].tensor == *input && self.placed[input].axis.is_none();
        if stage.inputs.iter().chain(&stage.surrogate).all(is_kept)
            && !stage.sizes().iter().any(|it| self.sizes.contains_key(it))
        {
            return Ok(first.siblings().into_iter().map(|tensor| Placed { tensor, axis: None }).collect());
        }
        self.rewritten(first)
    }

    fn rewritten(&mut self, first: &Tensor) -> Result<Vec<Placed>> {
        let stage = first.stage();
        let shared = self.choose_axis(stage);
        let axis = match &stage.form {
            Form::Update { .. } => shared.and_then(|own| self.updated_axis(stage, own)),
            _ => shared.filter(|&own| own < stage.shape.len()),
        };
        let form = self.form(stage, shared)?;
        let control = stage.control.as_ref().map(|body| self.body(stage, shared, body, None)).transpose()?;
        let written =
            stage.written.as_ref().map(|body| self.body(stage, shared, body, form_base(stage, &form))).transpose()?;
        let assertion = stage.assertion().map(|it| self.as_whole(it)).transpose()?;
        let surrogate = stage.surrogate.as_ref().map(|it| self.placed_as(it, axis)).transpose()?;
        let mut new = Stage::with_control(
            &stage.name,
            &self.shape(stage, axis),
            stage.dtypes.clone(),
            form,
            control,
            assertion.as_ref(),
        );
        (new.written, new.surrogate) = (written, surrogate);
        let mut new = self.like(stage, new);
        let tensors = match &stage.form {
            Form::Reduce { combiner, .. } if shared != axis => self.combined(stage, &new.into(), combiner)?,
            _ => {
                new.failure.clone_from(&stage.failure);
                Tensor::from(new).siblings()
            }
        };
        Ok(tensors.into_iter().map(|tensor| Placed { tensor, axis }).collect())
    }

    /// `new`, with the checks and the axis names of `old`.
    pub(super) fn like(&self, old: &Stage, mut new: Stage) -> Stage {
        let resized = |it: &Requirement| Requirement { slack: self.resized(&it.slack), message: it.message.clone() };
        new.requirements.extend(old.requirements.iter().map(resized));
        new.axis_names.clone_from(&old.axis_names);
        new
    }

    fn placed_as(&mut self, tensor: &Tensor, axis: Option<usize>) -> Result<Tensor> {
        if let Some(axis) = axis { self.as_part(tensor, axis) } else { self.as_whole(tensor) }
    }

    /// An index of the stage, over this rank's part of the `shared` axis.
    fn index(&self, stage: &Stage, shared: Option<usize>, index: &Index) -> Index {
        let Some(axis) = shared else { return self.resized(index) };
        let (var, part) = (Var(axis as u64), self.part_of(&stage.extents()[axis]).unwrap_or_default());
        self.resized(index).with(var, Index::from(var) + part * self.party.members.position)
    }

    fn form(&mut self, stage: &Stage, shared: Option<usize>) -> Result<Form> {
        let extents = self.extents(&stage.extents(), shared);
        Ok(match &stage.form {
            Form::Input | Form::Param(_) => unreachable!("`given` places those"),
            Form::Map(body) => Form::Map(self.body(stage, shared, body, None)?),
            Form::Reduce { body, combiner, .. } => Form::Reduce {
                extents: extents[stage.shape.len()..].to_vec(),
                body: self.body(stage, shared, body, None)?,
                combiner: combiner.clone(),
            },
            Form::Pieces { axis, pieces } => {
                let mut piece = |Piece { start, end, body }: &Piece| {
                    // A piece is all of one tensor, which its gradient relies on.
                    let parts =
                        body.reads().map(|read| self.placed_as(&read.tensor, shared)).collect::<Result<Vec<_>>>()?;
                    let all = |indices: &[Index]| indices.iter().map(|index| self.resized(index)).collect();
                    let read = |read: &Read| {
                        Kind::Read(Read { tensor: parts[0].clone(), indices: all(&read.indices), checks: Vec::new() })
                    };
                    let body = body.map(|leaf| leaf.map_leaf(Index::clone, read));
                    Ok(Piece { start: self.resized(start), end: self.resized(end), body })
                };
                Form::Pieces { axis: *axis, pieces: pieces.iter().map(&mut piece).collect::<Result<_>>()? }
            }
            Form::Update { base, dependences, target, body, .. } => {
                let axis = shared.and_then(|own| self.updated_axis(stage, own));
                let mut own = self.placed_as(base, axis)?;
                // It is changed in place, so it must be a new stage, which nothing else reads.
                if own == *base {
                    own = self.rewritten(base)?.remove(0).tensor;
                } else if axis != self.placed[base].axis {
                    own = own.copy(base.name())?;
                }
                let place = |(position, index)| self.index(stage, shared.filter(|_| Some(position) != axis), index);
                let target = target.iter().enumerate().map(place).collect();
                let body = self.body(stage, shared, body, Some((base, &own)))?;
                Form::Update { base: own, extents, dependences: dependences.clone(), target, body }
            }
            Form::Exchange { collective, party, sources } => Form::Exchange {
                collective: *collective,
                party: Party { purpose: party.purpose.map(|size| self.resized(size)), ..party.clone() },
                sources: sources.iter().map(|source| self.as_whole(source)).collect::<Result<_>>()?,
            },
        })
    }

    /// `base` is an update's, and what replaces it.
    fn body(
        &mut self,
        stage: &Stage,
        shared: Option<usize>,
        body: &Body,
        base: Option<(&Tensor, &Tensor)>,
    ) -> Result<Body> {
        let (mut builder, mut values) = (Builder::default(), Vec::new());
        for node in &body.nodes {
            let read = match &node.kind {
                Kind::Read(read) => Some(self.read(stage, shared, read, true, base)?),
                Kind::Lookup(read, _) => Some(self.read(stage, shared, read, false, base)?),
                _ => None,
            };
            values.push(builder.copy(node, &values, |builder, leaf| {
                let own =
                    || leaf.kind.map_leaf(|index| self.index(stage, shared, index), |read| Kind::Read(read.clone()));
                builder.push(leaf.dtype, read.map_or_else(own, Kind::Read))
            }));
        }
        Ok(builder.finish(body.results.iter().map(|result| values[result.0]).collect()))
    }

    /// A lookup's offset is one into the whole tensor, so only a read that `is_fixed` can be of a part.
    fn read(
        &mut self,
        stage: &Stage,
        shared: Option<usize>,
        read: &Read,
        is_fixed: bool,
        base: Option<(&Tensor, &Tensor)>,
    ) -> Result<Read> {
        let all = |indices: &[Index]| indices.iter().map(|index| self.index(stage, shared, index)).collect::<Vec<_>>();
        let (mut indices, checks, placed) = (all(&read.indices), all(&read.checks), self.placed[&read.tensor].clone());
        let within = shared.filter(|_| is_fixed).and_then(|axis| self.within_part(stage, axis, read)).zip(placed.axis);
        let tensor = match base {
            Some((old, new)) if *old == read.tensor => new.clone(),
            _ if within.is_some() => placed.tensor,
            _ => self.as_whole(&read.tensor)?,
        };
        within.into_iter().for_each(|(index, axis)| indices[axis] = index);
        Ok(Read { tensor, indices, checks })
    }

    /// The tensors of `old`, from each rank's `partial` results.
    fn combined(&self, old: &Stage, partial: &Tensor, combiner: &Combiner) -> Result<Vec<Tensor>> {
        // Their results have one shape even if their parts of the reduced axis are not equal.
        let party = self.party.noting("over parts ".to_owned(), partial.stage().extents()[partial.rank()..].to_vec());
        let reduce = combiner.op().and_then(|op| match op {
            Op::Add => Some(Reduce::Sum),
            Op::Mul => Some(Reduce::Product),
            Op::Max => Some(Reduce::Max),
            Op::Min => Some(Reduce::Min),
            _ => None,
        });
        if let Some(reduce) = reduce.filter(|_| old.failure.is_none() && partial.dtype() != DType::Bool) {
            return Ok(vec![all_reduce(partial, reduce, &party)?]);
        }
        let (mut builder, mut indices) = (Builder::default(), Index::axes(partial.rank() + 1));
        indices.rotate_right(1);
        let mut read = |own: &Tensor| {
            let read = Read { tensor: stacked(own, &party)?, indices: indices.clone(), checks: Vec::new() };
            Ok(builder.push(own.dtype(), Kind::Read(read)))
        };
        let values = partial.siblings().iter().map(&mut read).collect::<Result<_>>()?;
        let form = Form::Reduce {
            extents: vec![self.party.count().into()],
            body: builder.finish(values),
            combiner: combiner.clone(),
        };
        let mut stage = Stage::new(&old.name, partial.shape(), old.dtypes.clone(), form);
        stage.failure.clone_from(&old.failure);
        Ok(Tensor::from(stage).siblings())
    }
}

/// An update's base, and that of the form which replaces it.
fn form_base<'a>(old: &'a Stage, new: &'a Form) -> Option<(&'a Tensor, &'a Tensor)> {
    if let (Form::Update { base, .. }, Form::Update { base: own, .. }) = (&old.form, new) {
        Some((base, own))
    } else {
        None
    }
}
