"""ONNX models as functions of NumPy arrays."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tenweft import _native
from tenweft._arrays import DTYPES, Array, allocate, capsule, in_order, prepared


class Model:
    """An ONNX model, called with its inputs in their order, or by name. `compile` makes one.

    It gives an array, or a tuple of them if it has several outputs. Any number of threads may call it at once.
    """

    def __init__(self, path: str | os.PathLike[str], *, sizes: Mapping[str, int] | None = None, precision: str = "exact") -> None:
        self._precision = precision
        self._path = os.path.abspath(path)
        self._sizes = dict(sizes or {})
        self._model = _native.Model(os.fspath(path), list(self._sizes.items()), precision)
        self._dtypes = dict(self._model.inputs())
        self._by_spelling = {_native.identifier(name): name for name in self._dtypes}

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of what a call takes. As a keyword, `input_1` finds `input.1`."""
        return tuple(self._dtypes)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of what a call gives."""
        return tuple(self._model.outputs())

    def __call__(self, /, *arrays: ArrayLike, **named: ArrayLike) -> Any:
        by_name = {key if key in self._dtypes else self._by_spelling.get(key, key): value for key, value in named.items()}
        inputs = list(map(self._array, self._dtypes, in_order(self.inputs, arrays, by_name)))
        module = self._model.module_for(list(map(capsule, inputs)))
        outputs = module.run(list(map(capsule, inputs)), allocate, 0)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _array(self, name: str, value: ArrayLike) -> Array:
        """Python's numbers and lists take the input's declared dtype, where that loses no fraction."""
        declared = DTYPES.get(self._dtypes[name] or "")
        if declared and isinstance(value, int | float | list | tuple):
            is_exact = np.asarray(value).dtype.kind != "f" or np.dtype(declared).kind == "f"
            value = np.asarray(value, declared if is_exact else None)
        return prepared(name, value)

    def __reduce__(self) -> tuple[functools.partial[Model], tuple[str]]:
        return functools.partial(Model, sizes=self._sizes, precision=self._precision), (self._path,)

    def __repr__(self) -> str:
        return f"<tenweft.Model({', '.join(self.inputs)})>"
