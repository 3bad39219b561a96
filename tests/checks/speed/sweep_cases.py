"""The kinds of rows in `sweep.py`. Each draws an operator, a dtype and shapes, and gives a program with its twin in PyTorch."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import torch
import torch.nn.functional as F

DTYPES = {
    "f32": torch.float32,
    "f64": torch.float64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "u8": torch.uint8,
    "bool": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLOATS = ["f32", "f32", "f32", "f64", "f16", "bf16"]
NUMBERS = [*FLOATS, "i64", "i32", "u8"]
# `bouts.py narrow` races the products of narrow floats.
WIDE_FLOATS = ["f32", "f32", "f32", "f32", "f64"]
SHORT_SIZES = [1, 2, 3, 3, 4, 5, 7, 8, 10, 12]

Peer = Callable[..., Any]


@dataclasses.dataclass
class Case:
    program: str  # It gives `y`.
    peer: Peer
    inputs: dict[str, torch.Tensor]

    def __str__(self) -> str:
        types = [f"{name}: {DTYPE_NAMES[value.dtype]}{list(value.shape)}" for name, value in self.inputs.items()]
        return f"{'; '.join(self.program.splitlines())}  |  {', '.join(types)}"

    def with_run_time_sizes(self, chance: Random) -> "Case":
        """Opens some dimensions of `x`. One that may have to match another input's stays as it is."""
        x = self.inputs["x"]
        others = {size for name, value in self.inputs.items() if name != "x" for size in value.shape}
        is_open = [size not in others and chance.random() < 0.7 for size in x.shape]
        sizes = [f"n{axis}" if is_open[axis] else str(size) for axis, size in enumerate(x.shape)]
        declaration = f"input x: {DTYPE_NAMES[x.dtype]}[{', '.join(sizes)}]"
        return dataclasses.replace(self, program=f"{declaration}\n{self.program}")


def case(formula: str, peer: Peer, **inputs: torch.Tensor) -> Case:
    return Case(formula if "\n" in formula else f"y = {formula}", peer, inputs)


def between(chance: Random, least: int, most: int) -> int:
    """A size whose logarithm is uniform. Half of all sizes are powers of two, or one and a half times one."""
    size = math.exp(chance.uniform(math.log(least), math.log(most)))
    if chance.random() < 0.5:
        size = 2 ** math.floor(math.log2(size)) * chance.choice([1, 1, 1.5])
    return max(least, round(size))


