"""Cumulative primitives and sorting."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._core import dtypes
from jragged._vmap.batch import Batch
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter import rule
from jragged._vmap.lookup import Grid
from jragged._vmap.sizes import is_length
from jragged._vmap.steps import Step
from jragged._vmap.values import Value, local, stored


def _running_logsumexp(values: Array, offsets: Array) -> Array:
    return K.scan_from_heads(jnp.logaddexp, K.keep_live(values, offsets[-1]), K.head_flags(offsets, len(values)))


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulative(batch: Batch, step: Step, x: Value) -> Value | list[Value]:
    axis, op = step.params["axis"], step.name.removeprefix("cum")
    if not is_length(x.shape[axis]):
        return local(batch, step.bind, [x], step.results)
    slots, reverse = batch.slots(x.shape[axis]), step.params["reverse"]
    arrays = stored(batch, x, axis).data, slots.offsets
    scan: Callable[[Array, Array], Array] = _running_logsumexp
    if op in ("max", "min") and dtypes.is_inexact(x.dtype):
        longest = min(batch.longest(x.shape[axis]) or slots.capacity, slots.capacity)
        scan = functools.partial(K.scan_sharing_ties, op=op, longest=longest)
    elif op != "logsumexp":
        return Value(K.scan(*arrays, op, reverse=reverse), x.shape, True, (axis,))
    return Value(K.mirrored(scan, *arrays) if reverse else scan(*arrays), x.shape, True, (axis,))


def _reordered(values: Array, order: Array, offsets: Array) -> Array:
    """Each column of each row of `values` at the positions `order`."""
    slots = order + K.column(K.expand(offsets[:-1], offsets, len(order)), order)
    return K.gather_columns(values, K.keep_live(slots, offsets[-1], -1), unique=True)


@rule("sort")
def _sort(batch: Batch, step: Step, *xs: Value) -> list[Value]:
    axis, count = step.params["dimension"], step.params["num_keys"]
    if not is_length(step.shape[axis]):
        return local(batch, step.bind, xs, step.results)
    if any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in xs[:count]):
        raise NoRuleError("complex numbers cannot be sorted along a length axis")
    offsets, arrays = batch.slots(step.shape[axis]).offsets, [stored(batch, x, axis).data for x in xs]
    if len(xs) == 1:
        return [Value(K.sort(arrays[0], offsets), step.shape, True, (axis,))]
    *keys, last = lax.stop_gradient(arrays[:count])
    order = K.argsort(last, offsets)
    # Stable sorts from the last key to the first give the lexicographic order.
    for key in reversed(keys):
        order = _reordered(order, K.argsort(_reordered(key, order, offsets), offsets), offsets)
    return [Value(_reordered(array, order, offsets), step.shape, True, (axis,)) for array in arrays]


@rule("top_k")
def _top(batch: Batch, step: Step, x: Value) -> list[Value]:
    axis = step.params.get("axis", len(x.shape) - 1)
    if not is_length(x.shape[axis]):
        return local(batch, step.bind, [x], step.results)
    offsets, values = batch.slots(x.shape[axis]).offsets, stored(batch, x, axis).data
    order = K.argsort(lax.stop_gradient(values), offsets, descending=True)
    grid = Grid(batch, step.shape, [a for a in range(len(x.shape)) if a != axis])
    index = {axis: grid.required(grid.position(axis), x.shape[axis])}
    ranked = _reordered(values, order, offsets), order
    return [grid.read(Value(array, x.shape, True, (axis,)), index)[0] for array in ranked]
