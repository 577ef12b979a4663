"""Reads the times and ratios out of recorded results, and formats them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.harness import FAILED

Result = dict[str, Any]
"""One cell, as JSON: its `op`, `workload`, `target` and `timings` by contender."""

Results = dict[str, dict[str, Any]]
"""By the name of each group: its `cells`, its `notes`, and the `machine` that it ran on."""


def seconds(cell: Result, name: str) -> float:
    """The best time of the contender `name`, or NaN if it did not do the cell."""
    timing = cell["timings"].get(name)
    return math.nan if timing is None or timing["unable"] else timing["best"]


def peers(cell: Result) -> list[str]:
    """The peers that did the cell, fastest first."""
    names = [name for name, timing in cell["timings"].items() if timing["role"] == "peer" and not timing["unable"]]
    return sorted(names, key=lambda name: seconds(cell, name))


def fastest_peer(cell: Result) -> str:
    """Its name, or "" if no peer did the cell."""
    return next(iter(peers(cell)), "")


def speedup(cell: Result, name: str = "jragged") -> float:
    """The fastest peer's time over that of the contender `name`."""
    return seconds(cell, fastest_peer(cell)) / seconds(cell, name)


def measured_on(results: Results) -> str:
    """The hardware and versions. Groups that ran on different machines give a sentence each."""
    return " ".join(dict.fromkeys(group["machine"] for group in results.values()))


def number(value: float) -> str:
    """About three digits, or a dash for NaN."""
    if math.isnan(value):
        return "–"
    if value >= 99.5:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 9.95 else f"{value:.2f}"


def milliseconds(cell: Result, name: str) -> str:
    """The time of the contender `name`, or the bound that it would have passed."""
    reason = cell["timings"].get(name, {}).get("unable", "")
    if reason.startswith(FAILED):
        return FAILED
    return reason if reason.startswith("over") else number(seconds(cell, name) * 1e3)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
