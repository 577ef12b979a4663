"""`lax.scan` along the row, whose body has no length axis."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from jragged import _fuse, _kernels as K
from jragged._core.kernel_sets import Spec
from jragged._kernels.along import lanes
from jragged._vmap import sizes
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.equations import Equation, uses_length
from jragged._vmap.interpreter.evaluation import interpret
from jragged._vmap.interpreter.values import Value, stored


def _in_lanes(
    batch: Batch, eqn: Equation, constants: Sequence[Value], start: Sequence[Value], items: Sequence[Value]
) -> list[Array]:
    """Each row's last carry, and each slot's outputs, for any body."""
    slots, given = batch.slots(eqn.params["length"]), [*constants, *start]

    def step(operands: lanes.Operands, live: Array, restart: Callable[..., list[Array]]) -> list[Array]:
        (whole, shared), (lengths, active, mapped) = operands.shared, operands.rows
        live = live if active is None else active
        own = dataclasses.replace(
            whole, lengths=lengths, offsets={}, kept=live, chosen=None, contributing=None, nrows=len(live)
        )
        values = [other if x is None else x for x, other in zip(shared, mapped, strict=True)]
        fresh = values[len(constants) :]
        carry = restart([stored(own, x).data for x in fresh])
        state = [Value(array, x.shape, True) for array, x in zip(carry, fresh, strict=True)]
        found = interpret(own, eqn.params["jaxpr"], [*values[: len(constants)], *state, *operands.items])
        return [stored(own, x).data for x in found]

    types = [Spec(sizes.unit(x.shape), x.dtype) for x in start]
    scan = lanes.Scan(step, types, slots.capacity, eqn.params["reverse"], eqn.params["unroll"])
    shared, mapped = ([x if x.mapped == flag else None for x in given] for flag in (False, True))
    operands = lanes.Operands((batch, shared), (batch.lengths, batch.active, mapped), list(items))
    found = lanes.scan_in_lanes(scan, slots.offsets, operands, batch.longest(eqn.params["length"]))
    is_empty = slots.offsets[1:] == slots.offsets[:-1]
    carry = [
        jnp.where(K.column(is_empty, data), stored(batch, x).data, data) for x, data in zip(start, found, strict=False)
    ]
    return carry + found[len(carry) :]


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
        found = K.recurrence(K.Recurrence(body, *counts, longest), slots.offsets, *arrays)
    else:
        found = _in_lanes(batch, eqn, constants, start, items)
    carry = [Value(data, x.shape, True) for x, data in zip(start, found, strict=False)]
    outputs = zip(found[count:], eqn.results[count:], strict=True)
    return carry + [Value(data[:, None], out.shape, True, (0,)) for data, out in outputs]
