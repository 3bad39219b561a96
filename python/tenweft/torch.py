"""Programs as PyTorch operators, with generated gradients."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined, unused-ignore]

from tenweft import _native
from tenweft._errors import InvalidError, UnavailableError
from tenweft._function import BUILDS, Type

__all__ = ["CustomOp"]

_DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# A GPU's kernels need it, and a slice of a tensor may not have it.
_GPU_ALIGNMENT = 32


def _type(name: str, tensor: torch.Tensor) -> Type:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"`{name}` must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.dtype not in _NAMES or tensor.layout != torch.strided:
        raise InvalidError(f"`{name}` is {tensor.dtype} and {tensor.layout}; tenweft takes dense tensors of {', '.join(_DTYPES)}")
    return _NAMES[tensor.dtype], tuple(tensor.shape)


def _capsule(tensor: torch.Tensor) -> object:
    tensor = tensor.resolve_neg().contiguous()
    return to_dlpack(tensor.clone() if tensor.is_cuda and tensor.data_ptr() % _GPU_ALIGNMENT else tensor)


class _Kernels:
    """One graph on one device. It is compiled when it is first needed."""

    def __init__(self, graph: _native.Graph, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise UnavailableError(f"tenweft runs PyTorch's tensors on cpu and cuda, not on {device}")
        self.graph, self.device = graph, device
        self.gradients: dict[tuple[tuple[int, ...], tuple[int, ...]], _Kernels] = {}

    @functools.cached_property
    def module(self) -> _native.Module:
        with self.current():
            return self.graph.compile(str(self.device))

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Afterwards the thread has the GPU that it had before."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()

    def allocate(self, dtype: str, shape: list[int]) -> tuple[torch.Tensor, object]:
        tensor = torch.empty(shape, dtype=_DTYPES[dtype], device=self.device)
        return tensor, to_dlpack(tensor)

    def run(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        capsules = [_capsule(tensor) for tensor in inputs]
        if self.device.type == "cpu":
            return tuple(self.module.run(capsules, self.allocate, 0))
        with self.current():
            return tuple(self.module.run(capsules, self.allocate, torch.cuda.current_stream().cuda_stream))

    def __call__(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        outputs: tuple[torch.Tensor, ...] = _Differentiable.apply(self, *inputs)  # type: ignore[no-untyped-call]
        return outputs

    def gradient(self, wanted: tuple[int, ...], seeded: tuple[int, ...]) -> _Kernels:
        if (wanted, seeded) not in self.gradients:
            self.gradients[wanted, seeded] = _Kernels(self.graph.gradient(wanted, seeded), self.device)
        return self.gradients[wanted, seeded]


class _Differentiable(torch.autograd.Function):
    """A gradient is an operator of the same kind, so it can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, kernels: _Kernels, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = kernels.run(inputs)
        if any(ctx.needs_input_grad):
            ctx.kernels = kernels
            ctx.save_for_backward(*inputs)
            ctx.mark_non_differentiable(*(output for output in outputs if not output.is_floating_point()))
            # Zeros for an unused output would turn its infinite slopes into NaN.
            ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        wanted = tuple(position for position, is_needed in enumerate(needs) if is_needed)
        seeded = {position: seed for position, seed in enumerate(seeds) if seed is not None}
        found = ctx.kernels.gradient(wanted, tuple(seeded))([*ctx.saved_tensors, *seeded.values()]) if seeded else ()
        return None, *map(dict(zip(wanted, found)).get, range(len(needs)))


@functools.lru_cache(16 * BUILDS)
def _kernels(text: str, inputs: tuple[tuple[str, Type | None], ...], device: torch.device) -> _Kernels:
    return _Kernels(_native.Program(text).graph(inputs, []), device)


def _show(progress: str) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"\r\x1b[K{progress}", end="", file=sys.stderr, flush=True)


class CustomOp(torch.nn.Module):
    """An operator that runs the program `ir`. It gives a tensor, or a tuple of them if it has several outputs.

    `input_orders` has the inputs in the order that calls give them in. Only their dtypes and shapes are used, and a
    call with others gets a build of its own. `extra_outputs` names results to give beside the last statement's.
    `device` is where `tune` and `emit` work, by default that of the inputs. A call runs where its tensors are.
    """

    def __init__(
        self,
        ir: str,
        input_orders: Mapping[str, torch.Tensor],
        extra_outputs: Sequence[str] = (),
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        self._text, self._names = ir, tuple(input_orders)
        self._types = [_type(name, tensor) for name, tensor in input_orders.items()]
        self._declared = {name for name, _, is_declared in _native.Program(ir).given() if is_declared}
        if missing := sorted(self._declared - set(self._names)):
            raise InvalidError(f"the program declares `{missing[0]}`, which is not in input_orders")
        places = [tensor.device for tensor in input_orders.values() if not tensor.is_meta]
        chosen = torch.device(device) if device is not None else places[0] if places else torch.device("cpu")
        if chosen.type == "cuda" and not torch.cuda.is_available():
            raise UnavailableError("PyTorch sees no CUDA device")
        # `cuda` alone is the current one.
        self._device = torch.empty(0, device=chosen).device
        if extra_outputs:
            self._add_outputs([extra_outputs] if isinstance(extra_outputs, str) else list(extra_outputs))
        self._outputs = self._declared_kernels().graph.output_types(self._types)

    def _add_outputs(self, names: list[str]) -> None:
        if wrong := [name for name in names if not name.isidentifier()]:
            raise InvalidError(f"{wrong[0]!r} in extra_outputs is not a name")
        program = _native.Program(self._text)
        if program.lists_outputs():
            raise InvalidError("a program with an `output` statement takes no extra_outputs")
        last = self._declared_kernels().graph.names
        self._text += f"\noutput {', '.join(dict.fromkeys(names + last))}"

    def _kernels_for(self, types: Sequence[Type], device: torch.device) -> _Kernels:
        inputs = tuple((name, None if name in self._declared else own) for name, own in zip(self._names, types))
        return _kernels(self._text, inputs, device)

    def _declared_kernels(self) -> _Kernels:
        return self._kernels_for(self._types, self._device)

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
                kernels.module = kernels.graph.tune(str(self._device), shapes, step, bool(use_cache), seconds, _show)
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
        return torch.empty(shape, dtype=_DTYPES[dtype], device="meta")

    def forward(self, *inputs: torch.Tensor) -> Any:
        if len(inputs) != len(self._names):
            raise TypeError(f"expected {len(self._names)} inputs ({', '.join(self._names)}), but got {len(inputs)}")
        types = list(map(_type, self._names, inputs))
        device = inputs[0].device if inputs else self._device
        for name, tensor in zip(self._names, inputs):
            if tensor.device != device:
                raise InvalidError(f"`{name}` is on {tensor.device}, and `{self._names[0]}` is on {device}")
        outputs = self._kernels_for(types, device)(inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def extra_repr(self) -> str:
        return ", ".join(f"{name}: {dtype}{list(shape)}" for name, (dtype, shape) in zip(self._names, self._types))
