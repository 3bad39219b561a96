#!/usr/bin/env python3
"""Draws the ratios that runs of models.py and bouts.py printed. Usage: chart_runs.py CHART.svg OUTPUT.txt..."""

import collections
import pathlib
import re
import sys

from report import chart

# A row has a group, a name, the peer's time, tenweft's time and the ratio.
ROW = re.compile(r"^\w+ +(?P<name>[\w-]+) +[\d.]+ +[\d.]+ +(?P<ratio>[\d.]+)", re.MULTILINE)


def main() -> None:
    ratios: dict[str, list[float]] = collections.defaultdict(list)
    for path in sys.argv[2:]:
        for row in ROW.finditer(pathlib.Path(path).read_text()):
            ratios[row["name"]].append(float(row["ratio"]))
    pathlib.Path(sys.argv[1]).write_text(chart(ratios))


if __name__ == "__main__":
    main()
