"""Operators that map each element. Most are one operator of `topi`, after the operands are promoted as PyTorch does it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tenweft._backend.operators.table import Result, lowers
from tenweft._backend.te import Element, Expr, Operand, Tensor, arithmetic, broadcast, compute, is_float, topi
from tenweft._tensors import DTYPE_NAMES

Formula = Callable[..., Any]

_SAME_NAMES = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_not ceil cos cosh erf exp exp2 expm1 floor hardtanh leaky_relu log log10
    log1p log2 maximum minimum reciprocal relu round rsqrt sigmoid silu sin sinh sqrt tan tanh trunc
"""
_OTHER_NAMES = {
    "neg": "negative",
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": "floor_mod",
    "fmod.Tensor fmod.Scalar": "fmod",
    "bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor": "bitwise_and",
    "bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor": "bitwise_or",
    "bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor": "bitwise_xor",
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor __lshift__.Scalar": "left_shift",
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor __rshift__.Scalar": "right_shift",
    "clamp clamp.Tensor": "clip",
    "pow.Scalar pow.Tensor_Tensor": "power",
}
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
# Only the kind of a symbolic number decides a promotion, and asking for its value would add a guard.
_STAND_INS = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
# These give `bool`, and take their operands as they are.
_TESTS = "isinf isnan logical_and logical_not logical_or logical_xor"


def _promoted(operand: Operand | None, index: list[Any], dtype: str) -> Element | None:
    """The operand's element at `index`, as `dtype`. An `Expr` is not rounded to 16 bits, just as a number is not."""
    if isinstance(operand, Tensor):
        element: Expr = broadcast(operand, index)
        return element if operand.dtype == dtype else topi.cast(element, dtype)
    return topi.cast(operand, arithmetic(dtype)) if isinstance(operand, Expr) else operand


def mapped(result: Result, formula: Formula, *operands: Operand | None, dtype: str | None = None) -> Tensor:
    """Applies `formula` to elements of `dtype`, which by default is the result's."""
    common = dtype or result.dtype
    return compute(result.shape, lambda index: formula(*(_promoted(operand, index, common) for operand in operands)))


def _add_row(names: str, formula: Formula) -> None:
    lowers(names)(lambda result, *operands: mapped(result, formula, *operands))


def _add_comparison(name: str, formula: Formula) -> None:
    @lowers(f"{name}.Tensor {name}.Scalar")
    def compare(result: Result, a: Tensor, b: Operand) -> Tensor:
        other = result.example(1)
        common = torch.result_type(result.example(0), _STAND_INS.get(type(other), other))
        return mapped(result, formula, a, b, dtype=DTYPE_NAMES[common])


def _add_test(name: str, formula: Formula) -> None:
    lowers(name)(lambda result, *operands: formula(*operands))


for _name in _SAME_NAMES.split():
    _add_row(_name, getattr(topi, _name))
for _names, _name in _OTHER_NAMES.items():
    _add_row(_names, getattr(topi, _name))
for _names, _name in _COMPARISONS.items():
    _add_comparison(_names, getattr(topi, _name))
for _name in _TESTS.split():
    _add_test(_name, getattr(topi, _name))


def scaled(x: Any, factor: Element) -> Any:
    return x if not isinstance(factor, Expr) and factor == 1 else topi.multiply(x, factor)


def _unrounded(operand: Operand) -> Operand:
    """PyTorch's arithmetic takes a second operand of rank 0 as a number. So a loss scale of 65,536 does not overflow `f16`."""
    return operand[[]] if isinstance(operand, Tensor) and operand.rank == 0 else operand


@lowers("mul.Tensor mul.Scalar")
def multiply(result: Result, a: Operand, b: Operand) -> Tensor:
    return mapped(result, topi.multiply, a, _unrounded(b))


@lowers("add.Tensor add.Scalar")
def add(result: Result, a: Operand, b: Operand, alpha: Element) -> Tensor:
    return mapped(result, lambda a, b, alpha: topi.add(a, scaled(b, alpha)), a, _unrounded(b), alpha)


