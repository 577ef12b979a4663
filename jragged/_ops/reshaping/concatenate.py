"""Joining arrays, and adding an item to each row."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._array import Capacity, Ragged, Values, is_ragged, levels, wrap
from jragged._array.capacity import parse, refit
from jragged._array.structure import (
    equal_offsets,
    has_ragged,
    map_fields,
    member_axis,
    numbers,
    ragged_member_axis,
    rebuild,
    require_ragged,
    seal,
)
from jragged._core import dtypes
from jragged._dispatch.broadcast import align, broadcasts_to, nest, pad_axes, share_rows
from jragged._dispatch.compiling import compiled
from jragged._dispatch.sizing import SizeResolver, sized
from jragged._dispatch.stacks import map_stack
from jragged._ops.items import compress_items, copy_items, join_rows, require_alike


def _as_ragged(op: str, dense: Values, rank: int) -> Any:
    """Arrays `[n, ...]` with the next `rank` axes as ragged axes of equal rows."""
    if rank == 0:
        return dense
    shapes = {jnp.shape(array)[: rank + 1] for array in jax.tree.leaves(dense)}
    if len(shapes) > 1 or len(min(shapes)) <= rank:
        raise ValueError(f"jragged.{op}: a dense operand needs as many axes as the Ragged ones, but has {min(shapes)}.")
    nrows, length = min(shapes)[:2]
    flat = jax.tree.map(lambda array: lax.collapse(array, 0, 2), dense)
    return wrap(_as_ragged(op, flat, rank - 1), equal_offsets(nrows, length))


def _per_row(op: str, dense: Values, outer: Sequence[Array], nrows: int) -> Values:
    """Dense arrays with an entry for each of the `nrows` rows below the offsets `outer`."""

    def one(array: Array) -> Array:
        top = len(outer[0]) - 1 if outer else nrows
        if array.ndim <= len(outer) or len(array) not in (1, top) or set(array.shape[1 : 1 + len(outer)]) - {1}:
            raise ValueError(
                f"jragged.{op}: a dense operand of shape {array.shape} does not fit {top} rows. Its first size must be "
                "that or 1, and sizes that meet other ragged axes must be 1."
            )
        array = lax.squeeze(array, range(1, 1 + len(outer)))
        array = jnp.broadcast_to(array, (top, *array.shape[1:]))
        for offsets, capacity in zip(outer, [*(len(inner) - 1 for inner in outer[1:]), nrows], strict=False):
            array = K.expand(array, offsets, capacity)
        return array

    return jax.tree.map(one, dense)


def _interleave(parts: Sequence[Ragged], room: SizeResolver, axis: int, **fit: Any) -> Ragged:
    """Rows made of the same row of each part in turn."""
    sources, offsets = [part.values for part in parts], [part.offsets for part in parts]
    require_alike(room.op, sources)
    sizes = [part.capacity for part in parts]
    if has_ragged(sources[0]) or sum(sizes) >= dtypes.MAX_SLOTS:
        starts, runs = K.interleaved(offsets, sizes)
        runs, capacity = room.fit(runs, axis, "the rows would hold", **fit)
        return wrap(copy_items(sources, starts, runs, capacity, room, axis, within=True), runs[:: len(parts)])
    joined, capacity = room.fit(functools.reduce(jnp.add, offsets), axis, "the rows would hold", **fit)

    def one(*fields: Array) -> Array:
        return K.join([field.astype(jnp.result_type(*fields)) for field in fields], offsets, joined, capacity)

    return wrap(map_fields(one, *sources), joined)


def _join_inside(op: str, xs: Sequence[Any], axis: int, room: SizeResolver) -> Ragged:
    ragged = [x for x in xs if is_ragged(x)]
    outer, inner = share_rows(op, ragged, axis - 1)
    if len({level.nrows for level in inner}) > 1:
        raise ValueError(f"jragged.{op}: the operands have {[level.nrows for level in inner]} rows. They must agree.")
    nrows, rows = inner[0].nrows, iter(inner)
    parts = []
    for x in xs:
        level = next(rows) if is_ragged(x) else _as_ragged(op, _per_row(op, x, outer, nrows), len(levels(inner[0])))
        parts.append(seal(level, outer[-1][-1]) if outer else level)
    total = dtypes.static_int(op, "the capacity", sum(part.capacity for part in parts))
    return nest(outer, _interleave(parts, room, axis, default=total, within=True))


@compiled
def _concatenate(*xs: Any, op: str, axis: int, capacity: Capacity) -> Ragged:
    lead = next(filter(is_ragged, xs))
    rank = len(levels(lead))

    def member(*xs: Any) -> Ragged:
        room = SizeResolver(op, capacity, axis=max(axis, 1))
        if axis == 0:
            xs = tuple(x if is_ragged(x) else _as_ragged(op, x, rank) for x in xs)
            require_alike(op, [x.values for x in xs])
            result = join_rows(xs, room)
        elif axis <= rank:
            result = _join_inside(op, xs, axis, room)
        else:
            chain, buffers = align(op, xs)
            size = max(map(len, buffers))
            buffers = [jnp.broadcast_to(buffer, (size, *buffer.shape[1:])) for buffer in buffers]
            joined = K.keep_live(jnp.concatenate(buffers, axis - rank), chain[-1].offsets[-1])
            return refit(op, rebuild(chain, joined), capacity)
        return refit(op, result, capacity) if isinstance(capacity, tuple) else result

    if axis > rank:
        numbers(op, lead)
        xs = tuple(pad_axes(op, xs))
    elif any(is_ragged(x) and len(levels(x)) != rank for x in xs):
        raise ValueError(
            f"jragged.{op}: the shapes {[x.shape for x in xs if is_ragged(x)]} differ in their ragged axes."
        )
    return map_stack(op, member, *xs)


def _operand(op: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _operand(op, field) for name, field in value.items()}
    return require_ragged(op, value) if is_ragged(value) else dtypes.as_operand(op, value)


def concatenate(xs: Sequence[Any], /, axis: int = 0, *, capacity: Capacity = None) -> Ragged:
    """Join arrays along an axis: 0 gives all their rows, and 1 joins them row by row.

    Args:
        xs: `Ragged` arrays, and dense ones with as many axes, which count as rows of equal length. Along a ragged axis
            a dense first size of 1 stands for every row.
        axis: Any axis.
        capacity: The capacity along `axis`, by default the sum of the operands'.

    Examples:
        >>> x = jrg.asarray([[1, 2], [], [3]])
        >>> jrg.concatenate([jnp.array([[101]]), x, x], axis=1).tolist()
        [[101, 1, 2, 1, 2], [101], [101, 3, 3]]
    """
    op = "concatenate"
    if not isinstance(xs, (list, tuple)) or not any(map(is_ragged, xs)) or any(x is None for x in xs):
        raise TypeError(f"jragged.{op}: pass a list of arrays, at least one of them a Ragged.")
    axis = member_axis(op, next(filter(is_ragged, xs)), axis)
    return _concatenate(*(_operand(op, x) for x in xs), op=op, axis=axis, capacity=parse(op, capacity))


def _as_items(op: str, items: Any, like: Values, nrows: int) -> Values:
    """`items` with one entry a row, in the dtypes and item shapes of `like`."""
    if map_fields(lambda _: 0, items) != map_fields(lambda _: 0, like):
        raise ValueError(f"jragged.{op}: records need a dict of items with the same fields, and other rows an array.")

    def one(item: Any, field: Any) -> Any:
        if is_ragged(field):
            item = item if is_ragged(item) else _as_ragged(op, item, len(levels(field)))
            if item.nrows == nrows:
                return item
        elif not is_ragged(item) and broadcasts_to(jnp.shape(item), shape := (nrows, *field.shape[1:])):
            return jnp.broadcast_to(jnp.asarray(item, jnp.result_type(item, field)), shape)
        raise ValueError(f"jragged.{op}: items of shape {item.shape} are not one item for each of {nrows} rows.")

    return map_fields(one, items, like)


def _require_fit(op: str, items: Any, dtype: Any) -> None:
    """Refuse Python ints, which take the dtype of the rows, where that would wrap them."""
    if type(items) is int:
        dtypes.as_fill(op, items, dtype)
    elif isinstance(items, dict) and isinstance(dtype, dict):
        for name in items.keys() & dtype.keys():
            _require_fit(op, items[name], dtype[name])


@sized
def _append(data: tuple[Ragged, Any], where: Any, *, room: SizeResolver, axis: int) -> Ragged:
    x, items = data
    op = room.op
    others = [one for one in (items, where) if axis > 1 and is_ragged(one)]
    outer, (level, *rest) = share_rows(op, [x, *others], axis - 1)
    given = iter(rest)
    items, where = (next(given) if axis > 1 and is_ragged(one) else one for one in (items, where))
    if where is not None and (jnp.result_type(where) != jnp.bool_ or jnp.shape(where) not in ((), (level.nrows,))):
        raise ValueError(f"jragged.{op}: where must be one boolean a row.")
    live = outer[-1][-1] if outer else level.nrows
    new = wrap(_as_items(op, items, level.values, level.nrows), equal_offsets(level.nrows, 1, live))
    if where is not None:
        flags = K.keep_live(jnp.broadcast_to(where, (level.nrows,)), live)
        new = wrap(compress_items(new.values, flags, SizeResolver(op), axis), K.prefix(flags.astype(jnp.int32)))
    result = _interleave([level, new], room, axis, default=level.capacity, floor=level.capacity)
    return nest(outer, wrap(_like(op, result.values, level.values, room), result.offsets))


def _like(op: str, values: Values, like: Values, room: SizeResolver) -> Values:
    """Traced inner rows back in the capacities of `like`, so that a scan's carry keeps its type."""

    def one(field: Any, old: Any) -> Any:
        if not is_ragged(field):
            return field
        return refit(op, wrap(_like(op, field.values, old.values, room), field.offsets), old.capacity)

    return map_fields(one, values, like) if room.is_open_ended else values


def append(
    x: Ragged,
    items: Any,
    /,
    axis: int | None = None,
    *,
    where: Ragged | ArrayLike | None = None,
    capacity: Capacity = None,
) -> Ragged:
    """Add one item to the end of each row: `[[*row, item] for row, item in zip(x, items)]`.

    Args:
        x: The rows.
        items: One item a row, or one for all. Records take a dict, and nested rows a `Ragged`.
        axis: The ragged axis, by default the outermost.
        where: One boolean a row. Rows where it is false stay as they are.
        capacity: The result's capacity. Traced, it stays that of `x`, so that `x` can be a scan's carry, and running
            out of it raises. Otherwise it grows if it must.

    Examples:
        >>> x = jrg.asarray([[1], [], [2, 3]])
        >>> jrg.append(x, jnp.array([7, 8, 9]), where=jnp.array([True, True, False])).tolist()
        [[1, 7], [8], [2, 3]]
    """
    op = "append"
    axis = ragged_member_axis(op, x, axis)
    _require_fit(op, items, x.dtype)
    return _append((x, _operand(op, items)), _operand(op, where), op=op, capacity=capacity, level=axis, axis=axis)
