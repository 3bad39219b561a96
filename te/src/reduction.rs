//! Reductions, which may stand anywhere in an expression.
//!
//! `sum(n, |[k]| x.at((i, k)))` makes a [`Reduction`]: a new axis `k`, the value at each of its points, and a combiner
//! that adds. The result is an ordinary expression in `i`. [`lift`] later gives each reduction a stage of its own.

use std::array;
use std::sync::Arc;

use tenweft_abi::{DType, Result, Scalar, bail, ensure};

use crate::compute::{Axis, with_rank};
use crate::expr::{ExprKind, out_of_range};
use crate::index::Var;
use crate::stage::Combiner;
use crate::{Expr, IndexVar, IntoShape, Size, lift};

/// The limit on reductions inside reductions, since lifting recurses once for each level.
const MAX_NESTING: usize = 200;

pub(crate) struct Reduction {
    /// The suffix of the stage's name, as in `y_sum`.
    pub name: &'static str,
    pub axes: Vec<Axis>,
    /// The tuple that is combined over all points of `axes`.
    pub values: Vec<Expr>,
    pub combiner: Combiner,
    /// For a reduction with one axis: from this index on, the values are the identity, so the loop may stop.
    pub length: Option<Expr>,
}

impl Reduction {
    /// The variables that the reduction uses and does not bind, with repeats.
    pub fn free(&self) -> Vec<Var> {
        let used = self.values.iter().chain(&self.length).flat_map(|value| &value.0.free);
        used.copied().filter(|&var| Axis::find(&self.axes, var).is_none()).collect()
    }

    /// How deep reductions are nested, counting this reduction.
    pub fn nesting(&self) -> usize {
        1 + self.values.iter().map(|value| value.0.nesting).max().unwrap_or(0)
    }
}

/// The built-in ways to reduce single values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reducer {
    /// Adds the values.
    Sum,
    /// Multiplies the values.
    Prod,
    /// Keeps the greatest value, or NaN if any value is NaN.
    Max,
    /// Keeps the least value, or NaN if any value is NaN.
    Min,
}

impl Reducer {
    /// The result of reducing no values of `dtype`.
    pub fn identity(self, dtype: DType) -> Expr {
        let identity = match self {
            Self::Sum => Expr::from(0),
            Self::Prod => 1.into(),
            Self::Max if dtype.is_float() => f64::NEG_INFINITY.into(),
            Self::Min if dtype.is_float() => f64::INFINITY.into(),
            Self::Max => dtype.integer_range().0.into(),
            Self::Min => dtype.integer_range().1.into(),
        };
        identity.cast(dtype)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Prod => "prod",
            Self::Max => "max",
            Self::Min => "min",
        }
    }

    /// What combining a value is called in generated source.
    pub fn verb(self) -> &'static str {
        match self {
            Self::Sum => "add",
            Self::Prod => "multiply",
            Self::Max => "max",
            Self::Min => "min",
        }
    }

    pub(crate) fn combine(self, a: Expr, b: Expr) -> Expr {
        match self {
            Self::Sum => a + b,
            Self::Prod => a * b,
            Self::Max => a.max(b),
            Self::Min => a.min(b),
        }
    }

    /// Reduces `value` over `axes`. The result has the dtype of `value`.
    pub fn over(self, axes: Vec<Axis>, value: Expr) -> Expr {
        self.over_first(axes, value, None)
    }

    /// Like [`Self::over`]. If `length` is given, `value` must be the identity from that index of the one axis on.
    pub(crate) fn over_first(self, axes: Vec<Axis>, value: Expr, length: Option<Expr>) -> Expr {
        let identity = self.identity(value.dtype());
        let reduction = reduction(self.name(), axes, [value], length, [identity], |[a], [b]| [self.combine(a, b)]);
        result_of(&reduction, 0)
    }

    /// Like [`Self::over`], with a new axis for each of `extents`. `value` is given the variables of those axes.
    pub fn over_shape(self, extents: impl IntoShape, value: impl FnOnce(&[IndexVar]) -> Expr) -> Expr {
        let (axes, vars) = Axis::unnamed(extents);
        self.over(axes, value(&vars))
    }
}

/// Each row `name => Variant` defines the public function that reduces with that [`Reducer`].
macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident => $reducer:ident,)+) => {$(
        $(#[$doc])*
        pub fn $name<const N: usize, E: Into<Expr>>(
            extents: impl IntoShape,
            value: impl FnOnce([IndexVar; N]) -> E,
        ) -> Expr {
            Reducer::$reducer.over_shape(extents, |vars| Expr::or_fault(|| Ok(value(with_rank(vars)?).into())))
        }
    )+};
}

