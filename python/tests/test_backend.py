"""`torch.compile(backend="tenweft")` on whole models, and what it promises of sizes, views, mutation and errors."""

import copy
import logging
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tenweft
from tenweft import _native
from tenweft._backend.running import Runner

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def fallbacks(caplog):
    """The warnings so far, which it clears. A test must take all that it causes."""
    torch.compiler.reset()
    torch.manual_seed(0)
    taken = []

    def take():
        records = [record for record in caplog.get_records("call") if record.name == "tenweft" and record.levelno >= logging.WARNING]
        new = [record.getMessage() for record in records[len(taken) :]]
        taken.extend(new)
        return new

    yield take
    assert take() == []


def compiled(function, **options):
    return torch.compile(function, backend="tenweft", fullgraph=True, **options)


def check(function, *inputs, call=None):
    """Values, strides and gradients."""
    got, want = (call or compiled(function))(*inputs), function(*inputs)
    assert_close(got, want, check_stride=True, rtol=1e-4, atol=1e-5, equal_nan=True)
    if wanted := [tensor for tensor in inputs if getattr(tensor, "requires_grad", False)]:
        seed = torch.randn_like(want)
        assert_close(torch.autograd.grad(got, wanted, seed), torch.autograd.grad(want, wanted, seed), rtol=1e-4, atol=1e-4)


def floats(*shape):
    return torch.randn(shape, requires_grad=True)


class Lltm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = nn.Linear(6 + 8, 3 * 8)

    def forward(self, x):
        hidden = cell = x.new_zeros(len(x), 8)
        for step in x.unbind(1):
            input_gate, output_gate, candidate = self.gates(torch.cat([hidden, step], 1)).chunk(3, 1)
            cell = cell + F.elu(candidate) * input_gate.sigmoid()
            hidden = cell.tanh() * output_gate.sigmoid()
        return hidden


MODELS = {
    "lltm": (Lltm, (5, 4, 6)),
    "mlp": (lambda: nn.Sequential(nn.Linear(20, 33), nn.GELU(), nn.Linear(33, 8)), (7, 20)),
    "cnn": (
        lambda: nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 8, 3)),
        (4, 3, 10, 10),
    ),
    "encoder": (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2), (3, 5, 16)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_to_eagers_losses_and_then_infers(name):
    make, shape = MODELS[name]
    model, batches = make(), torch.randn(20, *shape)
    targets = torch.randn(20, *model(batches[0]).shape)

    def train(model, call):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        losses = []
        for batch, target in zip(batches, targets):
            optimizer.zero_grad()
            losses.append(F.mse_loss(call(batch), target))
            losses[-1].backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            return losses, call(batches[0])

    twin = copy.deepcopy(model)
    assert_close(train(twin, compiled(twin)), train(model, model), rtol=0, atol=1e-4)


@pytest.mark.parametrize("masks", [(), ("mask",), ("padding",), ("mask", "padding")])
def test_the_fused_inference_of_attention_layers(masks):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True, activation="gelu").eval()
    x = torch.randn(3, 5, 16)
    mask = torch.ones(5, 5, dtype=torch.bool).triu(1) if "mask" in masks else None
    padding = torch.arange(5) >= torch.tensor([[5], [2], [4]]) if "padding" in masks else None
    with torch.no_grad():
        check(lambda x: layer(x, mask, padding), x)
        check(lambda x: layer.self_attn(x, x, x, padding, attn_mask=mask), x)


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.3}, {"attn_mask": torch.eye(6, 9) > 0}])
def test_attention_and_its_gradients(options):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, enable_gqa=True, **options)

    check(attend, floats(2, 6, 4, 8), floats(2, 2, 9, 8), floats(2, 2, 9, 8))


