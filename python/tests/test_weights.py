"""The backend packs a weight once, and sees every way of changing it."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tenweft import _native
from tenweft._backend import weights

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
X = torch.randn(16, 48)


@pytest.fixture(autouse=True)
def packed(monkeypatch):
    """A weak reference to each weight that has been lent to be packed."""
    torch.compiler.reset()
    references = []

    class Noted(weights.Weight):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            assert isinstance(self.param, _native.Param)
            references.append(weakref.ref(self))

    monkeypatch.setattr(weights, "Weight", Noted)
    with torch.no_grad():
        yield references


def layer_and_call():
    layer = nn.Linear(48, 64)
    return layer, torch.compile(layer, backend="tenweft")


def check(layer, call, x=X):
    # The copy's product leaves the layer's own weight untouched.
    assert_close(call(x), x @ layer.weight.clone().T + layer.bias)


def step_of_fused_optimizer(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.AdamW([layer.weight], lr=0.1, fused=True).step()


def swap(layer):
    layer.weight.data = torch.randn(64, 48)


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "one element through data": lambda layer: layer.weight.data[5, 7].fill_(100),
    "numpy": lambda layer: layer.weight.detach().numpy().fill(1),
    "dlpack": lambda layer: torch.from_dlpack(layer.weight.detach()).add_(1),
    "storage": lambda layer: layer.weight.untyped_storage().fill_(0),
    "fused optimizer": step_of_fused_optimizer,
    "state dict": lambda layer: layer.load_state_dict(nn.Linear(48, 64).state_dict()),
    "new data": swap,
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(64, 48))),
    "with the mark set again": lambda layer: torch._lazy_clone(layer.weight.add_(1)),
    "shared memory": lambda layer: layer.share_memory().weight.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_weight_that_changes_is_never_stale(change, packed):
    layer, call = layer_and_call()
    for _ in range(3):
        check(layer, call)
    assert len(packed) == 1
    for _ in range(2):
        CHANGES[change](layer)
        check(layer, call)
    assert packed[0]() is None or change == "with the mark set again"


def test_a_weight_that_numpy_can_write_to_is_read_in_each_call(packed):
    layer, call = layer_and_call()
    array = layer.weight.detach().numpy()
    for value in (1, 2):
        array[3] = value
        check(layer, call)
    assert not packed


def test_two_graphs_of_one_weight_both_see_a_change(packed):
    layer, call = layer_and_call()
    for _ in range(2):
        check(layer, call)
        check(layer, call, X[0])
        layer.weight.data.add_(1)
    assert len(packed) == 2


def test_one_graph_serves_many_layers_and_keeps_none_alive(packed):
    layers = [layer_and_call() for _ in range(6)]
    for layer, call in layers * 2:
        check(layer, call)
    assert len(packed) == 6
    del layers, layer, call
    torch.compiler.reset()
    gc.collect()
    assert [reference() for reference in packed] == [None] * 6


def test_a_weight_that_keeps_changing_is_no_longer_packed(packed):
    layer, call = layer_and_call()
    for _ in range(20):
        layer.weight.mul_(0.9)
        check(layer, call)
        check(layer, call)
    assert len(packed) == 3


def test_a_packed_weight_can_still_be_saved_copied_and_trained():
    layer, call = layer_and_call()
    want, file = call(X), io.BytesIO()
    twin = copy.deepcopy(layer)
    torch.save(layer.state_dict(), file)
    with torch.enable_grad():
        call(X).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0.1).step()
    check(layer, call)
    assert_close(twin(X), want)
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_close(call(X), want)
