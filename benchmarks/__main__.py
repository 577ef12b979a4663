"""Runs the benchmarks on JAX's default backend and prints their tables."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from benchmarks import machine, pages, report, summary
from benchmarks.harness import ROUNDS, measure

GROUPS = ("ops", "gradients", "jobs", "layers", "row_functions", "minilm", "files", "latency", "scaling")


def _run(group: str, arguments: argparse.Namespace) -> dict[str, Any] | None:
    try:
        module = importlib.import_module(f"benchmarks.{group}")
    except ModuleNotFoundError as error:
        print(f'Leaving out {group}: it needs {error.name}. Run: pip install ".[bench]"', file=sys.stderr)
        return None
    results = []
    for cell in module.cells(arguments.scale) if group in ("ops", "gradients") else module.cells():
        if not re.search(arguments.cells, f"{cell.op} {cell.workload}"):
            continue
        cell.contenders = [c for c in cell.contenders if c.role == "ours" or re.search(arguments.contenders, c.name)]
        timings = {name: dataclasses.asdict(timing) for name, timing in measure(cell, arguments.rounds).items()}
        results.append({"op": cell.op, "workload": cell.workload, "target": cell.target, "timings": timings})
        print(report.progress(results[-1]), file=sys.stderr, flush=True)
    notes = list(module.notes()) if hasattr(module, "notes") and not arguments.cells else []
    return {"cells": results, "notes": notes, "machine": machine.describe()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", default=GROUPS, help=f"any of {', '.join(GROUPS)} (default: all)")
    parser.add_argument("--cells", default="", help="only cells whose 'op workload' matches this regular expression")
    parser.add_argument("--contenders", default="", help="beside jragged, only contenders that match this one")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the rows of the four workloads")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--results", type=Path, help="a JSON file of results, in which the groups run are replaced")
    parser.add_argument(
        "--write-docs",
        action="store_true",
        help="write benchmarks/RESULTS.md and docs/performance.md, and print headlines",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - {*GROUPS, "none"}:
        parser.error(f"there is no group {unknown.pop()!r}")
    warnings.simplefilter("ignore")
    results = json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else {}
    for group in (group for group in GROUPS if group in arguments.groups):
        if (found := _run(group, arguments)) is not None:
            results[group] = found
            if arguments.results:
                arguments.results.write_text(json.dumps(results))
    results = {group: results[group] for group in GROUPS if group in results}
    print(report.tables(results))
    if arguments.write_docs:
        if "ops" not in results:
            parser.error("--write-docs needs the group ops, from this run or from --results")
        pages.write(results)
        print(f"\n{summary.headlines(results)}")


if __name__ == "__main__":
    main()
