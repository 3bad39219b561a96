"""The operators of docs/language.md, defined with PyTorch.

`function(program, names)` turns a program made of operator statements into a Python
function. In float64 it is the oracle; in float32 it is the PyTorch peer.
"""

import builtins
import re

import torch
import torch.nn.functional as F

DTYPES = {
    "bool": torch.bool, "u8": torch.uint8, "i8": torch.int8, "i16": torch.int16,
    "i32": torch.int32, "i64": torch.int64, "f16": torch.float16, "bf16": torch.bfloat16,
    "f32": torch.float32, "f64": torch.float64,
}


def pair(value):
    return tuple(value) if isinstance(value, (list, tuple)) else (value, value)


def axes_of(x, axis):
    if axis is None:
        return list(range(x.ndim))
    return [a % x.ndim for a in (axis if isinstance(axis, list) else [axis])]


def reduction(op):
    def reduce(x, axis=None, keepdims=False):
        axes = axes_of(x, axis)
        return op(x, axes, keepdims) if axes else x
    return reduce


def prod(x, axes, keepdims):
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keepdims)
    return x


def arg_reduction(op):
    def reduce(x, axis=None, keepdims=False):
        if axis is None and keepdims:
            return op(x).reshape([1] * x.ndim)
        return op(x) if axis is None else op(x, axis, keepdims)
    return reduce


def binary(op):
    def apply(a, b):
        dtype = torch.result_type(a, b)
        return op(torch.as_tensor(a, dtype=dtype), torch.as_tensor(b, dtype=dtype))
    return apply


