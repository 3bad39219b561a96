//! The functions that make tensors: given tensors, tensors that an expression defines, and concatenations.
//!
//! [`compute`] makes a fresh variable for each axis, calls the user's closure once with those variables, and hands the
//! resulting expression to [`lift`], which makes the stages.

use std::panic::Location;
use std::sync::Arc;

use tenweft_abi::{DType, Error, HostArray, Result, bail, byte_count, ensure};

use crate::axes::position;
use crate::code::Builder;
use crate::index::{Index, Var};
use crate::stage::{Form, Piece, Read, Stage};
use crate::{Expr, IndexVar, IntoShape, Size, Tensor, lift, same_size};

pub(crate) const MAX_RANK: usize = 16;
/// Once a concatenation's length is a sum of more run-time sizes than this, each further start is a derived size.
const MAX_LENGTH_TERMS: usize = 16;

/// An index variable, and the range that it goes over.
#[derive(Clone)]
pub struct Axis {
    /// The variable that expressions use.
    pub var: IndexVar,
    /// The variable goes from 0 up to, but not including, this size.
    pub extent: Size,
    /// The name that the axis has in a program's text.
    pub name: Option<String>,
}

impl Axis {
    /// An axis with a new variable.
    pub fn new(name: Option<&str>, extent: Size) -> Self {
        Self { var: IndexVar::fresh(), extent, name: name.map(str::to_owned) }
    }

    /// A new axis without a name for each of `extents`, and the variables of those axes.
    pub fn unnamed(extents: impl IntoShape) -> (Vec<Self>, Vec<IndexVar>) {
        let axes: Vec<Self> = extents.into_shape().into_iter().map(|extent| Self::new(None, extent)).collect();
        let vars = axes.iter().map(|axis| axis.var).collect();
        (axes, vars)
    }

    /// The axis among `axes` whose variable is `var`.
    pub(crate) fn find(axes: &[Self], var: Var) -> Option<&Self> {
        axes.iter().find(|axis| axis.var.0 == var)
    }
}

/// The variables as the array that a user's closure takes.
pub(crate) fn with_rank<const N: usize>(vars: &[IndexVar]) -> Result<[IndexVar; N]> {
    let mismatch =
        |_| Error::invalid(format!("the shape has rank {}, but the closure takes an array of {N}", vars.len()));
    vars.try_into().map_err(mismatch)
}

/// The shape with the requirement that no size is negative, or an error if no array could have that shape.
pub(crate) fn valid_shape(shape: &[Size], dtype: DType) -> Result<Vec<Size>> {
    ensure!(shape.len() <= MAX_RANK, "the rank is {}, and the limit is {MAX_RANK}", shape.len());
    let mut checked = Vec::new();
    let mut known_sizes = Vec::new();
    for size in shape {
        checked.push(size.requiring(size, || format!("the shape {shape:?} has a negative size"))?);
        if let Some(number) = size.index().as_constant() {
            known_sizes.push(usize::try_from(number).unwrap_or(usize::MAX));
        }
    }
    ensure!(byte_count(&known_sizes, dtype).is_some(), "{dtype}{shape:?} is larger than any memory");
    Ok(checked)
}

fn given(name: &str, shape: Vec<Size>, dtype: DType, form: Form) -> Result<Tensor> {
    let shape = valid_shape(&shape, dtype).map_err(|error| error.context(format!("`{name}`")))?;
    Ok(Stage::new(name, &shape, vec![dtype], form).into())
}

/// Declares an input, whose values are given on each call.
pub fn placeholder(name: &str, shape: impl IntoShape, dtype: DType) -> Result<Tensor> {
    given(name, shape.into_shape(), dtype, Form::Input)
}

/// Declares an input that stays fixed between calls, such as a weight.
///
/// `Module::bind` gives the values of a param by its name, and may pack them into another layout.
pub fn param(name: &str, shape: impl IntoShape, dtype: DType) -> Result<Tensor> {
    given(name, shape.into_shape(), dtype, Form::Param(None))
}

/// Makes a tensor that holds `values`.
pub fn constant(values: impl Into<Arc<HostArray>>) -> Result<Tensor> {
    let values = values.into();
    given("constant", values.shape().into_shape(), values.dtype(), Form::Param(Some(values)))
}

