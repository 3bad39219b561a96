"""Operators that make a tensor from numbers, or copy one."""

from __future__ import annotations

from typing import Any

from tenweft._backend.operators.table import Result, lowers
from tenweft._backend.te import Element, Size, Tensor, compute, is_float, is_one, topi


def _filled(result: Result, value: Element) -> Tensor:
    return compute(result.shape, lambda _: topi.cast(value, result.dtype))


@lowers("full full_like fill.Scalar")
def full(result: Result, shape: object, value: Element, *options: object) -> Tensor:
    return _filled(result, value)


@lowers("scalar_tensor")
def scalar_tensor(result: Result, value: Element, *options: object) -> Tensor:
    return _filled(result, value)


@lowers("empty.memory_format empty_strided empty_permuted")
def empty(result: Result, *options: object) -> Tensor:
    return _filled(result, 0)


@lowers("arange.start_step")
def arange(result: Result, start: Element, end: Element, step: Element, *options: object) -> Tensor:
    """PyTorch counts in `f64` or `i64`."""
    if is_float(result.dtype):
        return compute(result.shape, lambda index: topi.cast(index[0], "f64") * step + start)
    start, step = (int(number) if isinstance(number, float) else number for number in (start, step))
    return compute(result.shape, lambda index: index[0] * step + start)


@lowers("iota", namespace="prims")
def iota(result: Result, length: Size, start: Size, step: Size, *options: object) -> Tensor:
    return arange(result, start, length, step)


@lowers("convert_element_type", namespace="prims")
@lowers("_to_copy clone lift_fresh_copy")
def convert(result: Result, x: Tensor, *options: object) -> Any:
    """PyTorch takes a float to a narrow integer through a wider one, so that it wraps where tenweft's cast saturates."""
    if is_float(x.dtype) and result.dtype in ("u8", "i8", "u16", "i16"):
        return topi.cast(x, "i32")
    return x


@lowers("copy copy_ fill.Tensor")
def copy(result: Result, destination: Tensor, source: Tensor, *options: object) -> Any:
    """A source that needs no broadcasting is passed on as it is, so that an update of an input stays in place."""
    converted = convert(result, source)
    is_whole = list(map(is_one, source.shape)) == list(map(is_one, result.shape))
    return converted if is_whole else topi.broadcast_to(converted, result.shape)
