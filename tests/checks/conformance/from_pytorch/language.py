"""Slices, functions, loops and groups of params in the `.te` language."""

from collections.abc import Sequence
from textwrap import dedent

import torch
import torch.nn.functional as F
from case_group import Group


def slices(
    group: Group,
    name: str,
    expressions: Sequence[str],
    inputs: dict[str, torch.Tensor],
    declarations: str = "",
    sizes: dict[str, int] | None = None,
    gradients: Sequence[str] = (),
) -> None:
    """Adds a case whose outputs are `expressions`, which mean the same in Python."""
    outputs = [f"y{number}" for number in range(len(expressions))]
    statements = [f"{output} = {expression}" for output, expression in zip(outputs, expressions)]

    def reference(**arrays: torch.Tensor) -> list[torch.Tensor]:
        return [eval(expression, {"arange": torch.arange, **(sizes or {}), **arrays}) for expression in expressions]

    program = "\n".join([declarations, *statements]).strip()
    group.case(name, program, reference, inputs, outputs=outputs, gradients=gradients)


def add_slices(group: Group) -> None:
    x = {"x": group.floats(2, 3, 4)}
    ranges = ["x[:, 1:, ::2]", "x[..., ::3]", "x[:, -2:9]", "x[:, 2:1]", "x[-9:, None:2]", "x[...]", "x[:, :, 1:-1:]"]
    slices(group, "ranges", ranges, x, gradients=["x"])
    integers = ["x[1, :, -1]", "x[0]", "x[-1, -3, 3]", "x[..., 2]", "x[None, 1, ..., None, 0]", "x[0, 0, 0, None]"]
    slices(group, "integers-and-new-axes", integers, x, gradients=["x"])
    slices(group, "of-expressions", ["(x * x)[1][::2][-1] + x[0, 0][None]", "(x[0] @ x[1, 0])[1:]"], x, gradients=["x"])
    for dtype in [torch.float16, torch.float64, torch.int32]:
        values = {"x": group.floats(3, 4, low=-8, high=8).to(dtype)}
        slices(group, f"of-{str(dtype).removeprefix('torch.')}", ["x[1:, -1]", "x[None, :, ::2]"], values)

    group.case(
        "backward", "y = x[::-1, :, 2::-2]; a = x[:, -1:0:-1]; b = x[..., 9:-9:-3]; c = x[:, 0:2:-1]",
        lambda x: (x.flip(0)[:, :, [2, 0]], x[:, [2, 1]], x[..., [3, 0]], x[:, :0]),
        x, outputs=["y", "a", "b", "c"], gradients=["x"],
    )
    sized = ["x[:, 1:] - x[:, :-1]", "x[:, N // 2:]", "x[:, :N - 2:2]", "x[-1, -N:]", "x[B - 1, 2:4]", "w[:N] + x"]
    for length in [0, 1, 5]:
        inputs = {"x": group.floats(2, length), "w": group.floats(6)}
        slices(group, f"run-time-length-{length}", sized, inputs, "input x: [B, N]", {"B": 2, "N": length}, ["x"])

    i = {"i": torch.tensor([[2, -1], [0, 2]])}
    indices = i | {"j": torch.tensor([1, 0], dtype=torch.int32), "k": torch.tensor(-2)}
    one = ["x[:, i]", "x[j]", "x[0, :, i]", "x[..., j, ::2]", "x[:, k]", "x[:, [2, 0, -1]]"]
    slices(group, "one-tensor-of-indices", one, x | indices, gradients=["x"])
    several = ["x[:, i, j]", "x[j, :, i]", "x[arange(2), j]", "x[None, j, 1, i]", "x[None, k, :, j]"]
    slices(group, "several-tensors-of-indices", several, x | indices, gradients=["x"])
    group.case(
        "of-lists", "y = split(x, 2, axis=2)[-1][0]; z = reshape(x, [-1, x.shape[-1]]); w = full(x.shape[:0:-1], 1)",
        lambda x: (x[0, :, 2:], x.reshape(-1, 4), torch.ones(4, 3)), x, outputs=["y", "z", "w"],
    )

    group.error("integer-out-of-range", "y = x[:, -4]", x, ["p.te:1:", "index -4", "axis 1"])
    group.error("integer-past-run-time-size", "input x: [B, 3, 4]\ny = x[2, 0, 0]", x, ["index 2", "B = 2"])
    group.error("index-from-data-out-of-range", "y = x[i]", x | i, ["range", "`i`"])
    group.error("too-many-subscripts", "y = x[0, :, None, 0, 0]", x, ["rank 3", "4 subscripts"])
    group.error("mask", "y = x[x > 0]", x, ["mask", "where"])


