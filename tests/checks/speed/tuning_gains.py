#!/usr/bin/env python3
"""Tunes each workload of `race.py`, and times it again beside the default. Usage: tuning_gains.py TENWEFT [WORKLOAD...]"""

import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile

import numpy as np
from workloads import WORKLOADS

TURNS = 9


def report(binary, workload, folder):
    (folder / "p.te").write_text(workload.program)
    np.savez(folder / "in.npz", **workload.inputs())

    def tenweft(cache, verb, *flags):
        command = [binary, verb, folder / "p.te", "-i", folder / "in.npz", *flags]
        env = os.environ | {"TENWEFT_CACHE_DIR": str(folder / cache)}
        return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    def microseconds(cache):
        return json.loads(tenweft(cache, "bench", "--json", "--seconds", "0.1"))["median_us"]

    line = tenweft("tuned", "tune", "--trials", "100")
    if tenweft("tuned", "show") == tenweft("default", "show"):
        return f"unchanged; {line}"
    return f"{statistics.median(microseconds('default') / microseconds('tuned') for _ in range(TURNS)):.2f}; {line}"


if __name__ == "__main__":
    for name in sys.argv[2:] or WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch_folder:
            print(f"{name}: {report(sys.argv[1], WORKLOADS[name], pathlib.Path(scratch_folder))}", flush=True)
