"""A dictionary that any threads may fill, and that keeps only its latest entries."""

from __future__ import annotations

import threading
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_lock = threading.RLock()


def keep(cache: dict[_Key, _Value], key: _Key, value: _Value, most: int = 1024) -> _Value:
    """Gives what the cache then has for `key`. The oldest entry makes room."""
    with _lock:
        value = cache.setdefault(key, value)
        if len(cache) > most:
            cache.pop(next(iter(cache)))
    return value
