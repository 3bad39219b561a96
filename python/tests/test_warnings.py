import warnings

import numpy as np
import pytest
import torch

import tenweft
from tenweft.torch import CustomOp


@pytest.fixture
def unusable_cache(monkeypatch):
    monkeypatch.setenv("TENWEFT_CACHE_DIR", __file__)


def test_a_warning_of_the_compiler_points_at_the_caller(unusable_cache):
    x = torch.ones(3)
    for call in [lambda: tenweft.compile("y = x + 201")(x.numpy()), lambda: CustomOp("y = x + 202", {"x": x})(x)]:
        with pytest.warns(tenweft.TenweftWarning, match="^the kernel cache cannot be used") as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]


def test_a_warning_can_be_made_an_error_and_lesser_events_are_not_warnings(monkeypatch, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", tenweft.TenweftWarning)
        monkeypatch.setenv("TENWEFT_CACHE_DIR", str(tmp_path))
        tenweft.compile("y = x + 203")(np.ones(3))
        monkeypatch.setenv("TENWEFT_CACHE_MIB", "much")
        with pytest.raises(tenweft.TenweftWarning, match='is not a number; text: "much"'):
            tenweft.compile("y = x + 204")(np.ones(3))
