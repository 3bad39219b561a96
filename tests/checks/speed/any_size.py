#!/usr/bin/env python3
"""Times one build with run-time sizes at many sizes, beside a build for just those sizes.

    any_size.py [--tenweft PATH] [NAME ...]

Each figure is a time over that of the fixed build: of a build with those sizes as its hints, and of one build without hints.
"""

import argparse
import json
import pathlib
import re
import subprocess
import tempfile

import numpy as np

ROUNDS = 3
SECONDS = 0.05

# Each program's sizes are listed in the order of the alphabet.
PROGRAMS: dict[str, tuple[str, list[tuple[int, ...]]]] = {
    "sum": (
        "input x: f32[A, B, C]; y = sum(x, 1)",
        [(256, 4096, 1), (256, 1024, 3), (256, 512, 7), (64, 128, 100), (1, 1024, 1024), (8192, 1, 100), (4096, 3, 64)],
    ),
    "product": (
        "input x: f32[A, B], w: f32[B, C]; y = x @ w",
        [(1, 1024, 1024), (3, 1024, 1024), (7, 1024, 1024), (16, 1024, 1024), (256, 256, 256)]
        + [(1024, 1024, 1), (1024, 1024, 3), (1024, 1, 1024), (1024, 3, 1024), (100000, 3, 3)],
    ),
    "dense": ("input x: f32[B, 1024], w: f32[2048, 1024]; y = dense(x, w)", [(1,), (3,), (7,), (12,), (64,)]),
    "layer": ("input x: f32[B, 1024]; param w: f32[2048, 1024]; y = gelu(dense(x, w))", [(1,), (3,), (7,), (64,)]),
    "softmax": ("input x: f32[A, B]; y = softmax(x)", [(1, 100000), (100000, 3), (50000, 7), (20000, 20), (1000, 300)]),
    "bias": (
        "input x: f32[A, B], b: f32[B]; y = relu(x + b)",
        [(1, 100000), (100000, 1), (100000, 3), (50000, 7), (20000, 20)],
    ),
    "convolution": (
        "input x: f32[B, 32, 28, 28]; param w: f32[64, 32, 3, 3]; y = conv2d(x, w, padding=1)",
        [(1,), (3,), (16,)],
    ),
}


def ratios(binary: str, program: str, sizes: dict[str, int], folder: pathlib.Path) -> tuple[float, float, float]:
    """The microseconds of the fixed build, and the ratios of the hinted and of the unhinted build to that."""
    fixed = re.sub(r"\b[A-C]\b", lambda name: str(sizes[name[0]]), program)
    (folder / "fixed.te").write_text(fixed)
    (folder / "open.te").write_text(program)
    chance = np.random.default_rng(1)
    shapes = {name: json.loads(shape) for name, shape in re.findall(r"(\w+): f32(\[.*?\])", fixed)}
    np.savez(folder / "in.npz", **{name: chance.standard_normal(shape, np.float32) for name, shape in shapes.items()})

    def microseconds(*flags: str) -> float:
        command = [binary, "bench", *flags, "-i", "in.npz", "--json", "--seconds", str(SECONDS)]
        return float(json.loads(subprocess.check_output(command, cwd=folder))["median_us"])

    builds = [["fixed.te"], ["open.te"], ["open.te", *(f"--hint={name}=0" for name in sizes)]]
    rounds = [[microseconds(*build) for build in builds] for _ in range(ROUNDS)]
    exact, hinted, unhinted = map(min, zip(*rounds, strict=True))
    return exact, hinted / exact, unhinted / exact


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--tenweft", default="target/release/tenweft")
    args = parser.parse_args()
    binary = str(pathlib.Path(args.tenweft).resolve())
    print(f"{'':36}{'fixed µs':>10}{'hinted':>8}{'no hint':>8}")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.names:
            program, rows = PROGRAMS[name]
            size_names = sorted(set(re.findall(r"\b[A-C]\b", program)))
            for row in rows:
                sizes = dict(zip(size_names, row, strict=True))
                exact, hinted, unhinted = ratios(binary, program, sizes, pathlib.Path(folder))
                print(f"{name:14}{row!s:22}{exact:10.0f}{hinted:8.2f}{unhinted:8.2f}", flush=True)


if __name__ == "__main__":
    main()
