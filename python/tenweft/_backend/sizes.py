"""Turns PyTorch's symbolic integers into run-time sizes.

Symbolic integers are never compared, since each comparison would add a guard, and so narrow the sizes that a graph serves.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import sympy  # type: ignore[import-untyped]
import torch
from torch import fx
from torch.utils import _pytree as pytree

from tenweft import _native
from tenweft._backend.te import Size, topi

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# What a size that comes from data is taken to be, when strides are put in order.
_GUESS = 64

# By the name of a function of SymPy, or of one that PyTorch adds to it.
_FUNCTIONS: dict[str, Callable[[Any, Any], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": topi.maximum,
    "Min": topi.minimum,
    "FloorDiv": topi.floor_divide,
    "CleanDiv": topi.floor_divide,
    "Mod": topi.floor_mod,
    "PythonMod": topi.floor_mod,
}


class Unsupported(Exception):
    """A node has to run in PyTorch. The message says why."""


def typical(values: Iterable[int | torch.SymInt]) -> list[int]:
    """The values that sizes or strides had when the graph was traced."""
    numbers = []
    for value in values:
        if isinstance(value, int):
            numbers.append(value)
        elif value.node.hint is not None:
            numbers.append(int(value.node.hint))
        else:
            expression = value.node.expr
            numbers.append(int(expression.xreplace(dict.fromkeys(expression.free_symbols, sympy.Integer(_GUESS)))))
    return numbers


def symbols_of(value: object) -> set[sympy.Symbol]:
    """The symbols of a number, of a tensor's shape, or of a list of those."""
    if isinstance(value, SYMBOLIC):
        return set(value.node.expr.free_symbols)
    if isinstance(value, torch.Tensor):
        return symbols_of(list(value.shape))
    if isinstance(value, list | tuple):
        return set().union(*map(symbols_of, value))
    return set()


def fix_filters(graph: fx.Graph) -> None:
    """Guards the shape of each convolution's filter and window, so that they are fixed, as they are for any `nn.Conv2d`.

    Kernels for a filter of any size would be slow, and would take minutes to compile.
    """
    for node in graph.nodes:
        if node.target is torch.ops.aten.convolution.default:
            _, weight, _, *window = fx.node.map_arg(node.args, lambda operand: operand.meta["val"])
            for number in pytree.tree_leaves([list(weight.shape), window]):
                if isinstance(number, torch.SymInt) and number.node.hint is not None:
                    # Asking for the value is what adds the guard.
                    int(number)


class Source(NamedTuple):
    """Where a call finds a symbol's value: in `node` itself, or as the size of its `axis`."""

    node: fx.Node
    axis: int | None
    example: Any


class Symbols:
    """The symbols of one graph, as far as its nodes have been read."""

    def __init__(self) -> None:
        self.sources: dict[sympy.Symbol, Source] = {}

    def learn_from(self, node: fx.Node) -> None:
        """Notes the symbols that an input or an operator of PyTorch gives."""
        value = node.meta.get("val")
        numbers = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        for axis, number in numbers:
            if isinstance(number, SYMBOLIC) and number.node.expr.is_Symbol:
                self.sources.setdefault(number.node.expr, Source(node, axis, number))

    def know(self, value: object) -> bool:
        return symbols_of(value) <= self.sources.keys()

    def size(self, value: int | torch.SymInt) -> Size:
        return value if isinstance(value, int) else self._convert(value.node.expr)

    def shape(self, example: torch.Tensor) -> list[Size]:
        return [self.size(size) for size in example.shape]

    def _convert(self, expression: sympy.Expr) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return self._variable(expression)
        name = type(expression).__name__
        if name in _FUNCTIONS:
            return functools.reduce(_FUNCTIONS[name], map(self._convert, expression.args))
        if name in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] > 0:
            return functools.reduce(operator.mul, [self._convert(expression.args[0])] * int(expression.args[1]))
        raise Unsupported(f"the size {expression} is no arithmetic on integers")

    def _variable(self, symbol: sympy.Symbol) -> Size:
        if symbol not in self.sources:
            raise Unsupported("a size depends on data")
        _, axis, example = self.sources[symbol]
        # A run-time size is never negative, but an integer argument may be.
        if axis is None and not (symbol.is_integer and example.node.shape_env.bound_sympy(symbol).lower >= 0):
            raise Unsupported(f"the number {symbol} is no size")
        return _native.var(symbol.name, example.node.hint or 0)