def test_dynamic_shapes_compile_once(monkeypatch):
    convolution = nn.Conv1d(4, 6, 3, stride=2)

    def model(x, count):
        hidden = convolution(x.transpose(1, 2)).softmax(-1)
        joined = torch.cat([hidden, hidden[..., 1:] / x.shape[1]], -1).flatten(1)
        return joined[:, -3:] * count + torch.arange(len(x))[:, None] + joined.mean()

    call = compiled(model, dynamic=True)
    check(model, floats(3, 12, 4), 5, call=call)
    monkeypatch.setenv("CC", "no-such-compiler")
    with torch._dynamo.config.patch(error_on_recompile=True):
        check(model, floats(7, 31, 4), -9, call=call)


def test_many_dynamic_axes_that_were_traced_short():
    def pool(x):
        return F.avg_pool3d(x, 2)

    call = compiled(pool, dynamic=True)
    for shape in [(2, 3, 3, 4, 4), (4, 9, 9, 20, 20)]:
        check(pool, torch.randn(shape), call=call)


def test_a_float_that_changes():
    def scaled(x, factor):
        return x * factor + factor / 3

    call = compiled(scaled)
    for factor in (0.5, 0.25, -3.5):
        check(scaled, floats(5), factor, call=call)


def test_outputs_have_eagers_strides_and_aliases():
    def views(x, image):
        doubled = x.t() * 2
        return doubled, doubled[1:, ::2], x[1], doubled.clone(), F.relu(image), x[:, :1].expand(4, 3) + 1

    x, image = torch.randn(4, 6), torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    check(views, x, image)
    doubled, part, row, clone, *_ = compiled(views)(x, image)
    doubled.zero_()
    assert not part.any() and clone.all() and row.data_ptr() == x[1].data_ptr()


def test_inputs_may_have_any_layout():
    misaligned = torch.frombuffer(bytearray(b"." + torch.randn(24).numpy().tobytes()), dtype=torch.float32, offset=1)
    wide = torch.randn(4, 12)
    for x in [wide[:, ::2], wide[:, 3:9], wide[:1, :6].expand(4, 6), wide[:0, :6], misaligned.view(4, 6), wide.view(6, 8)[:, :4].t()]:
        check(lambda x: (x @ x.t()).sum(0) + x[:, 0], x)


def test_mutations_reach_the_inputs():
    def mutate(x, cache, position):
        cache[:, position] = x.sum(1, keepdim=True)
        x[1:].mul_(2)
        x.diagonal().zero_()
        return x.add_(cache[:, :3])

    arguments = torch.randn(3, 3), torch.zeros(3, 7), torch.tensor([2])
    twins = copy.deepcopy(arguments)
    assert compiled(mutate)(*twins) is twins[0]
    mutate(*arguments)
    assert_close(twins, arguments)


def decode(cache, row, position):
    cache.index_copy_(1, position, row)
    cache[:, 0] = row[:, 0] * 2
    cache[1:, 5:7] += 1
    return (cache @ row.transpose(1, 2)).softmax(1)


def swap(a, b, _):
    old = a.clone()
    a.copy_(b.sum(1, keepdim=True) + a.flip(1))
    b.copy_(old[:, :1])
    return old


def read_old_values_in_pytorch(a, b, _):
    doubled = a * 2
    late = torch.fft.fft(doubled).real + torch.cumsum(a, 1).median()
    a.copy_(doubled)
    b.fill_(3)
    return late


def read_a_view_that_pytorch_takes(a, b, _):
    shifted = a.as_strided((72,), (1,), 0).flip(0).view(a.shape)
    a.add_(shifted)
    return b + 1


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("function", [decode, swap, read_old_values_in_pytorch, read_a_view_that_pytorch_takes])
def test_every_read_sees_an_input_as_eager_mode_does(function, is_transposed, fallbacks):
    cache = torch.randn(2, 4, 9).transpose(1, 2) if is_transposed else torch.randn(2, 9, 4)
    arguments = cache, torch.randn(2, 1, 4), torch.tensor([3])
    twins, call = copy.deepcopy(arguments), compiled(function)
    for _ in range(2):
        version = twins[0]._version
        assert_close((call(*twins), twins), (function(*arguments), arguments))
        assert twins[0]._version > version
    assert bool(fallbacks()) == ("pytorch" in function.__name__)


