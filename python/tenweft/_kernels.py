"""Runs one graph on PyTorch's tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined, unused-ignore]

from tenweft import _native
from tenweft._errors import InvalidError, UnavailableError
from tenweft._patterns import Type
from tenweft._tensors import DTYPE_NAMES, DTYPES, callable_on_cpu, dense_copy

# A GPU's kernels need it, and a slice of a tensor may not have it.
_GPU_ARRAY_ALIGNMENT = 32


def dtype_of(name: str, tensor: torch.Tensor) -> str:
    if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided:
        raise InvalidError(f"`{name}` is {tensor.dtype} and {tensor.layout}; tenweft takes dense tensors of {', '.join(DTYPES)}")
    return DTYPE_NAMES[tensor.dtype]


def type_of(name: str, tensor: torch.Tensor) -> Type:
    return dtype_of(name, tensor), tuple(map(int, tensor.shape))


def _gpu_capsule(tensor: torch.Tensor) -> object:
    is_plain = tensor.is_contiguous() and not tensor.is_neg() and not tensor._is_zerotensor()
    return to_dlpack(tensor if is_plain and tensor.data_ptr() % _GPU_ARRAY_ALIGNMENT == 0 else dense_copy(tensor))


class Kernels:
    """One graph on one device. It is compiled when it is first needed."""

    def __init__(self, graph: _native.Graph, device: torch.device) -> None:
        self.graph = graph
        self.device = device

    @functools.cached_property
    def module(self) -> _native.Module:
        with self.current():
            return self.graph.compile(str(self.device))

    @functools.cached_property
    def run(self) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
        return callable_on_cpu(self.module) if self.device.type == "cpu" else _GpuCall(self.module, self.device)

    def use(self, module: _native.Module) -> None:
        """Replaces the module by a tuned one."""
        self.module = module
        self.__dict__.pop("run", None)

    def profile(self, inputs: Sequence[torch.Tensor]) -> str:
        with self.current():
            capsules = [to_dlpack(dense_copy(tensor)) for tensor in inputs]
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            return self.module.profile(capsules)

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Afterwards the thread has the GPU that it had before."""
        if self.device.type not in ("cpu", "cuda"):
            raise UnavailableError(f"tenweft runs PyTorch's tensors on cpu and cuda, not on {self.device}")
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()


class _GpuCall:
    def __init__(self, module: _native.Module, device: torch.device) -> None:
        self._module = module
        self._device = device

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        capsules = [_gpu_capsule(tensor) for tensor in inputs]
        with torch.cuda.device(self._device):
            return self._module.run(capsules, self._allocate, torch.cuda.current_stream().cuda_stream)

    def _allocate(self, dtype: str, shape: list[int]) -> tuple[torch.Tensor, object]:
        tensor = torch.empty(shape, dtype=DTYPES[dtype], device=self._device)
        return tensor, to_dlpack(tensor)
