//! Reductions, which may stand anywhere in an expression.

use std::sync::Arc;

use tenweft_abi::{DType, Error, Result, Scalar, ensure};

use crate::assertion::out_of_range;
use crate::compute::{Axis, with_rank};
use crate::expr::ExprKind;
use crate::index::Var;
use crate::stage::Combiner;
use crate::{Expr, IndexVar, IntoShape, Size, lift};

/// Lifting recurses once for each level.
const MAX_NESTING: usize = 200;

pub(crate) struct Reduction {
    pub name: &'static str,
    pub axes: Vec<Axis>,
    pub values: Vec<Expr>,
    pub combiner: Combiner,
    /// From this index of its one axis on, the values are the identity, so the loop may stop.
    pub length: Option<Expr>,
}

impl Reduction {
    pub fn free(&self) -> Vec<Var> {
        let all = self.values.iter().chain(&self.length).flat_map(|value| &value.0.free);
        all.filter(|var| self.axes.iter().all(|axis| axis.var.0 != **var)).copied().collect()
    }

    pub fn nesting(&self) -> usize {
        1 + self.values.iter().map(|value| value.0.nesting).max().unwrap_or(0)
    }
}

/// The reductions of one value that have names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Reducer {
    Sum,
    Prod,
    Max,
    Min,
}

impl Reducer {
    /// The result over no elements.
    pub fn identity(self, dtype: DType) -> Expr {
        let extreme = match self {
            Self::Sum => Expr::from(0),
            Self::Prod => 1.into(),
            Self::Max if dtype.is_float() => f64::NEG_INFINITY.into(),
            Self::Min if dtype.is_float() => f64::INFINITY.into(),
            Self::Max => dtype.integer_range().0.into(),
            Self::Min => dtype.integer_range().1.into(),
        };
        extreme.cast(dtype)
    }

    /// Reduces `value` over `axes`, keeping its dtype.
    pub fn over(self, axes: Vec<Axis>, value: Expr) -> Expr {
        self.over_first(axes, value, None)
    }

    pub(crate) fn over_first(self, axes: Vec<Axis>, value: Expr, length: Option<Expr>) -> Expr {
        let (name, combine): (_, fn(Expr, Expr) -> Expr) = match self {
            Self::Sum => ("sum", |a, b| a + b),
            Self::Prod => ("prod", |a, b| a * b),
            Self::Max => ("max", |a, b| a.max(b)),
            Self::Min => ("min", |a, b| a.min(b)),
        };
        let identity = self.identity(value.dtype());
        let [result] = reduce_tuple(name, Ok((axes, [value])), length, [identity], |[a], [b]| [combine(a, b)]);
        result
    }

    /// Like [`Self::over`], with new axes of these extents.
    pub fn over_shape(self, extents: impl IntoShape, value: impl FnOnce(&[IndexVar]) -> Expr) -> Expr {
        let (axes, vars) = Axis::unnamed(extents);
        self.over(axes, value(&vars))
    }
}

macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident => $reducer:ident,)+) => {$(
        $(#[$doc])*
        pub fn $name<const N: usize, E: Into<Expr>>(extents: impl IntoShape, value: impl FnOnce([IndexVar; N]) -> E) -> Expr {
            Reducer::$reducer.over_shape(extents, |vars| Expr::or_fault(|| Ok(value(with_rank(vars)?).into())))
        }
    )+};
}

reductions! {
    /// The sum of `value` over axes of these extents, in any order.
    sum => Sum,
    /// The product of `value` over axes of these extents, in any order.
    prod => Prod,
    /// The greatest `value` over axes of these extents: NaN if any is, and the dtype's least value if there are none.
    max => Max,
    /// The least `value` over axes of these extents: NaN if any is, and the dtype's greatest value if there are none.
    min => Min,
}

