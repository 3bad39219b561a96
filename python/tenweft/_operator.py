"""Runs a program on PyTorch's tensors, directly or as an operator that its tracers can record.

A *recipe* says what to run, as JSON so that a traced graph can hold it: the program, the names of its inputs, and for
each time that it was differentiated, the positions of the inputs and outputs that took part.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined, unused-ignore]

from tenweft import _native
from tenweft._errors import InvalidError, UnavailableError
from tenweft._function import Type

DTYPES = {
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
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# A GPU's kernels need it, and a slice of a tensor may not have it.
_GPU_ALIGNMENT = 32
_BUILDS = 1024
_latest: dict[object, Kernels] = {}


def check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"`{name}` must be a torch.Tensor, not {type(value).__name__}")


def type_of(name: str, tensor: torch.Tensor) -> Type:
    check_is_tensor(name, tensor)
    if tensor.dtype not in _NAMES or tensor.layout != torch.strided:
        raise InvalidError(f"`{name}` is {tensor.dtype} and {tensor.layout}; tenweft takes dense tensors of {', '.join(DTYPES)}")
    return _NAMES[tensor.dtype], tuple(map(int, tensor.shape))


def _capsule(tensor: torch.Tensor) -> object:
    # Autograd has zeros with no memory behind them.
    if tensor._is_zerotensor():
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.resolve_neg().contiguous()
    return to_dlpack(tensor.clone() if tensor.is_cuda and tensor.data_ptr() % _GPU_ALIGNMENT else tensor)


class Kernels:
    """One graph on one device. It is compiled when it is first needed."""

    def __init__(self, graph: _native.Graph, device: torch.device) -> None:
        self.graph, self.device, self.is_cpu = graph, device, device.type == "cpu"

    @functools.cached_property
    def module(self) -> _native.Module:
        with self.current():
            return self.graph.compile(str(self.device))

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Afterwards the thread has the GPU that it had before."""
        if self.device.type not in ("cpu", "cuda"):
            raise UnavailableError(f"tenweft runs PyTorch's tensors on cpu and cuda, not on {self.device}")
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()

    def allocate(self, dtype: str, shape: list[int]) -> tuple[torch.Tensor, object]:
        tensor = torch.empty(shape, dtype=DTYPES[dtype], device=self.device)
        return tensor, to_dlpack(tensor)

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        capsules = [_capsule(tensor) for tensor in inputs]
        if self.is_cpu:
            return self.module.run(capsules, self.allocate, 0)
        with self.current():
            return self.module.run(capsules, self.allocate, torch.cuda.current_stream().cuda_stream)


def recipe_of(text: str, names: Sequence[str]) -> str:
    return json.dumps([text, names, []])


@functools.lru_cache(_BUILDS)
def _differentiated(recipe: str, wanted: tuple[int, ...], seeded: tuple[int, ...]) -> str:
    text, names, steps = json.loads(recipe)
    return json.dumps([text, names, [*steps, [wanted, seeded]]])


@functools.lru_cache(_BUILDS)
def _inputs(recipe: str) -> list[tuple[str, bool]]:
    """The name of each of the program's inputs, and whether its type is declared."""
    text, names, _ = json.loads(recipe)
    declared = {name for name, _, dtype in _native.Program(text).given() if dtype}
    if missing := sorted(declared - set(names)):
        raise InvalidError(f"the program declares `{missing[0]}`, which is not in input_orders")
    return [(name, name in declared) for name in names]


@functools.lru_cache(_BUILDS)
def _kernels(recipe: str, inputs: tuple[tuple[str, Type | None], ...], device: torch.device) -> Kernels:
    text, _, steps = json.loads(recipe)
    graph = _native.Program(text).graph(inputs, [])
    for wanted, seeded in steps:
        graph = graph.gradient(wanted, seeded)
    return Kernels(graph, device)


def kernels_for(recipe: str, types: Sequence[Type], device: torch.device) -> Kernels:
    inputs = tuple((name, None if is_declared else own) for (name, is_declared), own in zip(_inputs(recipe), types))
    return _kernels(recipe, inputs, device)


