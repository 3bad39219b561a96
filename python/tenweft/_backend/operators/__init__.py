"""The table of the ATen operators that tenweft claims. Importing a file of operators adds its rows."""

from tenweft._backend.operators import creation, elementwise, indexing, products, reductions, views, windows
from tenweft._backend.operators.table import LOWERINGS, Result

__all__ = ["LOWERINGS", "Result", "creation", "elementwise", "indexing", "products", "reductions", "views", "windows"]
