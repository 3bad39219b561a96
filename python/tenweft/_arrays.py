"""Lends NumPy arrays to kernels."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tenweft._errors import InvalidError

Array = NDArray[Any]
_Argument = TypeVar("_Argument")

DTYPES = {
    "bool": "?",
    "u8": "u1",
    "u16": "u2",
    "u32": "u4",
    "u64": "u8",
    "i8": "i1",
    "i16": "i2",
    "i32": "i4",
    "i64": "i8",
    "f16": "f2",
    "f32": "f4",
    "f64": "f8",
}
DTYPE_NAMES = {np.dtype(code): name for name, code in DTYPES.items()}


def prepared(name: str, value: ArrayLike) -> Array:
    """The array itself, or a copy if kernels cannot read it as it is."""
    array = np.asarray(value)
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.dtype not in DTYPE_NAMES:
        raise InvalidError(f"`{name}` holds {array.dtype}, and tenweft takes {', '.join(map(str, DTYPE_NAMES))}")
    if np.ma.is_masked(value):
        raise InvalidError(f"`{name}` has masked elements; fill them first")
    return array


def capsule(array: Array) -> object:
    if array.flags.writeable:
        return array.__dlpack__()
    try:
        return array.__dlpack__(max_version=(1, 0))
    except TypeError:
        # NumPy before 2.1 lends no read-only array.
        return array.copy().__dlpack__()


def allocate(dtype: str, shape: list[int]) -> tuple[Array, object]:
    if dtype not in DTYPES:
        raise InvalidError(f"NumPy has no {dtype}; cast the output, or use tenweft.torch")
    array = np.empty(shape, DTYPES[dtype])
    return array, array.__dlpack__()


def in_order(names: tuple[str, ...], arrays: tuple[_Argument, ...], named: dict[str, _Argument]) -> tuple[_Argument, ...]:
    """The arguments of a call, in the order of `names`."""
    rest = names[len(arrays) :]
    later = [named[name] for name in rest if name in named]
    is_missing = len(later) < len(rest)
    is_extra = len(arrays) > len(names) or len(named) > len(later)
    if is_missing or is_extra:
        got = ", ".join([f"{len(arrays)} by position", *named])
        raise TypeError(f"expected the inputs ({', '.join(names)}), but got {got}")
    return (*arrays, *later)
