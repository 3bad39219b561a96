"""Inputs that are the same at every run."""

import numpy as np


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def integers(end: int, *shape: int, dtype: type = np.int64) -> np.ndarray:
    return np.random.default_rng(shape).integers(0, end, shape).astype(dtype)
