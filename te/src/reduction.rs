//! Reductions, which may stand anywhere in an expression.

use std::sync::Arc;

use tenweft_abi::{DType, Error, Result, Scalar, ensure};

use crate::compute::{Axis, with_rank};
use crate::expr::ExprKind;
use crate::index::Var;
use crate::stage::Combiner;
use crate::{Expr, IndexVar, IntoShape, lift};

/// Lifting recurses once for each level.
const MAX_NESTING: usize = 200;

pub(crate) struct Reduction {
    pub name: &'static str,
    pub axes: Vec<Axis>,
    pub values: Vec<Expr>,
    pub combiner: Combiner,
}

impl Reduction {
    pub fn free(&self) -> Vec<Var> {
        let all = self.values.iter().flat_map(|value| &value.0.free);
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
        let (name, combine): (_, fn(Expr, Expr) -> Expr) = match self {
            Self::Sum => ("sum", |a, b| a + b),
            Self::Prod => ("prod", |a, b| a * b),
            Self::Max => ("max", |a, b| a.max(b)),
            Self::Min => ("min", |a, b| a.min(b)),
        };
        let identity = self.identity(value.dtype());
        let [result] = reduce_tuple(name, Ok((axes, [value])), [identity], |[a], [b]| [combine(a, b)]);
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
    reduce_tuple("reduce", with_rank(&vars).map(|vars| (axes, values(vars))), identity, combine)
}

fn reduce_tuple<const T: usize>(
    name: &'static str,
    domain: Result<(Vec<Axis>, [Expr; T])>,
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
        let reduction = Reduction { name, axes, values: values.to_vec(), combiner };
        ensure!(reduction.nesting() <= MAX_NESTING, "reductions are nested more than {MAX_NESTING} deep");
        Ok(Arc::new(reduction))
    });
    std::array::from_fn(|output| {
        Expr::or_fault(|| {
            reduction.clone().map(|it| Expr::leaf(it.values[output].dtype(), ExprKind::Reduce(it, output)))
        })
    })
}
