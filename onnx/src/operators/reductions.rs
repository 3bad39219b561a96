//! Reductions, running sums and rankings.

use super::prelude::*;

const REDUCTION: &str = "axes keepdims noop_with_empty_axes";

pub(super) const TABLE: &[Operator] = &[
    one("ReduceSum", REDUCTION, |node| Reduction::apply(node, |x, along| along.sum(x))),
    one("ReduceProd", REDUCTION, |node| Reduction::apply(node, |x, along| along.reduce(x, Reducer::Prod))),
    one("ReduceMax", REDUCTION, |node| Reduction::apply(node, |x, along| along.reduce(x, Reducer::Max))),
    one("ReduceMin", REDUCTION, |node| Reduction::apply(node, |x, along| along.reduce(x, Reducer::Min))),
    one("ReduceMean", REDUCTION, |node| Reduction::apply(node, mean)),
    one("ReduceSumSquare", REDUCTION, |node| Reduction::apply(node, |x, along| along.sum(&topi::square(x)?))),
    one("ReduceL1", REDUCTION, |node| Reduction::apply(node, |x, along| along.sum(&topi::abs(x)?))),
    one("ReduceL2", REDUCTION, |node| Reduction::apply(node, |x, along| topi::sqrt(along.sum(&topi::square(x)?)?))),
    one("ReduceLogSum", REDUCTION, |node| Reduction::apply(node, |x, along| topi::log(along.sum(x)?))),
    one("ReduceLogSumExp", REDUCTION, |node| {
        Reduction::apply(node, |x, along| topi::logsumexp(x, &along.axes, along.keeps_axes))
    }),
    one("ArgMax", "axis keepdims select_last_index", |node| position_of_extreme(node, topi::argmax)),
    one("ArgMin", "axis keepdims select_last_index", |node| position_of_extreme(node, topi::argmin)),
    one("CumSum", "exclusive reverse", |node| running(node, topi::cumsum, 0)),
    one("CumProd", "exclusive reverse", |node| running(node, topi::cumprod, 1)),
    one("LogCumSumExp", "axis", |node| topi::logcumsumexp(node.input(0)?, node.axis(0)?)),
    // A result that need not be sorted is sorted too.
    many("TopK", "axis k largest sorted", |node| {
        let count = if node.has_input(1) { node.size(1)? } else { node.attribute::<usize>("k")?.into() };
        let (elements, positions) =
            topi::topk(node.input(0)?, count, node.axis(-1)?, node.attribute_or("largest", true)?)?;
        Ok(vec![elements, positions])
    }),
];

/// The axes that a node reduces.
struct Reduction {
    axes: Vec<usize>,
    keeps_axes: bool,
}

impl Reduction {
    /// The node's result by `formula`, which is given the widened input. The result has the input's dtype.
    fn apply(node: &Node<'_>, formula: fn(&Tensor, &Self) -> Result<Tensor>) -> Result<Tensor> {
        let x = node.input(0)?;
        let named = node.axes(1)?.unwrap_or_default();
        let means_all = named.is_empty() && !node.flag("noop_with_empty_axes")?;
        let mut axes = positions("reduce", &x, (!means_all).then_some(named))?;
        axes.sort_unstable();
        formula(&widened(&x)?, &Self { axes, keeps_axes: node.attribute_or("keepdims", true)? })?.cast(x.dtype())
    }

    fn reduce(&self, x: &Tensor, reducer: Reducer) -> Result<Tensor> {
        reduce(x, reducer, &self.axes, self.keeps_axes)
    }

    fn sum(&self, x: &Tensor) -> Result<Tensor> {
        self.reduce(x, Reducer::Sum)
    }
}

fn mean(x: &Tensor, along: &Reduction) -> Result<Tensor> {
    if x.dtype().is_float() {
        return topi::mean(x, &along.axes, along.keeps_axes);
    }
    let sizes: Vec<Size> = along.axes.iter().map(|&axis| x.shape()[axis].clone()).collect();
    let sum = topi::sum(x, &along.axes, along.keeps_axes)?;
    map(&sum, |sum| truncated_quotient(sum, &Expr::from(element_count(&sizes)).cast(sum.dtype())))
}

fn position_of_extreme(node: &Node<'_>, find_first: fn(Tensor, usize, bool) -> Result<Tensor>) -> Result<Tensor> {
    let x = node.input(0)?;
    let axis = position("argmax", &x, node.axis(0)?)?;
    let keeps_axis = node.attribute_or("keepdims", true)?;
    if !node.flag("select_last_index")? {
        return find_first(x, axis, keeps_axis);
    }
    topi::subtract(&x.shape()[axis] - 1, find_first(topi::flip(&x, axis)?, axis, keeps_axis)?)
}

fn running(node: &Node<'_>, accumulate: fn(Tensor, usize) -> Result<Tensor>, identity: i64) -> Result<Tensor> {
    let x = node.input(0)?;
    let axis = position("cumsum", &x, node.integer(1)? as isize)?;
    let flipped_axes = if node.flag("reverse")? { vec![axis] } else { Vec::new() };
    let mut totals = accumulate(topi::flip(&x, &flipped_axes)?, axis)?;
    if node.flag("exclusive")? {
        let none = vec![0; x.rank()];
        totals = topi::pad(
            totals,
            with_element::<i32, _>(&none, axis, 1),
            with_element::<i32, _>(&none, axis, -1),
            identity,
        )?;
    }
    topi::flip(totals, flipped_axes)?.cast(x.dtype())
}
