"""Programs as functions of NumPy arrays."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tenweft import _native
from tenweft._arrays import DTYPE_NAMES, DTYPES, Array, allocate, capsule, in_order, prepared
from tenweft._caches import keep
from tenweft._errors import InvalidError
from tenweft._patterns import Declarations, Pattern, Patterns, native_types

# The latest builds stay loaded: fewer if there are params, which builds may pack in different ways.
_BUILDS, _BOUND_BUILDS = 256, 8


def _as_array(param: _native.Param) -> Array:
    return np.frombuffer(param.to_bytes(), DTYPES[param.dtype]).reshape(param.shape)


def _graph(
    program: _native.Program, inputs: tuple[str, ...], params: list[tuple[str, Any]], pattern: Pattern
) -> _native.Graph:
    return program.graph(list(zip(inputs, native_types(pattern))), params)


class Function:
    """A program, called with its inputs in the order of their first mention, or by name. `compile` makes one.

    It gives an array, or a tuple of them if it has several outputs. Any number of threads may call it at once.
    """

    def __init__(self, text: str, *, precision: str = "exact") -> None:
        self._prepare(text, {}, precision)

    def _prepare(self, text: str, values: dict[str, _native.Param], precision: str) -> None:
        _native.check_precision(precision)
        self._precision = precision
        self._text, self._values, self._program = text, values, _native.Program(text)
        given = self._program.given()
        self._params = [name for name, is_param, _ in given if is_param]
        self._group_prefixes = tuple(f"{group}_" for group in self._program.groups())
        self._declared = Declarations(self._program)
        self._inputs = tuple(name for name, _, _ in given if name not in values)
        params = [(name, self._declared.undeclared(name, param.dtype, param.shape)) for name, param in values.items()]
        # A method here would make a cycle, and so keep the builds' memory after the function is gone.
        self._graph = functools.partial(_graph, self._program, self._inputs, params)
        self._patterns = Patterns(self._graph)
        self._chosen: dict[Pattern, Pattern] = {}
        self._builds: dict[Pattern, _native.Module] = {}

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of what a call takes: the inputs, and the params that are not bound."""
        return self._inputs

    def bind(self, arrays: Mapping[str, ArrayLike] | None = None, /, **params: ArrayLike) -> Function:
        """The function with copies of these values for its params, whose packed forms its builds share.

        In `arrays`, `fc1.weight` finds the param `fc1_weight`, and `0.weight` finds `_0_weight`.
        What no param is named after is ignored. The group `param h.*` takes every array whose name starts with `h.`.
        """
        if unknown := [name for name in params if not self._is_param(name)]:
            raise InvalidError(f"`{unknown[0]}` is not a param; declare it with `param {unknown[0]}`")
        stored, found = arrays or {}, dict(params)
        for key in stored:
            name = key if key in self._params else _native.identifier(key)
            if self._is_param(name) and name not in params and (name == key or name not in stored):
                if name in found:
                    raise InvalidError(f"param `{name}` could be `{key}` or another of the arrays")
                found[name] = stored[key]
        if not found:
            wanted = [*self._params, *(f"{group}.*" for group in self._program.groups())]
            raise InvalidError(f"no array was given for any param ({', '.join(wanted)})")
        copies = {name: _native.Param(capsule(array)) for name, array in zip(found, self._arrays(found))}
        bound = object.__new__(Function)
        bound._prepare(self._text, self._values | copies, self._precision)
        return bound

    def _is_param(self, name: str) -> bool:
        return name in self._params or (name.startswith(self._group_prefixes) and name not in self._inputs)

    def __call__(self, /, *arrays: ArrayLike, **named: ArrayLike) -> Any:
        inputs, pattern = self._arguments(arrays, named)
        outputs = self._module(pattern).run(list(map(capsule, inputs)), allocate, 0)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def source(self, /, *arrays: ArrayLike, **named: ArrayLike) -> str:
        """The generated C of a call with these arguments."""
        return self._graph(self._arguments(arrays, named)[1]).source("cpu", self._precision)

    def schedule(self, /, *arrays: ArrayLike, **named: ArrayLike) -> str:
        """The schedule of a call with these arguments, as a trace of primitives."""
        return self._graph(self._arguments(arrays, named)[1]).schedule("cpu", self._precision)

    def profile(self, /, *arrays: ArrayLike, **named: ArrayLike) -> str:
        """A table of the time that each kernel takes in a call with these arguments."""
        inputs, pattern = self._arguments(arrays, named)
        return self._module(pattern).profile(list(map(capsule, inputs)))

    def _arguments(self, arrays: tuple[ArrayLike, ...], named: dict[str, ArrayLike]) -> tuple[list[Array], Pattern]:
        """The arrays of a call in order, and the pattern of the build that serves them."""
        if named or len(arrays) != len(self._inputs):
            arrays = in_order(self._inputs, arrays, named)
        inputs = self._arrays(dict(zip(self._inputs, arrays)))
        types = [(DTYPE_NAMES[array.dtype], array.shape) for array in inputs]
        fixed = tuple(self._declared.undeclared(name, *given) for name, given in zip(self._inputs, types))
        pattern = self._chosen.get(fixed)
        if pattern is None:
            pattern = self._patterns.choose(fixed, types)
            keep(self._chosen, fixed, pattern)
        return inputs, pattern

    def _arrays(self, values: Mapping[str, ArrayLike]) -> list[Array]:
        """A Python number takes its input's declared dtype, or else as in NumPy that of the arrays beside it."""
        arrays = {name: prepared(name, value) for name, value in values.items() if type(value) not in (int, float)}
        for name, value in values.items():
            if name not in arrays and isinstance(value, int | float):
                declared = DTYPES.get(self._declared.dtypes.get(name, ""))
                floats = [array.dtype for array in arrays.values() if array.dtype.kind == "f" and array.ndim]
                beside = [np.dtype(declared)] if declared else floats if isinstance(value, float) else []
                arrays[name] = prepared(name, np.asarray(value, np.result_type(*beside, value)))
        return [arrays[name] for name in values]

    def _module(self, pattern: Pattern) -> _native.Module:
        module = self._builds.get(pattern)
        if module is None:
            module = self._graph(pattern).compile("cpu", self._precision).bind(list(self._values.items()))
            keep(self._builds, pattern, module, _BOUND_BUILDS if self._values else _BUILDS)
        return module

    def __getstate__(self) -> tuple[str, dict[str, Array], str]:
        return self._text, {name: _as_array(param) for name, param in self._values.items()}, self._precision

    def __setstate__(self, state: tuple[str, dict[str, Array]] | tuple[str, dict[str, Array], str]) -> None:
        # The pickles of earlier releases have no precision.
        precision = state[2] if len(state) == 3 else "exact"
        self._prepare(state[0], {name: _native.Param(capsule(array)) for name, array in state[1].items()}, precision)

    def __repr__(self) -> str:
        return f"<tenweft.Function({', '.join(self._inputs)})>"
