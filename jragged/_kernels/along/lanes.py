"""A scan along each row by any function, in JAX.

The buffer is cut into equal lanes that advance together, and a lane's carry restarts at each row. So the work is the
capacity for any lengths, and every loop has a static length and so a reverse derivative.

A row that a cut divides is rotated, as in McNaughton's wrap-around rule: its first items open the later lane, and its
last items close the earlier one. If no row is longer than a lane, one part ends before the other begins. In between,
the row's carry is parked.

A bound on the rows says how many lanes fit. Without it, the program holds a few loops and runs the widest that fits. A
GPU waits for the host once to choose, where a loop that followed the longest row would wait at every step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._core.keys import moved
from jragged._core.lowering import varying
from jragged._kernels.along.segments import row_ids
from jragged._kernels.moving.gather import gather
from jragged._kernels.slots import column, iota, keep, keep_live

# More lanes than this leave a CPU's cache. An accelerator pays for each step, and so takes all that it can get.
_LANES_ON_CPU = 256
_ROWS_IN_A_LANE = 8


class Operands(NamedTuple):
    """Those of a scan, as pytrees: what all rows share, an entry for each row, and an item for each slot."""

    shared: Any
    rows: Any
    items: Any


class Scan(NamedTuple):
    """What is static about a scan.

    Attributes:
        step: `step(operands, live, restart)` gives the lanes' next carry, followed by their outputs. The operands have
            an entry or an item for each lane, and `restart(start)` gives the present carry.
        carry: The types of one row's carry.
    """

    step: Callable[[Operands, Array, Callable[[Sequence[Array]], list[Array]]], list[Array]]
    carry: Sequence[Any]
    capacity: int
    reverse: bool
    unroll: int = 1


class _Lanes(NamedTuple):
    lanes: int
    steps: int


def _plan(lanes: int, capacity: int) -> _Lanes:
    return _Lanes(max(lanes, 1), -(-capacity // max(lanes, 1)))


def _plans(widest: int, capacity: int) -> list[_Lanes]:
    """The loops to choose from, widest first, each narrower by the same factor. The last fits any rows."""
    count = 2 if widest <= _LANES_ON_CPU else 3
    widths = [int(widest ** (i / count)) for i in range(count, 0, -1)]
    return [*(_plan(lanes, capacity) for lanes in widths if lanes > 2), _plan(1, capacity)]


def _take(array: Array, index: Array, *, unique: bool = False) -> Array:
    return moved(lambda a: gather(a, index, unique=unique), array)


def _choose(lanes: Array, these: Sequence[Array], others: Sequence[Array]) -> list[Array]:
    return [jnp.where(column(lanes, other), this, other) for this, other in zip(these, others, strict=True)]


def _run(plan: _Lanes, scan: Scan, offsets: Array, operands: Operands) -> Any:
    """Each row's last carry, and each slot's outputs."""
    capacity, reverse, count, steps = scan.capacity, scan.reverse, len(scan.carry), max(plan.steps, 1)
    begins, counts = offsets[:-1], jnp.diff(offsets)
    turns = jnp.maximum((offsets[1:] - 1) // steps * steps - begins, 0)  # How many of a row's slots lie before a cut.

    def rotated(row: Array, position: Array, sign: int) -> Array:
        """The slot that is read at a position of the lanes laid end to end, or with sign 1 the reverse. -1 is none."""
        begin, length, turn = (gather(array, row) for array in (begins, counts, turns))
        return jnp.where(row >= 0, begin + (position - begin + sign * turn) % jnp.maximum(length, 1), -1)

    rows = keep_live(row_ids(offsets, capacity), offsets[-1], -1)
    position = iota(plan.lanes)[None] * plan.steps + iota(plan.steps)[:, None]
    row = gather(rows + 1, jnp.where(position < offsets[-1], position, -1)) - 1
    slot, is_cut = rotated(row, position, -1), gather(turns, row) > 0
    first, last = (offsets[1:] - 1, begins) if reverse else (begins, offsets[1:] - 1)
    restarts = (slot == gather(first, row)) | (slot < 0)
    resumes, parks = (is_cut & (position == gather(end, row)) for end in (first, last))
    # Everything is gathered before the loop: a gather inside would have a gradient as large as its table in each step.
    per_row = jax.tree.map(lambda array: _take(array, row), operands.rows)
    items = jax.tree.map(lambda array: _take(array, slot, unique=True), operands.items)

    def advance(carries: tuple[list[Array], list[Array]], now: Any) -> tuple[Any, list[Array]]:
        (carry, parked), ((restarts, resumes, parks), live, per_row, items) = carries, now
        carry = _choose(resumes, [jnp.roll(array, 1 if reverse else -1, 0) for array in parked], carry)
        found = scan.step(
            Operands(operands.shared, per_row, items), live, lambda start: _choose(restarts, start, carry)
        )
        return (found[:count], _choose(parks, found[:count], parked)), found

    blank = varying([jnp.zeros((plan.lanes, *x.shape), x.dtype) for x in scan.carry], offsets)
    schedule = (restarts, resumes, parks), slot >= 0, per_row, items
    _, found = lax.scan(advance, (blank, blank), schedule, reverse=reverse, unroll=scan.unroll)
    found = [array.reshape(plan.steps * plan.lanes, *array.shape[2:]) for array in found]
    lane, time = jnp.divmod(rotated(rows, iota(capacity), 1), steps)
    place = jnp.where(rows >= 0, time * plan.lanes + lane, -1)
    ends = keep(counts > 0, gather(place, last), -1)
    return [_take(array, ends if i < count else place, unique=True) for i, array in enumerate(found)]


def _run_widest(widest: int, scan: Scan, offsets: Array, operands: Operands) -> Any:
    """`_run` by the widest plan of at most `widest` lanes that the rows fit."""
    plans = _plans(widest, scan.capacity)
    loops = [functools.partial(_run, plan, scan) for plan in plans]
    if len(plans) == 1:
        return loops[0](offsets, operands)
    fits = [jnp.diff(offsets).max() <= plan.steps for plan in plans]
    # Without remat the gradient would allocate the saved values of every loop, and not just of the one that runs.
    return lax.switch(jnp.argmax(jnp.stack(fits)), [jax.checkpoint(loop) for loop in loops], offsets, operands)


def scan_in_lanes(scan: Scan, offsets: Array, operands: Operands, longest: int | None) -> list[Array]:
    """Each row's last carry, which is zero if the row is empty, and each slot's outputs. No row exceeds `longest`."""
    # Were a value to begin varying over a shard_map inside a branch, devices would wait for each other's gradients.
    given, nrows = varying((offsets, operands)), offsets.shape[0] - 1
    if longest is not None:
        return _run(_plan(min(scan.capacity // max(longest, 1), nrows), scan.capacity), scan, *given)
    widest = nrows // _ROWS_IN_A_LANE
    if widest <= _LANES_ON_CPU:
        return _run_widest(widest, scan, *given)
    narrow, wide = (functools.partial(_run_widest, lanes, scan) for lanes in (_LANES_ON_CPU, widest))
    return lax.platform_dependent(*given, cpu=narrow, default=wide)