/// The sum of `value(k)` for `k` in `start..end`, where both are integers from data, as a row of a sparse matrix needs.
///
/// The call fails unless `0 <= start <= end <= limit`. It takes time for the terms that there are, not for `limit`.
pub fn sum_between<E: Into<Expr>>(
    start: impl Into<Expr>,
    end: impl Into<Expr>,
    limit: impl Into<Size>,
    value: impl FnOnce(Expr) -> E,
) -> Expr {
    let (start, end): (Expr, Expr) = (start.into(), end.into());
    Expr::or_fault(|| {
        for bound in [&start, &end] {
            bound.check()?;
            ensure!(!bound.dtype().is_float(), "the bounds of a sum are {}, and must be integers", bound.dtype());
        }
        let message = out_of_range("a bound of a sum", &[start.clone(), end.clone()]);
        let (start, end, axis) = (start.cast(DType::I64), end.cast(DType::I64), Axis::new(None, limit.into()));
        let is_bad = start.less(0) | end.less(&start) | end.greater(&axis.extent);
        let culprit = start.when(start.less(0) | start.greater(&axis.extent), &end);
        let length = Expr::from(0).when(&is_bad, end - &start);
        let term = value(start + axis.var).into();
        let term = term.when(axis.var.less(&length), Reducer::Sum.identity(term.dtype()));
        let total = Reducer::Sum.over_first(vec![axis], term, Some(length));
        total.check().map(|()| total.failing_if(is_bad, message, culprit))
    })
}

/// Reduces tuples with a combiner of your own, such as argmax's or Welford's.
///
/// Schedules combine in any order, so `combine` must be associative and commutative, and `identity` must
/// leave a tuple as it is. `combine` may use only its arguments and numbers.
pub fn reduce<const N: usize, const T: usize>(
    extents: impl IntoShape,
    values: impl FnOnce([IndexVar; N]) -> [Expr; T],
    identity: [Expr; T],
    combine: impl FnOnce([Expr; T], [Expr; T]) -> [Expr; T],
) -> [Expr; T] {
    let (axes, vars) = Axis::unnamed(extents);
    reduce_tuple("reduce", with_rank(&vars).map(|vars| (axes, values(vars))), None, identity, combine)
}

fn reduce_tuple<const T: usize>(
    name: &'static str,
    domain: Result<(Vec<Axis>, [Expr; T])>,
    length: Option<Expr>,
    identity: [Expr; T],
    combine: impl FnOnce([Expr; T], [Expr; T]) -> [Expr; T],
) -> [Expr; T] {
    let reduction = domain.and_then(|(axes, values)| {
        values.iter().try_for_each(Expr::check)?;
        let dtypes = values.each_ref().map(|value| value.dtype().arithmetic());
        let tuple = |start: usize| std::array::from_fn(|at| Expr::leaf(dtypes[at], ExprKind::Argument(start + at)));
        let typed = |tuple: [Expr; T]| {
            tuple.iter().zip(dtypes).map(|(it, dtype)| it.promoted(dtype)).collect::<Result<Vec<_>>>()
        };
        let number = |(value, dtype): (&Expr, DType)| {
            let value = value.as_scalar().ok_or_else(|| Error::invalid("a reduction's identity must be numbers"))?;
            Ok(value.cast(dtype))
        };
        let identity: Vec<Scalar> = identity.iter().zip(dtypes).map(number).collect::<Result<_>>()?;
        let combiner = Combiner { code: lift::combiner(&typed(combine(tuple(0), tuple(T)))?)?, identity };
        let reduction = Reduction { name, axes, values: values.to_vec(), combiner, length };
        ensure!(reduction.nesting() <= MAX_NESTING, "reductions are nested more than {MAX_NESTING} deep");
        Ok(Arc::new(reduction))
    });
    std::array::from_fn(|output| {
        Expr::or_fault(|| {
            reduction.clone().map(|it| Expr::leaf(it.values[output].dtype(), ExprKind::Reduce(it, output)))
        })
    })
}
