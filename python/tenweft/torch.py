"""Programs as PyTorch operators, with generated gradients."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tenweft import _builds, _native, _nvrtc
from tenweft._arguments import Argument, autocast, with_numbers_as_tensors
from tenweft._arrays import in_order
from tenweft._errors import InvalidError, UnavailableError
from tenweft._kernels import Kernels, type_of
from tenweft._operator import apply, is_plain_call
from tenweft._recipes import Step, decode, encode, recipe_of
from tenweft._tensors import DTYPES

__all__ = ["CustomOp"]

_native.add_nvrtc_folders(_nvrtc.pytorchs_folders())


def _show(progress: str) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"\r\x1b[K{progress}", end="", file=sys.stderr, flush=True)


def _positions_of_floats(types: Sequence[tuple[str, Sequence[int]]]) -> tuple[int, ...]:
    return tuple(position for position, (dtype, _) in enumerate(types) if DTYPES[dtype].is_floating_point)


class CustomOp(torch.nn.Module):
    """An operator that runs the program `ir`. It gives a tensor, or a tuple of them if it has several outputs.

    `input_orders` has the inputs in the order that calls give them in. Only their dtypes and shapes are used. A call
    may have others, and a size that changes becomes a run-time size. `extra_outputs` names results to give beside the last
    statement's. `device` is where `tune` and `emit` work, by default that of the inputs. A call runs where its tensors are.
    `name` is the operator's name in PyTorch's profiler, by default that of its last output.

    Operators of one program share their builds, which are dropped with the last of them.
    """

    _recipe: str

    def __init__(
        self,
        ir: str,
        input_orders: Mapping[str, Argument],
        extra_outputs: Sequence[str] = (),
        device: torch.device | str | int | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(input_orders, Mapping):
            raise TypeError(f"input_orders must map names to example inputs, and is a {type(input_orders).__name__}")
        self._names = tuple(input_orders)
        places = [value.device for value in input_orders.values() if isinstance(value, torch.Tensor) and not value.is_meta]
        chosen = torch.device(device) if device is not None else places[0] if places else torch.device("cpu")
        if chosen.type == "cuda" and not torch.cuda.is_available():
            raise UnavailableError("PyTorch sees no CUDA device")
        # `cuda` alone is the current one.
        self._device = torch.empty(0, device=chosen).device
        self._use_recipe(recipe_of(ir, self._names))
        self._types = list(map(type_of, self._names, self._tensors(tuple(input_orders.values()))))
        if extra_outputs:
            self._add_outputs(ir, [extra_outputs] if isinstance(extra_outputs, str) else list(extra_outputs))
        graph = self._declared_kernels().graph
        self._outputs = graph.output_types(self._types)
        self._has_matrix_product = graph.has_matrix_product()
        self._recipe = encode(decode(self._recipe)._replace(name=name or graph.names[-1]))

    def _add_outputs(self, ir: str, names: list[str]) -> None:
        if wrong := [name for name in names if not name.isidentifier()]:
            raise InvalidError(f"{wrong[0]!r} in extra_outputs is not a name")
        if _native.Program(ir).lists_outputs():
            raise InvalidError("a program with an `output` statement takes no extra_outputs")
        last = self._declared_kernels().graph.names
        self._use_recipe(recipe_of(f"{ir}\noutput {', '.join(dict.fromkeys(names + last))}", self._names))

    def _use_recipe(self, recipe: str) -> None:
        self._recipe = recipe
        self._builds = _builds.hold(decode(recipe).source)
        self._declared_dtypes = [DTYPES.get(self._builds.declared.dtypes.get(name, "")) for name in self._names]

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "_builds"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._use_recipe(self._recipe)
        self._has_matrix_product = self._declared_kernels().graph.has_matrix_product()

    def _declared_kernels(self, gradient: bool = False) -> Kernels:
        steps = (Step(_positions_of_floats(self._types), _positions_of_floats(self._outputs)),) if gradient else ()
        return self._builds.for_examples(steps, self._types, self._device)

    def tune(self, step: int = 100, use_cache: bool = False, timeout: float | None = None) -> CustomOp:
        """Tries up to `step` other schedules, for up to `timeout` seconds, and records the gains for later runs.

        With `use_cache`, nothing is tried if an earlier search had as many steps. Without, the search starts afresh.
        A `timeout` of None, 0 or less sets no limit.
        """
        if step < 0:
            raise InvalidError(f"step must not be negative, and is {step}")
        kernels, shapes = self._declared_kernels(), [shape for _, shape in self._types]
        seconds = timeout if timeout is not None and timeout > 0 else math.inf
        try:
            with kernels.current():
                kernels.use(kernels.graph.tune(str(self._device), shapes, step, bool(use_cache), seconds, _show))
            self._builds.shortcuts.clear()
        finally:
            _show("")
        return self

    def emit(self) -> CustomOp:
        """Compiles now what the first call otherwise would."""
        _ = self._declared_kernels().module
        return self

    def output(self, index: int) -> torch.Tensor:
        """A tensor on the `meta` device with this output's dtype and shape, to declare a later operator with."""
        if not -len(self._outputs) <= index < len(self._outputs):
            raise IndexError(f"there is no output {index}: the operator has {len(self._outputs)}")
        dtype, shape = self._outputs[index]
        return torch.empty(shape, dtype=DTYPES[dtype], device="meta")

    def source(self, gradient: bool = False) -> str:
        """The generated source for the example inputs, or that of the `gradient` of all floats."""
        return self._declared_kernels(gradient).graph.source(str(self._device))

    def schedule(self, gradient: bool = False) -> str:
        """The schedule of that source, as a trace of primitives."""
        return self._declared_kernels(gradient).graph.schedule(str(self._device))

    def profile(self, /, *arguments: Argument, **named: Argument) -> str:
        """A table of the time that each kernel takes in a call with these arguments."""
        inputs = self._tensors(in_order(self._names, arguments, named))
        return (self._builds.for_call((), inputs) if inputs else self._declared_kernels()).profile(inputs)

    def forward(self, *arguments: Argument, **named: Argument) -> Any:
        if named or len(arguments) != len(self._names):
            arguments = in_order(self._names, arguments, named)
        is_plain = is_plain_call(arguments)
        outputs: Sequence[torch.Tensor] | None = self._builds.shortcuts.run(arguments) if is_plain else None
        if outputs is None:
            outputs = self._call(arguments, is_plain)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _call(self, arguments: tuple[Argument, ...], is_plain: bool) -> Sequence[torch.Tensor]:
        if not arguments:
            return self._declared_kernels().run([])
        if torch._C._is_any_autocast_enabled():
            arguments = autocast(arguments, self._declared_dtypes, self._has_matrix_product)
        inputs = self._tensors(arguments)
        outputs = apply(inputs, self._recipe)
        if is_plain:
            self._builds.add_shortcut(arguments, inputs)
        return outputs

    def _tensors(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        for argument in arguments:
            if not isinstance(argument, torch.Tensor):
                return with_numbers_as_tensors(self._names, arguments, self._declared_dtypes, self._device)
        return list(arguments)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}: {dtype}{list(shape)}" for name, (dtype, shape) in zip(self._names, self._types))