def _types(recipe: str, inputs: Sequence[torch.Tensor]) -> list[Type]:
    names, device = _inputs(recipe), inputs[0].device
    types = []
    for position, tensor in enumerate(inputs):
        name = names[position][0] if position < len(names) else "a gradient"
        types.append(type_of(name, tensor))
        if tensor.device != device:
            raise InvalidError(f"`{name}` is on {tensor.device}, and `{names[0][0]}` is on {device}")
    return types


def _run(inputs: list[torch.Tensor], recipe: str) -> list[torch.Tensor]:
    # One lookup finds what an earlier call like this one checked.
    key = (recipe, *[(own.dtype, own.shape, own.device, own.layout) for own in inputs])
    kernels = _latest.get(key)
    if kernels is None:
        if len(_latest) >= _BUILDS:
            _latest.clear()
        kernels = _latest[key] = kernels_for(recipe, _types(recipe, inputs), inputs[0].device)
    return kernels.run(inputs)


def _gradients(ctx: Any, needs: Sequence[bool], seeds: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """They come from an operator of the same kind, so they can be differentiated again."""
    wanted = tuple(position for position, is_needed in enumerate(needs) if is_needed)
    seeded = {position: seed for position, seed in enumerate(seeds) if seed is not None and seed.is_floating_point()}
    recipe = _differentiated(ctx.recipe, wanted, tuple(seeded))
    found = dict(zip(wanted, apply(recipe, [*ctx.saved_tensors, *seeded.values()]) if seeded else ()))
    return [found.get(position) for position in range(len(needs))]


def _remember(ctx: Any, inputs: tuple[Sequence[torch.Tensor], str], output: Sequence[torch.Tensor]) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.recipe = inputs[1]


class _Direct(torch.autograd.Function):
    """Does what `_traceable` does, without the dispatcher's time."""

    @staticmethod
    def forward(ctx: Any, recipe: str, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = _run(list(inputs), recipe)
        _remember(ctx, (inputs, recipe), outputs)
        # Zeros for an unused output would turn its infinite slopes into NaN.
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], seeds)


_traceable = torch.library.custom_op("tenweft::run", _run, mutates_args=(), schema="(Tensor[] inputs, str recipe) -> Tensor[]")
_traceable.register_autograd(lambda ctx, seeds: (_gradients(ctx, ctx.needs_input_grad[0], seeds), None), setup_context=_remember)


@_traceable.register_fake
def _without_values(inputs: list[torch.Tensor], recipe: str) -> list[torch.Tensor]:
    types = _types(recipe, inputs)
    outputs = kernels_for(recipe, types, inputs[0].device).graph.output_types(types)
    return [inputs[0].new_empty(shape, dtype=DTYPES[dtype]) for dtype, shape in outputs]


def _is_watched(inputs: Sequence[torch.Tensor]) -> bool:
    """Whether a tracer, a mode or a subclass of tensors must see the call."""
    if torch._C._get_tracing_state() or torch._C._len_torch_dispatch_stack() or torch.overrides.has_torch_function(inputs):
        return True
    return any(type(own) not in (torch.Tensor, torch.nn.Parameter) or own.is_meta for own in inputs)


def _is_differentiated(inputs: Sequence[torch.Tensor]) -> bool:
    # Autograd refuses forward mode and `torch.func`, whose derivatives would otherwise be lost in silence.
    if torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return True
    return torch.is_grad_enabled() and any(own.requires_grad for own in inputs)


def apply(recipe: str, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """There must be an input, which says where it runs."""
    outputs: Sequence[torch.Tensor]
    if torch.compiler.is_compiling() or _is_watched(inputs):
        outputs = _traceable(list(inputs), recipe)
    elif _is_differentiated(inputs):
        outputs = _Direct.apply(recipe, *inputs)  # type: ignore[no-untyped-call]
    else:
        outputs = _run(list(inputs), recipe)
    return outputs
