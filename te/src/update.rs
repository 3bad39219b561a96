//! Scatters and scans: stages that change a copy of a tensor in place, one element after another.

use std::panic::Location;

use tenweft_abi::Result;

use crate::axes::{IntoAxis, position};
use crate::compute::{Axis, with_rank};
use crate::expr::{ExprKind, Origin};
use crate::stage::Dependence;
use crate::{Expr, IndexVar, IntoIndices, IntoShape, Tensor, lift};

/// A copy of `base` in which, for each point of `domain`, the element at the indices that `change` gives has its value.
///
/// The indices may be read from data. Where several points name one element, it gets any one of their values.
#[track_caller]
pub fn scatter<const N: usize, I: IntoIndices, E: Into<Expr>>(
    name: &str,
    base: impl AsRef<Tensor>,
    domain: impl IntoShape,
    change: impl FnOnce([IndexVar; N]) -> (I, E),
) -> Result<Tensor> {
    scatter_from_closure(name, base.as_ref(), domain, change, false)
}

/// Like [`scatter`], but each value is added to its element.
#[track_caller]
pub fn scatter_add<const N: usize, I: IntoIndices, E: Into<Expr>>(
    name: &str,
    base: impl AsRef<Tensor>,
    domain: impl IntoShape,
    change: impl FnOnce([IndexVar; N]) -> (I, E),
) -> Result<Tensor> {
    scatter_from_closure(name, base.as_ref(), domain, change, true)
}

#[track_caller]
fn scatter_from_closure<const N: usize, I: IntoIndices, E: Into<Expr>>(
    name: &str,
    base: &Tensor,
    domain: impl IntoShape,
    change: impl FnOnce([IndexVar; N]) -> (I, E),
    adds: bool,
) -> Result<Tensor> {
    let ((axes, vars), caller) = (Axis::unnamed(domain), Location::caller());
    let result = with_rank(&vars)
        .map(change)
        .and_then(|(indices, value)| define_scatter(name, base, &axes, &indices.into_indices(), &value.into(), adds));
    result.map_err(|error| error.or_place(caller))
}

/// [`scatter`] or [`scatter_add`] over `axes`.
pub fn define_scatter(
    name: &str,
    base: &Tensor,
    axes: &[Axis],
    indices: &[Expr],
    value: &Expr,
    adds: bool,
) -> Result<Tensor> {
    let dtype = if adds { base.dtype().arithmetic() } else { base.dtype() };
    let copy = if dtype == base.dtype() { base.copy(base.name())? } else { base.cast(dtype)?.named(base.name()) };
    let (old, value) = (Expr::read(&copy, indices, Origin::Whole), value.cast(base.dtype()));
    old.check()?;
    let ExprKind::Read { indices: fixed, .. } = &old.0.kind else { unreachable!("a read is a read or a fault") };
    let dependence = |axis: &Axis| {
        Dependence::of_scatter(
            fixed,
            axis.var.0,
            old.0.operands.iter().any(|offset| offset.0.free.contains(&axis.var.0)),
        )
    };
    let value = if adds { &old + value } else { value };
    lift::update(name, axes, &old, &value, axes.iter().map(dependence).collect())?.cast(base.dtype())
}

/// Each element along `axis` is `combine(the result before it, x)`; the first is `x`'s own. Takes linear time.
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
    let mut before: Vec<Expr> = vars.iter().map(Expr::from).collect();
    before[axis] = vars[axis] - 1;
    let own = copy.at(&vars);
    let value = combine(copy.at(before), own.clone()).cast(x.dtype()).when(vars[axis].greater(0), &own);
    let dependences = (0..x.rank()).map(|own| if own == axis { Dependence::Carried } else { Dependence::None });
    lift::update(name, &axes, &own, &value, dependences.collect())
}
