//! Rewrites a reduction as two, for the schedule primitive `rfactor`.
//!
//! ```text
//! y[i] = sum over k < 100 of x[i, k]
//!
//! partial[i, lane] = sum over step < 13 of x[i, 8 * step + lane], or 0 where 8 * step + lane >= 100
//! y[i]             = sum over lane < 8 of partial[i, lane]
//! ```
//!
//! The order of the terms changes, which a [`Combiner`] allows.

use tenweft_abi::{DType, Result, bail};

use super::{Body, Combiner, Form, Read, Stage};
use crate::code::{Builder, Kind};
use crate::compute::{MAX_RANK, valid_shape};
use crate::index::Index;
use crate::op::Op;
use crate::{Size, Tensor};

/// Rules and rewrites factor a reduction only if its rank is below this, which leaves room for the axis that factoring adds.
pub const FACTORED_RANK_LIMIT: usize = MAX_RANK - 1;

/// Gives a stage of partial results called `name`, and a stage that combines them into what `stage` computes.
///
/// `new_axes` are the names and extents of the axes that replace those which `stage` reduces. The first new axis
/// goes into the partial results' shape at `position`. `old_axes` has each axis of `stage` in terms of the partial
/// stage's axes, and must reach every point exactly once where all `conditions` hold.
pub fn factor_reduction(
    stage: &Stage,
    name: &str,
    new_axes: &[(String, Index)],
    position: usize,
    old_axes: &[Index],
    conditions: &[Index],
) -> Result<(Tensor, Tensor)> {
    let Form::Reduce { body, combiner, .. } = &stage.form else { bail!("`{}` is not a reduction", stage.name) };
    let mut extents: Vec<Index> = new_axes.iter().map(|(_, extent)| extent.clone()).collect();
    let factored_extent = extents.remove(0);
    let mut shape = stage.shape.clone();
    shape.insert(position, Size::from(&factored_extent));
    let shape = valid_shape(&shape, DType::F64)?;

    let body = partial_term(stage, body, combiner, old_axes, conditions);
    let mut partial =
        Stage::new(name, &shape, stage.dtypes.clone(), Form::Reduce { extents, body, combiner: combiner.clone() });
    partial.requirements.extend_from_slice(&stage.requirements);
    let cuts_off_terms = |condition: &&Index| condition.vars().iter().any(|var| var.0 as usize >= shape.len());
    partial.relevant = conditions.iter().filter(cuts_off_terms).cloned().collect();
    partial.axis_names = (0..stage.shape.len()).map(|axis| stage.axis_name(axis)).collect();
    partial.axis_names.extend(new_axes.iter().map(|(name, _)| name.clone()));
    partial.axis_names[position..shape.len()].rotate_right(1);
    let partial = Tensor::from(partial);
    let mut element = Index::axes(shape.len());
    element[position..].rotate_right(1);

    let mut builder = Builder::default();
    let mut partial_results = Vec::new();
    for tensor in partial.siblings() {
        partial_results.push(builder.push_read(Read::unchecked(tensor, element.clone())));
    }
    let body = builder.finish(partial_results);
    let form = Form::Reduce { extents: vec![factored_extent], body, combiner: combiner.clone() };
    Ok((partial, Stage::new(&stage.name, &stage.shape, stage.dtypes.clone(), form).into()))
}

/// The body of the partial stage: `body` at `old_axes`, or the combiner's identity where a condition fails.
fn partial_term(stage: &Stage, body: &Body, combiner: &Combiner, old_axes: &[Index], conditions: &[Index]) -> Body {
    let mut builder = Builder::default();
    let mut term = builder.splice_placed(body, &|index| index.at(old_axes), conditions);
    for condition in conditions {
        let holds = builder.push(DType::Bool, Kind::Holds(condition.clone()));
        for (output, value) in term.iter_mut().enumerate() {
            let dtype = stage.dtypes[output];
            let identity = builder.push(dtype, Kind::Constant(combiner.identity[output]));
            *value = builder.apply(Op::Select, dtype, &[holds, *value, identity]);
        }
    }
    builder.finish(term)
}
