//! Python's indexing of a tensor, as in `x[:, 1:]`, `x[..., -1, None]` and `x[rows, columns]`.
//!
//! It takes two steps. Each range and each integer first narrows its own axis, in a stage of its own. One last stage
//! then drops the axes of the integers, adds the new axes, and reads at the indices that tensors hold.

use std::ops::{Range, RangeFrom, RangeFull, RangeTo};

use tenweft_abi::{DType, Result, bail, count, ensure, list};
use tenweft_te::{Expr, Size, Tensor, broadcast_index, broadcast_shapes, compute_dyn};

use crate::shapes::remap_axis;
use crate::slicing::{Slice, from_start};

/// What stands between two commas in Python's `x[...]`. See [`index`].
///
/// It converts from an integer or a [`Size`], from a range of those such as `..` or `1..`, and from a tensor of indices.
#[derive(Clone, Debug)]
pub struct Subscript(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Position(Size),
    Range { start: Option<Size>, end: Option<Size>, step: Size },
    Indices(Tensor),
    NewAxis,
    Ellipsis,
}

impl Subscript {
    /// Python's `None`, which adds an axis of size 1.
    pub const NEW_AXIS: Self = Self(Kind::NewAxis);

    /// Python's `...`, which stands for all axes that the other subscripts leave.
    pub const ELLIPSIS: Self = Self(Kind::Ellipsis);

    /// Python's `start:end:step`, where `None` is a bound that is left out. The step is a number other than 0.
    pub fn slice(start: Option<Size>, end: Option<Size>, step: impl Into<Size>) -> Self {
        Self(Kind::Range { start, end, step: step.into() })
    }

    /// The positions that a range with fixed bounds picks from a list of `length` elements.
    #[doc(hidden)]
    pub fn positions_in_list(&self, length: usize) -> Result<Vec<usize>> {
        let Kind::Range { start, end, step } = &self.0 else { bail!("a list takes an integer or a slice") };
        let slice = Slice::with_open_ends(&length.into(), start.as_ref(), end.as_ref(), step)?;
        let position = |number: usize| (&slice.step * number + &slice.first).as_usize();
        let positions: Option<Vec<usize>> =
            slice.length.as_usize().and_then(|count| (0..count).map(position).collect());
        let Some(positions) = positions else { bail!("a slice of a list cannot depend on a run-time size") };
        Ok(positions)
    }

    /// The position that the subscript picks by itself on an axis of `size`.
    ///
    /// A range of one fixed position, such as `-1:`, counts if `size` is a run-time size. Its length is then 1 and can
    /// broadcast, where Python's would be 0 for a short axis.
    fn only_position(&self, size: &Size) -> Option<Size> {
        let (start, end) = match &self.0 {
            Kind::Position(position) => return Some(position.clone()),
            Kind::Range { start, end, step } if step.index().is(1) && size.as_usize().is_none() => (start, end),
            _ => return None,
        };
        let start = start.clone().unwrap_or_else(|| 0.into());
        let first = start.index().as_constant()?;
        let is_one_long = match end {
            Some(end) => first != -1 && (end - &start).index().is(1),
            None => first == -1,
        };
        is_one_long.then_some(start)
    }

    fn takes_an_axis(&self) -> bool {
        !matches!(self.0, Kind::NewAxis | Kind::Ellipsis)
    }

    /// The tensor of indices, unless its rank is 0, which makes it act as an integer.
    fn array(&self) -> Option<&Tensor> {
        match &self.0 {
            Kind::Indices(indices) if indices.rank() > 0 => Some(indices),
            _ => None,
        }
    }
}

macro_rules! positions {
    ($($type:ty),+) => {$(
        impl From<$type> for Subscript {
            fn from(position: $type) -> Self {
                Self(Kind::Position(position.into()))
            }
        }
    )+};
}

positions!(usize, i32, i64, Size, &Size);

impl From<RangeFull> for Subscript {
    fn from(_: RangeFull) -> Self {
        Self::slice(None, None, 1)
    }
}

impl<T: Into<Size>> From<Range<T>> for Subscript {
    fn from(range: Range<T>) -> Self {
        Self::slice(Some(range.start.into()), Some(range.end.into()), 1)
    }
}

impl<T: Into<Size>> From<RangeFrom<T>> for Subscript {
    fn from(range: RangeFrom<T>) -> Self {
        Self::slice(Some(range.start.into()), None, 1)
    }
}

impl<T: Into<Size>> From<RangeTo<T>> for Subscript {
    fn from(range: RangeTo<T>) -> Self {
        Self::slice(None, Some(range.end.into()), 1)
    }
}

impl From<Tensor> for Subscript {
    fn from(indices: Tensor) -> Self {
        Self(Kind::Indices(indices))
    }
}

impl From<&Tensor> for Subscript {
    fn from(indices: &Tensor) -> Self {
        indices.clone().into()
    }
}

