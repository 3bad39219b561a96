#!/usr/bin/env python3
"""Races random operators, dtypes and shapes against eager PyTorch, and lists the worst.

    sweep.py [--seed N] [--count N] [--keep DIR] [ROW or KIND ...]

A row is named by its kind and its number, as in `conv-17`, and the seed decides what it is. A quarter of the rows have run-time
sizes. `--keep` writes each row's program and inputs to a folder, for `tenweft bench --profile`.
"""

import argparse
import json
import os
import pathlib
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable

import race  # noqa: F401 (it sets the allocator's options before PyTorch loads)
import torch
from safetensors.torch import load_file, save_file
from sweep_cases import KINDS, Case

ROUNDS = 2
ROUND_SECONDS = 0.08
SETTLE_SECONDS = 0.03
WORST_ROWS = 15
# The errors are relative to the largest value. PyTorch rounds narrow floats at other places than tenweft does.
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 8e-2, torch.float32: 2e-4, torch.float64: 1e-9}


def median_us(call: Callable[[], object]) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + ROUND_SECONDS
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def check(got: torch.Tensor, want: torch.Tensor) -> None:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        raise ValueError(f"the result is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}")
    error = (got.double() - want.double()).abs().max()
    if not error <= TOLERANCES.get(want.dtype, 0) * want.double().abs().max():
        raise ValueError(f"the result is off by {error:.1e}")


def fight(case: Case, binary: str, stem: pathlib.Path) -> tuple[float, float, float]:
    """PyTorch's microseconds, tenweft's, and tenweft's seconds to a first result."""
    program, inputs, outputs = (stem.with_suffix(suffix) for suffix in [".te", ".safetensors", ".out.safetensors"])
    program.write_text(case.program)
    save_file(case.inputs, inputs)

    def tenweft(verb: str, *flags: object) -> bytes:
        command = [binary, verb, program, "-i", inputs, *map(str, flags)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout

    start = time.perf_counter()
    tenweft("run", "-o", outputs)
    cold = time.perf_counter() - start
    check(load_file(outputs)["y"], case.peer(**case.inputs))
    outputs.unlink()

    theirs, ours = [], []
    for _ in range(ROUNDS):
        theirs.append(median_us(lambda: case.peer(**case.inputs)))
        time.sleep(SETTLE_SECONDS)
        ours.append(json.loads(tenweft("bench", "--json", "--seconds", ROUND_SECONDS))["median_us"])
    return min(theirs), min(ours), cold


def draw(kind: str, number: int, seed: int) -> Case:
    chance = random.Random(f"{seed} {number}")
    torch.manual_seed(number)
    case = KINDS[kind](chance)
    return case.with_run_time_sizes(chance) if chance.random() < 0.25 else case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tenweft", default="target/release/tenweft")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=8 * len(KINDS))
    parser.add_argument("--keep", type=pathlib.Path)
    args = parser.parse_args()

    rows: list[tuple[float, str]] = []
    failures: list[str] = []
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["TENWEFT_CACHE_DIR"] = f"{temporary}/cache"
        print(f"{'microseconds':16}{'PyTorch':>9}{'tenweft':>9}{'ratio':>7}{'cold s':>7}")
        for number in range(args.count):
            kind = list(KINDS)[number % len(KINDS)]
            name = f"{kind}-{number}"
            if args.names and not {name, kind} & set(args.names):
                continue
            case = draw(kind, number, args.seed)
            stem = args.keep / name if args.keep else pathlib.Path(temporary) / "case"
            try:
                theirs, ours, cold = fight(case, args.tenweft, stem)
            except (ValueError, subprocess.CalledProcessError) as error:
                failures.append(f"{name}, {case}: {error}")
                continue
            rows.append((theirs / ours, f"{name:16}{theirs:9.0f}{ours:9.0f}{theirs / ours:7.2f}{cold:7.1f}  {case}"))
            print(rows[-1][1], flush=True)
    if not rows:
        parser.error(f"no row has such a name; the kinds are {', '.join(KINDS)}")
    print("\nthe worst rows", *(line for _, line in sorted(rows)[:WORST_ROWS]), sep="\n")
    ratios = [ratio for ratio, _ in rows]
    print(f"{len(rows)} rows: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