def test_a_compiled_optimizer_steps_as_eager_mode_does():
    model = MODELS["mlp"][0]()
    twin, x = copy.deepcopy(model), torch.randn(7, 20)
    for module, is_compiled in [(model, False), (twin, True)]:
        optimizer = torch.optim.AdamW(module.parameters(), lr=0.01)
        step = torch.compile(optimizer.step, backend="tenweft") if is_compiled else optimizer.step
        for _ in range(3):
            optimizer.zero_grad()
            module(x).square().mean().backward()
            step()
    assert_close(twin.state_dict(), model.state_dict())


def test_norms_of_images_of_any_size():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.InstanceNorm2d(8))
    image = torch.randn(2, 3, 12, 20)
    for axis in (2, 3):
        torch._dynamo.mark_dynamic(image, axis)
    call = compiled(model)
    with torch.no_grad():
        check(model, image, call=call)
        check(model, torch.randn(2, 3, 7, 33), call=call)


def test_what_eager_mode_refuses_is_refused(fallbacks):
    with pytest.raises((IndexError, RuntimeError)):
        compiled(lambda x, index: x.index_add(0, index, x[:1]))(torch.ones(3), torch.tensor([-1]))
    with pytest.raises(RuntimeError, match="dtype"):
        compiled(nn.Linear(3, 3))(torch.ones(2, 3, dtype=torch.float64))
    assert len(fallbacks()) == 2


def test_an_operator_that_is_lacking_runs_in_pytorch_and_is_logged(fallbacks):
    check(lambda x: (torch.lgamma(x.exp() + 1).t() * x.t()).sum(0) + torch.fft.rfft(x).abs().sum(), floats(4, 6))
    messages = fallbacks()
    assert "aten.lgamma.default runs in PyTorch: tenweft lacks it" in messages
    assert not any("exp." in message for message in messages)


def test_sizes_from_data(fallbacks):
    def positives(x):
        kept = x[(x > 0).nonzero()[:, 0]]
        return (kept * 2).cumsum(0) + len(kept) * x.max().item()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        call = compiled(positives)
        for x in [torch.randn(9), -torch.ones(9), torch.arange(9.0) - 7]:
            check(positives, x, call=call)
    assert [message.split()[0] for message in fallbacks()] == ["aten.nonzero.default"]


@pytest.mark.parametrize("index", [5, -1])
def test_a_bad_index_raises_what_eager_raises(index, fallbacks):
    with pytest.raises(IndexError):
        compiled(nn.Embedding(5, 3))(torch.tensor([1, index]))
    assert "out of range" in fallbacks()[0]


def test_random_numbers_are_eagers():
    def noisy(x):
        return F.dropout(x.t() + torch.randn(6, 4), 0.3) * torch.rand_like(x.t()) + F.dropout(x.t(), 0.3) + x.t().bernoulli(0.5)

    x = torch.randn(4, 6)
    results = []
    for call in (noisy, compiled(noisy)):
        torch.manual_seed(3)
        results.append(call(x))
    assert_close(*results)


def test_autocast_gives_bf16_products():
    model, x = MODELS["mlp"][0](), floats(7, 20)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = compiled(model)(x), model(x)
    assert got.dtype == torch.bfloat16
    assert_close(*([y, *torch.autograd.grad(y.sum(), [x, model[0].weight])] for y in (got, want)), rtol=0.02, atol=0.02)


def test_autocast_reaches_the_matrix_instructions(monkeypatch):
    """The twin of AMX has the same schedule, and runs anywhere."""
    schedules = []

    def compile_for_twin(runner, positions):
        graph = _native.Graph([runner._inputs[position].placeholder for position in positions], runner._outputs)
        schedules.append(graph.schedule("cpu:amx-plain"))
        return graph.compile("cpu:amx-plain")

    monkeypatch.setattr(Runner, "_compile", compile_for_twin)
    layer, x = nn.Linear(64, 64), floats(64, 64)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = compiled(layer)(x), layer(x)
    seed = torch.randn_like(want)
    assert_close(*([y, *torch.autograd.grad(y, [x, layer.weight], seed)] for y in (got, want)), rtol=0.02, atol=0.02)
    assert [schedule.count("tensorize") for schedule in schedules] == [1, 2]


