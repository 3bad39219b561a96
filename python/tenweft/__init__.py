"""A tensor expression compiler. `compile` is for NumPy arrays, and `tenweft.torch` for PyTorch."""

from tenweft._errors import Error, InvalidError, UnavailableError
from tenweft._function import Function, compile
from tenweft._warnings import TenweftWarning

__all__ = ["Error", "Function", "InvalidError", "TenweftWarning", "UnavailableError", "compile"]
