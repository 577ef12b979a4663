"""How time and memory grow with ten times the rows, and what one very long row costs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.groups import ops
from benchmarks.harness import Cell, Contender, jitted, measure
from benchmarks.peers.in_jax import extras
from benchmarks.workloads import NAMES, Workload, over, workload

OPS = ("sum", "argmax", "softmax", "cumsum", "sort", "take", "filter")


def _cost(op: str, w: Workload) -> tuple[float, float, float]:
    """Seconds, the limit's seconds, and the bytes of the compiled program's operands, results and temporaries."""
    function, operands = ops.ours(op, w), (w.x, *extras(op, w))
    limit = jnp.sum if op in ops.PER_ROW else lambda v: v * 2
    contenders = [
        Contender("jragged", lambda: jitted(function, *operands), "ours", None),
        Contender("limit", lambda: jitted(limit, w.x.values), "reference", None),
    ]
    timings = measure(Cell(op, w.name, contenders, lambda _: None))
    memory: Any = jax.jit(function).lower(*operands).compile().memory_analysis()
    total = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return timings["jragged"].best, timings["limit"].best, total


def cells() -> Iterator[Cell]:
    long = over("one row of 10⁶ among 10⁵ of 1", np.insert(np.ones(100_000, int), 50_000, 1_000_000))
    even = over("even rows", np.full(100_000, 11))
    for op in (*ops.SEGMENT_OPS, "sort", "top_k", "take", "filter", "concatenate", "categorical"):
        contenders = [
            Contender("jragged", lambda op=op: jitted(ops.ours(op, long), long.x, *extras(op, long)), "ours"),
            Contender("even rows", lambda op=op: jitted(ops.ours(op, even), even.x, *extras(op, even)), read=None),
        ]
        yield Cell(op, long.name, contenders, ops.checker(op, long), 1 / 3)


def notes() -> Iterator[str]:
    yield "Growth with ten times the rows, as time / the limit's time / memory:"
    yield ""
    yield f"| | {' | '.join(OPS)} |"
    yield "|---" * (len(OPS) + 1) + "|"
    for name in NAMES:
        small, large = (np.array([_cost(op, workload(name, scale)) for op in OPS]) for scale in (1, 10))
        yield f"| {name} | {' | '.join(' / '.join(f'{n:.0f}' for n in row) for row in large / small)} |"
