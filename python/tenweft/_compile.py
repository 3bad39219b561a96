"""`compile`, which takes a program's text or the path of an ONNX model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import overload

from tenweft._errors import InvalidError
from tenweft._function import Function
from tenweft._onnx import Model


@overload
def compile(text: str, *, precision: str = "exact") -> Function: ...
@overload
def compile(text: os.PathLike[str], *, sizes: Mapping[str, int] | None = None, precision: str = "exact") -> Model: ...
@overload
def compile(text: str, *, sizes: Mapping[str, int], precision: str = "exact") -> Model: ...
def compile(text: str | os.PathLike[str], *, sizes: Mapping[str, int] | None = None, precision: str = "exact") -> Function | Model:
    """A function of NumPy arrays that runs this program on the CPU, or the ONNX model at this path.

    Kernels are built at the first call, and again for each new dtype. A size that changes becomes a run-time size. One build of
    a model serves all sizes that the model leaves open, and `sizes` fixes some of those by name.

    The `precision` "tf32", "bf16" or "int8" lets products of `f32` round their operands, where that is faster.
    """
    if _is_path_of(text, ".te"):
        raise InvalidError(f"`compile` takes a program's text, and not its path; pass `open({os.fspath(text)!r}).read()`")
    if isinstance(text, os.PathLike) or _is_path_of(text, ".onnx"):
        return Model(text, sizes=sizes, precision=precision)
    if sizes is not None:
        raise TypeError("`sizes` is for ONNX models; a program declares its own sizes")
    return Function(text, precision=precision)


def _is_path_of(text: str | os.PathLike[str], extension: str) -> bool:
    """A program may end in such letters too: in a comment, or with a param of a group, as `y = h.te` does."""
    spelling = os.fspath(text)
    is_program = "\n" in spelling or "#" in spelling or (extension == ".te" and "=" in spelling)
    return spelling.lower().endswith(extension) and not is_program
