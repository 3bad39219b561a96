"""Tells whether a weight still has the values that it was packed from, without reading them.

A tensor's `_version` misses writes through `.data`, and those of some fused optimizers. So a weight's storage is marked as
copy-on-write instead, with no second owner. PyTorch takes that mark off, at no cost, before it hands out a pointer for writing.
"""

from __future__ import annotations

import threading
import weakref

import torch
from torch._C import _is_cow_tensor  # type: ignore[attr-defined]
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined, unused-ignore]

from tenweft import _native
from tenweft._tensors import Order

# Packing a weight costs several calls' reading of it. So one that changed before this many calls in a row is left as it is,
_MOST_CHANGES_IN_A_ROW = 3
# for this many calls.
_CALLS_WITHOUT_PACKING = 256

# How kernels see a weight: its dtype, its shape in the order of memory, and that order.
View = tuple[str, tuple[object, ...], Order]


class Weight:
    """The values that a tensor has now. The object is dropped once they have been seen to change."""

    def __init__(self, tensor: torch.Tensor, order: Order) -> None:
        self.param = _native.Param.lent(to_dlpack(tensor), order)


class _Watch:
    """What is known of one storage. All graphs share it, so that none mistakes another's new mark for its own old one."""

    def __init__(self) -> None:
        # By a tensor's offset in the storage, and its view.
        self.weights: dict[tuple[int, View], Weight] = {}
        self.changes_in_a_row = 0
        self.calls_to_skip = 0


_watches: weakref.WeakKeyDictionary[torch.UntypedStorage, _Watch] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def can_be_watched(storage: torch.UntypedStorage) -> bool:
    """NumPy, a mapped file or another process can write to any other memory without PyTorch's knowledge."""
    return storage.resizable() and not storage.is_shared()


def steady_weight(tensor: torch.Tensor, view: View) -> Weight | None:
    """The same object for as long as the tensor has the same values, or None if the tensor should not be packed."""
    storage = tensor.untyped_storage()
    key = (int(tensor.storage_offset()), view)
    with _lock:
        watch = _watches.get(storage) or _watches.setdefault(storage, _Watch())
        if _is_cow_tensor(tensor):
            watch.changes_in_a_row = 0
            if weight := watch.weights.get(key):
                return weight
        elif not _note_change(watch, storage):
            return None
        return _start_watching(watch, tensor, key)


def _note_change(watch: _Watch, storage: torch.UntypedStorage) -> bool:
    """Forgets the storage's values, and says whether to pack the new ones."""
    watch.weights.clear()
    if not can_be_watched(storage):
        return False
    if watch.calls_to_skip > 0:
        watch.calls_to_skip -= 1
        return False
    watch.changes_in_a_row += 1
    if watch.changes_in_a_row > _MOST_CHANGES_IN_A_ROW:
        watch.changes_in_a_row = 0
        watch.calls_to_skip = _CALLS_WITHOUT_PACKING
    return watch.calls_to_skip == 0


def _start_watching(watch: _Watch, tensor: torch.Tensor, key: tuple[int, View]) -> Weight | None:
    try:
        # Lending the tensor takes the mark off, so the mark is set afterwards.
        weight = Weight(tensor, key[1][2])
        torch._lazy_clone(tensor.detach())
    except (RuntimeError, ValueError):
        # The tensor has gaps, or its allocator knows no copy-on-write.
        return None
    watch.weights[key] = weight
    return weight
