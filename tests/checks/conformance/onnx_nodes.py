#!/usr/bin/env python3
"""Runs ONNX's node tests through `tenweft run`.

    onnx_nodes.py [--tenweft PATH] [--target cpu] [--open-sizes] [PATTERN ...]

The tests come from the installed `onnx` package. A test passes, or is refused with an error that says what is not
supported. Anything else fails the check: a wrong result, another error, a crash or a hang. Tests of random numbers are left
out. With `--open-sizes`, each large enough dimension of an input becomes a run-time size.
"""

import argparse
import collections
import concurrent.futures
import fnmatch
import json
import math
import os
import pathlib
import struct
import subprocess
import tempfile
import warnings
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx.backend.test.case import node as node_tests
from onnx.backend.test.case.test_case import TestCase

# The names that .safetensors has for dtypes. The first ten are those of tenweft's first release.
DTYPES = {
    "BOOL": np.bool_, "U8": np.uint8, "I8": np.int8, "I16": np.int16, "I32": np.int32, "I64": np.int64,
    "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32, "F64": np.float64,
    "U16": np.uint16, "U32": np.uint32, "U64": np.uint64,
}  # fmt: skip
NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
FIRST_TEN = {onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in list(NAMES)[:10]}
RANDOM = ["test_bernoulli*", "test_training_dropout", "test_training_dropout_default*", "test_training_dropout_mask"]
# These ask for digits that their own graphs do not give, or for the rounding errors of NumPy's way to compute them. They
# do not count as passed, and must still lie within a few roundings of 1.
ASK_TOO_MUCH = ["test_logsoftmax_small_log_probability_*_expanded*", "test_dft_inverse", "test_dft_inverse_opset19", "test_attention_4d_causal_fp16*"]
LEAST_SHARE = 0.9
SECONDS = 120


def save(path: pathlib.Path, arrays: dict[str, np.ndarray]) -> None:
    header, data = {}, b""
    for name, array in arrays.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": NAMES[array.dtype], "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def load(path: pathlib.Path) -> dict[str, np.ndarray]:
    contents = path.read_bytes()
    start = 8 + struct.unpack("<Q", contents[:8])[0]
    arrays = {}
    for name, entry in json.loads(contents[8:start]).items():
        flat = np.frombuffer(contents, DTYPES[entry["dtype"]], math.prod(entry["shape"]), start + entry["data_offsets"][0])
        arrays[name] = flat.reshape(entry["shape"])
    return arrays


def as_array(value: Any) -> np.ndarray | None:
    """`None` for what a file of arrays cannot hold."""
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) and value.dtype in NAMES else None


def has_first_dtypes(case: TestCase) -> bool:
    values = [*case.model.graph.input, *case.model.graph.output]
    return all(value.type.tensor_type.elem_type in FIRST_TEN for value in values)


def with_open_sizes(model: onnx.ModelProto) -> onnx.ModelProto:
    """Vectors and matrices of integers keep their sizes, since they may be shapes or tuples of indices."""
    opened = onnx.ModelProto.FromString(model.SerializeToString())
    for value in opened.graph.input:
        tensor = value.type.tensor_type
        if tensor.elem_type == onnx.TensorProto.FLOAT and len(tensor.shape.dim) > 1:
            for dimension in tensor.shape.dim:
                if dimension.dim_value > 2:
                    dimension.dim_param = f"size{dimension.dim_value}"
    return opened


def difference(case: TestCase, actual: np.ndarray, expected: np.ndarray) -> str | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if NAMES[expected.dtype][:2] not in ("F1", "F3", "F6", "BF"):
        return None if np.array_equal(actual, expected) else f"has {np.sum(actual != expected)} wrong elements"
    # ONNX's own runner widens the tolerance of bfloat16 in this way.
    rtol = max(case.rtol, 2**-6) if expected.dtype == ml_dtypes.bfloat16 else case.rtol
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    is_close = np.isclose(actual, expected, rtol, case.atol, equal_nan=True)
    if is_close.all():
        return None
    return f"has {np.sum(~is_close)} wrong elements, such as {actual[~is_close][0]} for {expected[~is_close][0]}"


def is_within_rounding(case: TestCase, actual: np.ndarray, expected: np.ndarray) -> bool:
    return actual.shape == expected.shape and np.allclose(actual, expected, case.rtol, 2 * np.finfo(expected.dtype).eps)


def matches(case: TestCase, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatch(case.name, pattern) for pattern in patterns)


def run(case: TestCase, args: argparse.Namespace) -> tuple[str, str]:
    """Gives `passed`, `refused`, `rounded otherwise` or `FAILED`, and the reason."""
    graph = case.model.graph
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        onnx.save(with_open_sizes(case.model) if args.open_sizes else case.model, folder / "model.onnx")
        for inputs, outputs in case.data_sets:
            arrays = {value.name: as_array(array) for value, array in zip(graph.input, inputs)}
            save(folder / "in.safetensors", {name: array for name, array in arrays.items() if array is not None})
            command = [args.tenweft, "run", "model.onnx", "--target", args.target, "-o", "out.safetensors", "-i", "in.safetensors"]
            try:
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=SECONDS, check=False)
            except subprocess.TimeoutExpired:
                return "FAILED", "hangs"
            if done.returncode:
                is_refusal = done.returncode == 1 and ("not support" in done.stderr or "has opset" in done.stderr)
                return "refused" if is_refusal else "FAILED", " ".join(done.stderr.split())
            results = load(folder / "out.safetensors")
            for value, expected in zip(graph.output, outputs):
                if fault := difference(case, results[value.name], as_array(expected)):
                    is_excused = matches(case, ASK_TOO_MUCH) and is_within_rounding(case, results[value.name], as_array(expected))
                    return "rounded otherwise" if is_excused else "FAILED", f"`{value.name}` {fault}"
    return "passed", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--tenweft", default="target/release/tenweft", type=os.path.abspath)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--open-sizes", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    cases = [case for case in node_tests.collect_testcases(None) if matches(case, args.patterns) and not matches(case, RANDOM)]
    counts: dict[bool, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for case, (outcome, reason) in zip(cases, pool.map(lambda case: run(case, args), cases)):
            counts[has_first_dtypes(case)][outcome] += 1
            if outcome == "FAILED" or (outcome != "passed" and has_first_dtypes(case)):
                print(f"{outcome} {case.name}: {reason[:400]}", flush=True)
    print(f"tensors of the first ten dtypes: {dict(counts[True])}; others: {dict(counts[False])}")
    has_too_few = counts[True]["passed"] < LEAST_SHARE * counts[True].total()
    raise SystemExit(has_too_few or any(count["FAILED"] for count in counts.values()))


if __name__ == "__main__":
    main()
