#!/usr/bin/env python3
"""Prints the table of docs/performance.md, and draws its chart. Usage: report.py CHART.svg RUN.json...

The runs are what `race.py --json` wrote. Times are those of the run whose ratio is the workload's median.
"""

import json
import math
import pathlib
import sys

PEERS = {"torch": "PyTorch", "inductor": "`torch.compile`", "xla": "XLA", "ort": "ONNX Runtime"}
LEFT, OCTAVE, ROW = 130, 130, 18


def ratio(row):
    return min(row[peer]["us"] for peer in PEERS if peer in row) / row["tenweft"]["us"]


def chart(ratios):
    """Bars from 1, on a logarithmic axis from a half to 8."""
    def x(value):
        return round(LEFT + OCTAVE * (1 + math.log2(value)))

    bottom = 30 + ROW * len(ratios)
    parts = [f'<text x="{LEFT}" y="16">The fastest peer\'s time over tenweft\'s: the median run, and each run as a dot</text>']
    for tick in [0.5, 1, 2, 4, 8]:
        parts += [f'<path d="M{x(tick)} 26V{bottom}" stroke="{"#333" if tick == 1 else "#ddd"}"/>',
                  f'<text x="{x(tick)}" y="{bottom + 15}" text-anchor="middle">{tick}</text>']
    for number, (name, run_ratios) in enumerate(ratios.items()):
        y, middle = 30 + ROW * number, sorted(run_ratios)[len(run_ratios) // 2]
        start, end = sorted([x(1), x(middle)])
        parts += [f'<text x="{LEFT - 28}" y="{y + 11}" text-anchor="end">{name}</text>',
                  f'<rect x="{start}" y="{y}" width="{end - start}" height="13" fill="{"#7fb2dd" if middle >= 1 else "#eda35c"}"/>']
        parts += [f'<circle cx="{x(value)}" cy="{y + 6.5}" r="2"/>' for value in run_ratios]
    size = f'width="{x(8) + 20}" height="{bottom + 24}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def main():
    runs = [json.loads(pathlib.Path(path).read_text()) for path in sys.argv[2:]]
    pathlib.Path(sys.argv[1]).write_text(chart({name: [ratio(run[name]) for run in runs] for name in runs[0]}))
    print(f"| workload | {' | '.join(PEERS.values())} | tenweft | ratio in each run | cold |\n|---{'|--:' * 7}|")
    for name in runs[0]:
        rows = [run[name] for run in runs]
        row = sorted(rows, key=ratio)[len(rows) // 2]
        times = [f"{row[who]['us']:.{int(row[who]['us'] < 100)}f}" if who in row else "-" for who in [*PEERS, "tenweft"]]
        cold = sorted(result["tenweft"]["first_call_ms"] for result in rows)[len(rows) // 2]
        print(f"| {name} | {' | '.join(times)} | {', '.join(f'{ratio(result):.2f}' for result in rows)} | {cold:.0f} |")


if __name__ == "__main__":
    main()
