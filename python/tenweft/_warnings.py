"""Gives the compiler's warnings to Python's `warnings`."""

from __future__ import annotations

import inspect
import warnings

# The packages whose functions stand between a user's code and the compiler.
_PASSED_THROUGH = ("tenweft", "torch", "functools")


class TenweftWarning(UserWarning):
    """Something that is allowed, but is probably not what was meant, or that makes tenweft slower."""

    __module__ = "tenweft"


def warn(message: str) -> None:
    """Blames the first caller outside tenweft and PyTorch. The native half calls this."""
    level = 1
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _PASSED_THROUGH:
        level += 1
        frame = frame.f_back
    warnings.warn(message, TenweftWarning, stacklevel=level)
