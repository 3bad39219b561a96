"""Derivatives under PyTorch's modes, transforms and tracers, each compared with those of PyTorch's own operators."""

import contextlib

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tenweft.torch import CustomOp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
X = torch.tensor([1.0, 2.0, 3.0])
TANGENT = torch.tensor([1.0, -1.0, 0.5])
HAS_JIT = hasattr(torch.jit, "trace")
CUBE = CustomOp("y = x * x * x", {"x": X})


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


class Subclass(torch.Tensor):
    pass


@pytest.fixture(autouse=True)
def forget_compiled_functions():
    torch.compiler.reset()


def cube(x):
    return x * x * x


def jvp(function):
    return lambda x: func.jvp(function, (x,), (TANGENT,))[1]


def grad(function):
    return func.grad(lambda x: function(x).sum())


def with_duals(function):
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, TANGENT))).tangent

    return tangent


def with_backward(function):
    def gradient(x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]

    return gradient


TRANSFORMS = {
    "jvp": jvp,
    "duals": with_duals,
    "grad": grad,
    "vjp": lambda function: lambda x: func.vjp(function, x)[1](TANGENT)[0],
    "jvp of jvp": lambda function: jvp(jvp(function)),
    "jvp of grad": lambda function: jvp(grad(function)),
    "grad of jvp": lambda function: grad(jvp(function)),
    "grad of grad": lambda function: grad(grad(function)),
    "duals of backward": lambda function: with_duals(with_backward(function)),
    "backward of duals": lambda function: with_backward(with_duals(function)),
    "vmap": lambda function: lambda x: func.vmap(function, in_dims=1)(torch.stack([x, 2 * x], 1)),
    "empty vmap": lambda function: lambda x: func.vmap(function)(x.expand(0, 3)),
    "jacfwd": func.jacfwd,
    "hessian": func.hessian,
    "functionalize": lambda function: jvp(func.functionalize(function)),
}
MODES = {
    "none": contextlib.nullcontext,
    "default device": lambda: torch.device("cpu"),
    "dispatch": PassThrough,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_is_right_in_any_mode(transform, mode):
    want = TRANSFORMS[transform](cube)(X)
    with MODES[mode]():
        assert_close(TRANSFORMS[transform](CUBE)(X), want)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("transform", ["jvp", "duals", "grad", "jvp of grad", "jacfwd"])
def test_a_transform_is_right_inside_compile(transform, backend):
    compiled = torch.compile(TRANSFORMS[transform](CUBE), backend=backend, fullgraph=True)
    assert_close(compiled(X), TRANSFORMS[transform](cube)(X))


@pytest.mark.parametrize("transform", ["jvp", "duals", "grad"])
def test_a_transform_of_a_traced_graph_is_right(transform):
    want = TRANSFORMS[transform](cube)(X)
    scripted = [torch.jit.trace(CUBE, (X,))] if HAS_JIT else []
    for traced in [make_fx(CUBE)(X), torch.export.export(CUBE, (X,)).module(), *scripted]:
        assert_close(TRANSFORMS[transform](traced)(X), want)
    assert_close(make_fx(TRANSFORMS[transform](CUBE))(X)(X), want)


def test_forward_mode_needs_no_backward_mode_and_keeps_a_subclass():
    with torch.no_grad():
        assert_close(jvp(CUBE)(X), jvp(cube)(X))
    assert_close(with_duals(lambda x: CUBE(x.as_subclass(Subclass)))(X).as_subclass(torch.Tensor), jvp(cube)(X))


def test_forward_mode_covers_several_inputs_and_outputs():
    text = "p = x @ w; at = argmax(p, 1); y[N, M] = tanh(p[N, M]) * w[picks[N], M]"
    x, w = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3), (3, 4)])
    picks = torch.tensor([2, 2])
    op = CustomOp(text, {"x": x, "picks": picks, "w": w}, extra_outputs=["p", "at"])
    # gradcheck cannot take an output of integers between the others.
    assert torch.autograd.gradcheck(lambda x, w: op(x, picks, w)[::2], (x, w), check_forward_ad=True)


def test_batched_gradients_are_refused_by_name():
    x = X.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="tenweft"):
        torch.autograd.grad(CUBE(x), x, torch.eye(3), is_grads_batched=True)


UNUSED_OUTPUT = {
    "subclass": lambda op, x: op(x.as_subclass(Subclass))[1],
    "dropped inside compile": lambda op, x: torch.compile(lambda x: op(x)[1], backend="aot_eager")(x),
    "dropped outside compile": lambda op, x: torch.compile(op, backend="aot_eager")(x)[1],
    "export": lambda op, x: torch.export.export(op, (x,)).module()(x)[1],
    "jit": lambda op, x: torch.jit.trace(op, (x,))(x)[1],
}


@pytest.mark.parametrize("way", UNUSED_OUTPUT)
def test_an_unused_output_passes_no_gradient(way):
    if way == "jit" and not HAS_JIT:
        pytest.skip("this PyTorch has no torch.jit.trace")
    x = torch.tensor([0.0, 1.0], requires_grad=True)
    op = CustomOp("n = sqrt(x); y = x * x", {"x": x}, extra_outputs=["n"])
    UNUSED_OUTPUT[way](op, x).sum().backward()
    assert x.grad.tolist() == [0, 2]


@pytest.mark.filterwarnings("ignore:Dynamo detected")
def test_compiled_autograd_runs_the_backward_pass():
    x = X.clone().requires_grad_()
    total = CUBE(x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        total.backward()
    assert_close(x.grad, grad(cube)(X))


def test_one_compiled_backward_pass_serves_any_use_of_the_outputs():
    x = torch.tensor([0.0, 1.0], requires_grad=True)
    op = CustomOp("n = sqrt(x); y = x * x", {"x": x}, extra_outputs=["n"])
    compiled = torch.compile(lambda x: (*op(x), 3 * x), backend="aot_eager", fullgraph=True)
    for used, want in [([0, 1], [torch.inf, 2.5]), ([0], [torch.inf, 0.5]), ([1], [0, 2]), ([2], [3, 3])]:
        outputs = compiled(x)
        assert torch.autograd.grad(sum(outputs[position].sum() for position in used), x)[0].tolist() == want


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="this PyTorch lacks the tag")
def test_compile_is_told_to_keep_the_operator_out_of_cuda_graphs():
    assert torch.Tag.cudagraph_unsafe in torch.ops.tenweft.run.default.tags
