"""Finds the NVRTC that came with PyTorch. It is in no folder that the system's loader searches."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path

import torch


def pytorchs_folders() -> list[Path]:
    """Those of NVIDIA's wheels, of PyTorch's own wheel, and of a conda environment."""
    wheels = importlib.util.find_spec("nvidia")
    roots = wheels.submodule_search_locations if wheels else None
    # The folder is `cuda_nvrtc` up to CUDA 12, and `cu13` or the like since.
    folders = [folder for root in roots or [] for folder in sorted(Path(root).glob("cu*/lib"), reverse=True)]
    return [*folders, Path(torch.__file__).parent / "lib", Path(sys.prefix) / "lib"]
