"""Runs a recipe on PyTorch's tensors: directly, or as the operator `tenweft::run`, which tracers and transforms can see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import _C
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from tenweft import _builds
from tenweft._derivatives import Differentiable
from tenweft._recipes import Recipe, Step, decode
from tenweft._tensors import DTYPES, PLAIN_CLASSES


def _compute(inputs: list[torch.Tensor], recipe: str) -> list[torch.Tensor]:
    decoded = decode(recipe)
    if _C._autograd._profiler_enabled():
        with torch.profiler.record_function(f"tenweft::{decoded.name}{'_backward' * len(decoded.steps)}"):
            return _run(inputs, decoded)
    return _run(inputs, decoded)


def _run(inputs: list[torch.Tensor], recipe: Recipe) -> list[torch.Tensor]:
    if recipe.skips_zero_seeds:
        return _compute_without_zero_seeds(inputs, recipe)
    return _builds.find(recipe.source).for_call(recipe.steps, inputs).run(inputs)


def _compute_without_zero_seeds(inputs: list[torch.Tensor], recipe: Recipe) -> list[torch.Tensor]:
    *earlier, (wanted, seeded) = recipe.steps
    primals = inputs[: -len(seeded)]
    seeds = {output: seed for output, seed in zip(seeded, inputs[len(primals) :]) if seed.any()}
    if not seeds:
        return [primals[position].new_zeros(primals[position].shape) for position in wanted]
    inputs = [*primals, *seeds.values()]
    return _builds.find(recipe.source).for_call((*earlier, Step(wanted, tuple(seeds))), inputs).run(inputs)


def _without_values(inputs: list[torch.Tensor], recipe: str) -> list[torch.Tensor]:
    decoded = decode(recipe)
    outputs = _builds.find(decoded.source).output_types(decoded.steps, inputs)
    return [inputs[0].new_empty(shape, dtype=DTYPES[dtype]) for dtype, shape in outputs]


def _with_autograd(keys: torch.DispatchKeySet, inputs: list[torch.Tensor], recipe: str) -> list[torch.Tensor]:
    """The rule that `torch.library` would register knows only the backward pass, and drops tangents in silence."""
    records_backward = torch.is_grad_enabled()
    records_forward = _C._is_fwd_grad_enabled()

    def below_autograd(inputs: list[torch.Tensor], recipe: str) -> Any:
        # Autograd turns both modes off while it computes, but outer `torch.func` transforms need them as they were.
        with (
            torch.set_grad_enabled(records_backward),
            forward_ad._set_fwd_grad_enabled(records_forward),
            _C._AutoDispatchBelowAutograd(),
        ):
            return _operator.redispatch(keys & _C._after_autograd_keyset, inputs, recipe)

    with enable_single_level_autograd_function():
        return Differentiable.record(below_autograd, _operator, recipe, inputs)


def _for_each_of_batch(info: Any, axes: Any, inputs: list[torch.Tensor], recipe: str) -> tuple[list[torch.Tensor], int]:
    """The rule for `torch.func.vmap`. `axes[0]` has each input's axis of the batch, or None."""

    def member(tensor: torch.Tensor, axis: int | None, index: int) -> torch.Tensor:
        if axis is None:
            return tensor
        if info.batch_size == 0:
            return tensor.new_zeros(tensor.shape[:axis] + tensor.shape[axis + 1 :])
        return tensor.select(axis, index)

    # An empty batch gets one call too, which tells the types of its outputs.
    calls = []
    for index in range(max(info.batch_size, 1)):
        calls.append(_operator([member(tensor, axis, index) for tensor, axis in zip(inputs, axes[0])], recipe))
    return [torch.stack(outputs)[: info.batch_size] for outputs in zip(*calls)], 0


def _register() -> object:
    library: Any = torch.library.Library("tenweft", "FRAGMENT")  # type: ignore[no-untyped-call]
    # A call runs in tenweft's own stream, on scratch that moves, so no CUDA graph may hold it. Older PyTorch lacks that tag.
    tags = [getattr(torch.Tag, name) for name in ("pt2_compliant_tag", "cudagraph_unsafe") if hasattr(torch.Tag, name)]
    library.define("run(Tensor[] inputs, str recipe) -> Tensor[]", tags=tags)
    library.impl("run", _disable_dynamo(_compute), "CompositeExplicitAutograd")
    library.impl("run", _disable_dynamo(_with_autograd), "Autograd", with_keyset=True)
    torch.library.register_fake("tenweft::run", _without_values, lib=library)
    # PyTorch 2.4 lacks this, and refuses `vmap` of the operator by name.
    if hasattr(torch.library, "register_vmap"):
        torch.library.register_vmap("tenweft::run", _for_each_of_batch, lib=library)
    return library


# The operator is registered for as long as this object lives.
_library = _register()
_operator = torch.ops.tenweft.run.default


def _is_traced() -> bool:
    """Whether a tracer, a transform or a mode must see every call."""
    return bool(
        torch.compiler.is_compiling()
        or _C._get_tracing_state()
        or _C._are_functorch_transforms_active()
        or _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
    )


def _have_own_dispatch(inputs: Sequence[torch.Tensor]) -> bool:
    for tensor in inputs:
        if type(tensor) not in PLAIN_CLASSES or tensor.is_meta:
            return True
        # A transform's wrapper may outlive the transform, and has no memory of its own.
        if not _C._has_storage(tensor) and tensor.layout == torch.strided:
            return True
    return False


def _is_differentiated(inputs: Sequence[object]) -> bool:
    if torch.is_grad_enabled():
        for tensor in inputs:
            if getattr(tensor, "requires_grad", False):
                return True
    return forward_ad._current_level >= 0


def is_plain_call(arguments: Sequence[object]) -> bool:
    """Whether a call on plain tensors has nothing to do but run its kernels."""
    return not (_is_traced() or _is_differentiated(arguments) or _C._is_any_autocast_enabled() or _C._autograd._profiler_enabled())


def apply(inputs: list[torch.Tensor], recipe: str) -> Sequence[torch.Tensor]:
    """There must be an input, which says where it runs. Where it can, it saves the dispatcher's time."""
    outputs: Sequence[torch.Tensor]
    if _is_traced() or _have_own_dispatch(inputs):
        outputs = _operator(inputs, recipe)
    elif _is_differentiated(inputs):
        outputs = Differentiable.record(_compute, apply, recipe, inputs)
    else:
        outputs = _compute(inputs, recipe)
    return outputs
