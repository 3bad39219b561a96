import copy
import multiprocessing
import os
import pickle
import signal

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import tenweft
import tenweft.torch
from tenweft.torch import CustomOp

LAYER = "p[N, M] +=! x[N, K] * w[K, M]; y[N, M] = (p[N, M] + b[M]).call(`tanh`)"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def layer(**options):
    torch.manual_seed(0)
    inputs = {"x": torch.randn(5, 7, **options), "w": torch.randn(7, 3, **options), "b": torch.randn(3, **options)}
    return CustomOp(ir=LAYER, input_orders=inputs), *inputs.values()


@on_each_device
def test_gradcheck_passes_to_the_second_order(device):
    op, x, w, b = layer(dtype=torch.float64, requires_grad=True, device=device)
    assert_close(op(x, w, b), torch.addmm(b, x, w).tanh())
    assert torch.autograd.gradcheck(op, (x, w, b))
    assert torch.autograd.gradcheck(lambda w: op(x.detach(), w, b.detach()), (w,))
    assert torch.autograd.gradgradcheck(op, (x, w, b))


@on_each_device
def test_other_layouts_shapes_and_dtypes_work(device):
    op, x, w, b = layer(device=device)
    longer = torch.randn(11, 7, device=device)
    for view in [x.t().contiguous().t(), x[:1].expand(5, 7), x._neg_view(), longer[1:6], longer[:0]]:
        assert_close(op(view, w, b), torch.addmm(b, view, w).tanh())
    half = [tensor.bfloat16() for tensor in (x, w, b)]
    assert_close(op(*half), torch.addmm(b, x, w).tanh().bfloat16(), atol=0.05, rtol=0)


def test_inputs_follow_input_orders_and_an_unused_one_gets_zeros():
    a, b, c = (torch.full((2,), value, requires_grad=True) for value in (5.0, 3.0, 1.0))
    result = CustomOp(ir="y = a - b", input_orders={"c": c, "b": b, "a": a})(c, b, a)
    result.sum().backward()
    assert [tensor.tolist() for tensor in (result, a.grad, b.grad, c.grad)] == [[2, 2], [1, 1], [-1, -1], [0, 0]]


def test_extra_outputs_come_first_and_an_unused_one_passes_no_gradient():
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    op = CustomOp("root = sqrt(x); at = argmax(x, 0); y = x * x", {"x": x}, extra_outputs=["root", "at"])
    assert [(op.output(at).shape, op.output(at).dtype) for at in (1, 2)] == [((), torch.int64), ((2,), torch.float32)]
    root, at, square = op(x)
    assert at == 1 and not at.requires_grad
    assert torch.autograd.grad(square.sum(), x, retain_graph=True)[0].tolist() == [0, 8]
    assert torch.autograd.grad(square[1] + root[1], x)[0][1] == 8.25


def test_an_input_that_changed_before_backward_is_an_error():
    op, x, w, b = layer()
    result = op(x, w.requires_grad_(), b)
    x += 1
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


def test_a_gradient_of_zeros_with_no_memory_is_read_as_zeros():
    op, x, w, b = layer(requires_grad=True)
    torch.sgn(op(x, w, b)).sum().backward()
    assert not x.grad.any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_record_the_operator_and_its_gradient():
    op, x, w, b = layer(requires_grad=True)
    other = torch.randn_like(x, requires_grad=True)
    want = torch.addmm(b, other, w).tanh()
    (slope,) = torch.autograd.grad(want.sum(), other)
    for traced in [
        make_fx(lambda x, w, b: op(x, w, b))(x, w, b),
        torch.export.export(op, (x, w, b)).module(),
        *([torch.jit.trace(op, (x, w, b))] if hasattr(torch.jit, "trace") else []),
        torch.compile(op, backend="aot_eager", fullgraph=True),
    ]:
        got = traced(other, w, b)
        assert_close((got, *torch.autograd.grad(got.sum(), other)), (want, slope))
    assert op(*(tensor.to("meta") for tensor in (x, w, b))).shape == (5, 3)


def test_faults_are_exceptions():
    op, x, w, b = layer()
    with pytest.raises(tenweft.InvalidError, match="`K` runs over"):
        op(x, w[1:], b)
    with pytest.raises(TypeError, match="x, w, b"):
        op(x, w)
    with pytest.raises(TypeError, match="`b` must be a torch.Tensor"):
        op(x, w, b.numpy())
    with pytest.raises(tenweft.InvalidError, match="`w` is on meta"):
        op(x, w.to("meta"), b)
    with pytest.raises(tenweft.InvalidError, match="`b` is not defined"):
        CustomOp(ir=LAYER, input_orders={"x": x, "w": w})
    with pytest.raises(tenweft.InvalidError, match=r"must be f32\[B, 4\]"):
        CustomOp(ir="input x: f32[B, 4]; y = x", input_orders={"x": x})


def test_tuning_is_reused_only_when_asked(monkeypatch, tmp_path, request):
    monkeypatch.setenv("TENWEFT_CACHE_DIR", str(tmp_path))
    reports, x = [], torch.randn(50, 300)
    monkeypatch.setattr(tenweft.torch, "_show", lambda line: line and reports.append(line))
    op = CustomOp(ir="input x: f32[B, 300]; y = softmax(x)", input_orders={"x": x})
    for step, use_cache, trials in [(1, True, 1), (1, True, 0), (2, True, 2), (1, False, 1)]:
        reports.clear()
        assert op.tune(step=step, use_cache=use_cache, timeout=600).emit() is op
        assert len(reports) == trials
    assert_close(op(x[:7]), x[:7].softmax(1))

    reports.clear()
    monkeypatch.setattr(tenweft.torch, "_show", lambda line: line and (reports.append(line), os.kill(os.getpid(), signal.SIGINT)))
    # A background job inherits the signal as ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with pytest.raises(KeyboardInterrupt):
        op.tune(step=100)
    assert len(reports) == 1


def test_an_operator_survives_copies_and_forks():
    op, x, w, b = layer()
    want = op(x, w, b)
    for other in [copy.deepcopy(op), pickle.loads(pickle.dumps(op))]:
        assert_close(other(x, w, b), want)
    # As a DataLoader's worker does, with a program that is new to it.
    ones = torch.ones(200, 200)
    square = CustomOp(ir="y = (x @ x) @ x", input_orders={"x": ones})
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(int(square(ones)[5, 5] != 40_000)))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@needs_gpu
def test_a_call_is_ordered_with_the_current_stream():
    x = torch.zeros(2048, 2048, device="cuda")
    op = CustomOp(ir="y = x @ x", input_orders={"x": x}).emit()
    torch.cuda.synchronize()
    for value, stream in enumerate([torch.cuda.Stream(), torch.cuda.default_stream()] * 3, start=1):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            assert (op(x.fill_(value)) == 2048 * value**2).all()


def test_a_shape_without_a_dtype_and_a_group_of_params():
    text = "input x: [B, 3]; param fc.*; y = dense(x[1:], fc.weight)"
    op = CustomOp(ir=text, input_orders={"x": torch.randn(2, 3), "fc.weight": torch.randn(4, 3)})
    for rows, dtype in [(2, torch.float32), (5, torch.float32), (3, torch.float64)]:
        x = torch.randn(rows, 3, dtype=dtype, requires_grad=True)
        weight = torch.randn(4, 3, dtype=dtype)
        got = op(x, weight)
        want = x[1:] @ weight.T
        assert_close(got, want)
        assert_close(torch.autograd.grad(got.sum(), x), torch.autograd.grad(want.sum(), x))