def add_functions(group: Group) -> None:
    x = group.floats(3, 4)
    group.case(
        "function-defaults-and-results",
        dedent("""
        def moments(x, axis=-1, count=x.shape[axis]) {
            center = sum(x, axis, keepdims=true) / count
            return x - center, sum((x - center) ** 2, axis) / count
        }
        y, rows = moments(x)
        columns = moments(axis=0, x=x)[1]"""),
        lambda x: (x - x.mean(1, keepdim=True), x.var(1, correction=0), x.var(0, correction=0)),
        {"x": x}, outputs=["y", "rows", "columns"], gradients=["x"],
    )
    group.case(
        "function-of-elements-and-index-statements",
        dedent("""
        def smooth(v, width=1.5) { return sqrt(v * v + width) }
        def distances(a, b) { d[N, M] += smooth(a[N, K] - b[M, K]); return d }
        y = distances(a[1:], a)"""),
        lambda a: ((a[1:, None] - a) ** 2 + 1.5).sqrt().sum(-1), {"a": x}, gradients=["a"],
    )
    group.case(
        "function-keeps-a-number-a-literal",
        "def half(x, dtype=f16) { scale = 1 / 2; return cast(x, dtype) * scale }\ny = half(x); z = half(x, bf16)",
        lambda x: (x.half() / 2, x.bfloat16() / 2), {"x": x}, outputs=["y", "z"],
    )

    def unrolled(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        for step in [2, 1, 0]:
            x = torch.tanh(x @ w[step]) + step
        return x

    group.case(
        "loop",
        "y = x\nfor i in range(w.shape[0] - 1, -1, -1) { p[N, M] += y[N, K] * w[i, K, M]; y = tanh(p) + i }",
        unrolled, {"x": x, "w": group.floats(3, 4, 4, low=-1, high=1)}, gradients=["x", "w"],
    )

    def decoder(x: torch.Tensor, **weights: torch.Tensor) -> torch.Tensor:
        for layer in range(2):
            q, k, v = F.linear(x, weights[f"h_{layer}_qkv_weight"]).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x

    weights = {f"h_{layer}_qkv_weight": group.floats(12, 4, low=-0.5, high=0.5) for layer in range(2)}
    group.case(
        "layers-from-a-group",
        dedent("""
        param h.*
        def attend(x, layer, heads=2) {
            B, T, C = x.shape
            param layer.qkv.weight: f32[3 * C, C]
            qkv = transpose(reshape(dense(x, layer.qkv.weight), [B, T, 3, heads, C // heads]), [2, 0, 3, 1, 4])
            scores = qkv[0] @ transpose(qkv[1], [0, 1, 3, 2]) / sqrt(C // heads)
            weights = softmax(where(arange(T)[:, None] >= arange(T), scores, -inf))
            return reshape(transpose(weights @ qkv[2], [0, 2, 1, 3]), x.shape)
        }
        y = x
        for i in range(2) { y = y + attend(y, h[i]) }"""),
        decoder, {"x": group.floats(2, 3, 4)} | weights, gradients=["x"],
    )
    group.error("recursion", "def f(x) { return g(x) }\ndef g(x) { return f(x) }\ny = f(x)", {"x": x}, ["calls itself"])
    group.error("in-a-function", "def f(x) { return x @ x }\ny = f(x)", {"x": x}, ["p.te:1:19", "p.te:2:5"])


def add_cases(group: Group) -> None:
    add_slices(group)
    add_functions(group)
