"""Compiles a region when it is first called, and calls it with the packed forms of its weights."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tenweft import _native
from tenweft._backend.log import log
from tenweft._backend.regions import Input
from tenweft._backend.sizes import Unsupported
from tenweft._backend.te import Tensor
from tenweft._backend.weights import View, Weight, steady_weight
from tenweft._errors import InvalidError
from tenweft._tensors import Order, callable_in_place


class _Binding(NamedTuple):
    """A module with some weights bound."""

    call: _native.TorchCall
    # The positions of the arguments that the call still takes.
    positions: list[int]
    # Each of these drops the binding when its weight changes or is freed.
    watchers: list[weakref.ref[Weight]]


class Runner:
    def __init__(self, inputs: list[Input], outputs: list[Tensor], output_orders: list[Order], precision: str) -> None:
        self._inputs = inputs
        self._outputs = outputs
        self._output_orders = output_orders
        self._precision = precision
        # The position of each input that may be packed, and how kernels see that input.
        self._packable = [
            (position, View(placeholder.dtype, tuple(placeholder.shape), order))
            for position, (placeholder, order, weight_name) in enumerate(inputs)
            if weight_name
        ]
        self._modules: dict[tuple[int, ...], _native.Module] = {}
        # One graph may serve several layers or models, each with its own weights.
        self._bindings: dict[tuple[int, ...], _Binding] = {}

    def run(self, arguments: list[Any]) -> list[torch.Tensor]:
        weights = [steady_weight(arguments[position], view) for position, view in self._packable]
        key = tuple(map(id, weights))
        binding = self._bindings.get(key) or self._bind(key, weights, arguments)
        return binding.call([arguments[position] for position in binding.positions])

    def _bind(self, key: tuple[int, ...], weights: Sequence[Weight | None], arguments: list[Any]) -> _Binding:
        packed = {position: weight for (position, _), weight in zip(self._packable, weights) if weight}
        positions = [position for position in range(len(self._inputs)) if position not in packed]
        params = [(self._inputs[position].weight_name or "", weight.param) for position, weight in packed.items()]
        is_new = tuple(positions) not in self._modules
        if is_new:
            self._modules[tuple(positions)] = self._compile(positions)
        module = self._modules[tuple(positions)].bind(params)
        input_orders = [self._inputs[position].order for position in positions]
        call = callable_in_place(module, input_orders, self._output_orders)
        if is_new and log.isEnabledFor(logging.DEBUG):
            log.debug("%s", call.profile([arguments[position] for position in positions]))

        bindings = self._bindings
        watchers = [weakref.ref(weight, lambda _: bindings.pop(key, None)) for weight in packed.values()]
        binding = bindings[key] = _Binding(call, positions, watchers)
        return binding

    def _compile(self, positions: list[int]) -> _native.Module:
        """The module that is given these inputs in each call, and has the others as params."""
        packed = len(self._inputs) - len(positions)
        log.info("compiling a region with %d of its %d fixed weights packed", packed, len(self._packable))
        graph = _native.Graph([self._inputs[position].placeholder for position in positions], self._outputs)
        try:
            return graph.compile("cpu", self._precision)
        except InvalidError as error:
            raise Unsupported(str(error)) from error
