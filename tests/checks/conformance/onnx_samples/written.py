"""Models in ONNX's text form: control flow, and the operators of `com.microsoft`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx

from .arrays import integers, normal

HEADER = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'


@dataclass
class Sample:
    text: str
    inputs: Callable[[int], dict[str, np.ndarray]]
    weights: dict[str, np.ndarray] = field(default_factory=dict)

    def model(self) -> onnx.ModelProto:
        model = onnx.parser.parse_model(HEADER + self.text)
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in self.weights.items())
        return model


def rows(n: int) -> dict[str, np.ndarray]:
    return {"x": normal(2 + n, 5 + 2 * n, 32)}


def decoding(n: int) -> dict[str, np.ndarray]:
    """A prompt, and then one token after a past."""
    batch, length, past = [(2, 6, 0), (3, 1, 7)][n]
    arrays = {"q": normal(batch, length, 64), "k": normal(batch, length, 32), "v": normal(batch, length, 32)[::-1]}
    arrays |= {"past_k": normal(batch, 2, past, 16), "past_v": normal(batch, 2, past, 16)[::-1]}
    return arrays | {"last": np.full(batch, past + length - 1, np.int32), "total": np.array(past + length, np.int32)}


def grouped_attention(attributes: str) -> Sample:
    text = f"""
        g (float[B, T, 64] q, float[B, T, 32] k, float[B, T, 32] v, float[B, 2, P, 16] past_k, float[B, 2, P, 16] past_v, int32[B] last, int32 total)
            => (float[B, T, 64] y, float[B, 2, S, 16] new_k, float[B, 2, S, 16] new_v) {{
            y, new_k, new_v = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2, {attributes}>
                (q, k, v, past_k, past_v, last, total{", cos, sin" * ("do_rotary" in attributes)})
        }}"""
    return Sample(text, decoding, {"cos": np.cos(normal(20, 8)), "sin": np.sin(normal(20, 8))})


def packed_product(bits: int, zero_points: bool) -> Sample:
    text = f"""
        g (float[B, T, 32] x) => (float[B, T, 7] y) {{
            y = com.microsoft.MatMulNBits <K = 32, N = 7, bits = {bits}, block_size = 16> (x, packed, scales{", zeros" * zero_points})
        }}"""
    weights = {"packed": integers(256, 7, 2, 2 * bits, dtype=np.uint8), "scales": normal(14)}
    return Sample(text, rows, weights | {"zeros": integers(256, 7 * bits // 4, dtype=np.uint8)})


SAMPLES = {
    "grouped-attention": grouped_attention("softcap = 2.0"),
    "grouped-attention-window": grouped_attention("local_window_size = 3"),
    "grouped-attention-rotary": grouped_attention("do_rotary = 1, rotary_interleaved = 1"),
    "four-bits": packed_product(4, zero_points=False),
    "four-bits-zero-points": packed_product(4, zero_points=True),
    "eight-bits": packed_product(8, zero_points=True),
    "fused-layer": Sample(
        """
        g (float[B, T, 32] x, int64[B, T] positions, int32[B, T] mask) => (float[B, T, 32] y, float[B, T, 32] total) {
            normal = SimplifiedLayerNormalization <epsilon = 1e-5> (x, gain)
            turned = com.microsoft.RotaryEmbedding <num_heads = 2> (normal, positions, cos, sin)
            seen = com.microsoft.MultiHeadAttention <num_heads = 2> (turned, turned, x, biases, mask)
            causal = com.microsoft.MultiHeadAttention <num_heads = 4, unidirectional = 1> (seen, x, x)
            first, "", "", total = com.microsoft.SkipLayerNormalization <epsilon = 1e-5> (causal, x, gain, bias, bias)
            a = com.microsoft.BiasGelu (first, bias)
            b = com.microsoft.FastGelu (a, bias)
            c = com.microsoft.QuickGelu (b)
            d = com.microsoft.Gelu (c)
            y = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-5> (d, total, gain)
        }""",
        lambda n: rows(n) | {"positions": integers(20, 2 + n, 5 + 2 * n), "mask": integers(4, 2 + n, 5 + 2 * n, dtype=np.int32).clip(0, 1)},
        {"gain": normal(32), "bias": normal(32)[::-1], "biases": normal(96), "cos": np.cos(normal(20, 8)), "sin": np.sin(normal(20, 8))},
    ),
    "branch-on-data": Sample(
        """
        g (float[B, T, 32] x) => (float[B, T, 32] y) {
            total = ReduceSum <keepdims = 0> (x)
            zero = Constant <value_float = 0.0> ()
            is_positive = Greater (total, zero)
            y = If (is_positive) <then_branch = a () => (float[B, T, 32] p) { p = Tanh (x) },
                                  else_branch = b () => (float[B, T, 32] q) { q = Neg (x) }>
        }""",
        lambda n: {"x": rows(n)["x"] + 1 - 2 * n},
    ),
    "branches-of-two-sizes": Sample(
        """
        g (float[B, T, 32] x, bool is_twice) => (float[B, S, 32] y) {
            y = If (is_twice) <then_branch = a () => (float[B, S, 32] p) { p = Concat <axis = 1> (x, x) },
                               else_branch = b () => (float[B, S, 32] q) { q = Neg (x) }>
        }""",
        lambda n: rows(n) | {"is_twice": np.array(n == 1)},
    ),
    "loop-over-a-size": Sample(
        """
        g (float[B, T, 32] x) => (float[B, 32] last, float[T, B, 32] states) {
            shape = Shape (x)
            one = Constant <value_int = 1> ()
            steps = Gather (shape, one)
            first = Gather <axis = 1> (x, one)
            go = Constant <value = bool {1}> ()
            last, states = Loop (steps, go, first) <body = step (int64 t, bool on, float[B, 32] h) => (bool still, float[B, 32] next, float[B, 32] kept) {
                row = Gather <axis = 1> (x, t)
                mixed = MatMul (h, w)
                total = Add (mixed, row)
                next = Tanh (total)
                kept = Identity (next)
                still = Identity (on)
            }>
        }""",
        rows,
        {"w": normal(32, 32) / 8},
    ),
    "loop-until-small": Sample(
        """
        g (float[B, T, 32] x) => (float[B, T, 32] y, float[N] peaks) {
            most = Constant <value_int = 50> ()
            go = Constant <value = bool {1}> ()
            y, peaks = Loop (most, go, x) <body = step (int64 t, bool on, float[B, T, 32] h) => (bool still, float[B, T, 32] next, float peak) {
                half = Constant <value_float = 0.5> ()
                next = Mul (h, half)
                peak = ReduceMax <keepdims = 0> (next)
                still = Greater (peak, half)
            }>
        }""",
        lambda n: {"x": rows(n)["x"] * 100**n},
    ),
    "scan-backwards": Sample(
        """
        g (float[B, T, 32] x) => (float[B, 32] last, float[B, T, 32] totals) {
            axes = Constant <value_ints = [1]> ()
            first = ReduceMean <keepdims = 0> (x, axes)
            last, totals = Scan (first, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1],
                body = step (float[B, 32] h, float[B, 32] row) => (float[B, 32] next, float[B, 32] kept) {
                    next = Add (h, row)
                    kept = Relu (next)
                }>
        }""",
        rows,
    ),
}
