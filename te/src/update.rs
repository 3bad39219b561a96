//! Scatters and scans: stages that change a private copy of a tensor in place, one element after another.
//!
//! ```text
//! scatter_add:  copy = base;  for each point p:  copy[indices(p)] += value(p)
//! scan:         copy = x;     for each i > 0:    copy[i] = combine(copy[i - 1], copy[i])
//! ```
//!
//! Both become a [`Form::Update`](crate::ir::Form::Update), whose [`Dependence`]s tell schedules which loops may run in
//! parallel.

use std::panic::Location;

use tenweft_abi::Result;

use crate::axes::{IntoAxis, position};
use crate::compute::{Axis, with_rank};
use crate::expr::{ExprKind, Origin};
use crate::stage::Dependence;
use crate::{Expr, IndexVar, IntoIndices, IntoShape, Reducer, Tensor, lift};

/// A copy of `base` in which some elements are replaced.
///
/// For each point of `domain`, `change` gives the indices of an element and its new value. The indices may be read from
/// data. Where several points name the same element, that element gets any one of their values.
#[track_caller]
pub fn scatter<const N: usize, I: IntoIndices, E: Into<Expr>>(
    name: &str,
    base: impl AsRef<Tensor>,
    domain: impl IntoShape,
    change: impl FnOnce([IndexVar; N]) -> (I, E),
) -> Result<Tensor> {
    scatter_from_closure(name, base.as_ref(), domain, change, None)
}

/// Each row `name => Variant` defines the public function that scatters with that [`Reducer`].
macro_rules! reducing_scatters {
    ($($(#[$doc:meta])* $name:ident => $reducer:ident,)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name<const N: usize, I: IntoIndices, E: Into<Expr>>(
            name: &str,
            base: impl AsRef<Tensor>,
            domain: impl IntoShape,
            change: impl FnOnce([IndexVar; N]) -> (I, E),
        ) -> Result<Tensor> {
            scatter_from_closure(name, base.as_ref(), domain, change, Some(Reducer::$reducer))
        }
    )+};
}

reducing_scatters! {
    /// Like [`scatter`], but each value is added to its element. Where several points name the same element, all values
    /// count.
    scatter_add => Sum,
    /// Like [`scatter_add`], but each element is multiplied by its values.
    scatter_prod => Prod,
    /// Like [`scatter_add`], but each element becomes the greatest of itself and its values, or NaN if any is NaN.
    scatter_max => Max,
    /// Like [`scatter_add`], but each element becomes the least of itself and its values, or NaN if any is NaN.
    scatter_min => Min,
}

#[track_caller]
fn scatter_from_closure<const N: usize, I: IntoIndices, E: Into<Expr>>(
    name: &str,
    base: &Tensor,
    domain: impl IntoShape,
    change: impl FnOnce([IndexVar; N]) -> (I, E),
    reducer: Option<Reducer>,
) -> Result<Tensor> {
    let caller = Location::caller();
    let (axes, vars) = Axis::unnamed(domain);
    let (indices, value) = change(with_rank(&vars).map_err(|error| error.or_place(caller))?);
    define_scatter(name, base, &axes, &indices.into_indices(), &value.into(), reducer)
        .map_err(|error| error.or_place(caller))
}

/// Defines a [`scatter`] over `axes`, which combines each value with its element if it has a `reducer`.
pub fn define_scatter(
    name: &str,
    base: &Tensor,
    axes: &[Axis],
    indices: &[Expr],
    value: &Expr,
    reducer: Option<Reducer>,
) -> Result<Tensor> {
    // Values are combined in the arithmetic dtype, so that an `f16` or a `bf16` is rounded once, at the end.
    let dtype = if reducer.is_some() { base.dtype().arithmetic() } else { base.dtype() };
    let copy = if dtype == base.dtype() { base.copy(base.name())? } else { base.cast(dtype)?.named(base.name()) };
    let target = Expr::read(&copy, indices, Origin::Whole);
    target.check()?;
    let ExprKind::Read { indices: start, .. } = &target.0.kind else { unreachable!("a read is a read or a fault") };
    let mut dependences = Vec::new();
    for axis in axes {
        let offset_uses_axis = target.0.operands.iter().any(|offset| offset.uses(axis.var));
        dependences.push(Dependence::of_scatter(start, axis.var.0, offset_uses_axis));
    }
    let value = value.cast(base.dtype());
    let new_value = match reducer {
        Some(reducer) => reducer.combine(target.clone(), value),
        None => value,
    };
    lift::update(name, axes, &target, &new_value, dependences)?.cast(base.dtype())
}

/// A running combination of `x` along `axis`, such as a running sum, which takes linear time.
///
/// The first result is the first element of `x`. Each later result is
/// `combine(the result before it, the element of x)`.
#[track_caller]
pub fn scan(
    name: &str,
    x: impl AsRef<Tensor>,
    axis: impl IntoAxis,
    combine: impl FnOnce(Expr, Expr) -> Expr,
) -> Result<Tensor> {
    let x = x.as_ref();
    let axis = position(name, x, axis)?;
    let copy = x.copy(x.name())?;
    let (axes, vars) = Axis::unnamed(x.shape());
    let mut previous_index: Vec<Expr> = vars.iter().map(Expr::from).collect();
    previous_index[axis] = vars[axis] - 1;
    let element = copy.at(&vars);
    let combined = combine(copy.at(previous_index), element.clone()).cast(x.dtype());
    let value = combined.when(vars[axis].greater(0), &element);
    let mut dependences = vec![Dependence::None; x.rank()];
    dependences[axis] = Dependence::Carried;
    lift::update(name, &axes, &element, &value, dependences)
}

/// Changes a tensor of integers in place. At each point of `domain`, in order, `change` gives a read of that tensor, which
/// names the element to write, and the element's new value. No other stage may read the tensor.
///
/// The caller vouches for the `dependences`.
pub fn update<const N: usize>(
    name: &str,
    domain: impl IntoShape,
    dependences: [Dependence; N],
    change: impl FnOnce([IndexVar; N]) -> (Expr, Expr),
) -> Result<Tensor> {
    let (axes, vars) = Axis::unnamed(domain);
    let (element, value) = change(with_rank(&vars)?);
    lift::update(name, &axes, &element, &value, dependences.to_vec())
}
