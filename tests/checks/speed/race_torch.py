#!/usr/bin/env python3
"""Races `torch.compile(backend="tenweft")` against eager PyTorch and Inductor, in inference and in training.

Each workload runs in a process of its own, with empty caches. The systems take turns in it, and each keeps the median of its best
round. A training step is the forward pass, a loss, the backward pass and SGD. In inference, Inductor also runs with frozen weights.
tenweft is compiled first, so its time to a first result includes Dynamo's own start, and Inductor's time does not.
"""

from __future__ import annotations

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch._inductor.config
from torch_models import MODELS, OTHERS

ROUNDS = 5
ROUND_SECONDS = 0.25
Step = Callable[[], torch.Tensor]


def make_step(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...], backend: str | None, is_training: bool) -> Step:
    model.train(is_training)
    call = torch.compile(model, backend=backend) if backend else model
    if not is_training:
        return torch.no_grad()(lambda: call(*inputs))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        output = call(*inputs)
        output.mean().backward()
        optimizer.step()
        return output.detach()

    return step


def median_of_round(step: Step) -> float:
    times: list[float] = []
    while sum(times) < ROUND_SECONDS or len(times) < 2:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(name: str, is_training: bool) -> dict[str, dict[str, float]]:
    """The seconds of each system's step, and of its first step."""
    backends = {"tenweft": "tenweft", "eager": None, "inductor": "inductor"} | ({} if is_training else {"frozen": "inductor"})
    steps, first, results = {}, {}, {}
    for system, backend in backends.items():
        torch.manual_seed(0)
        model, inputs = (MODELS | OTHERS)[name]()
        # Dynamo would give the frozen model the graph that it has compiled for the other one.
        if system == "frozen":
            model = type("Frozen", (torch.nn.Sequential,), {"forward": lambda self, *inputs: self[0](*inputs)})(copy.deepcopy(model))
        steps[system] = make_step(model, inputs, backend, is_training)
        start = time.perf_counter()
        with torch._inductor.config.patch(freezing=system == "frozen"):
            results[system] = steps[system]()
        first[system] = time.perf_counter() - start
    torch.testing.assert_close(results["tenweft"], results["eager"], rtol=1e-3, atol=1e-3)
    rounds = [{system: median_of_round(step) for system, step in steps.items()} for _ in range(ROUNDS)]
    return {"step": {system: min(times[system] for times in rounds) for system in steps}, "first": first}


def in_fresh_process(name: str, mode: str, cache: str) -> dict[str, dict[str, float]]:
    environment = os.environ | {"TENWEFT_CACHE_DIR": f"{cache}/tenweft", "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor"}
    command = [sys.executable, __file__, name, "--modes", mode, "--child"]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if child.returncode != 0:
        sys.exit(child.stderr)
    return json.loads(child.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"`others`, or some of {', '.join(MODELS | OTHERS)}")
    parser.add_argument("--modes", default="inference,training")
    parser.add_argument("--cache", help="keep the kernels in this folder, which makes the times to a first result meaningless")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return print(json.dumps(race(options.names[0], options.modes == "training")))

    print(f"{'':25} {'eager, ms':>9} {'Inductor':>9} {'frozen':>9} {'tenweft':>9} {'ratio':>6}  first result, s: Inductor, tenweft")
    ratios = []
    for name in OTHERS if options.names == ["others"] else options.names:
        for mode in options.modes.split(","):
            with tempfile.TemporaryDirectory() as empty:
                seconds = in_fresh_process(name, mode, options.cache or empty)
            step, first = seconds["step"], seconds["first"]
            ratios.append(min(time for system, time in step.items() if system != "tenweft") / step["tenweft"])
            columns = [f"{step[system] * 1e3:9.3f}" if system in step else " " * 9 for system in ("eager", "inductor", "frozen", "tenweft")]
            print(f"{name:15} {mode:9}", *columns, f"{ratios[-1]:6.2f}  {first['inductor']:5.1f} {first['tenweft']:5.1f}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    main()
