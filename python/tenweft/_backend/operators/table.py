"""How a row of the table is written.

A row is a function of the `Result`, and of a value for each parameter of the operator's schema, by position. Its tensors
are tenweft's, and its symbolic integers are run-time sizes. Whatever it gives is cast to the dtype that PyTorch expects.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import fx

from tenweft._backend.sizes import Symbols, Unsupported
from tenweft._backend.te import Size, Tensor, topi

_Lowering = TypeVar("_Lowering", bound=Callable[..., Any])

# By the full name of an overload, such as `aten.add.Tensor`.
LOWERINGS: dict[str, Callable[..., Any]] = {}


class Result(NamedTuple):
    """The node that is being lowered, with the dtype and the shape of its first tensor."""

    node: fx.Node
    dtype: str
    shape: list[Size]
    symbols: Symbols

    def is_used(self, position: int) -> bool:
        """Whether the graph reads that one of the operator's tensors."""
        return any(user.args[1] == position and user.users for user in self.node.users)

    def example(self, position: int) -> Any:
        """The argument at `position` as PyTorch traced it."""
        return fx.node.map_arg(self.node.args[position], lambda node: node.meta["val"])


def lowers(names: str, namespace: str = "aten") -> Callable[[_Lowering], _Lowering]:
    """Makes a function the row of each of these overloads. A name without a dot is that of a default overload."""

    def add_rows(lowering: _Lowering) -> _Lowering:
        for name in names.split():
            LOWERINGS[f"{namespace}.{name if '.' in name else f'{name}.default'}"] = lowering
        return lowering

    return add_rows


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def with_an_axis(x: Tensor) -> Tensor:
    """PyTorch lets a tensor of rank 0 have the axis 0, as if it were a vector."""
    return x if x.rank else topi.reshape(x, [1])
