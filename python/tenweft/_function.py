"""Programs as functions of NumPy arrays."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tenweft import _native
from tenweft._errors import InvalidError

Array = NDArray[Any]
Type = tuple[str, tuple[int, ...]]

# A build for each set of undeclared shapes stays loaded, up to so many.
BUILDS = 64
_DTYPES = {"bool": "?", "u8": "u1", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8", "f16": "f2", "f32": "f4", "f64": "f8"}
_NAMES = {np.dtype(code): name for name, code in _DTYPES.items()}


def _prepared(name: str, value: ArrayLike) -> Array:
    """The array itself, or a copy if kernels cannot read it as it is."""
    array = np.asarray(value)
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.dtype not in _NAMES:
        raise InvalidError(f"`{name}` holds {array.dtype}, and tenweft takes {', '.join(map(str, _NAMES))}")
    if np.ma.is_masked(value):
        raise InvalidError(f"`{name}` has masked elements; fill them first")
    return array


def _capsule(array: Array) -> object:
    if array.flags.writeable:
        return array.__dlpack__()
    try:
        return array.__dlpack__(max_version=(1, 0))
    except TypeError:
        # NumPy before 2.1 lends no read-only array.
        return array.copy().__dlpack__()


def _allocate(dtype: str, shape: list[int]) -> tuple[Array, object]:
    if dtype not in _DTYPES:
        raise InvalidError(f"NumPy has no {dtype}; cast the output, or use tenweft.torch")
    array = np.empty(shape, _DTYPES[dtype])
    return array, array.__dlpack__()


class Function:
    """A program, called with its inputs in the order of their first mention, or by name. `compile` makes one.

    It gives an array, or a tuple of them if it has several outputs. Any number of threads may call it at once.
    """

    def __init__(self, text: str) -> None:
        self._prepare(text, {})

    def _prepare(self, text: str, values: dict[str, Array]) -> None:
        self._text, self._values, self._program = text, values, _native.Program(text)
        given = self._program.given()
        self._params = [name for name, is_param, _ in given if is_param]
        self._declared = {name for name, _, is_declared in given if is_declared}
        self._inputs = tuple(name for name, _, _ in given if name not in values)
        self._build = functools.lru_cache(BUILDS)(self._build_anew)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of what a call takes: the inputs, and the params that are not bound."""
        return self._inputs

    def bind(self, arrays: Mapping[str, ArrayLike] | None = None, /, **params: ArrayLike) -> Function:
        """The function with copies of these values for its params, which are then packed once and not on each call.

        In `arrays`, `fc1.weight` finds the param `fc1_weight`, and what no param is named after is ignored.
        """
        if unknown := [name for name in params if name not in self._params]:
            raise InvalidError(f"`{unknown[0]}` is not a param; declare it with `param {unknown[0]}`")
        stored = arrays or {}
        keys = {re.sub(r"\W", "_", key): key for key in stored} | {key: key for key in stored}
        found = {name: stored[keys[name]] for name in self._params if name in keys} | params
        if not found:
            raise InvalidError(f"no array was given for any param ({', '.join(self._params)})")
        bound = object.__new__(Function)
        bound._prepare(self._text, self._values | {name: _prepared(name, found[name]).copy() for name in found})
        return bound

    def __call__(self, /, *arrays: ArrayLike, **named: ArrayLike) -> Any:
        if named or len(arrays) != len(self._inputs):
            arrays = self._in_order(arrays, named)
        inputs = list(map(_prepared, self._inputs, arrays))
        outputs = self._build(*map(self._type, self._inputs, inputs)).run(list(map(_capsule, inputs)), _allocate, 0)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _in_order(self, arrays: tuple[ArrayLike, ...], named: dict[str, ArrayLike]) -> tuple[ArrayLike, ...]:
        rest = self._inputs[len(arrays) :]
        if len(arrays) > len(self._inputs) or named.keys() != set(rest):
            got = ", ".join([f"{len(arrays)} by position", *named])
            raise TypeError(f"expected the inputs ({', '.join(self._inputs)}), but got {got}")
        return (*arrays, *(named[name] for name in rest))

    def _type(self, name: str, array: Array) -> Type | None:
        return None if name in self._declared else (_NAMES[array.dtype], array.shape)

    def _build_anew(self, *types: Type | None) -> _native.Module:
        params = [(name, self._type(name, array)) for name, array in self._values.items()]
        module = self._program.graph(list(zip(self._inputs, types)), params).compile("cpu")
        return module.bind([(name, _capsule(array)) for name, array in self._values.items()])

    def __getstate__(self) -> tuple[str, dict[str, Array]]:
        return self._text, self._values

    def __setstate__(self, state: tuple[str, dict[str, Array]]) -> None:
        self._prepare(*state)

    def __repr__(self) -> str:
        return f"<tenweft.Function({', '.join(self._inputs)})>"


def compile(text: str) -> Function:
    """A function of NumPy arrays that runs this program on the CPU.

    Kernels are built at the first call, and again for each new dtype or shape of an input whose type is not declared.
    """
    return Function(text)