@lowers("sub.Tensor sub.Scalar")
def subtract(result: Result, a: Operand, b: Operand, alpha: Element) -> Tensor:
    return mapped(result, lambda a, b, alpha: topi.subtract(a, scaled(b, alpha)), a, _unrounded(b), alpha)


@lowers("fma", namespace="prims")
def multiply_add(result: Result, a: Operand, b: Operand, c: Operand) -> Tensor:
    return mapped(result, lambda a, b, c: topi.add(topi.multiply(a, b), c), a, b, c)


@lowers("div.Tensor div.Scalar true_divide.Tensor div.Tensor_mode div.Scalar_mode")
def divide(result: Result, a: Operand, b: Operand, rounding: str | None = None) -> Tensor:
    def truncated(a: Expr, b: Expr) -> Any:
        if is_float(result.dtype):
            return topi.trunc(topi.cast(topi.divide(a, b), result.dtype))
        return topi.floor_divide(a - topi.fmod(a, b), b)

    return mapped(result, {None: topi.divide, "floor": topi.floor_divide, "trunc": truncated}[rounding], a, _unrounded(b))


@lowers("pow.Tensor_Scalar")
def power(result: Result, x: Tensor, exponent: Element) -> Tensor:
    """PyTorch takes these exponents as other functions, which differ from a power at -0 and -inf, and cost less."""
    functions = {0.5: topi.sqrt, -0.5: topi.rsqrt, -1: topi.reciprocal, -2: lambda x: 1 / (x * x), 1: lambda x: x}
    if is_float(result.dtype) and not isinstance(exponent, Expr) and exponent in functions:
        return mapped(result, functions[exponent], x)
    return mapped(result, topi.power, x, exponent)


@lowers("sign")
def sign(result: Result, x: Tensor) -> Tensor:
    """In PyTorch the sign of NaN is 0."""
    return mapped(result, lambda x: topi.where(topi.isnan(x), False, topi.sign(x)), x)


def _has_sign_bit(x: Any, dtype: str) -> Any:
    bits = topi.bitcast(topi.cast(x, "f64"), "i64") if is_float(dtype) else x
    return topi.less(bits, 0)


@lowers("signbit")
def sign_bit(result: Result, x: Tensor) -> Tensor:
    return mapped(result, lambda element: _has_sign_bit(element, x.dtype), x, dtype=x.dtype)


@lowers("copysign.Tensor copysign.Scalar")
def copy_sign(result: Result, x: Tensor, sign: Operand) -> Tensor:
    def formula(x: Expr, sign: Element) -> Any:
        return topi.where(_has_sign_bit(sign, result.dtype), topi.negative(topi.abs(x)), topi.abs(x))

    return mapped(result, formula, x, sign)


@lowers("fmax")
def maximum_of_numbers(result: Result, a: Tensor, b: Tensor) -> Tensor:
    return mapped(result, lambda a, b: topi.where(topi.isnan(b) | topi.greater(a, b), a, b), a, b)


@lowers("fmin")
def minimum_of_numbers(result: Result, a: Tensor, b: Tensor) -> Tensor:
    return mapped(result, lambda a, b: topi.where(topi.isnan(b) | topi.less(a, b), a, b), a, b)


@lowers("elu")
def elu(result: Result, x: Tensor, alpha: Element, scale: Element, input_scale: Element) -> Tensor:
    def formula(x: Expr, alpha: Element, scale: Element, input_scale: Element) -> Any:
        return scaled(topi.where(topi.greater(x, 0), x, scaled(topi.expm1(scaled(x, input_scale)), alpha)), scale)

    return mapped(result, formula, x, alpha, scale, input_scale)


@lowers("gelu")
def gelu(result: Result, x: Tensor, approximate: str) -> Any:
    return topi.gelu(x, approximate)


@lowers("where.self")
def where(result: Result, condition: Tensor, a: Tensor, b: Tensor) -> Any:
    return topi.where(condition, topi.cast(a, result.dtype), topi.cast(b, result.dtype))
