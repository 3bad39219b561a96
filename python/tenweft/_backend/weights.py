"""Tells whether a weight still has the values that it was packed from, without reading them.

A tensor's `_version` misses writes through `.data`, and those of some fused optimizers. So a weight's storage is marked as
copy-on-write instead, with no second owner. PyTorch takes that mark off, at no cost, before it hands out a pointer for writing.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch._C import _data_address, _is_cow_tensor  # type: ignore[attr-defined]
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined, unused-ignore]

from tenweft import _native
from tenweft._tensors import Order

# Packing a weight costs as much as a few uses save, so a change after fewer uses than this comes too early.
_USES_THAT_PAY = 8
# A weight is left unpacked after more early changes than this in a row.
_MOST_EARLY_CHANGES = 3
# After this many uses of such a weight, packing it is tried again.
_USES_WITHOUT_PACKING = 256


class View(NamedTuple):
    """How kernels see a weight. The shape is in the order of memory."""

    dtype: str
    shape: tuple[object, ...]
    order: Order


class Weight:
    """The values that a tensor has now. The object is dropped once they have been seen to change."""

    def __init__(self, tensor: torch.Tensor, order: Order) -> None:
        self.param = _native.Param.lent(to_dlpack(tensor), order)


class _Watch:
    """What is known of one storage. All graphs share it, so that none mistakes another's new mark for its own old one."""

    def __init__(self) -> None:
        self.weights: dict[Hashable, Weight] = {}
        self.uses_since_change = 0
        self.early_changes = 0
        self.uses_to_skip = 0


_watches: weakref.WeakKeyDictionary[torch.UntypedStorage, _Watch] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def can_be_watched(storage: torch.UntypedStorage) -> bool:
    """Whether only PyTorch can write to the storage. It cannot resize memory that NumPy or a mapped file shares."""
    return storage.resizable() and not storage.is_shared()


def steady_weight(tensor: torch.Tensor, view: View) -> Weight | None:
    """The same object for as long as the tensor has the same values, or None if the tensor should not be packed."""
    storage = tensor.untyped_storage()
    with _lock:
        watch = _watches.get(storage) or _watches.setdefault(storage, _Watch())
        if _is_cow_tensor(tensor):
            watch.uses_since_change += 1
            if weight := watch.weights.get(_key(tensor, view)):
                return weight
        elif not _note_change(watch, storage):
            return None
        return _start_watching(watch, tensor, view)


def _key(tensor: torch.Tensor, view: View) -> Hashable:
    """Tells the tensors of one storage apart. The version and the address matter only if something else has set the mark."""
    version = None if tensor.is_inference() else tensor._version
    return view, tensor.storage_offset(), tensor.stride(), version, _data_address(tensor)


def _note_change(watch: _Watch, storage: torch.UntypedStorage) -> bool:
    """Forgets the storage's values, and says whether to pack the new ones."""
    watch.weights.clear()
    if not can_be_watched(storage):
        return False
    if watch.uses_to_skip > 0:
        watch.uses_to_skip -= 1
        return False
    watch.early_changes = watch.early_changes + 1 if watch.uses_since_change < _USES_THAT_PAY else 0
    watch.uses_since_change = 0
    if watch.early_changes > _MOST_EARLY_CHANGES:
        watch.early_changes = 0
        watch.uses_to_skip = _USES_WITHOUT_PACKING
    return watch.uses_to_skip == 0


def _start_watching(watch: _Watch, tensor: torch.Tensor, view: View) -> Weight | None:
    try:
        # Lending the tensor takes the mark off, so the mark is set afterwards.
        weight = Weight(tensor, view.order)
        torch._lazy_clone(tensor.detach())
    except (RuntimeError, ValueError):
        # The tensor has gaps, or its allocator knows no copy-on-write.
        return None
    watch.weights[_key(tensor, view)] = weight
    return weight
