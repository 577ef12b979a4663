"""Selection by positions that differ from row to row."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._array import Capacity, Fill, Ragged, is_ragged, levels, wrap
from jragged._array.structure import (
    as_fills,
    compose_offsets,
    live_count,
    member_axis,
    numbers,
    rebuild,
    require_ragged,
    with_flat,
)
from jragged._checks import checks
from jragged._core import dtypes
from jragged._dispatch.broadcast import align, nest, pad_axes, share_rows
from jragged._dispatch.compiling import compiled
from jragged._dispatch.poisoning import one_op
from jragged._dispatch.sizing import SizeResolver, sized, with_capacity
from jragged._dispatch.stacks import map_stack, rowwise
from jragged._ops.arguments import as_index, in_range
from jragged._ops.selecting.take import filled, read_at, read_dense, read_one


@sized
def _take_along_rows(data: tuple[Ragged, Any], index: Any, *, room: SizeResolver, axis: int) -> Any:
    x, fill = data
    if not is_ragged(index):
        if axis > 1 or index.ndim < 2 or len(index) not in (1, x.nrows):
            raise ValueError(
                f"jragged.{room.op}: for shape {x.shape} a dense index must be [nrows, k], not {index.shape}."
            )
        return read_dense(x, jnp.broadcast_to(index, (x.nrows, *index.shape[1:])), None, fill, room, axis)
    rank = len(levels(index))
    if index.nrows != x.nrows or rank < axis - 1 or (rank < axis and index.flat_values.ndim < 2):
        raise ValueError(f"jragged.{room.op}: an index of shape {index.shape} does not fit axis {axis} of {x.shape}.")
    outer, (positions, rows) = share_rows(room.op, [index, x], axis - 1)
    if rank < axis:
        return nest(outer, read_dense(rows, positions, outer[-1][-1], fill, room, axis))
    merged = wrap(positions.flat_values, compose_offsets(levels(positions)))
    return nest(outer, with_flat(positions, read_at(rows, merged, fill, room, rank)))


@compiled
def _take_along_items(x: Ragged, index: Any, fill: Any, *, op: str, axis: int) -> Ragged:
    def member(x: Ragged, index: Any) -> Ragged:
        chain, (values, positions) = align(op, [x, index])
        own, count = axis - len(chain), chain[-1].offsets[-1]
        positions = jnp.broadcast_to(positions, (len(values), *positions.shape[1:]))
        position = in_range(op, positions, values.shape[own], "an axis of size {2}", live=count, check=fill is None)
        taken = jnp.take_along_axis(values, position, own, mode="fill", fill_value=0, wrap_negative_indices=False)
        return rebuild(chain, filled(taken, position, fill))

    numbers(op, x)
    return map_stack(op, member, *pad_axes(op, [x, index]))


def take_inside_rows(op: str, x: Ragged, index: Any, axis: int, capacity: Capacity, fill: Any = None) -> Any:
    """`take_along_axis` on behalf of `op`, along a ragged `axis` as each member counts it."""
    sizes = capacity if capacity is None or isinstance(capacity, (tuple, list)) else (capacity,)
    return _take_along_rows((x, fill), index, op=op, capacity=sizes, axis=axis)


def take_along_axis(
    x: Ragged, idx: Ragged | ArrayLike, /, axis: int, *, capacity: Capacity = None, fill_value: Fill | None = None
) -> Any:
    """Select by positions that differ from row to row: `[row[i] for row, i in zip(x, idx)]` for `axis=1`.

    Args:
        x: The rows. Records and inner rows are taken whole.
        idx: Positions relative to each row: a `Ragged` with as many rows as `x`, or a dense `[nrows, k]`. If it has
            the item axes of `x`, each column has its own positions. The result has its rows and capacity, and
            any further ragged axes that it has.
        axis: A ragged axis or an item axis.
        capacity: The result's capacities, outermost first. Inner rows that are taken get an exact one by default, or
            that of `x` when `x` or `idx` is traced.
        fill_value: What an index out of range gives, instead of an error.

    Examples:
        >>> x = jrg.asarray([[1, 9], [7, 2, 8]])
        >>> jrg.take_along_axis(x, x.argmax(axis=1, keepdims=True), axis=1).tolist()
        [[9], [8]]
    """
    op = "take_along_axis"
    axis, index = member_axis(op, require_ragged(op, x), axis), as_index(op, idx)
    fill = as_fills(op, fill_value, x.dtype)
    if axis == 0 or (not is_ragged(index) and jnp.ndim(index) == 0):
        raise ValueError(f"jragged.{op}: needs an array of positions and an axis after the rows. Use jragged.take.")
    if axis > len(levels(x)):
        return with_capacity(_take_along_items(x, index, fill, op=op, axis=axis), capacity, op)
    return take_inside_rows(op, x, index, axis, capacity, fill)


@sized
def _pick(data: tuple[Ragged, Any], index: Any, *, room: SizeResolver, axis: int) -> Any:
    x, fill = data
    if axis > 1:
        outer, (positions, rows) = share_rows(room.op, [index, x], axis - 1)
    elif jnp.shape(index)[:1] in ((), (x.nrows,)):
        outer, positions, rows = [], jnp.broadcast_to(index, (x.nrows, *jnp.shape(index)[1:])), x
    else:
        raise ValueError(
            f"jragged.{room.op}: i has shape {index.shape}, but needs an entry for each of {x.nrows} rows."
        )
    return nest(outer, read_one(rows, positions, outer[-1][-1] if outer else None, fill, room, axis - 1))


@rowwise
def _without_wrapping(index: Ragged, *, op: str, is_filled: bool) -> Ragged:
    """`index` with each negative position out of range, instead of counted from the end."""
    positions = dtypes.to_int32(index.flat_values)
    if is_filled:
        return with_flat(index, jnp.where(positions < 0, dtypes.MAX_SLOTS, positions))
    message = f"jragged.{op}: a position is negative, which means that there is no item. Pass fill_value= for those."
    zero = checks.require(K.any_true(K.keep_live(positions < 0, live_count(index))), IndexError, message)
    return with_flat(index, positions + zero)


@one_op
def _pick_each(op: str, x: Ragged, index: Ragged, fill: Any) -> Ragged:
    positions = _without_wrapping(index, op=op, is_filled=fill is not None)
    return take_inside_rows(op, x, positions, len(levels(x)), None, fill)


def pick(x: Ragged, i: Ragged | ArrayLike, /, *, fill_value: Fill | None = None) -> Any:
    """The items that a search found: `[row[j] for row, j in zip(x, i)]`, with a fill where it found none.

    Args:
        x: The rows. Records give a dict of arrays, or records.
        i: One position for each row or inner row, as `argmax` gives it, which removes a ragged axis. A negative one
            counts from the row's end. Or a `Ragged` with as many ragged axes as `x`, as `searchsorted(...) - 1` gives
            it, whose rows the result gets. There a negative position means no item.
        fill_value: What a position with no item gives, instead of an error. So does the -1 of an empty row.

    Examples:
        >>> jets = jrg.asarray([[{"pt": 20.0, "eta": 1.0}, {"pt": 45.0, "eta": -2.0}], []])
        >>> jrg.pick(jets, jets["pt"].argmax(axis=1), fill_value=jnp.nan)["eta"].tolist()
        [-2.0, nan]

        An as-of join gives each trade the latest price that is not later:

        >>> quoted, price, traded = jrg.asarray([[10, 20]]), jrg.asarray([[1.5, 2.5]]), jrg.asarray([[5, 10, 25]])
        >>> jrg.pick(price, jrg.searchsorted(quoted, traded, side="right") - 1, fill_value=jnp.nan).tolist()
        [[nan, 1.5, 2.5]]
    """
    op = "pick"
    fill, index = as_fills(op, fill_value, require_ragged(op, x).dtype), as_index(op, i)
    if is_ragged(index) and len(levels(index)) >= len(levels(x)):
        return _pick_each(op, x, index, fill)
    return _pick((x, fill), index, op=op, axis=1 + len(levels(index)) if is_ragged(index) else 1)
