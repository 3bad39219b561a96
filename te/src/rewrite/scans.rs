//! Makes a few long scans out of stages that have a thread for each element. With runs of 16 elements:
//!
//! ```text
//! y[i] = y[i - 1] + x[i]          totals[r] = sum over k < 16 of x[16 * r + k]
//!                                 before    = the scan of totals, made in the same way
//!                                 y[i]      = before[i / 16 - 1] + sum over k <= i % 16 of x[i - i % 16 + k]
//! ```
//!
//! That groups the elements in another way, so the scan's operation must be associative.

use tenweft_abi::{DType, Result};

use super::code::code;
use super::{Dataflow, Replacements};
use crate::code::{Builder, Kind, Value};
use crate::contraction_order::expected_volume;
use crate::index::{Index, Int};
use crate::op::Op;
use crate::stage::{Dependence, Form, Read, Stage};
use crate::{Expr, Size, Tensor};

/// The elements in a run. Each result loads that many, which neighbouring threads share in a cache.
const RUN: Int = 16;
/// One thread scans this many elements in about the time of the two launches that a further level takes.
const MAX_SERIAL_LENGTH: Int = 128;
/// This many lines have enough threads for a GPU as they are.
const BUSY_LINES: f64 = (1 << 15) as f64;
/// What a run-time length without a hint is prepared for, since too few levels cost far more than too many.
const UNKNOWN_LENGTH: Int = 1 << 18;

/// A scan by one associative operation.
struct Scan<'a> {
    stage: &'a Stage,
    axis: usize,
    op: Op,
}

pub(super) fn find_replacements(graph: &Dataflow) -> Result<Replacements> {
    let mut replacements = Replacements::default();
    for tensor in &graph.stages {
        let Some((scan, source)) = Scan::of(tensor.stage()) else { continue };
        let mut extents = tensor.extents();
        let length = extents.remove(scan.axis).expected(UNKNOWN_LENGTH);
        if expected_volume(&extents) < BUSY_LINES && length > MAX_SERIAL_LENGTH {
            replacements.insert(tensor.clone(), scan.by_levels(source, length)?);
        }
    }
    Ok(replacements)
}

impl<'a> Scan<'a> {
    /// The scan that the stage is, and the tensor that it scans.
    fn of(stage: &'a Stage) -> Option<(Self, &'a Tensor)> {
        let Form::Update { base, dependences, target, body, .. } = &stage.form else { return None };
        let axis = dependences.iter().position(|&dependence| dependence == Dependence::Carried)?;
        let Kind::Apply(Op::Select, sides) = &body.nodes[body.results[0].0].kind else { return None };
        let [has_previous, combined, current] = sides[..] else { return None };
        let Kind::Apply(op, operands) = &body.nodes[combined.0].kind else { return None };

        let element = Index::axes(stage.shape.len());
        let mut previous = element.clone();
        previous[axis] = &previous[axis] - 1;
        let reads_base_at = |value: Value, indices: &[Index]| match &body.nodes[value.0].kind {
            Kind::Read(read) => read.tensor == *base && read.indices == indices,
            _ => false,
        };
        let is_scan = *target == element
            && stage.extents() == base.extents()
            && stage.control.is_none()
            && body.nodes[has_previous.0].kind == Kind::Holds(previous[axis].clone())
            && reads_base_at(current, &element)
            && operands.contains(&current)
            && operands.iter().any(|&operand| reads_base_at(operand, &previous));
        // Another order of a product of floats could overflow.
        let is_associative = match op {
            Op::Mul => !stage.dtypes[0].is_float(),
            _ => matches!(op, Op::Add | Op::Max | Op::Min | Op::And | Op::Or | Op::Xor),
        };
        (is_scan && is_associative).then_some((Self { stage, axis, op: *op }, base))
    }

    /// The scan of `source`, whose lines are expected to have this `length`.
    fn by_levels(&self, source: &Tensor, mut length: Int) -> Result<Tensor> {
        let mut levels = Vec::new();
        // `source` was the scan's private copy. Nothing changes it in place any more, so any stage may read it.
        let mut top = source.clone();
        while length > MAX_SERIAL_LENGTH {
            let totals = self.totals(&top);
            levels.push(std::mem::replace(&mut top, totals));
            length /= RUN;
        }
        let combine = |before, element| Expr::apply(self.op, &[before, element]);
        let mut scanned = crate::scan(&format!("{}_top", self.stage.name), &top, self.axis as isize, combine)?;
        for level in levels.iter().rev() {
            scanned = self.finished(level, &scanned);
        }
        Ok(scanned)
    }

    /// The combination of each run of `source` that has elements after it. Those runs are all whole.
    fn totals(&self, source: &Tensor) -> Tensor {
        let run = Index::axis(self.axis);
        let body = code(|builder| {
            let mut total = None;
            for position in 0..RUN {
                let element = self.element(builder, source, &run * RUN + position, Vec::new());
                builder.gather(self.op, &mut total, element);
            }
            total.expect("a run has elements")
        });
        let mut shape = source.shape().to_vec();
        shape[self.axis] = Size::from((shape[self.axis].index() - 1).greater(0).floor_div(RUN));
        Stage::new(&format!("{}_totals", self.stage.name), &shape, vec![source.dtype()], Form::Map(body)).into()
    }

    /// The scan of `source`, from the scan of its totals.
    fn finished(&self, source: &Tensor, scanned_totals: &Tensor) -> Tensor {
        let dtype = source.dtype();
        let run = Index::axis(self.axis).floor_div(RUN);
        let position_in_run = Index::axis(self.axis).floor_mod(RUN);
        let body = code(|builder| {
            let mut total = self.element(builder, source, &run * RUN, Vec::new());
            for position in 1..RUN {
                let is_due = &position_in_run - position;
                let element = self.element(builder, source, &run * RUN + position, vec![is_due.clone()]);
                let combined = builder.binary(self.op, total, element);
                let is_due = builder.push(DType::Bool, Kind::Holds(is_due));
                total = builder.apply(Op::Select, dtype, &[is_due, combined, total]);
            }
            let before = self.element(builder, scanned_totals, &run - 1, vec![&run - 1]);
            let combined = builder.binary(self.op, before, total);
            let has_runs_before = builder.push(DType::Bool, Kind::Holds(&run - 1));
            builder.apply(Op::Select, dtype, &[has_runs_before, combined, total])
        });
        Stage::new(&self.stage.name, source.shape(), vec![dtype], Form::Map(body)).into()
    }

    /// Adds a read of `tensor` in the line of the stage's own element.
    fn element(&self, builder: &mut Builder<Read>, tensor: &Tensor, position: Index, checks: Vec<Index>) -> Value {
        let mut indices = Index::axes(tensor.rank());
        indices[self.axis] = position;
        builder.push_read(Read { tensor: tensor.clone(), indices, checks })
    }
}
