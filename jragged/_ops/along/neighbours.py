"""Ops whose result at each position comes from a few positions near it."""

from __future__ import annotations

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._array import Fill, Ragged, is_ragged, levels, wrap
from jragged._array.structure import (
    as_fills,
    at_axis,
    map_filling,
    numbers,
    ragged_member_axis,
    require_ragged,
    with_flat,
)
from jragged._core import dtypes
from jragged._dispatch.sizing import SizeResolver
from jragged._dispatch.stacks import rowwise
from jragged._ops.along.runs import piece_offsets
from jragged._ops.items import move_items
from jragged._ops.reducing.formulas import root

_STATISTICS = ("sum", "mean", "min", "max", "std")


@rowwise
def _shift(x: Ragged, fill: Any, *, op: str, depth: int, n: int) -> Ragged:
    def inside(level: Ragged, _: Any) -> Ragged:
        offsets, capacity = level.offsets, level.capacity
        by = max(-capacity, min(-n, capacity))
        move = functools.partial(K.shift, old=offsets, new=offsets, capacity=capacity, by=by)
        [values] = move_items(level.values, lambda array: [move(array)], SizeResolver(op), depth, within=True)
        is_moved = move(jnp.ones(capacity, bool))

        def filled(field: Any, number: Any) -> Any:
            if is_ragged(field):
                return field
            if number is None and not dtypes.is_inexact(field.dtype):
                raise ValueError(f"jragged.{op}: {field.dtype} cannot hold NaN. Pass fill_value=, or use floats.")
            return K.keep(is_moved, field, jnp.nan if number is None else number)

        return wrap(map_filling(filled, values, fill), offsets)

    return at_axis(x, depth, inside)


def shift(x: Ragged, /, n: int = 1, axis: int | None = None, *, fill_value: Fill | None = None) -> Ragged:
    """Move items `n` places later in their rows, or earlier if `n` is negative. Rows keep their lengths.

    Args:
        x: The rows. Records and inner rows move whole.
        n: How far.
        axis: The ragged axis, by default the innermost.
        fill_value: What the places left free get, by default NaN. Integers need one. An inner row there is empty.

    Examples:
        >>> jrg.shift(jrg.asarray([[1.0, 2.0, 3.0], [], [4.0]]), 1).tolist()
        [[nan, 1.0, 2.0], [], [nan]]
    """
    op = "shift"
    depth = len(levels(require_ragged(op, x))) if axis is None else ragged_member_axis(op, x, axis)
    return _shift(x, as_fills(op, fill_value, x.dtype), op=op, depth=depth, n=dtypes.static_int(op, "n", n, None))


