"""Writes the graph that a call runs: one call for each region, and PyTorch's operators between those calls."""

from __future__ import annotations

import operator
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from tenweft import _native
from tenweft._backend.layouts import order_of
from tenweft._backend.regions import NUMBER_DTYPES, Input, Region, is_assignment
from tenweft._backend.running import Runner
from tenweft._backend.sizes import SYMBOLIC, Symbols
from tenweft._backend.splitting import Steps, is_read_of_metadata


def link(module: fx.GraphModule, split: Steps) -> fx.GraphModule:
    nodes = list(module.graph.nodes)
    results = nodes[-1]
    linker = _Linker(split, results)
    for node in nodes:
        if node.op == "placeholder":
            linker.copy(node)
    for step in split.steps:
        if isinstance(step, Region):
            linker.call(step, [node for node in nodes if node in step.members and node in linker.needed])
        else:
            linker.copy(step)
    linker.copy(results)
    return fx.GraphModule(module, linker.graph)


def _needed_outside_regions(split: Steps, results: fx.Node) -> set[fx.Node]:
    """The nodes whose values must exist as PyTorch's, since something other than their own region reads them."""
    members = {node for step in split.steps if isinstance(step, Region) for node in step.members}
    needed = set(filter(is_assignment, members))
    for step in reversed([*split.steps, results]):
        if isinstance(step, Region):
            arrays, _ = step.inputs_of(list(step.members & needed))
            pending = list(arrays)
        else:
            pending = [step]
        while pending:
            node = pending.pop()
            if node not in needed and node not in members and not _follows_from_symbols(node, split.symbols):
                pending += node.all_input_nodes
            needed.add(node)
    return needed


def _follows_from_symbols(node: fx.Node, symbols: Symbols) -> bool:
    """Whether the node is the size of a tensor, which can be computed although that tensor may never be stored."""
    if not is_read_of_metadata(node):
        return False
    return symbols.know(node.meta["val"]) and all(source.node is not node for source in symbols.sources.values())


def _transposed_twice(node: fx.Node) -> fx.Node | None:
    """The computed matrix that the node transposes back, as every gradient of a `Linear` does, if nothing else reads it."""
    for _ in range(2):
        if node.target is not torch.ops.aten.t.default or len(node.all_input_nodes[0].users) > 1:
            return None
        node = node.all_input_nodes[0]
    return node if node.op == "call_function" else None


class _Linker:
    def __init__(self, split: Steps, results: fx.Node) -> None:
        self.graph = fx.Graph()
        self.needed = _needed_outside_regions(split, results)
        self._symbols = split.symbols
        self._copies: dict[fx.Node, Any] = {}

    def copy(self, node: fx.Node) -> Any:
        """The node's value in the new graph. A repeated node is copied when it is first needed."""
        if node not in self._copies:
            if _follows_from_symbols(node, self._symbols):
                self._copies[node] = self._evaluate(node.meta["val"])
            elif original := _transposed_twice(node):
                self._copies[node] = self.copy(original)
            else:
                self._copies[node] = self.graph.node_copy(node, self.copy)
        return self._copies[node]

    def call(self, region: Region, outputs: list[fx.Node]) -> None:
        if not outputs:
            return
        arrays, symbols = region.inputs_of(outputs)
        inputs = [*arrays.values(), *(Input(_native.size_placeholder(symbol.name), ()) for symbol in symbols)]
        orders = [order_of(node.meta["val"]) for node in outputs]
        tensors = [region.output(node) for node in outputs]
        runner = Runner(inputs, tensors, orders, region.settings.precision)

        # FX needs a plain function to name in the code that it writes.
        def run_region(arguments: list[Any]) -> list[torch.Tensor]:
            return runner.run(arguments)

        arguments = [*map(self._as_tensor, arrays), *map(self._symbol, symbols)]
        results = self.graph.call_function(run_region, (arguments,))
        for position, node in enumerate(outputs):
            self._copies[node] = self.graph.call_function(operator.getitem, (results, position))

    def _as_tensor(self, node: fx.Node) -> Any:
        example = node.meta["val"]
        if not isinstance(example, SYMBOLIC):
            return self.copy(node)
        options: dict[str, Any] = {"dtype": NUMBER_DTYPES[type(example)], "device": torch.device("cpu")}
        return self.graph.call_function(torch.scalar_tensor, (self.copy(node),), options)

    def _symbol(self, symbol: sympy.Symbol) -> Any:
        node, axis, _ = self._symbols.sources[symbol]
        return self.copy(node) if axis is None else self.graph.call_method("size", (self.copy(node), axis))

    def _evaluate(self, number: int | torch.SymInt) -> Any:
        if isinstance(number, int):
            return number
        expression = number.node.expr
        tracer = fx.proxy.GraphAppendingTracer(self.graph)
        values = {symbol: fx.Proxy(self._symbol(symbol), tracer) for symbol in expression.free_symbols}
        value = sympy_interp(PythonReferenceAnalysis, values, expression)
        return value.node if isinstance(value, fx.Proxy) else value