def shape(chance: Random, ranks: Sequence[int] = (1, 2, 2, 3, 3, 4), most: int = 4_000_000) -> list[int]:
    """A shape of 30,000 elements or more, so that the cost of a call from Python does not count."""
    rank = chance.choice(ranks)
    room = between(chance, 30_000, most)
    sizes = []
    for _ in range(rank - 1):
        sizes.append(chance.choice(SHORT_SIZES) if chance.random() < 0.35 else between(chance, 2, max(2, room // 8)))
        room = max(1, room // sizes[-1])
    sizes.append(room)
    chance.shuffle(sizes)
    return sizes


def array(dtype: str, sizes: Sequence[int]) -> torch.Tensor:
    if DTYPES[dtype].is_floating_point:
        return torch.randn(sizes).to(DTYPES[dtype])
    return torch.randint(0, 2 if dtype == "bool" else 100, sizes).to(DTYPES[dtype])


def unary(chance: Random) -> Case:
    of_any = {
        name: getattr(torch, name)
        for name in ["exp", "expm1", "sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh", "erf"]
    }
    of_any |= {
        name: getattr(torch, name) for name in ["abs", "floor", "round", "sign", "sigmoid", "relu", "isnan", "square"]
    }
    of_any |= {
        name: getattr(F, name) for name in ["gelu", "silu", "mish", "softplus", "elu", "hardswish", "logsigmoid"]
    }
    of_fractions = {
        name: getattr(torch, name) for name in ["log", "log2", "log1p", "sqrt", "rsqrt", "reciprocal", "asin", "atanh"]
    }
    name, function = chance.choice([*of_any.items(), *of_fractions.items()])
    x = array(chance.choice(FLOATS), shape(chance))
    return case(f"{name}(x)", lambda x: function(x), x=x.sigmoid() * 0.9 if name in of_fractions else x)


def binary(chance: Random) -> Case:
    dtype, sizes = chance.choice(NUMBERS), shape(chance)
    functions = {"x + b": torch.add, "x * b": torch.mul, "maximum(x, b)": torch.maximum, "x < b": torch.lt}
    functions["where(x > b, x, b + b)"] = lambda x, b: torch.where(x > b, x, b + b)
    if dtype in FLOATS:
        functions |= {"x / b": torch.div, "atan2(x, b)": torch.atan2, "b ** x": lambda x, b: b**x}
    else:
        functions |= {"x // b": torch.floor_divide, "x % b": torch.remainder, "bitwise_xor(x, b)": torch.bitwise_xor}
    formula, function = chance.choice(list(functions.items()))
    broadcast = [size if chance.random() < 0.6 else 1 for size in sizes]
    return case(formula, lambda x, b: function(x, b), x=array(dtype, sizes), b=array(dtype, broadcast).abs() + 1)


def cast(chance: Random) -> Case:
    source, target = chance.sample(list(DTYPES), 2)
    x = array(source, shape(chance))
    return case(f"cast(x, {target})", lambda x: x.to(DTYPES[target]), x=x.abs() if source in FLOATS else x)


def reduce(chance: Random) -> Case:
    functions = {
        "sum": torch.sum,
        "max": torch.amax,
        "mean": torch.mean,
        "var": torch.var,
        "logsumexp": torch.logsumexp,
    }
    name = chance.choice(["sum", *functions])
    dtype = chance.choice(NUMBERS if name in ("sum", "max") else FLOATS)
    sizes = shape(chance)
    long_axes = [axis for axis, size in enumerate(sizes) if size > 1]
    axes = sorted(chance.sample(long_axes, chance.randint(1, min(2, len(long_axes)))))
    return case(f"{name}(x, {axes})", lambda x: functions[name](x, axes), x=array(dtype, sizes))


def along(chance: Random) -> Case:
    """An operator that works on each line along one axis."""
    functions = {"softmax": torch.softmax, "log_softmax": torch.log_softmax, "argmax": torch.argmax}
    functions |= {"cumsum": torch.cumsum, "l2_normalize": lambda x, axis: F.normalize(x, dim=axis)}
    name, function = chance.choice(list(functions.items()))
    sizes = shape(chance)
    axis = chance.choice([-1, chance.randrange(len(sizes))])
    return case(f"{name}(x, {axis})", lambda x: function(x, axis), x=array(chance.choice(FLOATS), sizes))


def normalize(chance: Random) -> Case:
    dtype = chance.choice(FLOATS)
    if chance.random() < 0.5:
        sizes = [between(chance, 16, 4096), between(chance, 8, 2048)]
        x, g = array(dtype, sizes), array(dtype, sizes[1:])
        if chance.random() < 0.5:
            return case("rms_norm(x, g)", lambda x, g: F.rms_norm(x, g.shape, g, 1e-5), x=x, g=g)
        return case("layer_norm(x, g, g)", lambda x, g: F.layer_norm(x, g.shape, g, g), x=x, g=g)
    groups, side = chance.choice([1, 4, 8]), between(chance, 5, 64)
    x = array(dtype, [between(chance, 1, 16), groups * between(chance, 2, 16), side, side])
    g = array(dtype, [x.shape[1]]).abs()
    if chance.random() < 0.5:
        return case(f"group_norm(x, {groups}, g, g)", lambda x, g: F.group_norm(x, groups, g, g), x=x, g=g)
    return case("batch_norm(x, g, g, g, g)", lambda x, g: F.batch_norm(x, g, g, g, g), x=x, g=g)


def product(chance: Random) -> Case:
    dtype = chance.choice(WIDE_FLOATS)
    while True:
        batch = [between(chance, 2, 512)] if chance.random() < 0.3 else []
        rows, depth, columns = (
            chance.choice([1, 3]) if chance.random() < 0.12 else between(chance, 4, 8192) for _ in range(3)
        )
        largest = math.prod(batch) * max(rows * depth, rows * columns, depth * columns)
        if 1e6 < math.prod(batch) * rows * depth * columns < 6e8 and largest < 6e6:
            break
    flips = [chance.random() < 0.25, chance.random() < 0.5]
    x = array(dtype, batch + ([depth, rows] if flips[0] else [rows, depth]))
    w = array(dtype, batch + ([columns, depth] if flips[1] else [depth, columns]))
    formula = f"y = matmul(x, w, transpose_a={flips[0]}, transpose_b={flips[1]})".lower()
    program = f"param w\n{formula}" if not batch and chance.random() < 0.4 else formula
    return Case(program, lambda x, w: (x.mT if flips[0] else x) @ (w.mT if flips[1] else w), {"x": x, "w": w})


def convolution(chance: Random) -> Case:
    while True:
        rank, kernel, stride = chance.choice([1, 2, 2, 2]), chance.choice([1, 3, 3, 3, 5, 7]), chance.choice([1, 1, 2])
        batch, side = between(chance, 1, 32), between(chance, 7, 224) if rank == 2 else between(chance, 64, 16384)
        channels, filters = chance.choice([1, 3, *[between(chance, 8, 512)] * 5]), between(chance, 8, 512)
        groups = channels if chance.random() < 0.2 else 1
        filters = filters if groups == 1 else channels
        places = batch * side**rank
        if 2e6 < places * kernel**rank * filters * channels / groups < 1e9 and places * max(channels, filters) < 4e6:
            break
    is_transposed = chance.random() < 0.2
    name = f"conv_transpose{rank}d" if is_transposed else f"conv{rank}d"
    pair = [channels, filters // groups] if is_transposed else [filters, channels // groups]
    options = {"stride": stride, "padding": kernel // 2, "groups": groups}
    written = ", ".join(f"{key}={value}" for key, value in options.items())
    x, w = array("f32", [batch, channels] + [side] * rank), array("f32", pair + [kernel] * rank)
    return case(f"param w\ny = {name}(x, w, {written})", lambda x, w: getattr(F, name)(x, w, **options), x=x, w=w)


def image(chance: Random) -> Case:
    side, kernel, factor = between(chance, 7, 256), chance.choice([2, 3]), chance.choice([2, 2, 0.5, 1.5])
    planes = between(chance, 60_000, 2_000_000) // side**2 + 1
    batch = between(chance, 1, min(planes, 32))
    stride, mode = chance.choice([1, 2, 2]), chance.choice(["reflect", "constant", "replicate"])
    functions = {
        f"max_pool2d(x, {kernel}, {stride}, {kernel // 3})": lambda x: F.max_pool2d(x, kernel, stride, kernel // 3),
        f"avg_pool2d(x, {kernel}, {stride}, {kernel // 3})": lambda x: F.avg_pool2d(x, kernel, stride, kernel // 3),
        f"adaptive_avg_pool2d(x, {stride**2})": lambda x: F.adaptive_avg_pool2d(x, stride**2),
        f"resize(x, scale_factor={factor})": lambda x: F.interpolate(x, scale_factor=factor),
        f'resize(x, scale_factor={factor}, mode="linear")': lambda x: F.interpolate(x, None, factor, "bilinear"),
        f'pad(x, [0, 0, 2, 2], [0, 0, 2, 2], mode="{mode}")': lambda x: F.pad(x, [2] * 4, mode),
    }
    formula, function = chance.choice(list(functions.items()))
    return case(formula, function, x=array(chance.choice(FLOATS), [batch, planes // batch, side, side]))


def layout(chance: Random) -> Case:
    sizes = shape(chance, (2, 3, 4), 2_000_000)
    axis, times = chance.randrange(len(sizes)), chance.choice([2, 3, 4, 8])
    order = chance.sample(range(len(sizes)), len(sizes))
    reps = [times if other == axis else 1 for other in range(len(sizes))]
    every = (slice(None),) * axis + (slice(None, None, times),)
    functions = {
        f"transpose(x, {order})": lambda x: x.permute(order).clone(memory_format=torch.contiguous_format),
        f"concatenate([x, x], {axis})": lambda x: torch.cat([x, x], axis),
        f"stack([x, x], {axis + 1})": lambda x: torch.stack([x, x], axis + 1),
        f"flip(x, {axis})": lambda x: x.flip(axis),
        f"roll(x, {times}, {axis})": lambda x: x.roll(times, axis),
        f"repeat(x, {times}, {axis})": lambda x: x.repeat_interleave(times, axis),
        f"tile(x, {reps})": lambda x: x.tile(reps),
        f"x[{':, ' * axis}::{times}]": lambda x: x[every].clone(memory_format=torch.contiguous_format),
        "tril(x)": lambda x: x.tril(),
    }
    formula, function = chance.choice([next(iter(functions.items()))] * 2 + list(functions.items()))
    return case(formula, function, x=array(chance.choice(NUMBERS), sizes))


def lookup(chance: Random) -> Case:
    sizes = shape(chance, (1, 2, 2, 3), 2_000_000)
    x, axis = array(chance.choice(FLOATS), sizes), chance.randrange(len(sizes))
    few, each = torch.randint(sizes[axis], [sizes[axis]]), torch.randint(sizes[axis], sizes)
    cases = [
        case(f"take(x, i, {axis})", lambda x, i: x.index_select(axis, i), x=x, i=few),
        case(f"gather(x, {axis}, i)", lambda x, i: x.gather(axis, i), x=x, i=each),
        case(f"index_add(x, {axis}, i, x)", lambda x, i: x.index_add(axis, i, x), x=x.float(), i=few),
        case(f"scatter_add(x, {axis}, i, x)", lambda x, i: x.scatter_add(axis, i, x), x=x.float(), i=each),
    ]
    return chance.choice(cases)


def attention(chance: Random) -> Case:
    keys, width, is_causal = between(chance, 16, 1024), chance.choice([16, 32, 64, 64, 80, 128]), chance.random() < 0.5
    queries = keys if is_causal or chance.random() < 0.6 else chance.choice([1, 1, between(chance, 2, 256)])
    heads = [between(chance, 1, max(1, 512 // keys)), between(chance, 2, 12)]
    x, k, v = (array("f32", [*heads, length, width]) for length in [queries, keys, keys])
    formula = f"attention(x, k, v, causal={is_causal})".lower()
    return case(formula, lambda x, k, v: F.scaled_dot_product_attention(x, k, v, is_causal=is_causal), x=x, k=k, v=v)


def gradient(chance: Random) -> Case:
    """The gradient of another kind's row with respect to its `x`. PyTorch's time is for both of its passes."""
    while True:
        forward = chance.choice([reduce, along, normalize, convolution, image, layout, attention])(chance)
        if forward.inputs["x"].dtype == torch.float32 and "argmax" not in forward.program:
            break

    def peer(x: torch.Tensor, z: torch.Tensor, **others: torch.Tensor) -> torch.Tensor:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(forward.peer(x=x, **others), x, z)[0].contiguous()

    z = torch.randn(forward.peer(**forward.inputs).shape)
    program = forward.program.replace("y = ", "f = ") + "\ny = grad(f * z, [x])"
    return Case(program, peer, forward.inputs | {"z": z})


KINDS: dict[str, Callable[[Random], Case]] = {
    kind.__name__: kind
    for kind in [
        unary,
        binary,
        cast,
        reduce,
        along,
        normalize,
        product,
        convolution,
        image,
        layout,
        lookup,
        attention,
        gradient,
    ]
}
