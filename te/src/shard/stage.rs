//! Rewrites one stage for this rank.
//!
//! Along the partitioned axis, the stage's variable counts from the start of this rank's part. On rank 1 of 4, with `x`
//! split and `b` whole:
//!
//! ```text
//! y[i] = x[i] + b[i] + x[0], for i < 32    =>    y[i] = x_part[i] + b[i + 8] + all_gather(x_part)[0], for i < 8
//! ```
//!
//! If the partitioned axis is a reduced axis, each rank gets partial results, which a collective combines.

use rustc_hash::FxHashMap;
use tenweft_abi::plan::Reduce;
use tenweft_abi::{DType, Result, ensure};

use super::{Local, Sharding};
use crate::Tensor;
use crate::code::{Builder, Kind};
use crate::collective::{Party, all_reduce, stacked};
use crate::index::{Index, Var};
use crate::op::Op;
use crate::stage::{Body, Combiner, Form, Piece, Read, Stage};

impl Sharding {
    /// What this rank has of each tensor of a computed stage, whose first tensor is `first`.
    pub(super) fn computed(&mut self, first: &Tensor) -> Result<Vec<Local>> {
        let stage = first.stage();
        let is_unchanged =
            |input: &Tensor| self.locals[input].tensor == *input && self.locals[input].split_axis.is_none();
        if stage.inputs.iter().chain(&stage.surrogate).all(is_unchanged)
            && !stage.sizes().iter().any(|size| self.split_sizes.contains_key(size))
        {
            return Ok(first.siblings().into_iter().map(|tensor| Local { tensor, split_axis: None }).collect());
        }
        self.rewritten(first)
    }

    /// Like [`Self::computed`], but always makes a new stage.
    fn rewritten(&mut self, first: &Tensor) -> Result<Vec<Local>> {
        let stage = first.stage();
        let partitioned_axis = self.choose_axis(stage);
        let split_axis = match (partitioned_axis, &stage.form) {
            (Some(axis), Form::Update { .. }) => self.updated_axis(stage, axis),
            (Some(axis), _) if axis < stage.shape.len() => Some(axis),
            _ => None,
        };
        let mut rewriter = Rewriter { sharding: self, stage, partitioned_axis, split_axis, local_base: None };
        let mut local = rewriter.local_stage(first)?;
        let tensors = match &stage.form {
            Form::Reduce { combiner, .. } if partitioned_axis != split_axis => {
                self.combined(stage, &local.into(), combiner)?
            }
            _ => {
                local.failure.clone_from(&stage.failure);
                ensure!(
                    stage.assigns.is_none(),
                    "{first} is an assignment: shard its value, and assign this rank's part"
                );
                Tensor::from(local).siblings()
            }
        };
        Ok(tensors.into_iter().map(|tensor| Local { tensor, split_axis }).collect())
    }

    /// The tensors of the reduction `original`, from each rank's `partial` results.
    fn combined(&self, original: &Stage, partial: &Tensor, combiner: &Combiner) -> Result<Vec<Tensor>> {
        // The partial results have one shape even if the ranks' parts of the reduced axis are not equal, so the purpose
        // names those parts, for the ranks to compare.
        let party = self.party.noting("over parts ".to_owned(), partial.stage().extents().split_off(partial.rank()));
        if let Some(reduce) = as_collective(combiner)
            && original.failure.is_none()
            && partial.dtype() != DType::Bool
        {
            return Ok(vec![all_reduce(partial, reduce, &party)?]);
        }
        // Otherwise each rank gathers all partial results, and reduces over the ranks, which are the new stage's last
        // axis.
        let mut indices = Index::axes(partial.rank() + 1);
        indices.rotate_right(1);
        let mut builder = Builder::default();
        let mut tuple = Vec::new();
        for tensor in partial.siblings() {
            tuple.push(builder.push_read(Read::unchecked(stacked(&tensor, &party)?, indices.clone())));
        }
        let extents = vec![self.party.count().into()];
        let form = Form::Reduce { extents, body: builder.finish(tuple), combiner: combiner.clone() };
        let mut stage = Stage::new(&original.name, partial.shape(), original.dtypes.clone(), form);
        stage.failure.clone_from(&original.failure);
        Ok(Tensor::from(stage).siblings())
    }
}

