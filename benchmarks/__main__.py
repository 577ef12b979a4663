"""Runs the benchmarks on JAX's default backend and prints their tables.

With --device it checks every op on a GPU or TPU and times it there. With --accelerator it needs no such device, and
prints what XLA's GPU compiler makes of each op.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib
import json
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import jax

from benchmarks import machine, pages, report, summary
from benchmarks.device import command
from benchmarks.harness import ROUNDS, measure

GROUPS = (
    *("ops", "widths", "gradients", "fusion", "verbs", "jobs", "layers", "row_functions", "models", "sequences"),
    *("minilm", "language_model", "files", "exploration", "latency", "scaling"),
)


_SCALED = ("ops", "widths", "gradients", "fusion", "verbs")


def _run(group: str, arguments: argparse.Namespace) -> dict[str, Any] | None:
    try:
        module = importlib.import_module(f"benchmarks.groups.{group}")
    except ModuleNotFoundError as error:
        print(f'Leaving out {group}: it needs {error.name}. Run: pip install ".[bench]"', file=sys.stderr)
        return None
    results = []
    for cell in module.cells(arguments.scale) if group in _SCALED else module.cells():
        if not re.search(arguments.cells, f"{cell.op} {cell.workload}"):
            continue
        cell.contenders = [c for c in cell.contenders if c.role == "ours" or re.search(arguments.contenders, c.name)]
        timings = {name: dataclasses.asdict(timing) for name, timing in measure(cell, arguments.rounds).items()}
        results.append({"op": cell.op, "workload": cell.workload, "target": cell.target, "timings": timings})
        print(report.progress(results[-1]), file=sys.stderr, flush=True)
    notes = list(module.notes()) if hasattr(module, "notes") and not arguments.cells else []
    return {"cells": results, "notes": notes, "machine": machine.describe()}


def _for_accelerators(arguments: argparse.Namespace) -> int:
    # JAX reads these settings when it first looks for devices.
    if arguments.accelerator:
        jax.config.update("jax_platforms", "cpu")  # The CUDA plugin is then loaded, but looks for no driver.
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"  # XLA logs errors for the padded programs that would not fit.
        from benchmarks.accelerator.report import run

        return run(arguments.cells, arguments.write_docs)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share the device.
    tasks = functools.partial(command.all_tasks, arguments.scale, arguments.rounds)
    return command.run(tasks, arguments.cells, arguments.deadline, arguments.processes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", default=GROUPS, help=f"any of {', '.join(GROUPS)} (default: all)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--device", action="store_true", help="check and time the ops on JAX's default device")
    mode.add_argument("--accelerator", action="store_true", help="count launches and bytes, compiling for an H100")
    parser.add_argument("--cells", default="", help="only cells whose 'op workload' matches this regular expression")
    parser.add_argument("--contenders", default="", help="beside jragged, only contenders that match this one")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the rows of the four workloads")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument(
        "--deadline", type=float, default=command.DEADLINE, help="with --device, the seconds to run for"
    )
    parser.add_argument("--processes", type=int, help="with --device, how many to use (default: as many as fit)")
    parser.add_argument("--results", type=Path, help="a JSON file of results, in which the groups run are replaced")
    parser.add_argument(
        "--write-docs",
        action="store_true",
        help="write benchmarks/RESULTS.md and docs/performance.md; with --accelerator, benchmarks/COUNTS.md",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - {*GROUPS, "none"}:
        parser.error(f"there is no group {unknown.pop()!r}")
    is_timed = not arguments.accelerator and not arguments.device
    if jax.config.read("jax_enable_x64") and is_timed and not {*arguments.groups} <= {"ops", "fusion", "none"}:
        parser.error("only the groups ops and fusion run in float64")
    warnings.simplefilter("ignore")
    if arguments.accelerator and arguments.write_docs and arguments.cells:
        parser.error("--write-docs writes the whole table, so it takes no --cells")
    if arguments.accelerator or arguments.device:
        sys.exit(_for_accelerators(arguments))
    results = json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else {}
    for group in (group for group in GROUPS if group in arguments.groups):
        if (found := _run(group, arguments)) is not None:
            results[group + report.IN_FLOAT64 * jax.config.read("jax_enable_x64")] = found
            if arguments.results:
                arguments.results.write_text(json.dumps(results))
    results = {group: results[group] for group in report.TITLES if group in results}
    print(report.tables(results))
    if arguments.write_docs:
        if "ops" not in results:
            parser.error("--write-docs needs the group ops, from this run or from --results")
        pages.write(results)
        print(f"\n{summary.headlines(results)}")


if __name__ == "__main__":
    main()
