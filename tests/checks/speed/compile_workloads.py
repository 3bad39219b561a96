#!/usr/bin/env python3
"""Has NVRTC compile each benchmark workload for sm_80 and sm_90. Needs no GPU.

    compile_workloads.py [TENWEFT]
"""

import os
import subprocess
import sys
import tempfile

import numpy as np
from workloads import WORKLOADS


def main() -> int:
    binary = os.path.abspath(sys.argv[1] if len(sys.argv) > 1 else "target/release/tenweft")
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for name, workload in WORKLOADS.items():
            with open(os.path.join(folder, "p.te"), "w") as file:
                file.write(workload.program)
            np.savez(os.path.join(folder, "in.npz"), **workload.inputs())
            for target in ("cuda:sm_80", "cuda:sm_90"):
                command = [binary, "show", "p.te", "-i", "in.npz", "--target", target, "--emit", "ptx"]
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
                failures += done.returncode != 0
                outcome = done.stderr.splitlines()[0] if done.returncode else f"kernels: {done.stdout.count('.entry')}"
                print(f"{name:16}{target:12}{outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
