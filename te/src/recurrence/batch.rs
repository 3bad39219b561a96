//! Computes stages of a step for all steps at once, outside the recurrence, by giving them an axis for the step.
//!
//! ```text
//! in each step:    y[i] = sum over k of row[k] * w[k, i]
//! stacked:         ys[t, i] = sum over k of xs[t, k] * w[k, i]
//! summed:          total[i] = sum over t and k of xs[t, k] * w[k, i]
//! ```

use rustc_hash::FxHashMap;

use super::RecurrenceId;
use super::open::{Open, stages_behind};
use crate::code::Kind;
use crate::index::{Index, Var};
use crate::op::Op;
use crate::stage::{Body, Combiner, Form, Piece, Stage, copying};
use crate::{Size, Tensor};

/// Whether a [`Batcher`] can give `stage` of the recurrence `id` one more axis.
pub(super) fn can_batch(id: RecurrenceId, stage: &Stage) -> bool {
    stage.within == Some(id) && matches!(stage.form, Form::Map(_) | Form::Reduce { .. } | Form::Pieces { .. })
}

/// Whether [`Batcher::summed`] takes `stage`.
pub(super) fn can_sum(id: RecurrenceId, stage: &Stage) -> bool {
    let is_sum = matches!(&stage.form, Form::Reduce { combiner, .. } if combiner.is_sum());
    let is_plain = stage.control.is_none() && stage.surrogate.is_none();
    stage.within == Some(id) && is_plain && (is_sum || matches!(stage.form, Form::Map(_)))
}

pub(super) struct Batcher {
    id: RecurrenceId,
    length: Size,
    /// For tensors of the step, a tensor with a row for each step.
    pub stacks: FxHashMap<Tensor, Tensor>,
}

impl Batcher {
    /// A batcher that knows the sequences of `open`.
    pub fn new(open: &Open) -> Self {
        let stacks = open.sequences.iter().map(|sequence| (sequence.row.clone(), sequence.whole.clone())).collect();
        Self { id: open.id, length: open.length.clone(), stacks }
    }

    /// The values of `tensor` in all steps. The stages between it and the known stacks must pass [`can_batch`].
    pub fn stacked(&mut self, tensor: &Tensor) -> Tensor {
        if !self.id.contains(tensor) {
            let shape = [std::slice::from_ref(&self.length), tensor.shape()].concat();
            let body = self.with_step_axis(copying(tensor).bodies()[0], 0);
            return Stage::new(tensor.name(), &shape, vec![tensor.dtype()], Form::Map(body)).into();
        }
        self.add_stacks(std::slice::from_ref(tensor));
        self.stacks[tensor].clone()
    }

    /// The sum of `term` over all steps, as one reduction. The term must pass [`can_sum`].
    pub fn summed(&mut self, term: &Tensor) -> Tensor {
        let stage = term.stage();
        self.add_stacks(&Vec::from_iter(stage.sources().cloned()));
        let mut extents = stage.extents().split_off(term.rank());
        extents.insert(0, self.length.index().clone());
        let body = self.with_step_axis(stage.written_body().expect("a term has a body"), term.rank());
        let form = Form::Reduce { extents, body, combiner: Combiner::of(Op::Add, term.dtype()) };
        let mut sum = Stage::with_control(term.name(), term.shape(), vec![term.dtype()], form, None, stage.assertion());
        sum.requirements = [&stage.requirements[..], &self.length.requirements].concat();
        sum.into()
    }

    fn add_stacks(&mut self, roots: &[Tensor]) {
        for first in stages_behind(roots, &|tensor| self.id.contains(tensor) && !self.stacks.contains_key(tensor)) {
            let stack = Tensor::from(self.stacked_stage(first.stage()));
            self.stacks.extend(first.siblings().into_iter().zip(stack.siblings()));
        }
    }

    fn stacked_stage(&self, stage: &Stage) -> Stage {
        let batched = |body: &Body| self.with_step_axis(body, 0);
        let form = match &stage.form {
            Form::Map(plain) => Form::Map(batched(stage.written.as_ref().unwrap_or(plain))),
            Form::Reduce { extents, body: plain, combiner } => {
                let body = batched(stage.written.as_ref().unwrap_or(plain));
                Form::Reduce { extents: extents.clone(), body, combiner: combiner.clone() }
            }
            Form::Pieces { axis, pieces } => {
                let batched_piece = |piece: &Piece| Piece {
                    start: piece.start.clone(),
                    end: piece.end.clone(),
                    body: batched(&piece.body),
                };
                Form::Pieces { axis: axis + 1, pieces: pieces.iter().map(batched_piece).collect() }
            }
            _ => unreachable!("`can_batch` refuses other forms"),
        };
        let shape = [std::slice::from_ref(&self.length), &stage.shape].concat();
        let control = stage.control.as_ref().map(batched);
        let mut stack =
            Stage::with_control(&stage.name, &shape, stage.dtypes.clone(), form, control, stage.assertion());
        stack.requirements.extend_from_slice(&stage.requirements);
        if !stage.axis_names.is_empty() && !stage.axis_names.iter().any(|name| name == "step") {
            stack.axis_names = [&["step".to_owned()], &stage.axis_names[..]].concat();
        }
        stack.surrogate = stage.surrogate.as_ref().and_then(|surrogate| self.stacks.get(surrogate)).cloned();
        stack
    }

    /// `body` with a new axis for the step at `position`, and with stacks in place of the step's tensors.
    fn with_step_axis(&self, body: &Body, position: usize) -> Body {
        let step = Var(position as u64);
        let moved_up = |index: &Index| index.substitute(|var| (var >= step).then(|| Var(var.0 + 1).into()));
        body.map(|leaf| {
            leaf.map_leaf(moved_up, |read| {
                let mut read = read.map_indices(&moved_up);
                if let Some(stack) = self.stacks.get(&read.tensor) {
                    read.tensor = stack.clone();
                    read.indices.insert(0, step.into());
                }
                Kind::Read(read)
            })
        })
    }
}
