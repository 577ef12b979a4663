"""Sorting and searching."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._array.structure import equal_offsets
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.evaluation import rule
from jragged._vmap.interpreter.lookup import Grid, grid_over
from jragged._vmap.interpreter.pairs import Reducer
from jragged._vmap.interpreter.values import Pairwise, Sorted, Value, fully_stored, local, slots_of, stored
from jragged._vmap.sizes import is_length, length_axes


def _reordered(values: Array, order: Array, offsets: Array) -> Array:
    """Each column of each row of `values` at the positions `order`."""
    slots = order + K.column(K.expand(offsets[:-1], offsets, len(order)), order)
    return K.gather_columns(values, K.keep_live(slots, offsets[-1], -1), unique=True)


def _leaders(batch: Batch, key: Value, axis: int, op: str, count: int) -> Value:
    """The positions of the first `count` items in order, along one of the two length axes of `key`."""
    if len(length_axes(key.shape)) > 2 or jnp.issubdtype(key.dtype, jnp.complexfloating):
        raise NoRuleError("its operand is complex, or has three length axes")
    return Reducer(batch, key, axis).leaders(op, count)


def _at(batch: Batch, x: Value, axis: int, order: Value) -> Value:
    """`jnp.take_along_axis(x, order, axis)`."""
    grid, index = grid_over(batch, x, order.shape, range(len(order.shape)))
    return grid.read(x, {**index, axis: grid.load(order, range(len(order.shape)))})[0]


def _sort_pairs(batch: Batch, axis: int, xs: Sequence[Value]) -> list[Value]:
    """Values of which only a slice from the start can be taken."""
    orders: dict[int, Value] = {}

    def refuse(*_: Array) -> Array:
        raise NoRuleError("of a sort along one of two length axes, only the first few items can be used, as by [:, :k]")

    def one(x: Value) -> Value:
        def first(count: int) -> Value:
            if count not in orders:
                orders[count] = _leaders(batch, xs[0], axis, "min", count)
            return _at(batch, x, axis, orders[count])

        axes = tuple(length_axes(x.shape))
        return Value(
            Pairwise(refuse, xs[:1], [range(len(x.shape))], False, x.dtype), x.shape, True, axes, Sorted(axis, first)
        )

    return [*map(one, xs)]


@rule("sort")
def _sort(batch: Batch, eqn: Equation, *xs: Value) -> list[Value]:
    axis, count = eqn.params["dimension"], eqn.params["num_keys"]
    if not is_length(eqn.shape[axis]):
        return local(batch, eqn.bind, xs, eqn.results)
    if any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in xs[:count]):
        raise NoRuleError("complex numbers cannot be sorted along a length axis")
    if count == 1 and xs[0].is_pairwise and axis in xs[0].axes:
        return _sort_pairs(batch, axis, xs)
    offsets, arrays = batch.slots(eqn.shape[axis]).offsets, [stored(batch, x, axis).data for x in xs]
    if len(xs) == 1:
        return [Value(K.sort(arrays[0], offsets), eqn.shape, True, (axis,))]
    *keys, last = lax.stop_gradient(arrays[:count])
    order = K.argsort(last, offsets)
    # Stable sorts from the last key to the first give the lexicographic order.
    for key in reversed(keys):
        order = _reordered(order, K.argsort(_reordered(key, order, offsets), offsets), offsets)
    return [Value(_reordered(array, order, offsets), eqn.shape, True, (axis,)) for array in arrays]


@rule("top_k")
def _top(batch: Batch, eqn: Equation, x: Value) -> list[Value]:
    axis = eqn.params.get("axis", len(x.shape) - 1)
    if not is_length(x.shape[axis]):
        return local(batch, eqn.bind, [x], eqn.results)
    if x.is_pairwise and not is_length(eqn.shape[axis]):
        order = _leaders(batch, x, axis, "max", eqn.shape[axis])
        return [_at(batch, x, axis, order), order]
    offsets, values = batch.slots(x.shape[axis]).offsets, stored(batch, x, axis).data
    positions = K.argsort(lax.stop_gradient(values), offsets, descending=True)
    grid = Grid(batch, eqn.shape, [a for a in range(len(x.shape)) if a != axis])
    index = {axis: grid.required(grid.position(axis), x.shape[axis])}
    ranked = _reordered(values, positions, offsets), positions
    return [grid.read(Value(array, x.shape, True, (axis,)), index)[0] for array in ranked]


@rule("jragged_searchsorted", always=True)
def _search(batch: Batch, eqn: Equation, table: Value, queries: Value) -> Value | list[Value]:
    side, [size] = eqn.params["side"], table.shape
    if not is_length(size) and (len(length_axes(queries.shape)) != 1 or size == 0):
        return local(batch, lambda a, v: [jnp.searchsorted(a, v, side=side)], [table, queries], eqn.results)
    queries = fully_stored(batch, queries)
    if not table.mapped and not is_length(size):
        values, offsets, asked = jnp.asarray(table.data), equal_offsets(1, size), equal_offsets(1, len(queries.data))
    else:
        table, rows = fully_stored(batch, table), equal_offsets(batch.nrows, 1)
        values, offsets = table.data.ravel(), slots_of(batch, table).offsets if table.axes else rows * size
        asked = slots_of(batch, queries).offsets if queries.axes else rows
    return Value(K.search(values, offsets, queries.data, asked, side), queries.shape, True, queries.axes)
