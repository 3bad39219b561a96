"""What all of tenweft's calls on PyTorch's CPU tensors share: dtypes, allocation, and PyTorch's threads."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined, unused-ignore]

from tenweft import _native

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
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# Any subclass of these must see the operators that are called on it.
PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)

# A tensor's axes, from the outermost in memory to the innermost. It is empty for a row-major tensor.
Order = tuple[int, ...]


def dense_copy(tensor: torch.Tensor, order: Sequence[int] = ()) -> torch.Tensor:
    """A new row-major tensor that holds the elements of `tensor`, with its axes in `order`."""
    # Autograd has zeros with no memory behind them.
    if tensor._is_zerotensor():
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    ordered = tensor.detach().permute(*order) if order else tensor.detach()
    return ordered.resolve_neg().clone(memory_format=torch.contiguous_format)


# Inductor allocates with this function too. It takes half the time of `torch.empty_strided`.
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined, unused-ignore]
_HELPER = SimpleNamespace(to_dlpack=to_dlpack, empty_strided=_empty_strided, dense_copy=dense_copy, dtypes=DTYPES)


def callable_on_cpu(module: _native.Module) -> _native.TorchCall:
    """The module as a function from a list of tensors to a list of new tensors."""
    return _native.TorchCall(module, _HELPER, [], [], False)


def callable_in_place(module: _native.Module, input_orders: Sequence[Order], output_orders: Sequence[Order]) -> _native.TorchCall:
    """Like `callable_on_cpu`, but an assignment changes its input. The module's arrays have their axes in these orders."""
    return _native.TorchCall(module, _HELPER, input_orders, output_orders, True)


def new_shortcuts() -> _native.Shortcuts:
    return _native.Shortcuts(_HELPER, PLAIN_CLASSES)


def _share_threads() -> None:
    """Has kernels run on the threads of PyTorch's OpenMP library. A PyTorch without one has no threads that spin."""
    # A library's handle also finds the functions of the libraries that it is linked to.
    library = ctypes.CDLL(torch._C.__file__)
    # The second is `at::get_num_threads`. Unlike OpenMP's own function, it applies `torch.set_num_threads` in a new thread too.
    names = ("GOMP_parallel", "_ZN2at15get_num_threadsEv", "omp_get_thread_num")
    if torch.backends.openmp.is_available() and all(hasattr(library, name) for name in names):  # type: ignore[no-untyped-call]
        _native.share_openmp(*(ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in names))


_share_threads()
