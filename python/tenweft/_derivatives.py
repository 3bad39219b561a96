"""The rules by which PyTorch differentiates a call, whether it was made directly or through the operator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.autograd.function import _SingleLevelFunction

from tenweft import _builds
from tenweft._recipes import Step, decode, differentiated

# Runs a recipe on some inputs.
Runner = Callable[[list[torch.Tensor], str], Sequence[torch.Tensor]]
# The arguments of `Differentiable.forward` that come between `ctx` and the tensors.
_OTHER_ARGUMENTS = 3


class Differentiable(_SingleLevelFunction):
    """A call that autograd records. Its derivatives are calls too, and so can be differentiated again."""

    @classmethod
    def record(cls, compute: Runner, call: Runner, recipe: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Serves one level of nested `torch.func` transforms, as PyTorch's own operators do.

        The dispatcher calls the operator again for the next level. `Function.apply` would take over all levels, which it
        cannot do from inside the dispatcher.
        """
        return list(cls.apply(compute, call, recipe, *inputs))  # type: ignore[attr-defined, unused-ignore]

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> tuple[int]:
        """Compiled autograd tells functions apart by this, which `torch.autograd.Function` would have defined."""
        return (ctx._autograd_function_id,)

    @staticmethod
    def forward(ctx: Any, compute: Runner, call: Runner, recipe: str, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """`compute` gives the outputs without recording them, and `call` is how the derivatives are run."""
        outputs = tuple(compute(list(inputs), recipe))
        ctx.call = call
        ctx.recipe = recipe
        ctx.was_held = _builds.is_held(decode(recipe).source)
        ctx.float_outputs = {
            position: (output.shape, output.dtype) for position, output in enumerate(outputs) if output.is_floating_point()
        }
        ctx.output_count = len(outputs)
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)
        # Zeros for an unused output would turn its infinite slopes into NaN.
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        needs = ctx.needs_input_grad[_OTHER_ARGUMENTS:]
        wanted = tuple(position for position, is_needed in enumerate(needs) if is_needed)
        given = {position: seeds[position] for position in ctx.float_outputs if seeds[position] is not None}
        gradients = {}
        if given:
            # `torch.compile` traces one backward pass for all outputs, and later gives it zeros for the unused ones.
            is_traced = torch._C._len_torch_dispatch_stack() > 0
            recipe = differentiated(ctx.recipe, Step(wanted, tuple(given)), is_traced and len(ctx.float_outputs) > 1)
            with _holding_builds(ctx):
                gradients = dict(zip(wanted, ctx.call([*ctx.saved_tensors, *given.values()], recipe)))
        return (None,) * _OTHER_ARGUMENTS + tuple(gradients.get(position) for position in range(len(needs)))

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """The gradients are linear in their seeds, so their own gradient by those seeds is the forward derivative."""
        given = {position: tangent for position, tangent in enumerate(tangents[_OTHER_ARGUMENTS:]) if tangent is not None}
        results = {}
        if given and ctx.float_outputs:
            # Autograd has turned forward mode off, which would hide this call from an outer `torch.func.jvp`.
            with _set_fwd_grad_enabled(True):
                inputs = [torch._unpack_dual(tensor, 0).primal for tensor in ctx.saved_tensors]
                seeds = [inputs[0].new_zeros(shape, dtype=dtype) for shape, dtype in ctx.float_outputs.values()]
                backward = differentiated(ctx.recipe, Step(tuple(given), tuple(ctx.float_outputs)))
                by_seeds = Step(tuple(range(len(inputs), len(inputs) + len(seeds))), tuple(range(len(given))))
                outputs = ctx.call([*inputs, *seeds, *given.values()], differentiated(backward, by_seeds))
            results = dict(zip(ctx.float_outputs, outputs))
        return tuple(results.get(position) for position in range(ctx.output_count))


@contextlib.contextmanager
def _holding_builds(ctx: Any) -> Iterator[None]:
    """The `CustomOp` may have been deleted since its call. What is built for its gradient then goes straight afterwards."""
    builds = _builds.hold(decode(ctx.recipe).source) if ctx.was_held else None
    yield
    del builds
