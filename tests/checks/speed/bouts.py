#!/usr/bin/env python3
"""Times `.te` programs of any dtype beside PyTorch's own best call for the same job.

    bouts.py [--tenweft PATH] [--no-compile] [NAME or GROUP ...]

The peer is the faster of eager PyTorch and `torch.compile` with frozen weights. Results are compared first.
The two sides take turns, and each keeps its best round's median. `ratio` is the peer's time over tenweft's.
"""

import argparse
import json
import os
import pathlib
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

import peers
import race  # sets the allocator's options before PyTorch loads
import reference
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

bf16, f16, f32, f64, i8, i64 = torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int8, torch.int64


@dataclass
class Bout:
    group: str
    program: str  # gives `y`
    inputs: dict  # a tensor, or dtype and shape, and for indices their limit; names that start with w are weights
    peer: Callable
    tolerance: float = 1e-4

    def tensors(self) -> dict[str, torch.Tensor]:
        torch.manual_seed(7)

        def make(name, dtype, shape, limit=None):
            if not dtype.is_floating_point:
                return torch.randint(0 if limit else -127, limit or 128, shape, dtype=dtype)
            return (torch.randn(shape) * (shape[-1] ** -0.5 if name.startswith("w") else 1)).to(dtype)

        return {name: spec if torch.is_tensor(spec) else make(name, *spec) for name, spec in self.inputs.items()}


def dense(dtype, rows, depth, columns):
    return Bout("narrow", "param w\ny = dense(x, w)", {"x": (dtype, (rows, depth)), "w": (dtype, (columns, depth))}, F.linear, 2e-2)


def int8(rows, depth, columns):
    return Bout("narrow", "param w\ny[N, M] += cast(x[N, K], i32) * cast(w[K, M], i32)",
                {"x": (i8, (rows, depth)), "w": (i8, (depth, columns))}, torch._int_mm, 0)


def weight_only(rows, depth, columns):
    """The weights should stay 8 bits wide in memory."""
    return Bout("narrow", "param q, ws\ny = dense(x, cast(q, bf16) * expand_dims(ws, 1))",
                {"x": (bf16, (rows, depth)), "q": (i8, (columns, depth)), "ws": (bf16, (columns,))},
                lambda x, q, ws: torch._weight_int8pack_mm(x, q, ws), 2e-2)


