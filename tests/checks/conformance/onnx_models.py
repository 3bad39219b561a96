#!/usr/bin/env python3
"""Runs small models of many families through `tenweft run`, beside ONNX Runtime.

    onnx_models.py [--tenweft PATH] [--target cpu] [--keep DIR] [PATTERN ...]

Each PyTorch module goes through both of PyTorch's exporters, with random weights and open sizes. The other models are
written in ONNX's text form, for what the exporters do not make. Every model runs on two sets of inputs of different sizes.
"""

import argparse
import contextlib
import fnmatch
import io
import os
import pathlib
import subprocess
import tempfile
import time
import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx_samples import exported, written

TOLERANCE = 1e-3  # of an output's largest value


def export(sample: exported.Sample, path: pathlib.Path, dynamo: bool) -> None:
    torch.manual_seed(7)
    module = sample.make().eval()
    inputs = sample.inputs(0)
    open_axes = {
        name: {axis: f"{name}_{axis}" for axis in range(array.ndim) if array.shape[axis] != sample.inputs(1)[name].shape[axis]}
        for name, array in inputs.items()
    }
    if dynamo:
        options = {"dynamic_shapes": (tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in open_axes.values()),)}
    else:
        options = {"dynamic_axes": open_axes, "opset_version": 17}
    arguments = tuple(torch.tensor(array) for array in inputs.values())
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        torch.onnx.export(module, arguments, path, input_names=list(inputs), dynamo=dynamo, **options)


def fault(path: pathlib.Path, inputs: dict[str, np.ndarray], args: argparse.Namespace) -> str | None:
    session = onnxruntime.InferenceSession(path)
    inputs = {value.name: inputs[value.name] for value in session.get_inputs()}
    wanted = dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs)))
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/in.npz", **inputs)
        command = [args.tenweft, "run", path, "--target", args.target, "-i", "in.npz", "-o", "out.npz"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300, check=False)
        if done.returncode:
            return " ".join(done.stderr.split())[:400]
        results = dict(np.load(f"{folder}/out.npz"))
    for name, want in wanted.items():
        got = results[name]
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"`{name}` is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        error = np.abs(got.astype(np.float64) - want).max(initial=0)
        if not error <= TOLERANCE * np.abs(want.astype(np.float64)).max(initial=0):
            return f"`{name}` is off by {error:.3g}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--tenweft", default="target/release/tenweft", type=os.path.abspath)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--keep", type=lambda text: pathlib.Path(text).resolve(), default="target/onnx-samples")
    args = parser.parse_args()
    args.keep.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)

    samples = written.SAMPLES | {f"{name}.{exporter}": sample for name, sample in exported.SAMPLES.items() for exporter in ("script", "dynamo")}
    outcomes = []
    for name, sample in samples.items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in args.patterns):
            continue
        path = args.keep / f"{name}.onnx"
        try:
            if isinstance(sample, written.Sample):
                onnx.save(sample.model(), path)
            elif not path.exists():
                export(sample, path, name.endswith("dynamo"))
            for round_number in range(2):
                session = onnxruntime.InferenceSession(path)
                session.run(None, {value.name: sample.inputs(round_number)[value.name] for value in session.get_inputs()})
        except Exception as error:  # noqa: BLE001 - The exporters and the peer raise errors of many kinds.
            print(f"skipped {name}: the exporter or ONNX Runtime fails: {' '.join(str(error).split())[:200]}", flush=True)
            continue
        start = time.perf_counter()
        reason = fault(path, sample.inputs(0), args) or fault(path, sample.inputs(1), args)
        outcomes.append(reason is None)
        print(f"FAILED {name}: {reason}" if reason else f"passed {name} in {time.perf_counter() - start:.1f} s", flush=True)
    print(f"{sum(outcomes)} of {len(outcomes)} match")
    raise SystemExit(not outcomes or not all(outcomes))


if __name__ == "__main__":
    main()
