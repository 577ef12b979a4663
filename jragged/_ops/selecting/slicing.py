"""Ops that read runs of items: slices, flip, roll and diff."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._array import Ragged, levels, wrap
from jragged._array.structure import at_axis, has_ragged, map_buffer, map_fields, numbers, require_innermost, with_flat
from jragged._checks import checks
from jragged._core import dtypes, placement
from jragged._dispatch.broadcast import for_each_row
from jragged._dispatch.sizing import SizeResolver, sized
from jragged._dispatch.stacks import rowwise
from jragged._ops.arguments import as_index
from jragged._ops.items import copy_items, move_items, take_rows


def _step(key: slice) -> int:
    step = 1 if key.step is None else key.step
    step = max(1 - dtypes.MAX_SLOTS, min(step, dtypes.MAX_SLOTS - 1)) if isinstance(step, int) else step
    if dtypes.static_int("getitem", "a slice's step", step, None) == 0:
        raise ValueError("jragged.getitem: a slice's step cannot be zero. Use 1, or -1 to reverse.")
    return int(step)


@sized
def _slice_rows(x: Ragged, start: Any, *, room: SizeResolver, count: int, step: int) -> Ragged:
    return take_rows(x, start + K.iota(count) * step, room, within=True)


def slice_rows(x: Ragged, key: slice) -> Ragged:
    """`x[key]` on the rows of each member."""
    if placement.is_traced((key.start, key.stop)):
        raise checks.TracedSizeError(
            "jragged.getitem: the number of rows must be static, but the slice is traced. Use x[start + jnp.arange(n)]."
        )
    step = _step(key)
    try:
        rows = range(x.nrows)[key.start : key.stop : step]
    except TypeError:
        raise TypeError(f"jragged.getitem: a slice of the rows needs ints or None as bounds, not {key}.") from None
    return _slice_rows(x, rows.start, op="getitem", count=len(rows), step=rows.step)


def _shortened(offsets: Array, by: int) -> Array:
    return K.prefix(jnp.maximum(jnp.diff(offsets) - min(by, dtypes.MAX_SLOTS), 0))


def _sliced(x: Ragged, start: Any, stop: Any, step: int, op: str, axis: int) -> Ragged:
    lengths = jnp.diff(x.offsets)
    # Python's rule: a bound is clamped to just outside the row, on the side that the step runs towards.
    low, high = (0, lengths) if step > 0 else (-1, lengths - 1)

    def resolve(bound: Any, default: Any) -> Array:
        if bound is None:
            return jnp.broadcast_to(jnp.asarray(default, jnp.int32), lengths.shape)
        bound = dtypes.to_int32(jnp.asarray(bound))
        return jnp.clip(jnp.where(bound < 0, bound + lengths, bound), low, high)

    first, end = (resolve(start, low), resolve(stop, high)) if step > 0 else (resolve(start, high), resolve(stop, low))
    span = (end - first) * (1 if step > 0 else -1)
    # The fuser is quickest at a fixed shift, and sees that `x[:, 1:]` and `x[:, :-1]` have the same rows.
    by = start or 0 if start is None or isinstance(start, int) else -1
    is_fixed = step == 1 and 0 <= by < x.capacity
    if start is None and stop is None and abs(step) == 1:
        offsets = x.offsets
    elif is_fixed and (stop is None or (isinstance(stop, int) and stop < 0)):
        offsets = _shortened(x.offsets, by - (stop or 0))
    else:
        offsets = K.prefix(jnp.where(span > 0, (span - 1) // abs(step) + 1, 0))
    if abs(step) == 1 and not has_ragged(x.values):
        where = x.offsets, offsets, x.capacity, by if is_fixed else first, step
        return wrap(map_fields(lambda field: K.shift(field, *where), x.values), offsets)
    values = copy_items(
        [x.values], x.offsets[:-1] + first, offsets, x.capacity, SizeResolver(op), axis, step=step, within=True
    )
    return wrap(values, offsets)


@rowwise
def _slice_inside(x: Ragged, start: Any, stop: Any, *, op: str, axis: int, step: int) -> Ragged:
    start, stop = (
        bound if bound is None or isinstance(bound, int) else for_each_row(op, x, bound, axis, "a slice's bound")
        for bound in (start, stop)
    )
    return at_axis(x, axis, lambda level, _: _sliced(level, start, stop, step, op, axis))


def slice_inside(x: Ragged, key: slice, axis: int) -> Ragged:
    """`key` applied to every row along the ragged `axis`."""
    start, stop = (None if bound is None else as_index("getitem", bound) for bound in (key.start, key.stop))
    return _slice_inside(x, start, stop, op="getitem", axis=axis, step=_step(key))


@rowwise
def _flip(x: Ragged, *, op: str, axis: int) -> Ragged:
    if axis == 0:
        return take_rows(x, K.iota(x.nrows)[::-1], SizeResolver(op), within=True)
    if axis > len(levels(x)):
        return with_flat(x, jnp.flip(x.flat_values, axis - len(levels(x))))
    return at_axis(x, axis, lambda level, _: _sliced(level, None, None, -1, op, axis))


def flip(x: Ragged, /, axis: int | tuple[int, ...]) -> Ragged:
    """Reverse the order along any axis, or along several.

    Examples:
        >>> jrg.flip(jrg.asarray([[1, 2, 3], [], [4, 5]]), axis=1).tolist()
        [[3, 2, 1], [], [5, 4]]
    """
    for one in axis if isinstance(axis, (tuple, list)) else [axis]:
        x = _flip(x, op="flip", axis=one)
    return x


def _modulo(shift: Array, length: Any) -> Array:
    """`shift % length` as int32, taken in the dtype of `shift` if that is the wider."""
    dtype = np.int32 if np.can_cast(shift.dtype, np.int32) else shift.dtype
    return (shift.astype(dtype) % jnp.maximum(length, 1).astype(dtype)).astype(jnp.int32)


@rowwise
def _roll(x: Ragged, shift: Any, *, op: str, axis: int) -> Ragged:
    shift = jnp.asarray(shift)
    if shift.ndim and (axis != 1 or shift.shape != (x.nrows,)):
        raise ValueError(f"jragged.{op}: shift must be a scalar, or for axis 1 one a row, but has shape {shift.shape}.")
    if axis == 0:
        return take_rows(x, jnp.roll(K.iota(x.nrows), _modulo(shift, x.nrows)), SizeResolver(op), within=True)
    if axis > len(levels(x)):
        return with_flat(x, jnp.roll(x.flat_values, _modulo(shift, x.shape[axis]), axis - len(levels(x))))

    def inside(level: Ragged, _: Any) -> Ragged:
        by = shift if np.can_cast(shift.dtype, np.int32) else _modulo(shift, jnp.diff(level.offsets))
        [values] = move_items(
            level.values, lambda array: [K.roll(array, level.offsets, by)], SizeResolver(op), axis, within=True
        )
        return wrap(values, level.offsets)

    return at_axis(x, axis, inside)


def roll(x: Ragged, /, shift: ArrayLike, axis: int) -> Ragged:
    """Rotate along any one axis: items that leave a row's end come back at its start.

    Args:
        x: The rows.
        shift: How far. For `axis=1` it may be a vector with one shift a row.
        axis: The axis to rotate.

    Examples:
        >>> jrg.roll(jrg.asarray([[1, 2, 3], [], [4, 5]]), 1, axis=1).tolist()
        [[3, 1, 2], [], [5, 4]]
    """
    return _roll(x, dtypes.as_integers("roll", "shift", shift), op="roll", axis=axis)


@rowwise
def _diff(x: Ragged, *, op: str, axis: int, n: int) -> Ragged:
    numbers(op, x)
    require_innermost(op, x, axis)
    if axis > len(levels(x)):
        return map_buffer(x, lambda flat: jnp.diff(flat, n, axis - len(levels(x))))

    def inside(level: Ragged, _: Any) -> Ragged:
        values, offsets = level.values, level.offsets
        for done in range(min(n, level.capacity)):
            old, offsets = offsets, _shortened(level.offsets, done + 1)
            values = K.diff(values, old, offsets)
        return wrap(values, offsets)

    return at_axis(x, axis, inside)


def diff(x: Ragged, /, axis: int = -1, *, n: int = 1) -> Ragged:
    """Differences of neighbours along `axis`, taken `n` times. Each row gets shorter by `n`, down to empty.

    Examples:
        >>> jrg.diff(jrg.asarray([[1, 4, 9], [], [7]])).tolist()
        [[3, 5], [], []]
    """
    return _diff(x, op="diff", axis=axis, n=dtypes.static_int("diff", "n", n))
