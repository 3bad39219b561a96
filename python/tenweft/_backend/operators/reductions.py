"""Reductions, scans, sorts, and the normalizations along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tenweft._backend.operators.table import Result, lowers, with_an_axis
from tenweft._backend.te import Size, Tensor, arithmetic, topi

Axes = int | list[int] | None


def _along(reduction: Callable[..., Tensor], x: Tensor, axes: Axes, keeps_axes: bool) -> Tensor:
    """An empty list of axes stands for all axes."""
    return reduction(with_an_axis(x), None if axes == [] else axes, keeps_axes)


def _add_in_result_dtype(names: str, reduction: Callable[..., Tensor]) -> None:
    @lowers(names)
    def reduce(result: Result, x: Tensor, axes: Any = None, keeps_axes: bool = False, dtype: object = None) -> Tensor:
        # An overload that reduces everything has its dtype in the place of the axes.
        return _along(reduction, topi.cast(x, result.dtype), axes if isinstance(axes, int | list) else None, keeps_axes)


def _add_in_own_dtype(names: str, reduction: Callable[..., Tensor]) -> None:
    lowers(names)(lambda result, x, axes=None, keeps_axes=False: _along(reduction, x, axes, keeps_axes))


def _add_with_positions(names: str, *reductions: Callable[..., Tensor]) -> None:
    lowers(names)(lambda result, x, axis, keeps_axis: [_along(reduction, x, axis, keeps_axis) for reduction in reductions])


def _add_along_one_axis(names: str, operator: Callable[..., Tensor]) -> None:
    lowers(names)(lambda result, x, axis, *dtype: operator(with_an_axis(topi.cast(x, result.dtype)), axis))


_add_in_result_dtype("sum sum.dim_IntList", topi.sum)
_add_in_result_dtype("mean mean.dim", topi.mean)
_add_in_result_dtype("prod prod.dim_int", topi.prod)
_add_in_result_dtype("amax max", topi.max)
_add_in_result_dtype("amin min", topi.min)
_add_in_result_dtype("logsumexp", topi.logsumexp)
_add_in_own_dtype("argmax", topi.argmax)
_add_in_own_dtype("argmin", topi.argmin)
_add_with_positions("max.dim", topi.max, topi.argmax)
_add_with_positions("min.dim", topi.min, topi.argmin)
for _name in ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"):
    _add_along_one_axis(_name, getattr(topi, _name))
_add_along_one_axis("_softmax", topi.softmax)
_add_along_one_axis("_log_softmax", topi.log_softmax)


@lowers("any any.dim any.dims")
def any_true(result: Result, x: Tensor, axes: Axes = None, keeps_axes: bool = False) -> Tensor:
    """Here an empty list of axes reduces nothing."""
    truths: Tensor = topi.cast(x, "bool")
    return truths if axes == [] else _along(topi.any, truths, axes, keeps_axes)


@lowers("var_mean.correction")
def variance_and_mean(result: Result, x: Tensor, axes: Axes, correction: float | None, keeps_axes: bool) -> list[Tensor]:
    """This takes two passes in the dtype of the arithmetic. `topi.var` takes them in `f64`, which would slow every norm."""
    x = with_an_axis(topi.cast(x, arithmetic(x.dtype)))
    reduced = axes if isinstance(axes, list) and axes else range(x.rank)
    count: Any = math.prod(x.shape[axis] for axis in reduced)
    mean = _along(topi.mean, x, axes, True)
    squares = _along(topi.sum, topi.square(topi.subtract(x, mean)), axes, keeps_axes)
    divisor = topi.maximum(topi.cast(count, x.dtype) - (1 if correction is None else correction), 0)
    return [topi.divide(squares, divisor), topi.reshape(mean, squares.shape)]


@lowers("var.correction")
def variance(result: Result, x: Tensor, axes: Axes, correction: float | None, keeps_axes: bool) -> Tensor:
    return variance_and_mean(result, x, axes, correction, keeps_axes)[0]


@lowers("_safe_softmax")
def safe_softmax(result: Result, x: Tensor, axis: int, dtype: object) -> Any:
    """A line that is all `-inf` gives zeros."""
    x = with_an_axis(topi.cast(topi.cast(x, result.dtype), arithmetic(result.dtype)))
    peak = topi.max(x, axis, True)
    exponentials = topi.exp(topi.subtract(x, topi.where(topi.equal(peak, -math.inf), 0, peak)))
    total = topi.sum(exponentials, axis, True)
    return topi.multiply(exponentials, topi.reciprocal(topi.where(topi.equal(total, 0), 1, total)))


@lowers("sort")
def sort(result: Result, x: Tensor, axis: int, descending: bool) -> Any:
    return topi.sort(with_an_axis(x), axis, descending)


@lowers("sort.stable")
def stable_sort(result: Result, x: Tensor, stable: bool, axis: int, descending: bool) -> Any:
    return sort(result, x, axis, descending)


@lowers("topk")
def topk(result: Result, x: Tensor, count: Size, axis: int, largest: bool, is_sorted: bool) -> Any:
    return topi.topk(with_an_axis(x), count, axis, largest)
