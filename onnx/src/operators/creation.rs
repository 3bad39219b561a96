//! Operators that make a tensor from numbers, at random or not.
//!
//! A module is a pure function, so random numbers come from a fixed seed, and are the same in every call.

use tenweft_abi::HostArray;
use tenweft_te::ir::Known;

use super::prelude::*;
use crate::file::StoredArray;
use crate::import::constant_of;

pub(super) const TABLE: &[Operator] = &[
    values("Constant", "value value_float value_floats value_int value_ints", |node| {
        Ok(vec![constant(node)?.inlined()?])
    }),
    one("ConstantOfShape", "value", constant_of_shape),
    one("Range", "stash_type", range),
    one("EyeLike", "dtype k", |node| {
        let like = node.input(0)?;
        let dtype = node.dtype_or("dtype", like.dtype())?;
        let diagonal: i64 = node.attribute_or("k", 0)?;
        compute("eye", like.shape(), |[i, j]| (j - i).cast(DType::I64).equal(diagonal).cast(dtype))
    }),
    one("RandomUniform", "shape dtype seed low high", |node| uniform(node, &shape_attribute(node)?, DType::F32)),
    one("RandomUniformLike", "dtype seed low high", |node| {
        uniform(node, node.input(0)?.shape(), node.input(0)?.dtype())
    }),
    one("RandomNormal", "shape dtype seed mean scale", |node| normal(node, &shape_attribute(node)?, DType::F32)),
    one("RandomNormalLike", "dtype seed mean scale", |node| {
        normal(node, node.input(0)?.shape(), node.input(0)?.dtype())
    }),
    one("Bernoulli", "dtype seed", |node| {
        let chances = node.input(0)?;
        let draws = topi::uniform(chances.shape(), float_seed(node)?, chances.dtype().arithmetic())?;
        topi::less(draws, &chances)?.cast(node.dtype_or("dtype", chances.dtype())?)
    }),
    many("Dropout", "ratio seed", dropout),
];

fn constant(node: &Node<'_>) -> Result<Value> {
    let as_f32 = |numbers: &[f64], shape: &[usize]| HostArray::from_elements(shape, numbers.iter().map(|&x| x as f32));
    let array = if let Some(array) = node.optional_attribute("value")? {
        return constant_of(node.name, array);
    } else if let Some(number) = node.optional_attribute::<f64>("value_float")? {
        as_f32(&[number], &[])?
    } else if let Some(numbers) = node.optional_attribute::<&[f64]>("value_floats")? {
        as_f32(numbers, &[numbers.len()])?
    } else if let Some(number) = node.optional_attribute::<i64>("value_int")? {
        HostArray::from_elements(&[], [number])?
    } else {
        let numbers: Vec<i64> = node.attribute("value_ints")?;
        HostArray::from_elements(&[numbers.len()], numbers)?
    };
    Ok(Value::Tensor(te::constant(array)?.named(node.name)))
}

fn constant_of_shape(node: &Node<'_>) -> Result<Tensor> {
    let shape = node.sizes(0)?;
    let Some(array) = node.optional_attribute::<&StoredArray>("value")? else {
        return topi::full(shape, 0, DType::F32);
    };
    let element = constant_of(node.name, array)?.inlined()?.tensor()?;
    topi::broadcast_to(topi::reshape(element, ())?, shape)
}

fn range(node: &Node<'_>) -> Result<Tensor> {
    let dtype = node.input(0)?.dtype();
    // Float16 could not count far, and the length is worked out in `f64` by ONNX Runtime.
    let wide = if dtype.is_float() { DType::F64 } else { DType::I64 };
    let [start, end, step] = [node.scalar(0)?, node.scalar(1)?, node.scalar(2)?];
    let distance = end.cast(wide) - start.cast(wide);
    let steps =
        if dtype.is_float() { (distance / step.cast(wide)).ceil() } else { -(-distance).floor_div(step.cast(wide)) };
    let length = node.size_from(steps.max(0))?;

    // With a known start and step, each element is an index, which the compiler can reason about.
    let as_size = |position: usize| match node.shapes().certain_elements(&node.input(position).ok()?).as_deref() {
        Some([Some(known)]) => {
            Known::as_fraction(known).filter(|(_, denominator)| *denominator == 1).map(|(whole, _)| Size::from(whole))
        }
        _ => None,
    };
    compute("range", length, |[i]| match (as_size(0), as_size(2)) {
        (Some(start), Some(step)) => (i * step + start).cast(dtype),
        _ => (i.cast(dtype.arithmetic()) * step + start).cast(dtype),
    })
}

fn shape_attribute(node: &Node<'_>) -> Result<Vec<Size>> {
    Ok(node.attribute::<Vec<usize>>("shape")?.into_iter().map(Size::from).collect())
}

/// The node's seed, or else one that no other node has.
fn float_seed(node: &Node<'_>) -> Result<i64> {
    let given = node.optional_attribute::<f64>("seed")?;
    Ok(given.map_or(node.number as i64, |seed| seed.to_bits() as i64))
}

fn uniform(node: &Node<'_>, shape: &[Size], default_dtype: DType) -> Result<Tensor> {
    let low = node.attribute_or("low", 0.0)?;
    let high: f64 = node.attribute_or("high", 1.0)?;
    map(&topi::uniform(shape, float_seed(node)?, node.dtype_or("dtype", default_dtype)?)?, |draw| {
        draw * (high - low) + low
    })
}

fn normal(node: &Node<'_>, shape: &[Size], default_dtype: DType) -> Result<Tensor> {
    let mean = node.attribute_or("mean", 0.0)?;
    let scale = node.attribute_or("scale", 1.0)?;
    map(&topi::normal(shape, float_seed(node)?, node.dtype_or("dtype", default_dtype)?)?, |draw| draw * scale + mean)
}

fn dropout(node: &Node<'_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let mask_dtype = if node.is_at_least(10) { DType::Bool } else { x.dtype() };
    if !node.has_input(2) || node.integer(2)? == 0 {
        return Ok(vec![x.clone(), topi::full(x.shape(), 1, mask_dtype)?]);
    }
    let ratio = node.optional_scalar(1)?.unwrap_or_else(|| 0.5.into());
    let draws = topi::uniform(x.shape(), node.attribute_or("seed", node.number as i64)?, DType::F32)?;
    let mask = map(&draws, |draw| draw.greater_equal(&ratio))?;
    let dropped = zip([&x, &mask], |[x, is_kept]| (x / (1.0 - ratio)).when(is_kept, 0).cast(x.dtype()))?;
    Ok(vec![dropped, mask])
}
