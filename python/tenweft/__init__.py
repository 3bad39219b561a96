"""A tensor expression compiler. `compile` is for NumPy arrays, and `tenweft.torch` for PyTorch."""

from tenweft._compile import compile
from tenweft._errors import Error, InvalidError, UnavailableError
from tenweft._function import Function
from tenweft._onnx import Model
from tenweft._warnings import TenweftWarning

__all__ = ["Error", "Function", "InvalidError", "Model", "TenweftWarning", "UnavailableError", "compile"]
