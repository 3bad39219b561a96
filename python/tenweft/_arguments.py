"""Gives the arguments of a `CustomOp` the dtypes that its program should see. `torch.compile` traces these functions."""

from __future__ import annotations

from collections.abc import Sequence

import torch

Argument = torch.Tensor | bool | int | float


def autocast(
    arguments: Sequence[Argument], declared_dtypes: Sequence[torch.dtype | None], has_matrix_product: bool
) -> tuple[Argument, ...]:
    """Floats take their declared dtypes. The others take autocast's if there is a product, as they do in a `Linear`."""
    converted = []
    for argument, declared in zip(arguments, declared_dtypes):
        if isinstance(argument, torch.Tensor) and _follows_autocast(argument):
            if declared is not None and declared.is_floating_point:
                argument = argument.to(declared)
            elif declared is None and has_matrix_product:
                argument = argument.to(torch.get_autocast_dtype(argument.device.type))
        converted.append(argument)
    return tuple(converted)


def _follows_autocast(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.dtype == torch.float64 or tensor.device.type not in ("cpu", "cuda"):
        return False
    return torch.is_autocast_enabled(tensor.device.type)


def with_numbers_as_tensors(
    names: Sequence[str], arguments: Sequence[Argument], declared_dtypes: Sequence[torch.dtype | None], device: torch.device
) -> list[torch.Tensor]:
    """A number becomes a tensor of rank 0, beside the other tensors or else on `device`."""
    float_dtype = None
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            device = argument.device
            if argument.is_floating_point() and (float_dtype is None or argument.dtype.itemsize > float_dtype.itemsize):
                float_dtype = argument.dtype
    tensors = []
    for name, argument, declared in zip(names, arguments, declared_dtypes):
        if not isinstance(argument, torch.Tensor):
            dtype = _dtype_of_number(name, argument, declared, float_dtype or torch.float32)
            # Unlike `torch.tensor`, this lets a tracer keep a number that changes symbolic.
            argument = torch.scalar_tensor(argument, dtype=dtype, device=device)
        tensors.append(argument)
    return tensors


def _dtype_of_number(name: str, number: object, declared: torch.dtype | None, float_dtype: torch.dtype) -> torch.dtype:
    if isinstance(number, (float, torch.SymFloat)):
        # A float for a declared integer keeps its fraction, and so is refused by the call.
        return declared if declared is not None and declared.is_floating_point else float_dtype
    if isinstance(number, (int, torch.SymInt)):
        return declared or (torch.bool if isinstance(number, bool) else torch.int64)
    raise TypeError(f"`{name}` must be a torch.Tensor or a number, not {type(number).__name__}")
