//! The functions that make tensors.

use std::panic::Location;
use std::sync::Arc;

use tenweft_abi::{DType, Error, HostArray, Result, bail, byte_count, ensure};

use crate::axes::position;
use crate::code::{Builder, Kind};
use crate::index::Index;
use crate::stage::{Form, Piece, Read, Stage};
use crate::{Expr, IndexVar, IntoShape, Size, Tensor, lift, same_size};

const MAX_RANK: usize = 16;
/// Once a concatenation's length is a sum of more run-time sizes than this, each further start is a derived size.
const MAX_LENGTH_TERMS: usize = 16;

/// An index variable and its extent.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Axis {
    pub var: IndexVar,
    pub extent: Size,
    /// As written in a program's text.
    pub name: Option<String>,
}

impl Axis {
    /// An axis with a new variable.
    pub fn new(name: Option<&str>, extent: Size) -> Self {
        Self { var: IndexVar::fresh(), extent, name: name.map(str::to_owned) }
    }

    pub(crate) fn unnamed(extents: impl IntoShape) -> (Vec<Self>, Vec<IndexVar>) {
        extents
            .into_shape()
            .into_iter()
            .map(|extent| Self::new(None, extent))
            .map(|axis| (axis.clone(), axis.var))
            .unzip()
    }
}

pub(crate) fn with_rank<const N: usize>(vars: &[IndexVar]) -> Result<[IndexVar; N]> {
    let mismatch =
        |_| Error::invalid(format!("the shape has rank {}, but the closure takes an array of {N}", vars.len()));
    vars.try_into().map_err(mismatch)
}

/// The shape, with the requirement that no size is negative.
pub(crate) fn valid_shape(shape: &[Size], dtype: DType) -> Result<Vec<Size>> {
    ensure!(shape.len() <= MAX_RANK, "the rank is {}, and the limit is {MAX_RANK}", shape.len());
    let valid = |size: &Size| size.requiring(size, || format!("the shape {shape:?} has a negative size"));
    let shape = shape.iter().map(valid).collect::<Result<Vec<_>>>()?;
    let known = shape.iter().filter_map(|size| size.index().as_constant());
    let known: Vec<usize> = known.map(|size| usize::try_from(size).unwrap_or(usize::MAX)).collect();
    ensure!(byte_count(&known, dtype).is_some(), "{dtype}{shape:?} is larger than any memory");
    Ok(shape)
}

fn given(name: &str, shape: Vec<Size>, dtype: DType, form: Form) -> Result<Tensor> {
    let shape = valid_shape(&shape, dtype).map_err(|error| error.context(format!("`{name}`")))?;
    Ok(Stage::new(name, &shape, vec![dtype], form).into())
}

/// An input, which is given on each call.
pub fn placeholder(name: &str, shape: impl IntoShape, dtype: DType) -> Result<Tensor> {
    given(name, shape.into_shape(), dtype, Form::Input)
}

/// An input that stays fixed between calls, such as a weight. `Module::bind` gives it by name, and may pack it.
pub fn param(name: &str, shape: impl IntoShape, dtype: DType) -> Result<Tensor> {
    given(name, shape.into_shape(), dtype, Form::Param(None))
}

/// A tensor with these values.
pub fn constant(values: impl Into<Arc<HostArray>>) -> Result<Tensor> {
    let values = values.into();
    given("constant", values.shape().into_shape(), values.dtype(), Form::Param(Some(values)))
}

/// A tensor whose element at each index is `value(index)`.
///
/// Fails if a read can be out of bounds. Where that depends on run-time sizes, each call checks them.
#[track_caller]
pub fn compute<const N: usize, E: Into<Expr>>(
    name: &str,
    shape: impl IntoShape,
    value: impl FnOnce([IndexVar; N]) -> E,
) -> Result<Tensor> {
    compute_dyn(name, shape, |vars| Expr::or_fault(|| Ok(value(with_rank(vars)?).into())))
}

/// [`compute`] for a rank that is not known to the Rust compiler.
#[track_caller]
pub fn compute_dyn<E: Into<Expr>>(
    name: &str,
    shape: impl IntoShape,
    value: impl FnOnce(&[IndexVar]) -> E,
) -> Result<Tensor> {
    let (axes, vars) = Axis::unnamed(shape);
    let caller = Location::caller();
    define(name, &axes, &value(&vars).into()).map_err(|error| error.or_place(caller))
}

/// [`compute`] for several tensors. If the values are those of one [`reduce`](crate::reduce), they are one stage.
#[track_caller]
pub fn compute_tuple<const N: usize, const T: usize>(
    name: &str,
    shape: impl IntoShape,
    values: impl FnOnce([IndexVar; N]) -> [Expr; T],
) -> Result<[Tensor; T]> {
    let ((axes, vars), caller) = (Axis::unnamed(shape), Location::caller());
    let values = values(with_rank(&vars).map_err(|error| error.or_place(caller))?);
    let mut tensors: Vec<Tensor> = Vec::new();
    for value in &values {
        let sibling = values.iter().zip(&tensors).find_map(|(earlier, tensor)| lift::sibling(value, earlier, tensor));
        tensors.push(sibling.map_or_else(|| define(name, &axes, value), Ok).map_err(|error| error.or_place(caller))?);
    }
    Ok(std::array::from_fn(|position| tensors[position].clone()))
}

/// A tensor over `axes` whose elements are `value`.
pub fn define(name: &str, axes: &[Axis], value: &Expr) -> Result<Tensor> {
    lift::tensor(name, axes, value)
}

/// Tensors of one dtype, side by side along `axis`.
pub fn pieces(name: &str, parts: &[Tensor], axis: usize) -> Result<Tensor> {
    let Some(first) = parts.first() else { bail!("{name} needs at least one tensor") };
    let axis = position(name, first, axis)?;
    let mut shape = first.shape().to_vec();
    shape[axis] = 0.into();
    let mut pieces = Vec::new();
    let mut is_long = false;
    for part in parts {
        let mismatch = || format!("{name}: {first} and {part} may differ only along axis {axis}");
        ensure!(part.rank() == first.rank() && part.dtype() == first.dtype(), "{}", mismatch());
        let start = shape[axis].index().clone();
        for (position, (size, own)) in shape.iter_mut().zip(part.shape()).enumerate() {
            *size = if position == axis { &*size + own } else { same_size(size, own, mismatch)? };
        }
        shape[axis] = Size::from(shape[axis].index().without_opposed_minima()).checked_with(&shape[axis]);
        let mut indices = Index::axes(part.rank());
        indices[axis] = &indices[axis] - &start;
        let mut builder = Builder::default();
        let value = builder.push(part.dtype(), Kind::Read(Read { tensor: part.clone(), indices, checks: Vec::new() }));
        pieces.push(Piece { start, end: shape[axis].index().clone(), body: builder.finish(vec![value]) });
        is_long |= shape[axis].index().terms().len() > MAX_LENGTH_TERMS;
        if is_long {
            shape[axis] = Size::from(shape[axis].index().abbreviated()).checked_with(&shape[axis]);
        }
    }
    Ok(Stage::new(name, &valid_shape(&shape, first.dtype())?, vec![first.dtype()], Form::Pieces { axis, pieces })
        .into())
}
