"""What a `CustomOp` meets in a training run: changing lengths, tracers, autocast, numbers and the profiler."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tenweft
from tenweft.torch import CustomOp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
SIMILARITY = "s[B, T, M] += x[B, T, K] * w[K, M]; y = softmax(s, axis=1) + mask[:, :, None]"


@pytest.fixture
def forbid_compiling(monkeypatch):
    torch.compiler.reset()
    return lambda: monkeypatch.setenv("CC", "no-such-compiler")


def similarity(x, w, mask):
    return (x @ w).softmax(1) + mask[:, :, None]


def inputs(batch, length):
    shapes = {"x": (batch, length, 5), "w": (5, 3), "mask": (batch, length)}
    return {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}


def check(function, batch, length):
    tensors = list(inputs(batch, length).values())
    got, want = function(*tensors), similarity(*tensors)
    seed = torch.randn_like(want)
    assert_close((got, torch.autograd.grad(got, tensors, seed)), (want, torch.autograd.grad(want, tensors, seed)))


def test_a_new_length_compiles_nothing(forbid_compiling):
    op = CustomOp(SIMILARITY, inputs(2, 4))
    for batch, length in [(2, 4), (2, 7), (2, 1), (3, 9)]:
        check(op, batch, length)
    forbid_compiling()
    for batch, length in [(2, 4), (2, 30), (2, 2), (2, 1), (5, 5), (3, 2)]:
        check(op, batch, length)


def test_a_new_length_of_a_numpy_function_compiles_nothing(forbid_compiling):
    centered = tenweft.compile("y = x - sum(x, 0) / x.shape[0] + z")
    for rows in (3, 4, 9, 2, 100):
        x = np.arange(rows * 2.0).reshape(rows, 2)
        np.testing.assert_allclose(centered(x, x), 2 * x - x.mean(0))
        if rows == 4:
            forbid_compiling()
    with pytest.raises(tenweft.InvalidError, match=r"f64\[5, 2\].* do not broadcast"):
        centered(np.ones((5, 2)), np.ones((6, 2)))


def test_a_size_stays_fixed_where_that_changes_the_result():
    unrolled = tenweft.compile("input x; y = x[0]; for i in range(1, x.shape[0]) { y = y + x[i] }")
    resized = tenweft.compile("y = resize(x, scale_factor=0.29)")
    added = tenweft.compile("y = x + z")
    for length, resized_length in [(10, 2), (20, 5), (100, 28), (1, None)]:
        assert unrolled(np.ones(length)) == length
        assert added(np.ones(length), np.ones(length if length > 1 else 7)).sum() == 2 * (length if length > 1 else 7)
        if resized_length:
            assert resized(np.ones((1, 1, length))).shape == (1, 1, resized_length)


class Caller(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x, w, mask):
        return self.op(x, w, mask=mask)


@pytest.mark.parametrize("backend", ["aot_eager", "tenweft"])
def test_symbolic_shapes_pass_through_compile(backend):
    torch.compiler.reset()
    compiled = torch.compile(Caller(CustomOp(SIMILARITY, inputs(2, 4))), backend=backend, dynamic=True, fullgraph=True)
    check(compiled, 2, 4)
    with torch._dynamo.config.patch(error_on_recompile=True):
        check(compiled, 6, 11)


def test_symbolic_shapes_pass_through_export():
    batch, length = torch.export.Dim("batch"), torch.export.Dim("length")
    shapes = {"x": {0: batch, 1: length}, "w": None, "mask": {0: batch, 1: length}}
    examples = inputs(2, 4)
    exported = torch.export.export(Caller(CustomOp(SIMILARITY, examples)), tuple(examples.values()), dynamic_shapes=shapes)
    check(exported.module(), 6, 11)


def test_a_symbolic_output_shape_is_arithmetic_on_the_inputs():
    torch.compiler.reset()
    op = CustomOp("y = concatenate([x[1::2], x])", {"x": torch.ones(4)})
    compiled = torch.compile(lambda x: op(x) * op(x).shape[0], backend="aot_eager", dynamic=True, fullgraph=True)
    for length in (4, 9, 20):
        want = torch.cat([torch.arange(1.0, length, 2), torch.arange(float(length))])
        with torch._dynamo.config.patch(error_on_recompile=length > 4):
            assert_close(compiled(torch.arange(float(length))), want * len(want))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_narrows_products_and_respects_declared_dtypes(is_compiled):
    torch.compiler.reset()
    x, w = torch.randn(4, 8), torch.randn(8, 8, requires_grad=True)
    product = CustomOp("y = x @ w", {"x": x, "w": w})
    total = CustomOp("y = sum(x * x, 1)", {"x": x})
    declared = CustomOp("input x: f32[B, 8], w: f32[8, 8]; y = x @ w", {"x": x, "w": w})

    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = product(x, w)
            return hidden, total(x), declared(hidden, w)

    hidden, squares, result = (torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model)(x)
    want = x.bfloat16() @ w.bfloat16()
    assert_close((hidden, squares, result), (want, (x * x).sum(1), want.float() @ w))
    assert_close(torch.autograd.grad(hidden.sum(), w), torch.autograd.grad(want.sum(), w))


def test_calls_take_numbers_and_keywords(forbid_compiling):
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    op = CustomOp("input shift: i32[]; y = x * scale + shift", {"x": x, "scale": 0.5, "shift": 1})
    assert_close(torch.autograd.grad(op(x, 0.3, 2).sum(), x)[0], torch.full_like(x, 0.3))
    forbid_compiling()
    compiled = torch.compile(op, backend="aot_eager", fullgraph=True)
    for scale, shift in [(0.1, 2), (0.7, -3), (1e-50, 0)]:
        for call in (op, compiled):
            assert_close(call(x, shift=shift, scale=scale), x * scale + shift, atol=0, rtol=1e-14)
    with pytest.raises(tenweft.InvalidError, match=r"`shift` must be i32\[\]"):
        op(x, 0.5, 1.5)
    with torch.no_grad():
        for scale, shift in [(0.1, 2), (0.7, -3)]:
            assert_close(op(x, scale, shift), x * scale + shift, atol=0, rtol=1e-14)
        with pytest.raises(RuntimeError, match="overflow"):
            op(x, 0.5, 1 << 40)
    with pytest.raises(TypeError, match="x, scale, shift"):
        op(x, 0.5, offset=1)


def test_the_profiler_shows_the_operators_name():
    x = torch.ones(3, requires_grad=True)
    named, unnamed = CustomOp("y = x * x", {"x": x}, name="square"), CustomOp("cube = x * x * x", {"x": x})
    with torch.profiler.profile() as profile:
        unnamed(named(x)).sum().backward()
    names = {event.name for event in profile.events() if event.name.startswith("tenweft")}
    assert names == {"tenweft::square", "tenweft::square_backward", "tenweft::cube", "tenweft::cube_backward"}


def test_a_recipe_of_an_earlier_release_still_runs():
    (y,) = torch.ops.tenweft.run([torch.ones(2)], '["y = x + 1", ["x"], []]')
    assert y.tolist() == [2, 2]


def test_the_source_the_schedule_and_a_profile_can_be_shown():
    text, x = "totals[N] += tanh(x[N, K])", torch.ones(64, 64)
    op, function = CustomOp(text, {"x": x}), tenweft.compile(text)
    for source, schedule, profile in [
        (op.source(), op.schedule(), op.profile(x=x)),
        (function.source(x.numpy()), function.schedule(x.numpy()), function.profile(x=x.numpy())),
    ]:
        assert "void " in source and "totals" in source and "d_x" not in source
        assert schedule.startswith("tenweft-trace") and "vectorize" in schedule
        assert profile.startswith("kernel") and "totals" in profile
    assert "d_x" in op.source(gradient=True)


def test_an_operators_example_sizes_get_their_own_build(forbid_compiling):
    short = CustomOp("y = x * 31", {"x": torch.ones(4)})
    short(torch.ones(8))
    long = CustomOp("y = x * 31", {"x": torch.ones(8)})
    assert long._builds.for_call((), [torch.ones(8)]) is long._declared_kernels()