/// The reduction that a collective does in place of `combiner`, if there is one.
fn as_collective(combiner: &Combiner) -> Option<Reduce> {
    match combiner.op()? {
        Op::Add => Some(Reduce::Sum),
        Op::Mul => Some(Reduce::Product),
        Op::Max => Some(Reduce::Max),
        Op::Min => Some(Reduce::Min),
        _ => None,
    }
}

/// Makes this rank's version of one stage.
struct Rewriter<'a> {
    sharding: &'a mut Sharding,
    stage: &'a Stage,
    /// The axis of the stage of which this rank runs only its part.
    partitioned_axis: Option<usize>,
    /// The axis of the stage's tensors along which they come out split.
    split_axis: Option<usize>,
    /// For an update, the tensor that replaces its base, once that tensor is made.
    local_base: Option<Tensor>,
}

impl Rewriter<'_> {
    /// `first` is the first tensor of the original stage.
    fn local_stage(&mut self, first: &Tensor) -> Result<Stage> {
        let stage = self.stage;
        let form = self.form()?;
        let control = stage.control.as_ref().map(|body| self.body(body)).transpose()?;
        let written = stage.written.as_ref().map(|body| self.body(body)).transpose()?;
        let assertion = stage.assertion().map(|assertion| self.sharding.as_whole(assertion)).transpose()?;
        let surrogate = match &stage.surrogate {
            Some(surrogate) => Some(self.sharding.split_along(surrogate, self.split_axis)?),
            None => None,
        };
        let shape = self.sharding.local_shape(first, self.split_axis);
        let mut local =
            Stage::with_control(&stage.name, &shape, stage.dtypes.clone(), form, control, assertion.as_ref());
        local.written = written;
        local.surrogate = surrogate;
        local.is_partial_product = stage.is_partial_product;
        self.sharding.inherit(stage, &mut local);
        Ok(local)
    }

    fn form(&mut self) -> Result<Form> {
        let stage = self.stage;
        let mut extents = self.sharding.local_extents(&stage.extents(), self.partitioned_axis);
        Ok(match &stage.form {
            Form::Input | Form::Param(_) => unreachable!("`Sharding::given` places a given tensor"),
            Form::Map(body) => Form::Map(self.body(body)?),
            Form::Reduce { body, combiner, .. } => Form::Reduce {
                extents: extents.split_off(stage.shape.len()),
                body: self.body(body)?,
                combiner: combiner.clone(),
            },
            Form::Pieces { axis, pieces } => {
                let pieces = pieces.iter().map(|piece| self.piece(piece)).collect::<Result<_>>()?;
                Form::Pieces { axis: *axis, pieces }
            }
            Form::Update { base, dependences, target, body, .. } => {
                let base = self.private_base(base)?;
                self.local_base = Some(base.clone());
                let target = self.target(target);
                Form::Update { base, extents, dependences: dependences.clone(), target, body: self.body(body)? }
            }
            Form::Exchange { collective, party, sources } => {
                let purpose = party.purpose.map(|size| self.sharding.in_local_sizes(size));
                let sources = sources.iter().map(|source| self.sharding.as_whole(source)).collect::<Result<_>>()?;
                Form::Exchange { collective: *collective, party: Party { purpose, ..party.clone() }, sources }
            }
            Form::StepInput | Form::Recurrence(_) | Form::Last { .. } | Form::Stack(_) => self.form_of_recurrence()?,
        })
    }

    /// Every rank runs a recurrence whole, on operands that are gathered before it.
    fn form_of_recurrence(&mut self) -> Result<Form> {
        let mut wholes = FxHashMap::default();
        for input in &self.stage.inputs {
            wholes.insert(input, self.sharding.as_whole(input)?);
        }
        let mut form = self.stage.form.mapped(&Body::clone, &|tensor| wholes[tensor].clone());
        if let Form::Recurrence(recurrence) = &mut form {
            recurrence.length = self.sharding.in_local_sizes(&recurrence.length);
        }
        Ok(form)
    }

    /// A piece reads all of one tensor, which its gradient relies on. So that tensor is split as the stage is.
    fn piece(&mut self, piece: &Piece) -> Result<Piece> {
        let mut body = piece.body.clone();
        if let Some(read) = piece.body.reads().next() {
            let part = self.sharding.split_along(&read.tensor, self.split_axis)?;
            let indices: Vec<Index> = read.indices.iter().map(|index| self.sharding.in_local_sizes(index)).collect();
            body = body.map_reads(&mut |_| Read::unchecked(part.clone(), indices.clone()));
        }
        Ok(Piece {
            start: self.sharding.in_local_sizes(&piece.start),
            end: self.sharding.in_local_sizes(&piece.end),
            body,
        })
    }

    /// This rank's version of an update's `base`. It is changed in place, so it must be a new stage that nothing else
    /// reads.
    fn private_base(&mut self, base: &Tensor) -> Result<Tensor> {
        let local = self.sharding.split_along(base, self.split_axis)?;
        if local == *base {
            Ok(self.sharding.rewritten(base)?.remove(0).tensor)
        } else if self.split_axis != self.sharding.locals[base].split_axis {
            local.copy(base.name())
        } else {
            Ok(local)
        }
    }

    /// The target of an update. Along the split axis, it already counts from the start of this rank's part.
    fn target(&self, target: &[Index]) -> Vec<Index> {
        let mut local: Vec<Index> = target.iter().map(|index| self.index(index)).collect();
        if let Some(axis) = self.split_axis {
            local[axis] = self.sharding.in_local_sizes(&target[axis]);
        }
        local
    }

    /// An index of the original stage, in terms of the axes of the local stage.
    fn index(&self, index: &Index) -> Index {
        let index = self.sharding.in_local_sizes(index);
        let Some(axis) = self.partitioned_axis else { return index };
        let part_length = self.sharding.part_of(&self.stage.extents()[axis]).unwrap_or_default();
        index.with(Var(axis as u64), Index::axis(axis) + part_length * self.sharding.party.members.position)
    }

    fn body(&mut self, body: &Body) -> Result<Body> {
        let mut builder = Builder::default();
        let mut copies = Vec::new();
        for node in &body.nodes {
            // A lookup's offset counts in the whole tensor, so only a plain read can be of a part.
            let local_read = match &node.kind {
                Kind::Read(read) => Some(self.read(read, self.partitioned_axis)?),
                Kind::Lookup(read, _) => Some(self.read(read, None)?),
                _ => None,
            };
            copies.push(builder.copy(node, &copies, |builder, leaf| {
                let read = |original: &Read| Kind::Read(local_read.unwrap_or_else(|| original.clone()));
                builder.push(leaf.dtype, leaf.kind.map_leaf(|index| self.index(index), read))
            }));
        }
        Ok(builder.finish_copy(body, &copies))
    }

    /// A read of this rank's part, if `read` is local along `local_axis`, and else a read of the whole tensor.
    fn read(&mut self, read: &Read, local_axis: Option<usize>) -> Result<Read> {
        let mut local_read = read.map_indices(&|index| self.index(index));
        let Local { tensor: part, split_axis } = self.sharding.locals[&read.tensor].clone();
        let index_in_part = local_axis.and_then(|axis| self.sharding.index_in_part(self.stage, axis, read));
        local_read.tensor = match (&self.stage.form, &self.local_base) {
            (Form::Update { base, .. }, Some(local_base)) if *base == read.tensor => local_base.clone(),
            _ if index_in_part.is_some() => part,
            _ => self.sharding.as_whole(&read.tensor)?,
        };
        if let (Some(index), Some(axis)) = (index_in_part, split_axis) {
            local_read.indices[axis] = index;
        }
        Ok(local_read)
    }
}