def split(x, indices_or_sections, axis=0):
    if isinstance(indices_or_sections, int):
        return torch.split(x, x.shape[axis] // indices_or_sections, axis)
    return torch.tensor_split(x, indices_or_sections, axis)


def strided_slice(x, begin, end, strides=None, axes=None):
    strides = strides or [1] * len(begin)
    for axis, start, stop, step in zip(axes or range(len(begin)), begin, end, strides):
        picks = list(range(x.shape[axis])[start:stop:step])
        x = x.index_select(axis, torch.tensor(picks, dtype=torch.int64))
    return x


def pad(x, before, after, value=0):
    return F.pad(x, [n for sides in zip(before[::-1], after[::-1]) for n in sides], value=value)


def take(x, indices, axis=None):
    if axis is None:
        x, axis = x.reshape(-1), 0
    return x[(slice(None),) * (axis % x.ndim) + (indices.long(),)]


def gather(x, axis, indices):
    return torch.gather(x, axis, indices.long() % x.shape[axis])


def matmul(a, b, transpose_a=False, transpose_b=False):
    return (a.transpose(-1, -2) if transpose_a else a) @ (b.transpose(-1, -2) if transpose_b else b)


def sparse_matmul(values, columns, row_starts, dense):
    rows = torch.repeat_interleave(row_starts.diff().long())
    zeros = dense.new_zeros(len(row_starts) - 1, dense.shape[1])
    return zeros.index_add(0, rows, values[:, None] * dense[columns.long()])


def padded(x, padding, kernel, stride, dilation=1, value=0.0):
    """`x` with any uneven padding applied, and the even padding that is left to PyTorch."""
    if padding == "same":
        spans = zip(x.shape[-2:], pair(kernel), pair(stride), pair(dilation))
        totals = [builtins.max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in spans]
        padding = [t // 2 for t in totals] + [t - t // 2 for t in totals]
    if isinstance(padding, list) and len(padding) == 4:
        top, left, bottom, right = padding
        return F.pad(x, [left, right, top, bottom], value=value), 0
    return x, 0 if padding == "valid" else padding


def conv2d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    x, padding = padded(x, padding, weight.shape[2:], stride, dilation)
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups)


def max_pool2d(x, kernel, stride=None, padding=0, ceil_mode=False):
    x, padding = padded(x, padding, kernel, stride or kernel, value=-float("inf"))
    return F.max_pool2d(x, kernel, stride, padding, ceil_mode=ceil_mode)


def avg_pool2d(x, kernel, stride=None, padding=0, ceil_mode=False, count_include_pad=True):
    def average(x):
        x, even = padded(x, padding, kernel, stride or kernel)
        return F.avg_pool2d(x, kernel, stride, even, ceil_mode)
    return average(x) if count_include_pad else average(x) / average(torch.ones_like(x))


def prelu(x, slope, axis=1):
    shape = [-1 if a == axis % x.ndim else 1 for a in range(x.ndim)]
    return torch.where(x > 0, x, x * slope.reshape(shape))


def grad(y, inputs):
    grads = torch.autograd.grad(y.sum(), inputs, create_graph=True, materialize_grads=True)
    return grads if len(inputs) > 1 else grads[0]


SAME_NAME = """exp log log1p expm1 sqrt rsqrt abs negative sign floor ceil round trunc sin cos tan
asin acos atan erf sigmoid tanh relu isnan isinf logical_not logical_and logical_or logical_xor bitwise_and
bitwise_or bitwise_xor bitwise_not add subtract multiply not_equal less less_equal greater
greater_equal where clip reshape broadcast_to tile einsum arange""".split()

OPERATORS = {name: getattr(torch, name) for name in SAME_NAME} | DTYPES | {
    "true": True, "false": False, "none": None, "inf": float("inf"), "nan": float("nan"),
    "cast": lambda x, dtype: x.to(dtype),
    "sort": torch.sort, "topk": torch.topk,
    "equal": torch.eq, "power": torch.pow, "divide": torch.div,
    "floor_divide": torch.floor_divide, "floor_mod": torch.remainder,
    "left_shift": torch.bitwise_left_shift, "right_shift": torch.bitwise_right_shift,
    "maximum": binary(torch.maximum), "minimum": binary(torch.minimum),
    "leaky_relu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "elu": F.elu, "gelu": F.gelu, "silu": F.silu, "softplus": F.softplus, "prelu": prelu,
    "sum": reduction(torch.sum), "mean": reduction(torch.mean), "prod": reduction(prod),
    "max": reduction(torch.amax), "min": reduction(torch.amin),
    "all": reduction(torch.all), "any": reduction(torch.any),
    "argmax": arg_reduction(torch.argmax), "argmin": arg_reduction(torch.argmin),
    "cumsum": lambda x, axis: torch.cumsum(x, axis),
    "flatten": lambda x: torch.flatten(x, 1),
    "transpose": lambda x, axes=None: x.permute(axes or list(range(x.ndim))[::-1]),
    "expand_dims": lambda x, axis: x.unsqueeze(axis),
    "squeeze": lambda x, axis=None: x.squeeze() if axis is None else x.squeeze(axis),
    "concatenate": lambda parts, axis=0: torch.cat(parts, axis),
    "stack": lambda parts, axis=0: torch.stack(parts, axis),
    "split": split, "strided_slice": strided_slice, "pad": pad, "take": take, "gather": gather,
    "flip": lambda x, axis: x.flip(axes_of(x, axis)),
    "repeat": lambda x, repeats, axis: x.repeat_interleave(repeats, axis),
    "one_hot": lambda indices, depth: (indices[..., None] == torch.arange(depth)).float(),
    "full": lambda shape, value, dtype=torch.float32: torch.full(shape, value, dtype=dtype),
    "matmul": matmul, "sparse_matmul": sparse_matmul, "conv2d": conv2d,
    "dense": lambda x, weight, bias=None: F.linear(x, weight, bias),
    "softmax": lambda x, axis=-1: torch.softmax(x, axis),
    "log_softmax": lambda x, axis=-1: torch.log_softmax(x, axis),
    "softmax_cross_entropy": lambda logits, targets: -(targets * torch.log_softmax(logits, -1)).sum(-1),
    "max_pool2d": max_pool2d, "avg_pool2d": avg_pool2d,
    "batch_norm": lambda x, gamma, beta, mean, var, epsilon=1e-5:
        F.batch_norm(x, mean, var, gamma, beta, eps=epsilon),
    "layer_norm": lambda x, gamma, beta, epsilon=1e-5: F.layer_norm(x, x.shape[-1:], gamma, beta, epsilon),
    "rms_norm": lambda x, gamma, epsilon=1e-5: F.rms_norm(x, x.shape[-1:], gamma, epsilon),
    "l2_normalize": lambda x, axis=-1, epsilon=1e-12: F.normalize(x, dim=axis, eps=epsilon),
    "grad": grad, "stop_gradient": torch.Tensor.detach,
}


def statements(program):
    lines = (line.split("#")[0].strip() for line in re.split(r"[;\n]", program))
    return [line for line in lines if line]


def declared(program, keyword):
    """The names listed by a program's `param` or `output` statements."""
    lists = (s.split(None, 1)[1] for s in statements(program) if s.startswith(keyword + " "))
    return [name.strip() for names in lists for name in names.split(":")[0].split(",")]


def body(program):
    return [s for s in statements(program) if not re.match(r"(input|param|output) ", s)]


def outputs(program):
    last = re.split(r"\[|=", body(program)[-1])[0]
    return declared(program, "output") or [name.strip() for name in last.split(",") if name.strip()]


def function(program, names, operators=OPERATORS):
    """A function from the tensors `names` to the tuple of the program's outputs."""
    lines = [f"def program({', '.join(names)}):", *body(program), f"return {', '.join(outputs(program))},"]
    scope = dict(operators)
    exec("\n    ".join(lines), scope)
    return scope["program"]