def conv(group, dtype, batch, channels, size, filters, kernel, groups=1):
    return Bout(group, f"param w\ny = relu(conv2d(x, w, padding={kernel // 2}, groups={groups}))",
                {"x": (dtype, (batch, channels, size, size)), "w": (dtype, (filters, channels // groups, kernel, kernel))},
                lambda x, w: F.conv2d(x, w, padding=kernel // 2, groups=groups).relu(), 2e-2 if dtype == bf16 else 1e-4)


def causal(group, dtype, heads, length, width):
    return Bout(group, f"""seen = expand_dims(arange({length}), 1) >= arange({length})
        y = softmax(where(seen, matmul(q, k, transpose_b=true) * {width ** -0.5}, -inf)) @ v""",
        dict.fromkeys("qkv", (dtype, (1, heads, length, width))),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), 3e-2 if dtype == bf16 else 1e-4)


def plain(program, peer, **inputs):
    return Bout("everyday", program, {n: (f32, s) if type(s[0]) is int else s for n, s in inputs.items()}, peer)


def sparse(rows, entries, columns):
    """`entries` in each row."""
    places = (torch.arange(rows)[:, None] * 31 + torch.arange(entries) * (rows // entries)).remainder(rows).sort().values.flatten()
    peer = torch.compiler.disable(lambda v, c, r, d: torch.sparse_csr_tensor(r, c, v, (rows, rows)) @ d)
    return plain("y = sparse_matmul(v, c, r, d)", peer, v=(rows * entries,), c=places, r=torch.arange(rows + 1) * entries, d=(rows, columns))


def input_gradient(channels, filters, size, kernel, stride):
    """Of a convolution: a transposed convolution. `size` is that of its result."""
    whole = [(n - 1) * s + k for n, k, s in zip(size, kernel, stride)]
    return plain(f"x = full({[1, channels, *whole]}, 0.0)\ny = grad(conv2d(x, w, stride={list(stride)}) * z, [x])",
                 lambda w, z: F.conv_transpose2d(z, w, stride=stride), w=(filters, channels, *kernel), z=(1, filters, *size))


BOUTS = {
    "bf16-1024": dense(bf16, 1024, 1024, 1024),
    "bf16-odd": dense(bf16, 197, 768, 2300),
    "bf16-row": dense(bf16, 1, 4096, 8192),
    "f16-row": dense(f16, 1, 4096, 8192),
    "int8-1024": int8(1024, 1024, 1024),
    "int8-weights-row": weight_only(1, 4096, 16384),
    "bf16-conv": conv("narrow", bf16, 4, 128, 28, 128, 3),
    "bf16-causal": causal("narrow", bf16, 8, 1024, 64),
    "gram": plain("y = matmul(a, a, transpose_a=true)", lambda a: a.T @ a, a=(4000, 384)),
    "einsum-chain": plain('y = einsum("ij,jk,k->i", a, b, v)', lambda a, b, v: a @ (b @ v), a=(700, 700), b=(700, 700), v=(700,)),
    "causal": causal("everyday", f32, 8, 1024, 64),
    "depthwise": conv("everyday", f32, 1, 144, 56, 144, 3, groups=144),
    "upsampling": input_gradient(32, 64, (32, 32), (4, 4), (2, 2)),
    "long-stride": input_gradient(1, 64, (1, 112), (1, 256), (1, 64)),
    "sparse-vector": sparse(10000, 20, 1),
    "sparse-64": sparse(10000, 20, 64),
    "cumsum": plain("y = cumsum(x, -1)", lambda x: x.cumsum(-1), x=(512, 2048)),
    "tanh-gelu": plain("y = 0.5 * x * (1 + tanh(0.7978845608 * (x + 0.044715 * x ** 3)))", lambda x: F.gelu(x, approximate="tanh"), x=(128, 3072)),
    "power": plain("y = abs(x) ** p", lambda x, p: x.abs() ** p, x=(1 << 20,), p=(1 << 20,)),
    "f64-exp": plain("y = exp(x)", torch.exp, x=(f64, (1 << 19,))),
    "tile": plain("y = tile(x, [1, 10])", lambda x: x.tile(1, 10), x=(1024, 100)),
    "gather": plain("y = gather(x, 1, i)", lambda x, i: x.gather(1, i), x=(1024, 1024), i=(i64, (1024, 1024), 1024)),
    "channel-sums": plain("y = sum(x, [0, 2, 3])", lambda x: x.sum((0, 2, 3)), x=(64, 512, 7, 7)),
    "named-one-row": plain("input x: f32[B, 1024]\ny = dense(x, w)", F.linear, x=(1, 1024), w=(2048, 1024)),
    "named-decoding": plain("input x: f32[B, S, 768]\nparam w\ny = dense(x, w)", F.linear, x=(64, 1, 768), w=(768, 768)),
    "named-thin": plain("input a: f32[M, K], b: f32[K, N]\ny = a @ b", torch.matmul, a=(100000, 3), b=(3, 3)),
    "named-sum": plain("input x: f32[A, B, C]\ny = sum(x, 1)", lambda x: x.sum(1), x=(256, 4096, 1)),
}


class Frozen(torch.nn.Module):
    def __init__(self, bout, tensors):
        super().__init__()
        self.peer, self.names, self.params = bout.peer, list(tensors), reference.declared(bout.program, "param")
        for name in self.params:
            self.register_buffer(name, tensors[name])

    def forward(self, **inputs):
        return self.peer(*[getattr(self, name) if name in self.params else inputs[name] for name in self.names])


def fight(bout, binary, compiled=True, rounds=3):
    """The peer's microseconds, tenweft's, and tenweft's seconds to a first result."""
    tensors = bout.tensors()
    module = Frozen(bout, tensors).eval()
    given = {name: tensor for name, tensor in tensors.items() if name not in module.params}
    want, calls = module(**given), [lambda: module(**given)]
    if compiled:
        torch._dynamo.reset()
        fused = torch.compile(module, options={"freezing": True})
        fused(**given)
        calls.append(lambda: fused(**given))
    with tempfile.TemporaryDirectory() as folder:
        folder = pathlib.Path(folder)
        (folder / "p.te").write_text(bout.program)
        save_file(tensors, folder / "in.safetensors")

        def tenweft(verb, *flags):
            env = os.environ | {"TENWEFT_CACHE_DIR": str(folder / "cache")}
            return subprocess.run([binary, verb, "p.te", "-i", "in.safetensors", *flags], cwd=folder, env=env, check=True, stdout=subprocess.PIPE).stdout

        start = time.perf_counter()
        tenweft("run", "-o", "out.safetensors")
        cold, got = time.perf_counter() - start, load_file(folder / "out.safetensors")["y"]
        error = (got.double() - want.double()).abs().max() / want.double().abs().max()
        if (got.dtype, got.shape) != (want.dtype, want.shape) or not error <= bout.tolerance:
            raise ValueError(f"wrong result: {got.dtype}{list(got.shape)}, error {error:.1e} of the largest value")
        theirs, ours = [], []
        for _ in range(rounds):
            theirs += map(race.median_us, calls)
            time.sleep(race.SETTLE_SECONDS)
            ours.append(json.loads(tenweft("bench", "--json", "--seconds", str(race.ROUND_SECONDS)))["median_us"])
    return min(theirs), min(ours), cold


def table(bouts, binary, compiled=True):
    """Prints a row for each bout, and gives each group's geometric mean and worst ratio."""
    torch.set_grad_enabled(False)
    peers.vectorize_inductor()
    print(f"{'microseconds':30}{'peer':>10}{'tenweft':>10}{'ratio':>8}{'cold s':>8}")
    ratios = {}
    for name, bout in bouts.items():
        theirs, ours, cold = fight(bout, os.path.abspath(binary), compiled)
        ratios.setdefault(bout.group, []).append(theirs / ours)
        print(f"{bout.group:10}{name:20}{theirs:10.0f}{ours:10.0f}{theirs / ours:8.2f}{cold:8.1f}", flush=True)
    figures = {group: (statistics.geometric_mean(values), min(values)) for group, values in ratios.items()}
    print("; ".join(f"{group} {mean:.2f}, worst {worst:.2f}" for group, (mean, worst) in figures.items()))
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tenweft", default="target/release/tenweft")
    parser.add_argument("--no-compile", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BOUTS) - {bout.group for bout in BOUTS.values()}:
        parser.error(f"no such bout as {min(unknown)}; there are {', '.join(BOUTS)}")
    table({n: b for n, b in BOUTS.items() if not args.names or {n, b.group} & set(args.names)}, args.tenweft, not args.no_compile)
