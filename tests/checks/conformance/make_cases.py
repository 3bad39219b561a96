#!/usr/bin/env python3
"""Writes the conformance cases whose expected values come from PyTorch. Needs torch.

    make_cases.py [GROUP ...]

Each file in `from_pytorch/` is a group of cases, and becomes the file of the same name in `cases/`.
"""

import argparse
import importlib
import pathlib

from case_group import Group

FOLDER = pathlib.Path(__file__).parent


def main() -> None:
    every_group = sorted(path.stem for path in (FOLDER / "from_pytorch").glob("*.py"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=every_group)
    for name in parser.parse_args().groups:
        group = Group(name)
        importlib.import_module(f"from_pytorch.{name}").add_cases(group)
        (FOLDER / "cases" / f"{name}.jsonl").write_text(group.text(), encoding="utf-8")


if __name__ == "__main__":
    main()
