"""Writes results into benchmarks/RESULTS.md, and their summary and chart into docs/performance.md."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from benchmarks import report, summary
from benchmarks.groups.ops import SEGMENT_OPS, SELECTION_OPS
from benchmarks.results import Result, Results, measured_on, speedup
from benchmarks.workloads import NAMES

ROOT = Path(__file__).resolve().parents[1]
MARKER = "<!-- Everything below is written by python -m benchmarks --write-docs. -->"


def _chart(cells: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    ops = [*SEGMENT_OPS, *SELECTION_OPS]
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(NAMES, "osD^", strict=True):
        own = [cell for cell in cells if cell["workload"] == name]
        axes.scatter(
            [speedup(cell) for cell in own], [ops.index(cell["op"]) for cell in own], marker=marker, label=name
        )
    axes.axvline(1, color="black")
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_yticks(range(len(ops)), ops)
    axes.set(xlabel="speed-up over the fastest peer (left of the line is a loss)", ylim=(len(ops), -1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(NAMES), frameon=False)
    figure.savefig(path, dpi=90)


def replace_below_marker(page: Path, *parts: str) -> None:
    """Replace the generated part of `page`."""
    kept = page.read_text(encoding="utf-8").split(MARKER)[0]
    page.write_text(kept + "\n\n".join([MARKER, *parts]) + "\n", encoding="utf-8")


def write(results: Results) -> None:
    """Replace the generated part of both pages, and the chart."""
    replace_below_marker(ROOT / "benchmarks" / "RESULTS.md", report.tables(results))
    _chart(results["ops"]["cells"], ROOT / "docs" / "performance.png")
    picture = "![Speed-up over the fastest peer, for each op and workload](performance.png)"
    replace_below_marker(ROOT / "docs" / "performance.md", measured_on(results), picture, summary.narrow_table(results))
