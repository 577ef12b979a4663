"""The ops as each other library's users would write them.

Each module has `contenders(op, workload)`. A library that is not installed is left out.
"""

from __future__ import annotations

import importlib

from benchmarks.harness import Contender
from benchmarks.workloads import Workload

K = 4
"""The k of top_k."""


def contenders(op: str, w: Workload) -> list[Contender]:
    """Every installed peer's way to do `op`."""
    found = []
    for name in ("in_jax", "in_numpy", "in_padded_numpy", "in_torch", "in_awkward", "in_arrow"):
        try:
            found += importlib.import_module(f"benchmarks.peers.{name}").contenders(op, w)
        except ModuleNotFoundError:
            continue
    return found
