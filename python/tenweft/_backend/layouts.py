"""Reads the order of a tensor's axes in memory off its strides. Kernels see each tensor with its axes in that order."""

from __future__ import annotations

import torch

from tenweft._backend.sizes import typical
from tenweft._backend.te import Tensor, topi
from tenweft._tensors import Order


def order_of(example: torch.Tensor) -> Order:
    sizes, strides = typical(example.shape), typical(example.stride())
    # An axis of size 1 has the stride of the axis that lies outside it.
    order = tuple(sorted(range(example.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1)))
    return () if order == tuple(range(example.ndim)) else order


def fills_storage(example: torch.Tensor) -> bool:
    """Whether the tensor starts its storage, and has neither gaps nor overlaps."""
    sizes, strides = typical(example.shape), typical(example.stride())
    expected = 1
    for axis in reversed(order_of(example) or range(example.ndim)):
        if sizes[axis] > 1 and strides[axis] != expected:
            return False
        expected *= max(sizes[axis], 1)
    return typical([example.storage_offset()]) == [0]


def to_memory_order(tensor: Tensor, order: Order) -> Tensor:
    return topi.transpose(tensor, order) if order else tensor


def from_memory_order(tensor: Tensor, order: Order) -> Tensor:
    return topi.transpose(tensor, [order.index(axis) for axis in range(len(order))]) if order else tensor
