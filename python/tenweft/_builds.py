"""Keeps the builds of each program, and of its gradients, for as long as they can be needed.

A build holds scratch memory. The `CustomOp`s of a program hold its builds, which go when the last of them does. But a
traced graph holds only a recipe, and may be run when no `CustomOp` of its program lives. Those builds are kept here.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import TypeVar

import torch

from tenweft import _native
from tenweft._errors import InvalidError
from tenweft._function import Declarations, Type
from tenweft._kernels import Kernels, type_of
from tenweft._recipes import Source, Step

# The most builds of one program, and the most programs that are kept for traced graphs alone.
_MOST_KEPT = 1024
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_lock = threading.RLock()
_held: weakref.WeakValueDictionary[Source, Builds] = weakref.WeakValueDictionary()
_traced_only: dict[Source, Builds] = {}


def _keep(cache: dict[_Key, _Value], key: _Key, value: _Value) -> _Value:
    """Gives what the cache then has for `key`. The oldest entry makes room."""
    with _lock:
        value = cache.setdefault(key, value)
        if len(cache) > _MOST_KEPT:
            del cache[next(iter(cache))]
    return value


class Builds:
    """All builds of one program: for each gradient, device, and type of its undeclared inputs."""

    def __init__(self, source: Source) -> None:
        self._names = source.names
        self._program = _native.Program(source.text)
        self._declared = Declarations(self._program)
        if missing := sorted(self._declared.has_shape - set(self._names)):
            raise InvalidError(f"the program declares `{missing[0]}`, which is not in input_orders")
        self._by_types: dict[Hashable, Kernels] = {}
        self._by_call: dict[Hashable, Kernels] = {}

    def types(self, inputs: Sequence[torch.Tensor]) -> list[Type]:
        """Also checks that all are on one device."""
        device = inputs[0].device
        types = []
        for position, tensor in enumerate(inputs):
            name = self._names[position] if position < len(self._names) else "a gradient"
            types.append(type_of(name, tensor))
            if tensor.device != device:
                raise InvalidError(f"`{name}` is on {tensor.device}, and `{self._names[0]}` is on {device}")
        return types

    def for_types(self, steps: tuple[Step, ...], types: Sequence[Type], device: torch.device) -> Kernels:
        inputs = tuple((name, self._declared.undeclared(name, *given)) for name, given in zip(self._names, types))
        key = (steps, inputs, device)
        if kernels := self._by_types.get(key):
            return kernels
        graph = self._program.graph(inputs, [])
        for step in steps:
            graph = graph.gradient(step.wanted, step.seeded)
        return _keep(self._by_types, key, Kernels(graph, device))

    def for_call(self, steps: tuple[Step, ...], inputs: Sequence[torch.Tensor]) -> Kernels:
        # One lookup finds what an earlier call like this one checked.
        key = (steps, *[(tensor.dtype, tensor.shape, tensor.device, tensor.layout) for tensor in inputs])
        if kernels := self._by_call.get(key):
            return kernels
        return _keep(self._by_call, key, self.for_types(steps, self.types(inputs), inputs[0].device))


def hold(source: Source) -> Builds:
    """The program's builds. From now on they live only while something refers to them."""
    with _lock:
        builds = _held.get(source) or _traced_only.pop(source, None) or Builds(source)
        _held[source] = builds
    return builds


def is_held(source: Source) -> bool:
    return source in _held


def find(source: Source) -> Builds:
    """The program's builds. If nothing holds them, they are kept for the traced graph that must be asking."""
    return _held.get(source) or _traced_only.get(source) or _keep(_traced_only, source, Builds(source))
