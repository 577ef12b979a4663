"""The launches and bytes of the tuned segment kernels, and their budgets.

XLA's compiler counts the launches, and the bytes of its own kernels. It cannot see into PTX, so those kernels' bytes
are what their threads request in the test suite's emulator, on a sample of the rows.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import jragged as jrg
from benchmarks.accelerator import h100
from benchmarks.accelerator.cases import Case, case
from benchmarks.pages import ROOT
from benchmarks.workloads import NAMES

sys.path += [str(ROOT / "tests"), str(ROOT / "tests" / "tuned")]
emulator, platforms = map(importlib.import_module, ("emulator", "platforms"))


class Cost(NamedTuple):
    """Launches, and the bytes requested over the least, under `jragged.checked`."""

    launches: int
    traffic: float


BUDGETS = {
    "sum": Cost(5, 1.3),
    "max": Cost(5, 1.3),
    "mean": Cost(5, 1.3),
    "cumsum": Cost(6, 1.7),
    "softmax": Cost(7, 2.2),
    "softmax and gradient": Cost(12, 2.2),
    "embedding_bag": Cost(8, 1.4),
}
CELLS = [(job, name) for job in BUDGETS for name in NAMES]

_SAMPLE = 0.1


def _least(job: str, programs: Case) -> int:
    """The bytes of the inputs and outputs. A bag counts each row that it looks up, in place of its table."""
    function, *operands = programs.ours
    arrays = jax.tree.leaves([operands, jax.eval_shape(function, *operands)])
    total = sum(array.size * array.dtype.itemsize for array in arrays)
    if job == "embedding_bag":
        rows, ids = operands
        total += (ids.capacity - len(rows)) * rows.shape[1] * rows.dtype.itemsize
    return total


def _requested(programs: Case) -> int:
    def concrete(operand: Any) -> Any:
        return np.ones(operand.shape, operand.dtype) if isinstance(operand, jax.ShapeDtypeStruct) else operand

    function, *operands = programs.ours
    with emulator.emulating() as running, platforms.as_on("gpu", "tuned"):
        jax.block_until_ready(jax.jit(jrg.checked(function))(*map(concrete, operands)))
    assert running.requested, "no PTX kernel ran"
    return sum(running.requested)


def cost(job: str, name: str) -> Cost:
    """What `job` takes on the workload `name`."""
    whole = case(job, name)
    function, *operands = whole.ours
    with jrg.options(kernels="tuned"):
        work = h100.count(jrg.checked(function), *operands).work
    share_of_xla = work.bytes / _least(job, whole)
    # The items of the other workloads become 128 times as large in a bag.
    sample = case(job, name, _SAMPLE / 50 if job == "embedding_bag" and name != "wide" else _SAMPLE)
    return Cost(work.launches, share_of_xla + _requested(sample) / _least(job, sample))


def overruns(job: str, found: Cost) -> Iterator[str]:
    """A phrase for each way in which `job` passes its budget."""
    for what, amount, limit in zip(("launches", "times the least bytes"), found, BUDGETS[job], strict=True):
        if amount > limit:
            yield f"{round(amount, 2)} {what}, over {limit}"
