import pickle
from pathlib import Path

import numpy as np
import pytest

import tenweft

# `y = ReduceSum(Mul(x.1, w), axes)` and `places = NonZero(y)`, with x.1: f32[N, 2], axes: i64[1] and w = [1, 10].
MODEL = Path(__file__).with_name("sums.onnx")
X = np.float32([[1, 2], [0, 0], [3, 4]])


def test_a_model_runs_by_position_and_by_name():
    model = tenweft.compile(MODEL)
    assert (model.inputs, model.outputs) == (("x.1", "axes"), ("y", "places"))
    for y, places in [model(X, [1]), model(axes=[1], x_1=X), pickle.loads(pickle.dumps(model))(X, [1])]:
        np.testing.assert_array_equal(y, np.float32([21, 0, 43]), strict=True)
        np.testing.assert_array_equal(places, np.int64([[0, 2]]), strict=True)


def test_only_a_new_axis_needs_a_new_build(monkeypatch):
    model = tenweft.compile(str(MODEL))
    assert model(X, [1])[0].shape == (3,)
    assert model(X, [0])[0].tolist() == [4, 60]
    monkeypatch.setenv("CC", "no-such-compiler")
    assert model(np.tile(X, (3, 1)), [1])[0].shape == (9,)


def test_a_fixed_size_is_checked():
    with pytest.raises(ValueError, match=r"must be f32\[2, 2\]"):
        tenweft.compile(MODEL, sizes={"N": 2})(X, [1])
