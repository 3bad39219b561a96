//! Gives a sink rows, if it reduces along those too, as the gradient of a softmax's temperature does.
//!
//! ```text
//! y = sum over i and j of f(s[i, j])        rows[i] = sum over j of f(s[i, j])
//!                                           y       = sum over i of rows[i]
//! ```

use tenweft_abi::DType;

use crate::code::Builder;
use crate::compute::valid_shape;
use crate::index::{Facts, Index};
use crate::stage::{Form, Read, Stage};
use crate::stream::longest;
use crate::{Size, Tensor};

/// The reduction of `sink` along its longest reduced axis alone. The other reduced axes follow the sink's own.
pub(super) fn partial(sink: &Tensor) -> Option<Tensor> {
    let stage = sink.stage();
    let Form::Reduce { body, combiner, .. } = &stage.form else { return None };
    let mut extents = stage.extents();
    let terms = longest(sink.rank()..extents.len(), &extents)?;
    let term_count = extents.remove(terms);
    if extents.len() == sink.rank() {
        return None;
    }
    let mut old_axes = Index::axes(extents.len());
    old_axes.insert(terms, Index::axis(extents.len()));

    let shape = valid_shape(&extents.iter().map(Size::from).collect::<Vec<_>>(), DType::F64).ok()?;
    let body = body.at(&old_axes, &Facts::default());
    let form = Form::Reduce { extents: vec![term_count], body, combiner: combiner.clone() };
    let mut partial = Stage::new(&format!("{}_rows", stage.name), &shape, stage.dtypes.clone(), form);
    partial.within = partial.within.max(stage.within);
    Some(partial.into())
}

/// What `sink` computes, from the values of its [`partial`]. There is one of those for each of its tensors.
pub(super) fn total(sink: &Tensor, partial_values: &[Tensor]) -> Tensor {
    let stage = sink.stage();
    let Form::Reduce { combiner, .. } = &stage.form else { unreachable!("a sink is a reduction") };
    let mut builder = Builder::default();
    let mut results = Vec::new();
    for values in partial_values {
        results.push(builder.push_read(Read::unchecked(values.clone(), Index::axes(values.rank()))));
    }
    let extents = partial_values[0].extents().split_off(sink.rank());
    let form = Form::Reduce { extents, body: builder.finish(results), combiner: combiner.clone() };
    let mut total = Stage::new(&stage.name, &stage.shape, stage.dtypes.clone(), form);
    total.within = total.within.max(stage.within);
    total.into()
}
