"""The tables of `python -m benchmarks --accelerator`."""

from __future__ import annotations

import re
import sys

from benchmarks import pages
from benchmarks.accelerator import h100, segments
from benchmarks.accelerator.budgets import BUDGETS, CELLS, cost, overruns
from benchmarks.accelerator.cases import case
from benchmarks.results import number, table
from benchmarks.workloads import NAMES

_LABEL = (
    f"These are a compiler's counts, **not speed**: XLA in jax {h100.VERSION} compiled each program for an H100, and "
    "nothing has been run on a GPU. Each cell gives jragged under `jrg.checked`, and then plain JAX in brackets."
)
_HEADER = ["job", "budget", "launches", "host waits", "MB moved", "MB of temporaries"]


def _row(job: str, name: str) -> tuple[list[str], list[str]]:
    """One line of a table, and the job's overruns."""
    programs = case(job, name)
    found, plain = cost(programs), h100.count(*programs.plain)
    ours = found.counts
    row = [
        job,
        str(BUDGETS[job].launches or "–"),
        f"{ours.work.launches:,} ({plain.work.launches:,})",
        f"{found.waits} ({plain.work.conditionals + plain.work.dynamic_loops})",
        f"{number(ours.work.bytes / 1e6)} ({number(plain.work.bytes / 1e6)})",
        f"{number(ours.temporary / 1e6)} ({number(plain.temporary / 1e6)})",
    ]
    return row, [f"{job}, {name}: {overrun}" for overrun in overruns(job, name, programs, found)]


def _segment_kernels(cells: str) -> tuple[list[list[str]], list[str]]:
    """The lines of the tuned segment kernels' table, and their overruns."""
    lines = []
    missed = []
    for job, budget in segments.BUDGETS.items():
        found = {name: segments.cost(job, name) for name in NAMES if re.search(cells, f"tuned {job} {name}")}
        if found:
            shown = [f"{found[name].launches}; {found[name].traffic:.2f}" if name in found else "" for name in NAMES]
            lines.append([job, f"{budget.launches}; {budget.traffic}", *shown])
            print(f"tuned {', '.join(lines[-1])}", file=sys.stderr, flush=True)
        missed += [
            f"tuned {job}, {name}: {overrun}" for name in found for overrun in segments.overruns(job, found[name])
        ]
    return lines, missed


def run(cells: str, write_docs: bool) -> int:
    """Prints the counts of the cells that match the regular expression, and returns the exit status."""
    if reason := h100.why_missing():
        sys.exit(f"Cannot count: {reason}")
    rows: dict[str, list[list[str]]] = {}
    missed = []
    for job, name in CELLS:
        if re.search(cells, f"{job} {name}"):
            row, over = _row(job, name)
            rows.setdefault(name, []).append(row)
            missed += over
            print(f"{name}: {', '.join(row)}", file=sys.stderr, flush=True)
    parts = [_LABEL, *(f"### {name.capitalize()}\n\n{table(_HEADER, lines)}" for name, lines in rows.items())]
    lines, over = _segment_kernels(cells)
    missed += over
    if lines:
        caption = "Each cell gives the launches, and then the bytes requested over the least."
        parts.append(f"### The tuned segment kernels\n\n{caption}\n\n{table(['job', 'budget', *NAMES], lines)}")
    if missed:
        parts.append("### Over budget\n\n" + "\n".join(f"- {line}" for line in missed))
    print("\n\n".join(parts))
    if write_docs:
        pages.replace_below_marker(pages.ROOT / "benchmarks" / "COUNTS.md", *parts)
    return int(bool(missed))