def test_promotion_is_pytorchs():
    def mixed(small, scalar, flags):
        return small * scalar, small / 2, small + flags, small > 2.5, (small * 1.5).to(torch.uint8), flags.sum(), small // -2

    check(mixed, torch.arange(-4, 5, dtype=torch.int8), torch.tensor(100), torch.arange(9) % 2 == 0)


def test_an_operand_of_rank_0_is_not_rounded_to_half_precision():
    check(lambda x, scale: (x * scale, (x * scale).sum() / scale), torch.full((9,), 0.01).half(), torch.tensor(65536.0))


def test_the_overloads_that_pytorchs_samples_do_not_reach():
    aten, prims = torch.ops.aten, torch.ops.prims

    def overloads(n, x):
        small, at = n.abs() % 5, n.abs() % 4
        bits = [getattr(aten, f"bitwise_{name}") for name in ("and", "or", "xor")]
        shifts = [aten.bitwise_left_shift, aten.bitwise_right_shift]
        return [
            *(result for op in bits for result in (op.Tensor(n, small), op.Scalar(n, 6), op.Scalar_Tensor(6, n))),
            *(result for op in shifts for result in (op.Tensor(n, small), op.Tensor_Scalar(n, 2))),
            *(n << 2, n << small, n >> 2, n >> small),
            *(aten.copysign.Scalar(x, -1.0), aten.fmod.Scalar(x, 0.3), aten.remainder.Scalar_Tensor(7, small + 1)),
            *(aten.div.Scalar_mode(n, 3, rounding_mode=mode) for mode in ("trunc", "floor")),
            *(x.scatter(1, at.long(), source, reduce=how) for source, how in [(x, "add"), (2.0, "multiply")]),
            *(aten.fill.Tensor(x, x.sum()), x.view(torch.int16) + 1, x.masked_scatter(n > 0, -x)),
            *(prims.convert_element_type(x, torch.int32), torch._int_mm(n.to(torch.int8), n.t().to(torch.int8))),
            prims.iota(5, start=2, step=3, dtype=torch.int64, device=x.device, requires_grad=False),
            torch.as_strided_scatter(x * 2, x[:2, :2], (2, 2), (4, 2), 1),
        ]

    check(overloads, torch.randint(-50, 50, (3, 4), dtype=torch.int32), 3 * torch.randn(3, 4))


def test_a_wrong_option_is_named():
    with pytest.raises(Exception, match="tenweft has no option `fast`; it takes precision"):
        compiled(torch.exp, options={"fast": True})(torch.ones(2))
    check(torch.exp, torch.ones(2), call=compiled(torch.exp, mode="max-autotune"))


def test_threads_call_at_once():
    model = MODELS["mlp"][0]().requires_grad_(False)
    call, batches = compiled(model), torch.randn(16, 500, 20)
    call(batches[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(call, batches)), list(map(model, batches)))


def test_kernels_run_on_pytorchs_threads():
    def wakeups():
        """Of each thread that has run so far, how often it has gone to sleep."""
        states = {task.name: (task / "status").read_text() for task in Path("/proc/self/task").iterdir()}
        return {name: int(state.split("voluntary_ctxt_switches:")[1].split()[0]) for name, state in states.items()}

    square, x = compiled(lambda x: x @ x), torch.randn(300, 300)
    tenweft.compile("y = x + 1")(1)
    square(x)
    before = wakeups()
    for _ in range(100):
        square(x).sum()
        # A worker of rayon would go to sleep meanwhile, and one of OpenMP keeps spinning.
        sum(range(40_000))
    assert max(count - before.get(name, 0) for name, count in wakeups().items()) < 50


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    square, ones = compiled(lambda x: x @ x), torch.ones(300, 300)
    square(ones)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(int(square(ones)[5, 5] != 300)))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
