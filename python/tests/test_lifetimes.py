"""When builds are dropped. A build that lives has its kernels' library mapped from the cache."""

import copy
import gc
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tenweft.torch import CustomOp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def loaded(monkeypatch, tmp_path):
    """Counts the libraries that this test has loaded."""
    monkeypatch.setenv("TENWEFT_CACHE_DIR", str(tmp_path))

    def count():
        mappings = Path("/proc/self/maps").read_text().splitlines()
        return len({line.split()[-1] for line in mappings if str(tmp_path) in line})

    return count


def test_builds_go_with_the_last_operator_of_their_program(loaded):
    x = torch.ones(3, requires_grad=True)
    first = CustomOp("y = x * x + 101", {"x": x})
    others = [CustomOp("y = x * x + 101", {"x": x}), copy.deepcopy(first)]
    result = first(x)
    result.sum().backward()
    others[0](torch.ones(5))
    assert loaded() == 3
    del first, others[0]
    assert loaded() == 3
    others.clear()
    assert loaded() == 0 and result.grad_fn is not None


def test_backward_works_after_the_operator_has_gone_and_keeps_nothing(loaded):
    x = torch.ones(3, requires_grad=True)
    CustomOp("y = x * x + 102", {"x": x})(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2] and loaded() == 0


def test_compiling_an_operator_does_not_keep_its_builds(loaded):
    x = torch.ones(3, requires_grad=True)
    op = CustomOp("y = x * x + 103", {"x": x})
    torch.compile(op, backend="aot_eager")(x).sum().backward()
    assert loaded() == 2
    del op
    gc.collect()
    assert loaded() == 0


def test_a_traced_graph_builds_once_without_its_operator(loaded, monkeypatch):
    x = torch.ones(3, requires_grad=True)
    traced = make_fx(CustomOp("y = x * x + 104", {"x": x}))(x)
    gc.collect()
    assert loaded() == 0
    traced(x).sum().backward()
    # Any further build would fail.
    monkeypatch.setenv("CC", "no-such-compiler")
    traced(x).sum().backward()
    assert x.grad.tolist() == [4, 4, 4] and loaded() == 2
    # A new operator takes the builds over, and so they go with it.
    CustomOp("y = x * x + 104", {"x": x})(x)
    assert loaded() == 0
