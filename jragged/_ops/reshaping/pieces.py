"""Cutting rows into pieces, and repeating their items."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._array import Capacity, Ragged, is_ragged, levels, wrap
from jragged._array.structure import (
    at_axis,
    has_ragged,
    map_buffer,
    member_axis,
    numbers,
    ragged_member_axis,
    require_ragged,
)
from jragged._checks import checks
from jragged._core import dtypes
from jragged._dispatch.broadcast import nest, share_rows, spread_like
from jragged._dispatch.sizing import SizeResolver, sized
from jragged._dispatch.stacks import rowwise
from jragged._ops.along.runs import piece_offsets, run_offsets, run_starts
from jragged._ops.arguments import checked_offsets
from jragged._ops.items import copy_items, move_items, take_rows


def _item_offsets(op: str, name: str, counts: Array, live: Array) -> Array:
    """`checked_offsets` for a count in each of the `live` slots, with fewer passes over them."""
    counts = dtypes.to_int32(counts)
    [least] = K.reduce(counts, K.iota(2) * live, "min")
    zero = checks.require(least < 0, ValueError, f"jragged.{op}: {name} must not be negative, but one is {{0}}.", least)
    return K.prefix(K.keep_live(jnp.maximum(counts, zero), live))


@sized
def _repeat(x: Ragged, counts: Any, *, room: SizeResolver, axis: int, times: int | None) -> Ragged:
    op, rank = room.op, len(levels(x))
    if axis > rank:
        numbers(op, x)
        return map_buffer(x, lambda flat: jnp.repeat(flat, times, axis - rank))  # type: ignore[arg-type]
    counts = times if counts is None else counts
    if axis == 0:
        if is_ragged(counts) or jnp.shape(counts) not in ((), (x.nrows,)):
            raise ValueError(f"jragged.{op}: for axis 0, give one count or {x.nrows}, not shape {counts.shape}.")
        runs = checked_offsets(op, jnp.broadcast_to(counts, (x.nrows,)), "counts")
        fix = "Repeat rows by one Python int, or choose them with jragged.take."
        nrows = room.read(runs[-1], fix) if times is None else times * x.nrows
        rows = K.row_ids(runs, nrows)
        return take_rows(x, rows, room, growth=times or 1, within=times == 1)
    (*outer, offsets), (values, counts) = share_rows(op, [x, spread_like(op, x, counts, axis, "counts")], axis)
    if counts.ndim > 1:
        raise ValueError(f"jragged.{op}: counts must have one number an item, but its items are {counts.shape[1:]}.")
    runs = _item_offsets(op, "counts", counts, offsets[-1])
    default = None if times is None else times * len(counts)
    runs, capacity = room.fit(runs, axis, "the repeats are", default, within=True)
    [values] = move_items(values, lambda array: [K.expand(array, runs, capacity)], room, axis, growth=times or 1)
    return nest([*outer, K.gather(runs, offsets)], values)


def repeat(x: Ragged, /, counts: Ragged | ArrayLike, axis: int, *, capacity: Capacity = None) -> Ragged:
    """Repeat each item: `[jnp.repeat(row, n, axis=0) for row, n in zip(x, counts)]` for `axis=1`.

    Args:
        x: The rows. Records and inner rows are repeated whole.
        counts: One integer for all, a `Ragged` with one for each item, or an array with one for each row. An item axis
            takes only a Python int.
        axis: Any axis. 0 repeats whole rows.
        capacity: The result's capacity: exact by default. Under `jit` it is required unless `counts` is a Python int.

    Examples:
        >>> jrg.repeat(jrg.asarray([[5, 6], [7]]), jrg.asarray([[2, 1], [3]]), axis=1).tolist()
        [[5, 5, 6], [7, 7, 7]]
    """
    op = "repeat"
    axis = member_axis(op, require_ragged(op, x), axis)
    if isinstance(counts, int) or axis > len(levels(x)):
        times, given = dtypes.static_int(op, "counts", counts), None
    else:
        times, given = None, counts if is_ragged(counts) else dtypes.as_integers(op, "counts", counts)
        dtypes.as_integers(op, "counts", numbers(op, given) if isinstance(given, Ragged) else given)
    return _repeat(x, given, op=op, capacity=capacity, level=max(axis, 1), axis=axis, times=times)


@sized
def _chunk(x: Ragged, *, room: SizeResolver, axis: int, size: int, step: int) -> Ragged:
    def inside(level: Ragged, _: Any) -> Ragged:
        offsets = K.prefix(-(-jnp.diff(level.offsets) // step))
        most = jax.core.min_dim(level.capacity // step + level.nrows, level.capacity)
        offsets, count = room.fit(offsets, axis, "the pieces are", most, within=True)
        starts = piece_offsets(level.offsets, offsets, count, step)
        if step == size:
            return wrap(wrap(level.values, starts), offsets)
        ends = K.expand(level.offsets[1:], offsets, count)
        inner, growth = K.prefix(jnp.clip(ends - starts[:-1], 0, size)), -(-size // step)
        inner, capacity = room.fit(inner, axis + 1, "the pieces hold", growth * level.capacity, within=True)
        values = copy_items([level.values], starts[:-1], inner, capacity, room, axis + 1, growth=growth, within=True)
        return wrap(wrap(values, inner), offsets)

    return at_axis(x, axis, inside)


def chunk(
    x: Ragged, /, size: int, axis: int | None = None, *, step: int | None = None, capacity: Capacity = None
) -> Ragged:
    """Cut rows into pieces: `[[row[i:i + size] for i in range(0, len(row), step)] for row in x]`.

    Args:
        x: The rows.
        size: The most items in a piece. Those at a row's end have fewer.
        axis: The ragged axis, by default the outermost. The result has a new one after it.
        step: The distance between the starts of pieces, by default `size`.
        capacity: Room for the pieces, or a tuple with room for their items too. The default always suffices.

    Examples:
        >>> jrg.chunk(jrg.asarray([[1, 2, 3, 4, 5], [], [6]]), 2).tolist()
        [[[1, 2], [3, 4], [5]], [], [[6]]]
    """
    op = "chunk"
    axis, size = ragged_member_axis(op, x, axis), dtypes.static_int(op, "size", size, 1)
    step = size if step is None else dtypes.static_int(op, "step", step, 1)
    return _chunk(x, op=op, capacity=capacity, level=axis, axis=axis, size=size, step=step)


def _require_marks(op: str, x: Ragged, marks: Ragged, name: str) -> int:
    """The last ragged axis of `marks`, which must have no other after it and be one of `x`."""
    axis = len(levels(marks))
    if axis > len(levels(x)) or numbers(op, marks).ndim > 1:
        raise ValueError(
            f"jragged.{op}: {name} must end with a ragged axis of x, but has shape {marks.shape} where x has {x.shape}."
        )
    return axis


@sized
def _split(x: Ragged, starts: Ragged, *, room: SizeResolver) -> Ragged:
    axis = _require_marks(room.op, x, starts, "starts")
    (*outer, offsets), (values, flags) = share_rows(room.op, [x, starts], axis)
    flags = K.keep_live(flags | K.head_flags(offsets, flags.shape[0]), offsets[-1])
    pieces, count = room.fit(K.ranks(flags, offsets), axis, "the pieces are", flags.shape[0], within=True)
    return nest([*outer, pieces, run_offsets(flags, pieces[-1], offsets[-1], count)], values)


def split(x: Ragged, starts: Ragged, /, *, capacity: Capacity = None) -> Ragged:
    """Cut rows before each item where `starts` is true, which adds a ragged axis. No piece is empty.

    Args:
        x: The rows.
        starts: A boolean `Ragged` with the same row lengths. A row's first item starts a piece in any case.
        capacity: Room for the pieces: exact by default, and that of `x` under `jit`.

    Examples:
        >>> hours = jrg.asarray([[0, 6, 30, 36], [], [12]])
        >>> jrg.split(hours, hours - jrg.shift(hours, 1, fill_value=0) > 6).tolist()
        [[[0, 6], [30, 36]], [], [[12]]]
    """
    op = "split"
    require_ragged(op, x)
    if not is_ragged(starts) or starts.dtype != jnp.dtype(bool):
        raise TypeError(
            f"jragged.{op}: starts must be a boolean Ragged. For pieces of known lengths use jragged.unflatten, and "
            "for those of one size jragged.chunk."
        )
    return _split(x, starts, op=op, capacity=capacity, level=len(levels(starts)))


@rowwise
def unflatten_rows(x: Ragged, lengths: Ragged, *, op: str) -> Ragged:
    """`unflatten` by ragged lengths."""
    axis = _require_marks(op, x, lengths, "lengths")
    dtypes.as_integers(op, "lengths", lengths.flat_values)
    outer, (counts, rows) = share_rows(op, [lengths, x], axis - 1)
    if counts.nrows != rows.nrows:
        raise ValueError(f"jragged.{op}: x has {rows.nrows} rows and lengths has {counts.nrows}. They must agree.")
    inner = _item_offsets(op, "lengths", counts.values, counts.offsets[-1])
    totals, wanted = jnp.diff(K.gather(inner, counts.offsets)), jnp.diff(rows.offsets)
    message = f"jragged.{op}: the lengths of row {{0}} add up to {{1}}, but it has {{2}} items. They must agree."
    bad = totals != wanted
    zero = checks.require(bad.any(), ValueError, message, bad, totals, wanted, explain=checks.at_first)
    return nest([*outer, counts.offsets + zero, inner + zero], rows.values)


@rowwise
def _run_lengths(x: Ragged, *, op: str) -> Ragged:
    *outer, level = levels(x)
    if has_ragged(level.values):
        raise ValueError(f"jragged.{op}: cannot compare records that have ragged fields. Choose the other fields.")
    flags: Array = run_starts(jax.tree.leaves(level.values), level.offsets)
    runs = K.ranks(flags, level.offsets)
    lengths = jnp.diff(run_offsets(flags, runs[-1], level.offsets[-1], flags.shape[0]))
    return nest([*(own.offsets for own in outer), runs], lengths.astype(int))


def run_lengths(x: Ragged, /) -> Ragged:
    """The length of each run of equal items along the innermost ragged axis. NaN equals NaN here.

    Examples:
        >>> x = jrg.asarray([[7, 7, 3, 7], [], [3, 3]])
        >>> jrg.run_lengths(x).tolist()
        [[2, 1, 1], [], [2]]
        >>> jrg.unflatten(x, jrg.run_lengths(x)).tolist()
        [[[7, 7], [3], [7]], [], [[3, 3]]]
    """
    return _run_lengths(x, op="run_lengths")
