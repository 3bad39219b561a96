"""A tensor expression compiler. `compile` is for NumPy arrays, and `tenweft.torch` for PyTorch."""

from tenweft._errors import Error, InvalidError, UnavailableError
from tenweft._function import Function, compile

__all__ = ["Error", "Function", "InvalidError", "UnavailableError", "compile"]
