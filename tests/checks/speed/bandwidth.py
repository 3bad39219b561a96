#!/usr/bin/env python3
"""Times one row against ternary weights in 2 bits, the format of docs/narrow.md, beside a plain sum of as many bytes.

    bandwidth.py [--tenweft PATH]

The programs take turns, and each keeps its best round's median. A share is the sum's time over the product's.
"""

import argparse
import json
import pathlib
import subprocess
import tempfile

import numpy as np

COLUMNS, DEPTH, ROUNDS = 65536, 16384, 5
TERNARY = f"""param packed, scale
w[N, K] = (cast(packed[N, K // 4] >> cast(K % 4 * 2, u8) & 3, f32) - 1) * scale[N] where K in {DEPTH}
y = dense(x, w)"""
RUNS = {"sum": ("y = sum(floats)", "exact"), "ternary, exact": (TERNARY, "exact"), "ternary, int8": (TERNARY, "int8")}


def best_times_us(binary: str, folder: pathlib.Path) -> dict[str, float]:
    random = np.random.default_rng(0)
    arrays = {
        "packed": random.integers(0, 256, (COLUMNS, DEPTH // 4), np.uint8) & 0x66,
        "floats": random.random(COLUMNS * DEPTH // 16, np.float32),
        "scale": random.random(COLUMNS, np.float32),
        "x": random.random((1, DEPTH), np.float32),
    }
    np.savez(folder / "in.npz", **arrays)
    times: dict[str, list[float]] = {name: [] for name in RUNS}
    for _ in range(ROUNDS):
        for name, (program, precision) in RUNS.items():
            (folder / "p.te").write_text(program)
            command = [binary, "bench", folder / "p.te", "-i", folder / "in.npz", "--precision", precision, "--json"]
            times[name].append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["median_us"])
    return {name: min(rounds) for name, rounds in times.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tenweft", default="target/release/tenweft")
    with tempfile.TemporaryDirectory() as temporary:
        best = best_times_us(parser.parse_args().tenweft, pathlib.Path(temporary))
    for name, microseconds in best.items():
        print(f"{name:16}{COLUMNS * DEPTH / 4 / microseconds / 1e3:6.1f} GB/s{best['sum'] / microseconds:7.2f}")