reductions! {
    /// The sum of `value` over new axes with these `extents`. The terms may be added in any order.
    sum => Sum,
    /// The product of `value` over new axes with these `extents`. The factors may be multiplied in any order.
    prod => Prod,
    /// The greatest `value` over new axes with these `extents`.
    ///
    /// The result is NaN if any value is NaN, and the dtype's least value if there are no values.
    max => Max,
    /// The least `value` over new axes with these `extents`.
    ///
    /// The result is NaN if any value is NaN, and the dtype's greatest value if there are no values.
    min => Min,
}

/// The sum of `value(k)` for `k` in `start..end`, where the bounds are integers from data, as in a row of a sparse
/// matrix.
///
/// A call fails unless `0 <= start <= end <= limit`. The sum takes time for the terms that it has, and not for `limit`.
pub fn sum_between<E: Into<Expr>>(
    start: impl Into<Expr>,
    end: impl Into<Expr>,
    limit: impl Into<Size>,
    value: impl FnOnce(Expr) -> E,
) -> Expr {
    let bounds: [Expr; 2] = [start.into(), end.into()];
    Expr::or_fault(|| {
        for bound in &bounds {
            bound.check()?;
            ensure!(!bound.dtype().is_float(), "the bounds of a sum are {}, and must be integers", bound.dtype());
        }
        let message = out_of_range("a sum ends before its start, or a bound of a sum", &bounds);
        let [start, end] = bounds.map(|bound| bound.saturated_to_i64());
        let limit: Size = limit.into();
        let is_bad = start.less(0) | end.less(&start) | end.greater(&limit);
        let culprit = start.when(start.less(0) | start.greater(&limit), &end);
        let length = Expr::from(0).when(&is_bad, end - &start);

        // The axis goes up to the limit, so that its extent does not depend on data. Terms past the length are 0.
        let axis = Axis::new(None, limit);
        let term = value(start + axis.var).into();
        let term = term.when(axis.var.less(&length), Reducer::Sum.identity(term.dtype()));
        let total = Reducer::Sum.over_first(vec![axis], term, Some(length));
        total.check()?;
        Ok(total.failing_if(is_bad, message, culprit))
    })
}

/// Reduces tuples of `values` over new axes with these `extents`, with a combiner of your own, such as argmax's or
/// Welford's.
///
/// Schedules combine tuples in any order, so `combine` must be associative and commutative, and combining a tuple with
/// `identity` must leave the tuple as it is. `combine` may use only its arguments and numbers.
pub fn reduce<const N: usize, const T: usize>(
    extents: impl IntoShape,
    values: impl FnOnce([IndexVar; N]) -> [Expr; T],
    identity: [Expr; T],
    combine: impl FnOnce([Expr; T], [Expr; T]) -> [Expr; T],
) -> [Expr; T] {
    let (axes, vars) = Axis::unnamed(extents);
    let reduction = with_rank(&vars).and_then(|vars| reduction("reduce", axes, values(vars), None, identity, combine));
    array::from_fn(|output| result_of(&reduction, output))
}

/// Makes a reduction. Its combiner works in the arithmetic dtypes of `values`.
fn reduction<const T: usize>(
    name: &'static str,
    axes: Vec<Axis>,
    values: [Expr; T],
    length: Option<Expr>,
    identity: [Expr; T],
    combine: impl FnOnce([Expr; T], [Expr; T]) -> [Expr; T],
) -> Result<Arc<Reduction>> {
    for value in &values {
        value.check()?;
    }
    let dtypes = values.each_ref().map(|value| value.dtype().arithmetic());
    let identity = identity_scalars(&identity, &dtypes)?;
    let first = array::from_fn(|position| Expr::leaf(dtypes[position], ExprKind::Argument(position)));
    let second = array::from_fn(|position| Expr::leaf(dtypes[position], ExprKind::Argument(T + position)));
    let mut combined = Vec::new();
    for (result, dtype) in combine(first, second).iter().zip(dtypes) {
        combined.push(result.promoted(dtype)?);
    }
    let combiner = Combiner { code: lift::combiner(&combined)?, identity };
    let reduction = Reduction { name, axes, values: values.to_vec(), combiner, length };
    ensure!(reduction.nesting() <= MAX_NESTING, "reductions are nested more than {MAX_NESTING} deep");
    Ok(Arc::new(reduction))
}

fn identity_scalars(identity: &[Expr], dtypes: &[DType]) -> Result<Vec<Scalar>> {
    let mut scalars = Vec::new();
    for (value, &dtype) in identity.iter().zip(dtypes) {
        let Some(scalar) = value.as_scalar() else { bail!("a reduction's identity must be numbers") };
        scalars.push(scalar.cast(dtype));
    }
    Ok(scalars)
}

/// The element at position `output` of a reduction's tuple, or a fault if the reduction could not be made.
fn result_of(reduction: &Result<Arc<Reduction>>, output: usize) -> Expr {
    Expr::or_fault(|| {
        let reduction = reduction.clone()?;
        Ok(Expr::leaf(reduction.values[output].dtype(), ExprKind::Reduce(reduction, output)))
    })
}