/// PyTorch's `x[subscripts]`. So `index(&x, [Subscript::ELLIPSIS, (1..).into()])` is `x[..., 1:]`.
///
/// An integer drops its axis, and must be in range. A range is clamped to its axis, and may have a negative step.
/// Negative numbers count from the end. Tensors of indices broadcast together. Their common axes take the place of the
/// axes that they index, or come first if a range or a new axis lies between two of those tensors.
pub fn index(x: impl AsRef<Tensor>, subscripts: impl IntoIterator<Item: Into<Subscript>>) -> Result<Tensor> {
    index_with(x.as_ref(), subscripts.into_iter().map(Into::into).collect())
}

fn index_with(x: &Tensor, written: Vec<Subscript>) -> Result<Tensor> {
    let subscripts = for_every_axis(x, written)?;
    let mut narrowed = x.alias();
    for (axis, subscript) in subscripts.iter().filter(|subscript| subscript.takes_an_axis()).enumerate() {
        let size = &x.shape()[axis];
        if let Some(written) = subscript.only_position(size) {
            let position = from_start(&written, size);
            let outside = || format!("the index {written} is out of range for axis {axis} of {x}");
            let one = Size::from(1).requiring(&position, outside)?.requiring(&(size - &position - 1), outside)?;
            narrowed = remap_axis("slice", &narrowed, axis, one.checked_with(&written), |_| position.into())?;
            continue;
        }
        match &subscript.0 {
            Kind::Range { start: None, end: None, step } if step.index().is(1) => {}
            Kind::Range { start, end, step } => {
                let Slice { first, step, length } = Slice::with_open_ends(size, start.as_ref(), end.as_ref(), step)?;
                narrowed = remap_axis("slice", &narrowed, axis, length, |i| i * step + first)?;
            }
            Kind::Indices(indices) => check_indices(indices)?,
            Kind::Position(_) | Kind::NewAxis | Kind::Ellipsis => {}
        }
    }
    if subscripts.iter().all(|subscript| matches!(subscript.0, Kind::Range { .. })) {
        return Ok(narrowed);
    }
    rearranged(&narrowed, &subscripts)
}

/// The subscripts with a whole range for each axis that the ellipsis stands for. Without one, those axes are the last.
fn for_every_axis(x: &Tensor, mut subscripts: Vec<Subscript>) -> Result<Vec<Subscript>> {
    let is_ellipsis = |subscript: &Subscript| matches!(subscript.0, Kind::Ellipsis);
    let taken = subscripts.iter().filter(|subscript| subscript.takes_an_axis()).count();
    ensure!(taken <= x.rank(), "{x} has rank {}, but is given {}", x.rank(), count(taken, "subscript"));
    let whole_axes = vec![Subscript::from(..); x.rank() - taken];
    match subscripts.iter().position(is_ellipsis) {
        Some(position) => drop(subscripts.splice(position..=position, whole_axes)),
        None => subscripts.extend(whole_axes),
    }
    ensure!(!subscripts.iter().any(is_ellipsis), "only one subscript may be `...`");
    Ok(subscripts)
}

fn check_indices(indices: &Tensor) -> Result<()> {
    ensure!(
        indices.dtype() != DType::Bool,
        "the mask {indices} cannot be an index, since the result's size would depend on data; use `where`"
    );
    ensure!(!indices.dtype().is_float(), "the indices {indices} must be integers");
    Ok(())
}

/// The result of `subscripts`, whose ranges and integers have already narrowed the axes of `x`.
fn rearranged(x: &Tensor, subscripts: &[Subscript]) -> Result<Tensor> {
    let arrays: Vec<&Tensor> = subscripts.iter().filter_map(Subscript::array).collect();
    let array_shapes: Vec<&[Size]> = arrays.iter().map(|array| array.shape()).collect();
    let common_shape = broadcast_shapes(&array_shapes, || format!("the indices {} do not broadcast", list(&arrays)))?;

    let mut shape: Vec<Size> = Vec::new();
    let mut array_places = Vec::new();
    let mut sizes = x.shape().iter();
    for subscript in subscripts {
        let size = if subscript.takes_an_axis() { sizes.next().cloned() } else { Some(1.into()) };
        if matches!(subscript.0, Kind::Range { .. } | Kind::NewAxis) {
            shape.extend(size);
        } else if subscript.array().is_some() {
            array_places.push(shape.len());
        }
    }
    let are_adjacent = array_places.first() == array_places.last();
    let common_start = if are_adjacent { array_places.first().copied().unwrap_or(0) } else { 0 };
    let common_axes = common_start..common_start + common_shape.len();
    shape.splice(common_start..common_start, common_shape);

    compute_dyn("index", shape, |index| {
        let common_index = &index[common_axes.clone()];
        let mut other_axes = index[..common_axes.start].iter().chain(&index[common_axes.end..]);
        let mut source: Vec<Expr> = Vec::new();
        for subscript in subscripts {
            match &subscript.0 {
                Kind::Position(_) => source.push(0.into()),
                Kind::Range { .. } => source.extend(other_axes.next().map(Expr::from)),
                Kind::Indices(indices) => source.push(indices.at(broadcast_index(indices.shape(), common_index))),
                Kind::NewAxis | Kind::Ellipsis => _ = other_axes.next(),
            }
        }
        x.at(source)
    })
}
