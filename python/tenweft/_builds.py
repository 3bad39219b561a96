"""Keeps the builds of each program, and of its gradients, for as long as they can be needed.

A build holds scratch memory. The `CustomOp`s of a program hold its builds, which go when the last of them does. But a
traced graph holds only a recipe, and may be run when no `CustomOp` of its program lives. Those builds are kept here.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from tenweft import _native
from tenweft._caches import keep
from tenweft._errors import InvalidError
from tenweft._kernels import Kernels, dtype_of, type_of
from tenweft._patterns import Declarations, Pattern, Patterns, Type, Variable, native_types, sizes_of, with_sizes
from tenweft._recipes import Source, Step
from tenweft._tensors import PLAIN_CLASSES, new_shortcuts

_lock = threading.RLock()
_held: weakref.WeakValueDictionary[Source, Builds] = weakref.WeakValueDictionary()
_traced_only: dict[Source, Builds] = {}


def _graph(program: _native.Program, names: tuple[str, ...], pattern: Pattern, steps: tuple[Step, ...] = ()) -> _native.Graph:
    graph = program.graph(list(zip(names, native_types(pattern))), [])
    for step in steps:
        graph = graph.gradient(step.wanted, step.seeded)
    return graph


class Builds:
    """All builds of one program: for each gradient, device, and pattern of its undeclared inputs."""

    def __init__(self, source: Source) -> None:
        self._names = source.names
        program = _native.Program(source.text)
        self.declared = Declarations(program)
        if missing := sorted(self.declared.has_shape - set(self._names)):
            raise InvalidError(f"the program declares `{missing[0]}`, which is not in input_orders")
        # A method here would make a cycle, and so keep the builds after their last operator is gone.
        self._graph = functools.partial(_graph, program, self._names)
        self._patterns = Patterns(self._graph)
        self._by_pattern: dict[Hashable, Kernels] = {}
        self._by_call: dict[Hashable, Kernels] = {}
        self.shortcuts = new_shortcuts()

    def for_examples(self, steps: tuple[Step, ...], types: Sequence[Type], device: torch.device) -> Kernels:
        """An operator's own example inputs keep a build with fixed sizes, which it may tune."""
        fixed = self._fixed(types)
        if fixed not in self._patterns:
            # Calls of these types may have had a build with run-time sizes so far.
            self._patterns.remember(fixed)
            self._by_call = {}
            self.shortcuts.clear()
        return self._for_pattern(steps, fixed, device)

    def for_call(self, steps: tuple[Step, ...], inputs: Sequence[torch.Tensor]) -> Kernels:
        # One lookup finds what an earlier call like this one checked.
        key = (steps, *[(tensor.dtype, tensor.shape, tensor.device, tensor.layout) for tensor in inputs])
        if kernels := self._by_call.get(key):
            return kernels
        types = self._types(inputs)[: len(self._names)]
        fixed = self._fixed(types)
        try:
            kernels = self._for_pattern(steps, self._patterns.choose(fixed, types), inputs[0].device)
        except InvalidError:
            # Some gradients need fixed sizes. If the inputs are wrong instead, this fails again.
            kernels = self._for_pattern(steps, fixed, inputs[0].device)
        return keep(self._by_call, key, kernels)

    def add_shortcut(self, arguments: Sequence[object], inputs: Sequence[torch.Tensor]) -> None:
        """Lets later calls like this one skip the lookups. `inputs` are the `arguments`, with numbers made tensors."""
        if all(type(tensor) in PLAIN_CLASSES and tensor.is_cpu and tensor.is_contiguous() for tensor in inputs):
            call = self.for_call((), inputs).run
            assert isinstance(call, _native.TorchCall), "a call on the CPU is native"
            self.shortcuts.add(arguments, call)

    def output_types(self, steps: tuple[Step, ...], inputs: Sequence[torch.Tensor]) -> Sequence[tuple[str, Sequence[Any]]]:
        """For a tracer, whose sizes may be symbolic. They stay so, unless the program needs them as numbers."""
        shapes = [list(tensor.shape) for tensor in inputs]
        if any(isinstance(size, torch.SymInt) for shape in shapes for size in shape):
            try:
                return self._symbolic_graph(steps, inputs).symbolic_output_types(shapes, torch.sym_min)
            except InvalidError:
                pass
        types = self._types(inputs)
        return self._graph(self._fixed(types), steps).output_types(types)

    def _symbolic_graph(self, steps: tuple[Step, ...], inputs: Sequence[torch.Tensor]) -> _native.Graph:
        pattern = self._fixed([(dtype_of(name, tensor), tensor.shape) for name, tensor in zip(self._names, inputs)])
        sizes: list[Any] = sizes_of(pattern)
        named = [Variable(f"size.{size}", 0) if isinstance(size, torch.SymInt) else size for size in sizes]
        return self._graph(with_sizes(pattern, named), steps)

    def _types(self, inputs: Sequence[torch.Tensor]) -> list[Type]:
        """Also checks that all are on one device."""
        device = inputs[0].device
        types = []
        for position, tensor in enumerate(inputs):
            name = self._names[position] if position < len(self._names) else "a gradient"
            types.append(type_of(name, tensor))
            if tensor.device != device:
                raise InvalidError(f"`{name}` is on {tensor.device}, and `{self._names[0]}` is on {device}")
        return types

    def _fixed(self, types: Sequence[Type]) -> Pattern:
        return tuple(self.declared.undeclared(name, *given) for name, given in zip(self._names, types))

    def _for_pattern(self, steps: tuple[Step, ...], pattern: Pattern, device: torch.device) -> Kernels:
        key = (steps, pattern, device)
        return self._by_pattern.get(key) or keep(self._by_pattern, key, Kernels(self._graph(pattern, steps), device))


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
    return _held.get(source) or _traced_only.get(source) or keep(_traced_only, source, Builds(source))
