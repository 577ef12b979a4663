"""Turns results into Markdown tables and a chart."""

from __future__ import annotations

import importlib.metadata
import math
import os
import platform
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

import jragged as jrg
from benchmarks.ops import SEGMENT_OPS, SELECTION_OPS
from benchmarks.workloads import NAMES
from jragged._kernels.native import library

DOCS = Path(__file__).resolve().parents[1] / "docs"
TITLES = {
    "ops": "Ops",
    "gradients": "Forward and backward",
    "jobs": "Whole jobs",
    "layers": "Layers and building",
    "row_functions": "`jrg.vmap`",
    "minilm": "MiniLM",
    "files": "Files",
    "latency": "Latency",
    "scaling": "Skew and size",
}
Result = dict[str, Any]


def _seconds(cell: Result, name: str) -> float:
    timing = cell["timings"].get(name)
    return math.nan if timing is None or timing["unable"] else timing["best"]


def _mine(cell: Result) -> float:
    return next(timing["best"] for timing in cell["timings"].values() if timing["role"] == "ours")


def _peers(cell: Result) -> list[str]:
    """The peers that did the cell, fastest first."""
    names = [name for name, timing in cell["timings"].items() if timing["role"] == "peer" and not timing["unable"]]
    return sorted(names, key=lambda name: _seconds(cell, name))


def _speedup(cell: Result) -> float:
    return _seconds(cell, next(iter(_peers(cell)), "")) / _mine(cell)


def _number(value: float) -> str:
    return "–" if math.isnan(value) else f"{value:,.0f}" if value >= 99.5 else f"{value:.{1 if value >= 9.95 else 2}f}"


def _ms(cell: Result, name: str) -> str:
    reason = cell["timings"].get(name, {}).get("unable", "")
    return reason if reason.startswith("over") else _number(_seconds(cell, name) * 1e3)


def _verdict(cell: Result) -> str:
    text = f"{_number(_speedup(cell))}×"
    return f"**{text}, missed**" if _speedup(cell) < cell["target"] else text


def _over_limit(cell: Result) -> str:
    ratio, aim = _mine(cell) / _seconds(cell, "limit"), 2 if cell["workload"] in ("medium", "wide") else 5
    text = f"{_number(ratio)}×"
    return f"**{text}, missed**" if cell["op"] in SEGMENT_OPS and ratio > aim else text


def _aim(cell: Result) -> str:
    return f"{round(cell['target'], 2):g}×"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _summary(label: str, cells: Sequence[Result], ratio: Any, worst: Any) -> list[str]:
    found = [(value, cell) for cell in cells if not math.isnan(value := ratio(cell))]
    if not found:
        return []
    value, cell = worst(found, key=lambda pair: pair[0])
    mean = statistics.geometric_mean(value for value, _ in found)
    return [label, f"{_number(mean)}×", f"{_number(value)}× ({cell['op']}, {cell['workload']})"]


def _ops(cells: Sequence[Result]) -> Iterator[str]:
    def over(name: str, base: str = "jragged") -> Any:
        return lambda cell: _seconds(cell, name) / _seconds(cell, base)

    core = [cell for cell in cells if cell["op"] in SEGMENT_OPS]
    rows = [
        _summary("Speed-up over the fastest peer, all cells", cells, _speedup, min),
        _summary("… reductions, softmax and cumsum", core, _speedup, min),
        _summary("… the other ops", [cell for cell in cells if cell["op"] in SELECTION_OPS], _speedup, min),
        *(
            _summary(
                f"Time over the limit: reductions, softmax and cumsum on {' and '.join(names)}",
                [cell for cell in core if cell["workload"] in names],
                over("jragged", "limit"),
                max,
            )
            for names in (("medium", "wide"), ("short", "skewed"))
        ),
        _summary("Time of bfloat16 over float32", cells, over("jragged bfloat16"), max),
        _summary("Time with checks over without", cells, over("jragged", "jragged unchecked"), max),
        _summary(
            'Time of `kernels="xla"` over `jax.ops` from offsets',
            cells,
            over("jragged xla", "jax.ops from offsets"),
            max,
        ),
    ]
    yield _table(["", "geometric mean", "worst cell"], filter(None, rows))
    peers = list(
        dict.fromkeys(n for cell in cells for n, timing in cell["timings"].items() if timing["role"] == "peer")
    )
    shown = ["limit", *peers, "jragged xla", "jax.ops from offsets"]
    yield _table(
        ["op", "workload", "jragged", "speed-up", "over the limit", *shown, "first call"],
        (
            [
                cell["op"],
                cell["workload"],
                _ms(cell, "jragged"),
                _verdict(cell),
                _over_limit(cell),
                *(_ms(cell, name) for name in shown),
                _number(cell["timings"]["jragged"]["first"] * 1e3),
            ]
            for cell in sorted(cells, key=lambda cell: (*SEGMENT_OPS, *SELECTION_OPS).index(cell["op"]))
        ),
    )


def _others(cell: Result) -> str:
    shown = [*_peers(cell), *(name for name, timing in cell["timings"].items() if timing["role"] == "reference")]
    return "; ".join(f"{name} {_ms(cell, name)}" for name in shown)


def progress(cell: Result) -> str:
    """One line for a finished cell."""
    return f"{cell['op']}, {cell['workload']}: {_number(_mine(cell) * 1e3)} ms, {_verdict(cell)} [{_others(cell)}]"


def _machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    fields = [found[1] for key in ("model name", "cpu family") if (found := re.search(rf"{key}\s*: (.*)", text))]
    processor = " family ".join(fields) or platform.machine()
    installed = {d.metadata["Name"].lower(): d.version for d in importlib.metadata.distributions()}
    versions = [
        f"{n} {installed[n]}" for n in ("jax", "numpy", "torch", "awkward", "polars", "pyarrow") if n in installed
    ]
    kernels = jrg.kernels() + (f" ({library.instruction_set()})" if jrg.kernels() == "native" else "")
    return (
        f"Measured on {os.cpu_count()} cores of {processor}; JAX on {jax.devices()[0].device_kind}, {kernels} kernels; "
        f"{', '.join(versions)}. Times are in milliseconds."
    )


def tables(results: dict[str, Result]) -> str:
    """All results as Markdown."""
    parts = [_machine()]
    for group, result in results.items():
        parts.append(f"### {TITLES[group]}")
        if group == "ops":
            parts += _ops(result["cells"])
        else:
            rows = (
                [c["op"], c["workload"], _number(_mine(c) * 1e3), _verdict(c), _aim(c), _others(c)]
                for c in result["cells"]
            )
            parts.append(_table(["job", "workload", "jragged", "speed-up", "aim", "others, fastest peer first"], rows))
        parts += ["\n".join(result["notes"])] if result["notes"] else []
    return "\n\n".join(parts)


def _chart(cells: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    ops = [*SEGMENT_OPS, *SELECTION_OPS]
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(NAMES, "osD^", strict=True):
        own = [cell for cell in cells if cell["workload"] == name]
        axes.scatter(
            [_speedup(cell) for cell in own], [ops.index(cell["op"]) for cell in own], marker=marker, label=name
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


def write_docs(results: dict[str, Result]) -> None:
    """Replace everything below the marker in docs/performance.md, and its chart."""
    page, marker = DOCS / "performance.md", "<!-- Everything below is written by python -m benchmarks --write-docs. -->"
    _chart(results["ops"]["cells"], DOCS / "performance.png")
    picture = "![Speed-up over the fastest peer, for each op and workload](performance.png)"
    page.write_text(f"{page.read_text().split(marker)[0]}{marker}\n\n{picture}\n\n{tables(results)}\n")
