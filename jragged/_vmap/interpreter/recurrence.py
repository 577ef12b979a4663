"""`lax.scan` along the row.

The buffer is cut into equal lanes that advance together, and a lane's carry restarts at each row. So the work is the
capacity for any lengths, and every loop has a static length and so a reverse derivative.

A row that a cut divides is rotated, as in McNaughton's wrap-around rule: its first items open the later lane, and its
last items close the earlier one. If no row is longer than a lane, one part ends before the other begins. In between,
the row's carry is parked.

`max_length` says how many lanes fit. Without it, the program holds a few loops and runs the widest that fits. A GPU
waits for the host once to choose, where a loop that followed the longest row would wait at every step.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _fuse, _kernels as K
from jragged._core.keys import moved
from jragged._vmap import sizes
from jragged._vmap.interpreter.batch import Batch, Slots
from jragged._vmap.interpreter.equations import Equation, uses_length
from jragged._vmap.interpreter.evaluation import interpret
from jragged._vmap.interpreter.values import Value, stored, varying

# More lanes than this leave a CPU's cache. An accelerator pays for each step, and so takes all that it can get.
_LANES_ON_CPU = 256
_ROWS_IN_A_LANE = 8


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
    return moved(lambda a: K.gather(a, index, unique=unique), array)


def _choose(lanes: Array, these: Sequence[Array], others: Sequence[Array]) -> list[Array]:
    return [jnp.where(K.column(lanes, other), this, other) for this, other in zip(these, others, strict=True)]


def _run(plan: _Lanes, eqn: Equation, capacity: int, batch: Batch, offsets: Array, *operands: list[Value]) -> Any:
    """Each row's last carry, and each slot's outputs."""
    constants, start, xs = operands
    reverse, steps = eqn.params["reverse"], max(plan.steps, 1)
    begins, counts = offsets[:-1], jnp.diff(offsets)
    turns = jnp.maximum((offsets[1:] - 1) // steps * steps - begins, 0)  # How many of a row's slots lie before a cut.

    def rotated(row: Array, position: Array, sign: int) -> Array:
        """The slot that is read at a position of the lanes laid end to end, or with sign 1 the reverse. -1 is none."""
        begin, count, turn = (K.gather(array, row) for array in (begins, counts, turns))
        return jnp.where(row >= 0, begin + (position - begin + sign * turn) % jnp.maximum(count, 1), -1)

    rows = K.keep_live(K.row_ids(offsets, capacity), offsets[-1], -1)
    position = K.iota(plan.lanes)[None] * plan.steps + K.iota(plan.steps)[:, None]
    row = K.gather(rows + 1, jnp.where(position < offsets[-1], position, -1)) - 1
    slot, is_cut = rotated(row, position, -1), K.gather(turns, row) > 0
    first, last = (offsets[1:] - 1, begins) if reverse else (begins, offsets[1:] - 1)
    restarts = (slot == K.gather(first, row)) | (slot < 0)
    resumes, parks = (is_cut & (position == K.gather(end, row)) for end in (first, last))
    live = slot >= 0 if batch.active is None else K.gather(batch.active, row)
    # Everything is gathered before the loop: a gather inside would have a gradient as large as its table in each step.
    per_row = jax.tree.map(lambda array: _take(array, row), (batch.lengths, [x for x in constants + start if x.mapped]))
    items = jax.tree.map(lambda array: _take(array, slot, unique=True), xs)

    def advance(carries: tuple[list[Array], list[Array]], now: Any) -> tuple[Any, list[Array]]:
        (carry, parked), ((restarts, resumes, parks), live, (lengths, mapped), items) = carries, now
        lanes = dataclasses.replace(
            batch, lengths=lengths, offsets={}, kept=live, chosen=None, contributing=None, nrows=plan.lanes
        )
        supply = iter(mapped)
        own, fresh = ([next(supply) if x.mapped else x for x in group] for group in (constants, start))
        carry = _choose(resumes, [jnp.roll(array, 1 if reverse else -1, 0) for array in parked], carry)
        carry = _choose(restarts, [stored(lanes, x).data for x in fresh], carry)
        state = [Value(array, x.shape, True) for array, x in zip(carry, fresh, strict=True)]
        found = [stored(lanes, x).data for x in interpret(lanes, eqn.params["jaxpr"], [*own, *state, *items])]
        return (found[: len(carry)], _choose(parks, found[: len(carry)], parked)), found

    blank = varying([jnp.zeros((plan.lanes, *sizes.unit(x.shape)), x.dtype) for x in start], offsets)
    schedule = (restarts, resumes, parks), live, per_row, items
    _, found = lax.scan(advance, (blank, blank), schedule, reverse=reverse, unroll=eqn.params["unroll"])
    found = [array.reshape(plan.steps * plan.lanes, *array.shape[2:]) for array in found]
    lane, time = jnp.divmod(rotated(rows, K.iota(capacity), 1), steps)
    place = jnp.where(rows >= 0, time * plan.lanes + lane, -1)
    ends = K.keep(counts > 0, K.gather(place, last), -1)
    return [_take(array, ends if i < len(start) else place, unique=True) for i, array in enumerate(found)]


def _run_widest(widest: int, eqn: Equation, capacity: int, batch: Batch, offsets: Array, *operands: list[Value]) -> Any:
    """`_run` by the widest plan of at most `widest` lanes that the rows fit."""
    plans = _plans(widest, capacity)
    loops = [functools.partial(_run, plan, eqn, capacity) for plan in plans]
    if len(plans) == 1:
        return loops[0](batch, offsets, *operands)
    fits = [jnp.diff(offsets).max() <= plan.steps for plan in plans]
    # Without remat the gradient would allocate the saved values of every loop, and not just of the one that runs.
    return lax.switch(jnp.argmax(jnp.stack(fits)), [jax.checkpoint(loop) for loop in loops], batch, offsets, *operands)


def _on_all_rows(
    batch: Batch, eqn: Equation, slots: Slots, longest: int | None, *given: Sequence[Value]
) -> list[Array]:
    """Each row's last carry, and each slot's outputs, `given` the constants, the first carry and the items."""
    # Were a value to begin varying over a shard_map inside a branch, devices would wait for each other's gradients.
    operands = varying((batch, slots.offsets, *map(list, given)))
    start, widest = given[1], batch.nrows // _ROWS_IN_A_LANE
    if longest is not None:
        plan = _plan(min(slots.capacity // max(longest, 1), batch.nrows), slots.capacity)
        found = _run(plan, eqn, slots.capacity, *operands)
    elif widest <= _LANES_ON_CPU:
        found = _run_widest(widest, eqn, slots.capacity, *operands)
    else:
        narrow, wide = (functools.partial(_run_widest, lanes, eqn, slots.capacity) for lanes in (_LANES_ON_CPU, widest))
        found = lax.platform_dependent(*operands, cpu=narrow, default=wide)
    is_empty = slots.offsets[1:] == slots.offsets[:-1]
    carry = [
        jnp.where(K.column(is_empty, data), stored(batch, x).data, data) for x, data in zip(start, found, strict=False)
    ]
    return carry + found[len(carry) :]


def _definition(eqn: Equation, longest: int | None, scan: K.Recurrence, offsets: Array, *arrays: Array) -> list[Array]:
    """That of the kernel."""
    values, a, b = [Value(x, x.shape[1:], True) for x in arrays], scan.constants, scan.constants + scan.carries
    eqn, batch = eqn.with_params(jaxpr=scan.body, reverse=scan.reverse), Batch({}, {}, nrows=scan.nrows)
    return _on_all_rows(batch, eqn, Slots(scan.capacity, offsets, None), longest, values[:a], values[a:b], values[b:])


def scan_along_rows(
    batch: Batch, eqn: Equation, constants: Sequence[Value], start: Sequence[Value], xs: Sequence[Value]
) -> list[Value]:
    """The results of a scan whose length is a row's, and whose body has no length axis."""
    slots, count = batch.slots(eqn.params["length"]), len(start)
    items = [Value(jnp.squeeze(stored(batch, x, 0).data, 1), x.shape[1:], True) for x in xs]
    body, longest = eqn.params["jaxpr"], batch.longest(eqn.params["length"])
    is_plain = batch.fuses and batch.chosen is None and slots.capacity and not any(map(uses_length, body.eqns))
    if is_plain and not body.effects and _fuse.is_small_function(body):
        counts = len(constants), count, eqn.params["reverse"], batch.nrows, slots.capacity
        arrays = [stored(batch, x).data for x in (*constants, *start)] + [x.data for x in items]
        found = K.recurrence(
            K.Recurrence(body, *counts, functools.partial(_definition, eqn, longest)), slots.offsets, *arrays
        )
    else:
        found = _on_all_rows(batch, eqn, slots, longest, constants, start, items)
    carry = [Value(data, x.shape, True) for x, data in zip(start, found, strict=False)]
    outputs = zip(found[count:], eqn.results[count:], strict=True)
    return carry + [Value(data[:, None], out.shape, True, (0,)) for data, out in outputs]
