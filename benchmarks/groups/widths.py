"""The ops along rows on items of other widths than the *wide* workload's, beside `jax.ops`."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.groups import ops
from benchmarks.harness import Cell
from benchmarks.workloads import over, workload

WIDTHS = (3, 24, 48, 100)


def cells(scale: float = 1) -> Iterator[Cell]:
    for width in WIDTHS:
        w = over(f"{width} features", workload("wide", scale).lengths, width)
        for op in ops.SEGMENT_OPS:
            cell = ops.cell(op, w)
            # On the wide workload, `jax.ops` is the fastest peer for all of these but cumsum.
            cell.contenders = [c for c in cell.contenders if c.name in ("jragged", "jax.ops", "NumPy loop", "torch")]
            yield cell
