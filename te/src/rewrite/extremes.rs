//! Finds the position of an extreme in two simple passes, in place of one pass over pairs of a value and a position.
//!
//! ```text
//! _, y[i] = best pair over k of (x[i, k], k)        peak[i] = max over k of x[i, k]
//!                                                   y[i]    = min over k of (k if x[i, k] is peak[i] or NaN)
//! ```
//!
//! Combining two pairs takes a dozen instructions, on lanes of 64 bits.

use tenweft_abi::{DType, Result};

use super::{Dataflow, Replacements};
use crate::code::{Builder, Kind};
use crate::expr::ExprKind;
use crate::index::Index;
use crate::op::Op;
use crate::stage::{Body, Combiner, Form, Read, Stage};
use crate::{Expr, Reducer, Tensor, reduce};

/// A value that costs more is better computed only once.
const MAX_VALUE_COST: usize = 4;

pub(super) fn find_replacements(graph: &Dataflow) -> Result<Replacements> {
    let mut replacements = Replacements::default();
    for tensor in &graph.stages {
        let stage = tensor.stage();
        let Form::Reduce { extents, body, combiner } = &stage.form else { continue };
        let (&[dtype, DType::I64], [length]) = (&stage.dtypes[..], &extents[..]) else { continue };
        let counts_terms = body.nodes[body.results[1].0].kind == Kind::Index(Index::axis(tensor.rank()));
        let value = body.part(0..1);
        if !counts_terms || value.cost() > MAX_VALUE_COST || !stage.stored_inputs.is_empty() {
            continue;
        }
        let is_used = |&extreme: &Reducer| pair_combiner(extreme, dtype).as_ref() == Some(combiner);
        if let Some(extreme) = [Reducer::Max, Reducer::Min].into_iter().find(is_used) {
            replacements.insert(tensor.sibling(1), in_two_passes(stage, value, extreme, length)?);
        }
    }
    Ok(replacements)
}

/// The better of two pairs of a value and its position. A NaN is more extreme than every number.
///
/// Ties go to the lesser position, so the order in which pairs are combined does not matter.
pub fn better_pair(extreme: Reducer, [a, i]: [Expr; 2], [b, j]: [Expr; 2]) -> [Expr; 2] {
    let beats = |a: &Expr, b: &Expr| {
        let is_beyond = if extreme == Reducer::Max { a.greater(b) } else { a.less(b) };
        is_beyond | (a.not_equal(a) & b.equal(b))
    };
    let takes_a = beats(&a, &b) | (!beats(&b, &a) & i.less(&j));
    [a.when(&takes_a, b), i.when(takes_a, j)]
}

/// The combiner that [`better_pair`] gives.
fn pair_combiner(extreme: Reducer, dtype: DType) -> Option<Combiner> {
    let identity = [extreme.identity(dtype), i64::MAX.into()];
    combiner_of(&reduce(1, |[k]| [extreme.identity(dtype), k.into()], identity, |a, b| better_pair(extreme, a, b))[0])
}

fn combiner_of(result: &Expr) -> Option<Combiner> {
    if let ExprKind::Reduce(reduction, _) = &result.0.kind { Some(reduction.combiner.clone()) } else { None }
}

/// The positions that `stage` gives, where `value` is the first of each of its pairs.
fn in_two_passes(stage: &Stage, value: Body, extreme: Reducer, length: &Index) -> Result<Tensor> {
    let reduced = |suffix: &str, reducer: Reducer, body: Body| {
        let dtype = body.dtype();
        let combiner =
            combiner_of(&reducer.over_shape(1, |_| reducer.identity(dtype))).expect("every dtype has an order");
        let form = Form::Reduce { extents: vec![length.clone()], body, combiner };
        Tensor::from(Stage::new(&format!("{}_{suffix}", stage.name), &stage.shape, vec![dtype], form))
    };
    let peak = reduced("peak", extreme, value.clone());

    // Positions of 32 bits fit twice as many lanes.
    let is_short = length.as_constant().is_some_and(|length| length > 0 && u32::try_from(length).is_ok());
    let dtype = if is_short { DType::U32 } else { DType::I64 };
    let mut builder = Builder::default();
    let element = builder.splice_placed(&value, &Index::clone, &[])[0];
    let peak = builder.push_read(Read::unchecked(peak, Index::axes(stage.shape.len())));
    let reasons =
        [builder.apply(Op::Eq, DType::Bool, &[element, peak]), builder.apply(Op::Ne, DType::Bool, &[element, element])];
    let is_extreme = builder.apply(Op::Or, DType::Bool, &reasons);
    let position = builder.push(dtype, Kind::Index(Index::axis(stage.shape.len())));
    let none = builder.push(dtype, Kind::Constant(dtype.integer_range().1.into()));
    let candidate = builder.apply(Op::Select, dtype, &[is_extreme, position, none]);
    Ok(reduced("first", Reducer::Min, builder.finish(vec![candidate])).cast(DType::I64)?.named(&stage.name))
}
