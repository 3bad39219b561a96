#!/usr/bin/env python3
"""`race.py` on other shapes than its own, and on two whole networks. It takes the same arguments."""

import itertools

import race
from workloads import (
    Workload,
    attention,
    blur,
    conv,
    gemm,
    l1_distance,
    lenet,
    lltm,
    lstm,
    min_plus,
    mlp,
)


def resnet18(batch):
    """With each batch normalization folded into its convolution, as for inference."""
    shapes, lines = {"x": (batch, 3, 224, 224)}, []

    def layer(name, x, channels, filters, kernel, stride):
        shapes.update({f"w{name}": (filters, channels, kernel, kernel), f"b{name}": (filters,)})
        return f"conv2d({x}, w{name}, b{name}, stride={stride}, padding={kernel // 2})"

    lines += [f"x0 = max_pool2d(relu({layer('s', 'x', 3, 64, 7, 2)}), 3, stride=2, padding=1)"]
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    for i, (channels, filters) in enumerate(itertools.pairwise(widths)):
        stride = filters // channels
        skip = f"x{i}" if stride == 1 else layer(f"d{i}", f"x{i}", channels, filters, 1, 2)
        lines += [f"h{i} = relu({layer(f'a{i}', f'x{i}', channels, filters, 3, stride)})",
                  f"x{i + 1} = relu({layer(f'c{i}', f'h{i}', filters, filters, 3, 1)} + {skip})"]
    shapes |= {"wy": (1000, 512), "by": (1000,)}
    lines += ["y = dense(mean(x8, axis=[2, 3]), wy, by)"]
    return Workload("network", "\n".join(["param " + ", ".join(list(shapes)[1:]), *lines]), shapes)


def bert(batch, length, layers=6, width=768, heads=12):
    shapes, statements, peers = {"x0": (batch, length, width)}, [], []

    def dense(name, x, inputs, outputs):
        shapes.update({f"w{name}": (outputs, inputs), f"b{name}": (outputs,)})
        return f"dense({x}, w{name}, b{name})"

    def norm(name, x):
        shapes.update({f"g{name}": (width,), f"s{name}": (width,)})
        return f"layer_norm({x}, g{name}, s{name})"

    for i in range(layers):
        by_head = f"[{batch}, {length}, {heads}, {width // heads}]"
        before = [f"{n}{i} = transpose(reshape({dense(f'{n}{i}', f'x{i}', width, width)}, {by_head}), [0, 2, 1, 3])"
                  for n in "qkv"]
        joined = f"reshape(transpose(a{i}, [0, 2, 1, 3]), [{batch}, {length}, {width}])"
        after = [f"n{i} = " + norm(f"n{i}", f"x{i} + {dense(f'o{i}', joined, width, width)}"),
                 f"h{i} = gelu({dense(f'h{i}', f'n{i}', width, 4 * width)})",
                 f"x{i + 1} = " + norm(f"x{i}", f"n{i} + {dense(f'f{i}', f'h{i}', 4 * width, width)}")]
        scores = f"matmul(q{i}, k{i}, transpose_b=true) * {(width // heads) ** -0.5}"
        statements += [*before, f"a{i} = matmul(softmax({scores}), v{i})", *after]
        peers += [*before, f"a{i} = attention(q{i}, k{i}, v{i})", *after]
    params = ["param " + ", ".join(list(shapes)[1:])]
    return Workload("network", "\n".join(params + statements), shapes, "\n".join(params + peers))


def single(program, **shapes):
    return Workload("library", program, shapes)


WORKLOADS = {
    "gemm-512": gemm(512, 512, 512),
    "gemm-tall": gemm(4096, 64, 64),
    "gemm-deep": gemm(48, 8192, 40),
    "gemm-row": gemm(1, 1024, 1024),
    "gemm-column": gemm(1024, 1024, 1),
    "gemm-nt": single("y = matmul(a, b, transpose_b=true)", a=(384, 512), b=(640, 512)),
    "gemm-tn": single("y = matmul(a, b, transpose_a=true)", a=(512, 384), b=(512, 640)),
    "gemm-batch": single("y = matmul(a, b)", a=(64, 48, 32), b=(64, 32, 48)),
    "conv-1x1": conv(1, 256, 28, 128, 1, 1),
    "conv-strided": conv(1, 64, 56, 128, 3, 2),
    "conv-7x7": conv(1, 3, 224, 64, 7, 2),
    "conv-small": conv(1, 512, 7, 512, 3, 1),
    "conv-batch": conv(8, 32, 32, 32, 3, 1),
    "conv-depthwise": single("param w, b\ny = relu(conv2d(x, w, b, padding=1, groups=128))",
                             x=(1, 128, 56, 56), w=(128, 1, 3, 3), b=(128,)),
    "max-pool": single("y = max_pool2d(x, 3, stride=2, padding=1)", x=(1, 64, 112, 112)),
    "column-sum": single("y = sum(x, axis=0)", x=(1024, 1024)),
    "total": single("y = sum(x)", x=(1024, 1024)),
    "short-sum": single("y = sum(x, axis=-1)", x=(65536, 12)),
    "short-softmax": single("y = softmax(x)", x=(32768, 10)),
    "column-softmax": single("y = softmax(x, axis=0)", x=(512, 1024)),
    "short-norm": single("y = layer_norm(x, g, b)", x=(8192, 64), g=(64,), b=(64,)),
    "gelu": single("y = gelu(x)", x=(512, 1536)),
    "bias": single("y = x + b", x=(65536, 6), b=(6,)),
    "transpose-odd": single("y = transpose(x)", x=(1000, 777)),
    "channels-last": single("y = transpose(x, [0, 2, 3, 1])", x=(4, 64, 56, 56)),
    "mlp-1": mlp(1, [784, 512, 512, 10]),
    "mlp-wide": mlp(200, [300, 1000, 100]),
    "lltm-small": lltm(16, 32, 128),
    "lstm-1": lstm(1, 20, 64, 256, 10, train=False),
    "lstm-grad-32": lstm(32, 16, 40, 96, 10, train=True),
    "lenet-1": lenet(1),
    "attention-short": attention(12, 128, 64),
    "attention-long": attention(2, 2048, 32),
    "l1-odd": l1_distance(300, 700, 50),
    "min-plus-odd": min_plus(250, 500, 190),
    "blur-small": blur(500, 700),
    "resnet-18": resnet18(1),
    "bert": bert(1, 128),
}

if __name__ == "__main__":
    race.main(WORKLOADS)
