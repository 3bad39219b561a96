"""Runs one graph on PyTorch's tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined, unused-ignore]

from tenweft import _native
from tenweft._errors import InvalidError, UnavailableError
from tenweft._function import Type

DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "u16": torch.uint16,
    "u32": torch.uint32,
    "u64": torch.uint64,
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
_GPU_ARRAY_ALIGNMENT = 32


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
    return to_dlpack(tensor.clone() if tensor.is_cuda and tensor.data_ptr() % _GPU_ARRAY_ALIGNMENT else tensor)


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