class _Windows:
    """Each row is cut into blocks as long as a window. A window is then the end of one and the start of the next."""

    def __init__(self, offsets: Array, capacity: int, size: int) -> None:
        self._offsets, self._size, self._position = offsets, size, K.positions(offsets, capacity)
        count = jax.core.min_dim(capacity // size + offsets.shape[0] - 1, capacity)
        self.blocks = piece_offsets(offsets, K.prefix(-(-jnp.diff(offsets) // size)), count, size)
        self._straddles = (self._position >= size) & (lax.rem(self._position, jnp.int32(size)) != size - 1)

    def count(self, flags: Array) -> Array:
        """How many of each window's are true. Integers lose nothing in a difference."""
        so_far = K.scan(flags.astype(jnp.int32), self._offsets, "sum")
        return so_far - K.keep(self._position >= self._size, jnp.roll(so_far, self._size, axis=0))

    def earlier(self, values: Array, fill: Any = 0) -> Array:
        """What `values` has at the start of each window that lies in two blocks."""
        return K.keep(self._straddles, jnp.roll(values, self._size - 1, axis=0), fill)

    def parts(self, op: str, values: Array, others: Array | None = None) -> tuple[Array, Array]:
        """`op` over each window's part in its last block, and over its part in the one before, of any `others`."""
        before = K.scan(values if others is None else others, self.blocks, op, reverse=True)
        return K.scan(values, self.blocks, op), self.earlier(before, dtypes.identity(op, values.dtype))


def _squared_deviations(windows: _Windows, values: Array, is_number: Array, count: Array) -> Array:
    """Each part is centered on a number of its own, so no difference of large sums is taken."""
    in_last_block = K.scan(is_number.astype(jnp.int32), windows.blocks, "sum").astype(count.dtype)
    counts = in_last_block, count - in_last_block
    slot = lax.broadcasted_iota(jnp.int32, values.shape, 0)

    def center(op: str) -> Array:
        chosen = K.reduce(jnp.where(is_number, slot, dtypes.identity(op, slot.dtype)), windows.blocks, op)
        return K.expand(K.gather_columns(lax.stop_gradient(values), chosen), windows.blocks, values.shape[0])

    first, last = center("min"), center("max")
    gaps = [jnp.where(is_number, values - own, 0) for own in (first, last)]
    sums, squares = windows.parts("sum", *gaps), windows.parts("sum", *(gap * gap for gap in gaps))
    means = [total / jnp.maximum(own, 1) for total, own in zip(sums, counts, strict=True)]
    weight = counts[0] * counts[1] / jnp.maximum(count, 1)
    apart = jnp.where(weight > 0, first - windows.earlier(last) + (means[0] - means[1]), 0)
    total = squares[0] - sums[0] * means[0] + (squares[1] - sums[1] * means[1]) + weight * apart * apart
    return jnp.where(total < 0, 0, total)


@rowwise
def _rolling(x: Ragged, *, op: str, size: int, statistic: str, least: int, ddof: int) -> Ragged:
    given, offsets = numbers(op, x), levels(x)[-1].offsets
    dtypes.require_real(op, given)
    dtype = dtypes.inexact(given.dtype)
    values = K.keep_live(given.astype(dtypes.accumulator(dtype)), offsets[-1])
    windows, is_number = _Windows(offsets, values.shape[0], max(min(size, values.shape[0]), 1)), values == values
    count = windows.count(is_number).astype(values.dtype)
    if statistic == "std":
        result = root(_squared_deviations(windows, values, is_number, count) / jnp.maximum(count - ddof, 1))
    else:
        fold = "sum" if statistic == "mean" else statistic
        combine = {"sum": jnp.add, "min": jnp.minimum, "max": jnp.maximum}[fold]
        result = combine(*windows.parts(fold, jnp.where(is_number, values, dtypes.identity(fold, values.dtype))))
        result = result / jnp.maximum(count, 1) if statistic == "mean" else result
    least = max(least, {"sum": 0, "std": ddof + 1}.get(statistic, 1))
    return with_flat(x, jnp.where(count >= least, result, jnp.nan).astype(dtype))


def rolling(
    x: Ragged,
    /,
    size: int,
    statistic: Literal["sum", "mean", "min", "max", "std"],
    *,
    min_items: int | None = None,
    ddof: int = 0,
) -> Ragged:
    """A statistic of each item and the `size - 1` before it, along the innermost ragged axis. The result is floats.

    It takes the same time whatever the size.

    Args:
        x: The rows.
        size: The number of items in a full window.
        statistic: What to compute.
        min_items: A window with fewer numbers gives NaN. It is `size` by default. As in pandas, a NaN is left out and
            does not count.
        ddof: For `"std"`, as in `jragged.std`. pandas and Polars use 1.

    Examples:
        >>> x = jrg.asarray([[1, 2, 6, 4], [5]])
        >>> jrg.rolling(x, 2, "mean").tolist()
        [[nan, 1.5, 4.0, 5.0], [nan]]
        >>> jrg.rolling(x, 3, "max", min_items=1).tolist()
        [[1.0, 2.0, 6.0, 6.0], [5.0]]
    """
    op = "rolling"
    if statistic not in _STATISTICS:
        raise ValueError(
            f"jragged.{op}: statistic must be one of {_STATISTICS}, but is {statistic!r}. For another, reduce "
            "jragged.windows(x, size)."
        )
    size = dtypes.static_int(op, "size", size, 1)
    least = size if min_items is None else dtypes.static_int(op, "min_items", min_items)
    if least > size:
        raise ValueError(f"jragged.{op}: min_items is {least}, but a window has only {size} items. Lower it.")
    return _rolling(x, op=op, size=size, statistic=statistic, least=least, ddof=dtypes.static_int(op, "ddof", ddof))