/// Defines a tensor whose element at each index is `value(index)`.
///
/// The definition fails if a read can be out of bounds. Where that depends on run-time sizes, each call checks the
/// sizes.
#[track_caller]
pub fn compute<const N: usize, E: Into<Expr>>(
    name: &str,
    shape: impl IntoShape,
    value: impl FnOnce([IndexVar; N]) -> E,
) -> Result<Tensor> {
    compute_dyn(name, shape, |vars| Expr::or_fault(|| Ok(value(with_rank(vars)?).into())))
}

/// Like [`compute`], for a rank that is not known to the Rust compiler. The closure gets the index as a slice.
#[track_caller]
pub fn compute_dyn<E: Into<Expr>>(
    name: &str,
    shape: impl IntoShape,
    value: impl FnOnce(&[IndexVar]) -> E,
) -> Result<Tensor> {
    let caller = Location::caller();
    let (axes, vars) = Axis::unnamed(shape);
    define(name, &axes, &value(&vars).into()).map_err(|error| error.or_place(caller))
}

/// Like [`compute`], for several tensors of one shape.
///
/// If the values are the results of one [`reduce`](crate::reduce), one stage computes all of the tensors.
#[track_caller]
pub fn compute_tuple<const N: usize, const T: usize>(
    name: &str,
    shape: impl IntoShape,
    values: impl FnOnce([IndexVar; N]) -> [Expr; T],
) -> Result<[Tensor; T]> {
    let caller = Location::caller();
    let (axes, vars) = Axis::unnamed(shape);
    let vars = with_rank(&vars).map_err(|error| error.or_place(caller))?;
    let tensors = define_tuple(name, &axes, &values(vars)).map_err(|error| error.or_place(caller))?;
    Ok(std::array::from_fn(|position| tensors[position].clone()))
}

fn define_tuple(name: &str, axes: &[Axis], values: &[Expr]) -> Result<Vec<Tensor>> {
    let mut tensors: Vec<Tensor> = Vec::new();
    for value in values {
        let sibling = values.iter().zip(&tensors).find_map(|(earlier, tensor)| lift::sibling(value, earlier, tensor));
        tensors.push(match sibling {
            Some(tensor) => tensor,
            None => define(name, axes, value)?,
        });
    }
    Ok(tensors)
}

/// Defines a tensor over `axes` whose elements are `value`.
pub fn define(name: &str, axes: &[Axis], value: &Expr) -> Result<Tensor> {
    lift::tensor(name, axes, value)
}

/// Joins tensors of one dtype side by side along `axis`.
pub fn pieces(name: &str, parts: &[Tensor], axis: usize) -> Result<Tensor> {
    let Some(first) = parts.first() else { bail!("{name} needs at least one tensor") };
    let axis = position(name, first, axis)?;
    let mut shape = first.shape().to_vec();
    let mut length = Size::from(0);
    let mut is_long = false;
    let mut pieces = Vec::new();
    for part in parts {
        let mismatch = || format!("{name}: {first} and {part} may differ only along axis {axis}");
        ensure!(part.rank() == first.rank() && part.dtype() == first.dtype(), "{}", mismatch());
        for other_axis in (0..shape.len()).filter(|&other_axis| other_axis != axis) {
            shape[other_axis] = same_size(&shape[other_axis], &part.shape()[other_axis], mismatch)?;
        }
        let end = &length + &part.shape()[axis];
        let end = Size::from(end.index().without_opposed_minima()).checked_with(&end);
        pieces.push(piece(part, axis, length.index(), end.index()));
        is_long |= end.index().terms().len() > MAX_LENGTH_TERMS;
        length = if is_long { Size::from(end.index().abbreviated()).checked_with(&end) } else { end };
    }
    shape[axis] = length;
    let shape = valid_shape(&shape, first.dtype())?;
    Ok(Stage::new(name, &shape, vec![first.dtype()], Form::Pieces { axis, pieces }).into())
}

/// The piece that holds all of `part`, from `start` up to `end` along `axis`.
fn piece(part: &Tensor, axis: usize, start: &Index, end: &Index) -> Piece {
    let mut indices = Index::axes(part.rank());
    indices[axis] = &indices[axis] - start;
    let mut builder = Builder::default();
    let value = builder.push_read(Read::unchecked(part.clone(), indices));
    Piece { start: start.clone(), end: end.clone(), body: builder.finish(vec![value]) }
}
