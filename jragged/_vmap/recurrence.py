"""`lax.scan` along the row.

Whole rows are dealt out, in order, to lanes that advance together, and a lane's carry restarts at each row. With `k`
lanes the loop has `2 * capacity / k` steps, which is enough if no row is longer than half of that. So the work is at
most twice the capacity for any lengths, and every loop has a static length and so a reverse derivative.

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

from jragged import _kernels as K
from jragged._vmap import sizes
from jragged._vmap.batch import Batch, moved
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter import interpret
from jragged._vmap.steps import Step
from jragged._vmap.values import Value, stored, varying

# More lanes than this leave a CPU's cache. An accelerator pays for each step, and so takes all that it can get.
_LANES_ON_CPU = 256
_ROWS_IN_A_LANE = 8


class _Plan(NamedTuple):
    lanes: int
    steps: int

    def bounds(self, offsets: Array, capacity: int) -> Array:
        """Lane `i` takes the slots from entry `i` to entry `i + 1`: the rows that begin in its share of the buffer."""
        shares = K.iota(self.lanes + 1) * -(-capacity // self.lanes)
        return offsets[jnp.minimum(jnp.searchsorted(offsets, shares, method="scan_unrolled"), len(offsets) - 1)]


def _bounded_plan(batch: Batch, longest: int, capacity: int) -> _Plan:
    lanes = max(min(capacity // max(longest, 1), batch.nrows), 1)
    return _Plan(lanes, min(-(-capacity // lanes) + max(longest, 1), capacity))


def _plans(widest: int, capacity: int) -> list[_Plan]:
    """The loops to choose from, widest first, each narrower by the same factor. The last fits any rows."""
    count = 2 if widest <= _LANES_ON_CPU else 3
    widths = [int(widest ** (i / count)) for i in range(count, 0, -1)]
    return [*(_Plan(lanes, 2 * -(-capacity // lanes)) for lanes in widths if lanes > 2), _Plan(1, capacity)]


def _take(array: Array, index: Array, *, unique: bool = False) -> Array:
    return moved(lambda a: K.gather(a, index, unique=unique), array)


def _run(plan: _Plan, step: Step, capacity: int, batch: Batch, offsets: Array, *operands: list[Value]) -> Any:
    """Each row's last carry, and each slot's outputs."""
    constants, start, xs = operands
    reverse, bounds = step.params["reverse"], plan.bounds(offsets, capacity)
    slot = bounds[None, :-1] + K.iota(plan.steps)[:, None]
    slot = jnp.where(slot < bounds[None, 1:], slot, -1)
    row = K.gather(K.row_ids(offsets, capacity) + 1, slot) - 1
    first, last = (offsets[1:] - 1, offsets[:-1]) if reverse else (offsets[:-1], offsets[1:] - 1)
    restarts = (slot == K.gather(first, row)) | (slot < 0)
    live = slot >= 0 if batch.active is None else K.gather(batch.active, row)
    # Everything is gathered before the loop: a gather inside would have a gradient as large as its table in each step.
    per_row = jax.tree.map(lambda array: _take(array, row), (batch.lengths, [x for x in constants + start if x.mapped]))
    items = jax.tree.map(lambda array: _take(array, slot, unique=True), xs)

    def advance(carry: list[Array], now: Any) -> tuple[list[Array], list[Array]]:
        restarts, live, (lengths, mapped), items = now
        lanes = dataclasses.replace(batch, lengths=lengths, offsets={}, kept=live, chosen=None, nrows=plan.lanes)
        supply = iter(mapped)
        own, fresh = ([next(supply) if x.mapped else x for x in group] for group in (constants, start))
        state = [
            Value(jnp.where(K.column(restarts, old), stored(lanes, new).data, old), new.shape, True)
            for old, new in zip(carry, fresh, strict=True)
        ]
        found = [stored(lanes, x).data for x in interpret(lanes, step.params["jaxpr"], [*own, *state, *items])]
        return found[: len(carry)], found

    blank = varying([jnp.zeros((plan.lanes, *sizes.unit(x.shape)), x.dtype) for x in start], offsets)
    _, found = lax.scan(advance, blank, (restarts, live, per_row, items), reverse=reverse, unroll=step.params["unroll"])
    found = [array.reshape(plan.steps * plan.lanes, *array.shape[2:]) for array in found]
    lane = K.expand(K.iota(plan.lanes), bounds, capacity)
    place = K.keep_live(K.positions(bounds, capacity) * plan.lanes + lane, offsets[-1], -1)
    ends = K.keep(offsets[1:] > offsets[:-1], K.gather(place, last), -1)
    return [_take(array, ends if i < len(start) else place, unique=True) for i, array in enumerate(found)]


def _run_widest(widest: int, step: Step, capacity: int, batch: Batch, offsets: Array, *operands: list[Value]) -> Any:
    """`_run` by the widest plan of at most `widest` lanes that the rows fit."""
    plans = _plans(widest, capacity)
    loops = [functools.partial(_run, plan, step, capacity) for plan in plans]
    if len(plans) == 1:
        return loops[0](batch, offsets, *operands)
    fits = [jnp.diff(plan.bounds(offsets, capacity)).max() <= plan.steps for plan in plans]
    # Without remat the gradient would allocate the saved values of every loop, and not just of the one that runs.
    return lax.switch(jnp.argmax(jnp.stack(fits)), [jax.checkpoint(loop) for loop in loops], batch, offsets, *operands)


def scan_along_rows(
    batch: Batch, step: Step, constants: Sequence[Value], start: Sequence[Value], xs: Sequence[Value]
) -> list[Value]:
    """The results of a scan whose length is a row's."""
    if any(x.axes for x in (*constants, *start)):
        raise NoRuleError("the body of a scan along the row cannot use or carry a whole row. Pass it in xs")
    slots, count = batch.slots(step.params["length"]), len(start)
    items = [Value(jnp.squeeze(stored(batch, x, 0).data, 1), x.shape[1:], True) for x in xs]
    # Were a value to begin varying over a shard_map inside a branch, devices would wait for each other's gradients.
    operands = varying((batch, slots.offsets, list(constants), list(start), items))
    widest = batch.nrows // _ROWS_IN_A_LANE
    if (longest := batch.longest(step.params["length"])) is not None:
        found = _run(_bounded_plan(batch, longest, slots.capacity), step, slots.capacity, *operands)
    elif widest <= _LANES_ON_CPU:
        found = _run_widest(widest, step, slots.capacity, *operands)
    else:
        narrow, wide = (
            functools.partial(_run_widest, lanes, step, slots.capacity) for lanes in (_LANES_ON_CPU, widest)
        )
        found = lax.platform_dependent(*operands, cpu=narrow, default=wide)
    is_empty = slots.offsets[1:] == slots.offsets[:-1]
    carry = [
        Value(jnp.where(K.column(is_empty, data), stored(batch, x).data, data), x.shape, True)
        for x, data in zip(start, found, strict=False)
    ]
    outputs = zip(found[count:], step.results[count:], strict=True)
    return carry + [Value(data[:, None], out.shape, True, (0,)) for data, out in outputs]
