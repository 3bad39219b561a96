//! Rewrites a reduction as two.

use tenweft_abi::{DType, Result, bail};

use crate::code::{Builder, Kind};
use crate::compute::valid_shape;
use crate::index::Index;
use crate::op::Op;
use crate::stage::{Form, Read, Stage};
use crate::{Size, Tensor};

/// A stage of partial results, and one that combines them into what `stage` computes.
///
/// `axes` are the names and extents of new axes in place of those that `stage` reduces. The first becomes the last of
/// the partial results' shape. `old` has each of the stage's axes in terms of the new ones, and must reach every
/// point once where all `conditions` hold.
pub fn factor_reduction(
    stage: &Stage,
    name: &str,
    axes: &[(String, Index)],
    old: &[Index],
    conditions: &[Index],
) -> Result<(Tensor, Tensor)> {
    let Form::Reduce { body, combiner, .. } = &stage.form else { bail!("`{}` is not a reduction", stage.name) };
    let place = |indices: &[Index]| indices.iter().map(|index| index.at(old)).collect::<Vec<_>>();
    let guarded = |read: &Read| {
        let checks = [place(&read.checks), conditions.to_vec()].concat();
        Kind::Read(Read { tensor: read.tensor.clone(), indices: place(&read.indices), checks })
    };
    let mut builder = Builder::default();
    let mut values = builder
        .splice(body, |builder, node| builder.push(node.dtype, node.kind.map_leaf(|index| index.at(old), guarded)));
    for condition in conditions {
        let holds = builder.push(DType::Bool, Kind::Holds(condition.clone()));
        for ((value, &identity), &dtype) in values.iter_mut().zip(&combiner.identity).zip(&stage.dtypes) {
            let identity = builder.push(dtype, Kind::Constant(identity));
            *value = builder.apply(Op::Select, dtype, &[holds, *value, identity]);
        }
    }
    let mut extents: Vec<Index> = axes.iter().map(|(_, extent)| extent.clone()).collect();
    let factored = extents.remove(0);
    let shape = valid_shape(&[&stage.shape[..], &[Size::from(&factored)]].concat(), DType::F64)?;
    let form = Form::Reduce { extents, body: builder.finish(values), combiner: combiner.clone() };
    let mut partial = Stage::new(name, &shape, stage.dtypes.clone(), form);
    partial.requirements.extend_from_slice(&stage.requirements);
    partial.axis_names = (0..stage.shape.len())
        .map(|axis| stage.axis_name(axis))
        .chain(axes.iter().map(|(name, _)| name.clone()))
        .collect();
    let partial = Tensor::from(partial);

    let mut builder = Builder::default();
    let read = |tensor: Tensor| {
        builder.push(tensor.dtype(), Kind::Read(Read { tensor, indices: Index::axes(shape.len()), checks: Vec::new() }))
    };
    let values = partial.siblings().into_iter().map(read).collect();
    let form = Form::Reduce { extents: vec![factored], body: builder.finish(values), combiner: combiner.clone() };
    Ok((partial, Stage::new(&stage.name, &stage.shape, stage.dtypes.clone(), form).into()))
}
