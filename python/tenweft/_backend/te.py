"""The typed graph builder, as the table of operators uses it: `topi.softmax(x, axis=1)`, and formulas over indices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tenweft import _native
from tenweft._native import Expr, Tensor, reduce, scatter

__all__ = ["Element", "Expr", "Index", "Operand", "Size", "Tensor", "compute", "reduce", "scatter", "topi"]

Size = int | Expr
Element = bool | int | float | Expr
Operand = Element | Tensor
Index = list[Any]


class _Topi:
    """Every operator of tenweft, by the name and the parameters that it has in a `.te` program."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(_native.call, name)


topi = _Topi()


def compute(shape: Sequence[Size], formula: Callable[[Index], Element]) -> Tensor:
    """The tensor whose element at each index is `formula(index)`. It is named after the node that is being lowered."""
    return _native.compute("compute", shape, formula)


def is_one(size: Size) -> bool:
    """Whether an axis of this size broadcasts, which a run-time size never does."""
    return isinstance(size, int) and size == 1


def broadcast(operand: Operand, index: Index) -> Any:
    """The element that broadcasting puts at `index`."""
    if not isinstance(operand, Tensor):
        return operand
    aligned = index[len(index) - operand.rank :]
    return operand[[0 if is_one(size) else position for size, position in zip(operand.shape, aligned)]]


def replaced(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    """An index or a shape with another item at `position`."""
    changed = list(items)
    changed[position] = item
    return changed


def arithmetic(dtype: str) -> str:
    """The dtype in which PyTorch and tenweft both compute a result of `dtype`."""
    return "f32" if dtype in ("f16", "bf16") else dtype


def is_float(dtype: str) -> bool:
    return dtype in ("f16", "bf16", "f32", "f64")


def gradients(function: Callable[..., Tensor], operands: Sequence[Tensor], seed: Tensor) -> list[Tensor]:
    """The gradient of each operand, given the gradient `seed` of `function(*operands)`."""
    # An alias has a gradient of its own, so it does not matter that the seed or another operand is made from an operand.
    aliases = [operand.alias() for operand in operands]
    return list(topi.grad(topi.multiply(function(*aliases), seed), aliases))


def adjoint(linear: Callable[[Tensor], Tensor], like: Tensor, seed: Tensor) -> Tensor:
    """The gradient of a linear function's operand, which needs only the type of `like` and not its values."""
    return gradients(linear, [topi.full(like.shape, 0, like.dtype)], seed)[0]
