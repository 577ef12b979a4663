"""Selection by index."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._array import Capacity, Fill, Ragged, Values, is_ragged, levels, stack_ndim, wrap
from jragged._array.structure import (
    as_fills,
    at_axis,
    equal_offsets,
    has_ragged,
    live_count,
    map_buffer,
    map_filling,
    member_axis,
    numbers,
    require_ragged,
    with_flat,
)
from jragged._checks import checks
from jragged._core import placement
from jragged._dispatch.compiling import compiled
from jragged._dispatch.sizing import SizeResolver, sized, with_capacity
from jragged._dispatch.stacks import map_stack
from jragged._ops import host
from jragged._ops.arguments import as_index, as_values, in_range
from jragged._ops.items import as_one, gather_items, take_rows


def filled(values: Values, index: Array, fill: Any) -> Values:
    """`values` with `fill` where `index` is -1. Inner rows are empty there already."""

    def one(field: Any, fill: Any) -> Any:
        return field if is_ragged(field) else jnp.where(K.column(index < 0, field), jnp.full_like(field, fill), field)

    return values if fill is None else map_filling(one, values, fill)


def read_at(x: Ragged, index: Ragged, fill: Any, room: SizeResolver, axis: int) -> Values:
    """For each slot of `index`, the item at that position in the same row of `x`."""
    positions, count = index.values, index.offsets[-1]
    starts, lengths = (K.expand(a, index.offsets, index.capacity) for a in (x.offsets[:-1], jnp.diff(x.offsets)))
    if positions.size == positions.shape[0]:
        positions = positions.reshape(positions.shape[0])
    position = in_range(
        room.op, positions, K.column(lengths, positions), "a row of length {2}", live=count, check=fill is None
    )
    slot = jnp.where(position < 0, -1, position + K.column(starts, position))
    if slot.ndim == 1:
        return filled(gather_items(x.values, slot, room, axis), slot, fill)
    values = numbers(room.op, x)
    if is_ragged(x.values) or slot.ndim != values.ndim:
        raise ValueError(f"jragged.{room.op}: an index of shape {index.shape} does not fit shape {x.shape}.")
    item = jnp.broadcast_shapes(slot.shape[1:], values.shape[1:])
    values, slot = (jnp.broadcast_to(array, (len(array), *item)) for array in (values, slot))
    return filled(K.gather_columns(values, slot), slot, fill)


def read_one(x: Ragged, index: Array, live: Any, fill: Any, room: SizeResolver, axis: int) -> Values:
    """`read_at` for one position in each row. Rows from `live` on are spare."""
    if index.ndim > 1 or has_ragged(x.values):
        return read_at(x, wrap(index, equal_offsets(x.nrows, 1, live)), fill, room, axis)
    position = in_range(room.op, index, jnp.diff(x.offsets), "a row of length {2}", live=live, check=fill is None)
    return filled(jax.tree.map(lambda array: K.pick_in_rows(array, x.offsets, position), x.values), position, fill)


def read_dense(x: Ragged, index: Array, live: Any, fill: Any, room: SizeResolver, axis: int) -> Values:
    """`read_at` for an index `[nrows, k, ...]`. The axis of size `k` is dense unless ragged ones follow it."""
    nrows, width = index.shape[:2]
    offsets = equal_offsets(nrows, width, live)
    values = read_at(x, wrap(lax.collapse(index, 0, 2), offsets), fill, room, axis)
    if has_ragged(values):
        return wrap(values, offsets)
    return jax.tree.map(lambda array: array.reshape(nrows, width, *array.shape[1:]), values)


@sized
def _take_rows(x: Ragged, index: Any, *, room: SizeResolver, check: bool) -> Ragged:
    what = f"{x.nrows} rows"
    if not is_ragged(index):
        return take_rows(x, in_range(room.op, index, x.nrows, what, check=check).ravel(), room)
    rows = in_range(room.op, index.flat_values, x.nrows, what, live=live_count(index), check=check)
    return with_flat(index, take_rows(x, rows, room, len(levels(index)) + 1))


@sized
def _take_inside(x: Ragged, index: Array, fill: Any, *, room: SizeResolver, axis: int) -> Any:
    index = jnp.asarray(index)

    def inside(level: Ragged, live: Any) -> Values:
        if index.ndim:
            return read_dense(level, jnp.broadcast_to(index, (level.nrows, index.shape[0])), live, fill, room, axis)
        return read_one(level, jnp.broadcast_to(index, (level.nrows,)), live, fill, room, axis - 1)

    rank = len(levels(x))
    if axis <= rank:
        return at_axis(x, axis, inside)
    position = in_range(room.op, index, x.shape[axis], "an axis of size {2}", check=fill is None)

    def items(flat: Array) -> Array:
        taken = filled(K.gather(jnp.moveaxis(flat, axis - rank, 0), position), position, fill)
        return jnp.moveaxis(taken, 0, axis - rank) if index.ndim else taken

    return map_buffer(x, items)


@compiled
def _take_table(table: Values, index: Ragged, fill: Any, *, op: str) -> Ragged:
    def member(index: Ragged) -> Ragged:
        size = jax.tree.leaves(table)[0].shape[0]
        what = f"a table of {size} rows"
        rows = in_range(op, index.flat_values, size, what, live=live_count(index), check=fill is None)
        return with_flat(index, filled(jax.tree.map(lambda array: K.gather(array, rows), table), rows, fill))

    return map_stack(op, member, index)


def shared_by_members(x: Ragged, index: Any) -> Any:
    """A vector index, with a leading 1 for each stack axis of `x`."""
    return index[(None,) * stack_ndim(x)] if not is_ragged(index) and jnp.ndim(index) == 1 and stack_ndim(x) else index


def _is_in_host_memory(x: Ragged) -> bool:
    leaves = jax.tree.leaves(x)
    if placement.is_traced(leaves) or not all(isinstance(leaf, jax.Array) for leaf in leaves):
        return False
    is_plain = all(isinstance(leaf.dtype, np.dtype) and leaf.device == x.device for leaf in leaves)
    return is_plain and getattr(x.device, "platform", None) == "cpu"


@compiled
def _members_as_rows(x: Ragged, *, op: str) -> Ragged:
    """A stack whose members have one row each, with its last stack axis as the rows."""
    if stack_ndim(x) == 1:
        return as_one(x)
    return jax.vmap(functools.partial(_members_as_rows, op=op))(x)


def row(x: Ragged, index: Any, op: str, check: bool = True) -> Values:
    """One row, whose length must be concrete. A stack gives a `Ragged` with that row of each member."""
    if stack_ndim(x):
        return _members_as_rows(_take_rows(x, index, op=op, check=check), op=op)
    if placement.is_traced((x.offsets, index)):
        raise checks.TracedSizeError(
            f"jragged.{op}: one row is a dense array, so its length must be concrete. "
            "Use x[jnp.array([i])], which stays ragged, or jragged.vmap."
        )
    if type(index) is int and -x.nrows <= index < x.nrows and _is_in_host_memory(x):
        # A program for each length met would make iteration take seconds.
        device = x.device if any(leaf.committed for leaf in jax.tree.leaves(x)) else None
        start = index % x.nrows
        return placement.place(op, host.trimmed(host.fetch(op, x, is_checked=True), start, start + 1).values, device)
    return _take_rows(x, index, op=op, check=check).values


def take(
    x: Any, idx: Ragged | ArrayLike, /, axis: int, *, capacity: Capacity = None, fill_value: Fill | None = None
) -> Any:
    """Select along one axis. Negative indices count from the end, and one out of range raises.

    Args:
        x: A `Ragged`; or, with a ragged `idx` and `axis=0`, a dense table or a dict of them.
        idx: A scalar or a vector. For `axis=0` it may be a `Ragged`, which gives its ragged axes to the result.
        axis: 0 chooses rows. Along a ragged axis the same positions are read from every row.
        capacity: The result's capacity: by default exact, or that of `x` when `x` or `idx` is traced.
        fill_value: What an index out of range gives, instead of an error. A row out of range is then empty.
            Records take one value, or a dict with one for each field.

    Examples:
        >>> x = jrg.asarray([[1, 2], [], [3]])
        >>> jrg.take(x, [2, 0, 0], axis=0).tolist()
        [[3], [1, 2], [1, 2]]
        >>> jrg.take(x, 1, axis=1, fill_value=0).tolist()
        [2, 0, 0]
        >>> jrg.take(jnp.array([0, 10, 20, 30]), x, axis=0).tolist()
        [[10, 20], [], [30]]
    """
    op = "take"
    index = as_index(op, idx)
    if not is_ragged(x):
        table = as_values(op, x)
        if not is_ragged(index) or has_ragged(table) or axis not in (0, -jax.tree.leaves(table)[0].ndim):
            raise ValueError(f"jragged.{op}: a dense table needs a Ragged index and axis=0. Otherwise use jnp.take.")
        fill = as_fills(op, fill_value, jax.tree.map(lambda array: array.dtype, table))
        return with_capacity(_take_table(table, index, fill, op=op), capacity, op)
    axis = member_axis(op, require_ragged(op, x), axis)
    if is_ragged(index):
        fits = axis == 0 and index.ndim - stack_ndim(index) == len(levels(index)) + 1
    else:
        fits = jnp.ndim(index) in (0, 1, 1 + stack_ndim(x))
    if not fits:
        raise IndexError(
            f"jragged.{op}: the index has shape {index.shape}, but must be a scalar or a vector. "
            "For positions inside each row, use jragged.take_along_axis."
        )
    index = shared_by_members(x, index)
    if axis > 0:
        fill = as_fills(op, fill_value, x.dtype)
        return _take_inside(x, index, fill, op=op, capacity=capacity, axis=axis)
    if not is_ragged(index) and jnp.ndim(index) == 0:
        return row(x, index, op, fill_value is None)
    level = len(levels(index)) + 1 if is_ragged(index) else 1
    return _take_rows(x, index, op=op, capacity=capacity, level=level, check=fill_value is None)


@sized
def take_points(x: Ragged, rows: Any, positions: Any, *, room: SizeResolver) -> Values:
    """`x[rows, positions]` for scalars or vectors that broadcast together."""
    rows, positions = jnp.broadcast_arrays(rows, positions)
    row = in_range(room.op, rows.ravel(), x.nrows, f"{x.nrows} rows")
    position = in_range(room.op, positions.ravel(), K.gather(jnp.diff(x.offsets), row), "a row of length {2}")
    items = gather_items(x.values, K.gather(x.offsets, row) + position, room, 0)
    return items if has_ragged(items) else jax.tree.map(lambda a: a.reshape(rows.shape + a.shape[1:]), items)
