"""A region is a part of a graph that becomes one module of tenweft. This file lowers nodes into a region's tensors."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any, NamedTuple

import sympy  # type: ignore[import-untyped]
import torch
from torch import fx

from tenweft import _native
from tenweft._backend.layouts import from_memory_order, order_of, to_memory_order
from tenweft._backend.operators import LOWERINGS, Result
from tenweft._backend.sizes import SYMBOLIC, Symbols, Unsupported, symbols_of
from tenweft._backend.te import Tensor, topi
from tenweft._errors import InvalidError
from tenweft._tensors import DTYPE_NAMES, Order

# The dtype of the tensor of rank 0 in which a region is given a number that is no size.
NUMBER_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


@dataclasses.dataclass
class Settings:
    """What holds for all regions of a forward graph and its backward graph."""

    precision: str
    # The names of the inputs that are a model's parameters, each with whether it is expected to keep its values.
    weights: dict[str, bool] = dataclasses.field(default_factory=dict)


class Input(NamedTuple):
    """An array that a region is given. The placeholder has its axes in the order of memory."""

    placeholder: Tensor
    order: Order
    # The name to bind it by, if it is a weight that may be packed.
    weight_name: str | None = None


def is_assignment(node: fx.Node) -> bool:
    """AOTAutograd leaves one mutation in a graph for each input that the model changes: a copy of the last value into it."""
    return node.target is torch.ops.aten.copy_.default


class Region:
    def __init__(self, settings: Settings, symbols: Symbols, repeated: set[fx.Node]) -> None:
        """Each region that reads one of the `repeated` nodes lowers that node itself."""
        self.settings = settings
        self.members: set[fx.Node] = set()
        self._symbols = symbols
        self._repeated = repeated
        self._inputs: dict[fx.Node, Input] = {}
        self._values: dict[fx.Node, Any] = {}

    def lower(self, node: fx.Node) -> None:
        """Defines the node's value, or raises `Unsupported`."""
        try:
            arguments = fx.node.map_arg(_arguments(node), self.value)
            self._values[node] = _native.named(node.name, lambda: self._apply(node, arguments))
        except InvalidError as error:
            raise Unsupported(str(error).splitlines()[0]) from error

    def value(self, node: fx.Node) -> Any:
        """A tensor, a number or a list of those."""
        if node not in self._values:
            example = node.meta.get("val")
            if isinstance(example, (*SYMBOLIC, int, float)):
                self._values[node] = self._number(node, example)
            elif node in self._repeated:
                self.lower(node)
            else:
                self._values[node] = self._declare(node, example)
        return self._values[node]

    def output(self, node: fx.Node) -> Tensor:
        """A member's value as a kernel writes it."""
        if not is_assignment(node):
            return to_memory_order(self.value(node), order_of(node.meta["val"]))
        state = self._inputs[node.all_input_nodes[0]]
        assigned: Tensor = topi.assign(state.placeholder, to_memory_order(self.value(node), state.order))
        return assigned

    def inputs_of(self, outputs: list[fx.Node]) -> tuple[dict[fx.Node, Input], list[sympy.Symbol]]:
        """The arrays and the sizes that these members are computed from."""
        inputs = {}
        symbols = set()
        pending = list(outputs)
        seen = set(outputs)
        while pending:
            node = pending.pop()
            example = node.meta["val"]
            if node in self._inputs:
                inputs[node] = self._inputs[node]
                symbols |= symbols_of(example) if isinstance(example, torch.Tensor) else set()
                continue
            symbols |= symbols_of(example)
            if not isinstance(example, (*SYMBOLIC, int, float)):
                unseen = [operand for operand in node.all_input_nodes if operand not in seen]
                seen.update(unseen)
                pending += unseen
        return inputs, sorted(symbols, key=str)

    def _apply(self, node: fx.Node, arguments: Any) -> Any:
        if node.target is operator.getitem:
            return arguments[0][arguments[1]]
        example = node.meta["val"]
        is_list = isinstance(example, list | tuple)
        examples = example if is_list else [example]
        first = next((tensor for tensor in examples if tensor is not None), None)
        if first is None:
            raise Unsupported("it gives no tensor")
        result = Result(node, _dtype_of(first), self._symbols.shape(first), self._symbols)
        value = LOWERINGS[str(node.target)](result, *arguments)
        values = [self._conformed(*pair) for pair in zip(value if is_list else [value], examples, strict=True)]
        return values if is_list else values[0]

    def _conformed(self, tensor: Tensor | None, example: torch.Tensor | None) -> Tensor | None:
        """The tensor with the dtype that PyTorch gives it, and with its sizes as PyTorch writes them."""
        if tensor is None or example is None:
            return None
        # Operators that need an axis take a tensor of rank 0 as a vector.
        if example.ndim == 0 and tensor.rank > 0:
            tensor = topi.reshape(tensor, [])
        converted: Tensor = topi.cast(tensor, _dtype_of(example))
        return converted.restated(self._symbols.shape(example))

    def _number(self, node: fx.Node, example: Any) -> Any:
        if not isinstance(example, SYMBOLIC):
            return example
        if isinstance(example, torch.SymInt):
            try:
                return self._symbols.size(example)
            except Unsupported:
                pass
        placeholder = _native.placeholder(node.name, [], DTYPE_NAMES[NUMBER_DTYPES[type(example)]], False)
        self._inputs[node] = Input(placeholder, ())
        return placeholder[[]]

    def _declare(self, node: fx.Node, example: object) -> Tensor:
        if not isinstance(example, torch.Tensor):
            raise Unsupported("an argument is no tensor")
        dtype = _dtype_of(example)
        order = order_of(example)
        shape = self._symbols.shape(example)
        # A vector has only one layout, so nothing is gained by packing it.
        is_weight = node.name in self.settings.weights and example.ndim > 1 and not symbols_of(example)
        may_be_packed = is_weight and self.settings.weights[node.name]
        # A filter that changes is still a param, since the compiler finds the channels of images by their filters.
        is_param = may_be_packed or (is_weight and example.ndim > 2)
        placeholder = _native.placeholder(node.name, [shape[axis] for axis in order] or shape, dtype, is_param)
        self._inputs[node] = Input(placeholder, order, node.name if may_be_packed else None)
        return from_memory_order(placeholder, order)


def _arguments(node: fx.Node) -> list[Any]:
    """A value for each parameter of the node's operator, in the order of its schema."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(node.args)
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(parameter.name, parameter.default_value) for parameter in rest)]


def _dtype_of(example: torch.Tensor) -> str:
    if example.device.type != "cpu":
        raise Unsupported(f"a tensor is on {example.device.type}")
    if example.dtype not in DTYPE_NAMES:
        raise Unsupported(f"tenweft has no {example.dtype}")
    if example.layout != torch.strided or example.is_nested:
        raise Unsupported("a tensor is not dense")
    return DTYPE_NAMES[example.dtype]
