"""`python -m benchmarks --device`: checks every op on JAX's default device, and times it beside peers there."""

from __future__ import annotations

import dataclasses
import importlib.util
import re
import sys
from collections.abc import Iterator

import jax

from benchmarks import agreement, gradients, machine, ops, tuned
from benchmarks.harness import FAILED, Cell, brief, measure
from benchmarks.results import Result, milliseconds, table

_COLUMNS = ("jragged checked", "jragged", "jax.ops", "torch")
# The other contenders run on the host, or are jragged with settings that matter only there.
_ON_THE_DEVICE = r"jragged( checked.*| tuned)?|jax\.ops.*|lax\..*|padded (JAX|torch)|torch.*"


def _check(pattern: str) -> Iterator[str]:
    """Runs the checks that match, and yields each failure."""
    chosen = {name: check for name, check in agreement.checks().items() if re.search(pattern, name)}
    passed = 0
    for i, (name, check) in enumerate(chosen.items(), 1):
        print(f"{i}/{len(chosen)} {name}", file=sys.stderr, flush=True)
        try:
            check()
            passed += 1
        except Exception as error:
            yield f"{FAILED}: {name}: {brief(error)}"
        if i % 50 == 0:
            jax.clear_caches()  # Each compiled program holds memory maps, and a process may have only so many.
    print(f"{passed} of {len(chosen)} checks passed.")


def _cells(scale: float) -> Iterator[Cell]:
    yield from ops.cells(scale)
    yield from gradients.cells(scale)
    yield from tuned.cells(scale)
    if importlib.util.find_spec("torch") is None:
        print("Leaving out PyTorch, and the timings of layers: torch is not installed.")
        return
    import torch

    from benchmarks import layers

    torch.set_float32_matmul_precision("highest")
    yield from layers.layers()


def _time(pattern: str, scale: float, rounds: int) -> Iterator[Result]:
    for cell in _cells(scale):
        if re.search(pattern, f"{cell.op} {cell.workload}"):
            print(f"Timing {cell.op}, {cell.workload}", file=sys.stderr, flush=True)
            cell.contenders = [c for c in cell.contenders if re.fullmatch(_ON_THE_DEVICE, c.name)]
            timings = {name: dataclasses.asdict(t) for name, t in measure(cell, rounds, keep_going=True).items()}
            yield {"op": cell.op, "workload": cell.workload, "timings": timings}


def _row(cell: Result) -> list[str]:
    others = {name: milliseconds(cell, name) for name in cell["timings"] if name not in _COLUMNS}
    rest = "; ".join(f"{name} {time}" for name, time in others.items() if time != "–")
    return [cell["op"], cell["workload"], *(milliseconds(cell, name) for name in _COLUMNS), rest]


def run(pattern: str, scale: float, rounds: int) -> int:
    """Prints the report for the checks and cells that match `pattern`. Returns 1 if jragged failed any."""
    print(machine.describe())
    if jax.default_backend() == "cpu":
        print('JAX found no GPU or TPU, so this runs on the CPU. Install "jax[cuda13]" or "jax[tpu]" to use one.')
    # By default JAX multiplies float32 in TF32 on a GPU and in bfloat16 on a TPU, and PyTorch does neither.
    with jax.default_matmul_precision("highest"):
        failures = list(_check(pattern))
        cells = list(_time(pattern, scale, rounds))
    print("\nThe best time in milliseconds, until the device has finished. Each result was checked first.")
    print(f"\n{table(['op', 'workload', *_COLUMNS, 'others'], map(_row, cells))}\n")
    for cell in cells:
        for name, timing in cell["timings"].items():
            if timing["unable"].startswith(FAILED) and name.startswith("jragged"):
                failures.append(timing["unable"])
            elif timing["unable"].startswith(FAILED):
                print(f"A peer {timing['unable']}")
    print("\n".join(failures) or "jragged passed everything.")
    return int(bool(failures))
