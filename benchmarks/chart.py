#!/usr/bin/env python3
"""Draw the JSON of race.py: each contestant's speed as a multiple of eager's, one panel a workload.

python benchmarks/chart.py build/race.json > docs/race.svg
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

CONTESTANTS = {
    "firesteel-frozen": ("firesteel, frozen", "#c2410c"),
    "firesteel": ("firesteel", "#fb923c"),
    "openvino": ("OpenVINO", "#94a3b8"),
    "onnxruntime": ("ONNX Runtime", "#94a3b8"),
    "torch-frozen": ("torch.compile, frozen", "#94a3b8"),
    "torch": ("torch.compile", "#94a3b8"),
}
COLUMNS, WIDTH, HEIGHT = 3, 300, 140  # of panels
LABEL, LONGEST_BAR, ROW = 130, 120, 17


def panel(workload: str, seconds: dict[str, float]) -> Iterator[str]:
    speeds = {name: seconds["eager"] / seconds[name] for name in CONTESTANTS if name in seconds}
    scale = LONGEST_BAR / max(1, *speeds.values())
    yield f'<text x="{LABEL}" y="18" font-weight="bold">{escape(workload)}</text>'
    for row, (name, speed) in enumerate(speeds.items()):
        (label, colour), y = CONTESTANTS[name], 26 + row * ROW
        yield f'<text x="{LABEL - 5}" y="{y + 11}" text-anchor="end">{label}</text>'
        yield f'<rect x="{LABEL}" y="{y}" width="{speed * scale:.1f}" height="{ROW - 3}" fill="{colour}"/>'
        yield f'<text x="{LABEL + max(speed, 1) * scale + 4:.1f}" y="{y + 11}">{speed:.2f}</text>'
    yield f'<path d="M{LABEL + scale:.1f} 24v{len(speeds) * ROW + 1}" stroke="#0f172a" stroke-dasharray="2"/>'


def chart(rows: list[dict]) -> Iterator[str]:
    seconds: dict[str, dict[str, float]] = {}
    for row in rows:
        if "steady" in row:
            seconds.setdefault(row["workload"], {})[row["contestant"]] = row["steady"]
    width, height = COLUMNS * WIDTH, -(-len(seconds) // COLUMNS) * HEIGHT + 28
    font = 'font-family="sans-serif" font-size="11"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {font}>'
    yield f'<rect width="{width}" height="{height}" fill="white"/>'
    yield '<text x="10" y="18" font-size="13">Speed as a multiple of eager PyTorch (dashed). Longer is faster.</text>'
    for position, (workload, each) in enumerate(seconds.items()):
        yield f'<g transform="translate({position % COLUMNS * WIDTH} {position // COLUMNS * HEIGHT + 26})">'
        yield from panel(workload, each)
        yield "</g>"
    yield "</svg>"


if __name__ == "__main__":
    print(*chart(json.loads(Path(sys.argv[1]).read_text())), sep="\n")
