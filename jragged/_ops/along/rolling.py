"""Statistics of the window that ends at each item.

Each row is cut into blocks as long as a window, so a window is the end of one block and the start of the next. Two
running results, one in each direction, then give every window in linear time. Nothing is subtracted, so a huge or
infinite item leaves no trace once it is out of the window.
"""

from __future__ import annotations

import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged import _kernels as K
from jragged._array import Ragged, levels, stack_ndim, structure
from jragged._array.structure import require_ragged, with_flat
from jragged._checks import checks
from jragged._core import dtypes
from jragged._dispatch.broadcast import nest, share_rows
from jragged._dispatch.stacks import rowwise
from jragged._kernels.along.rolling import rolling_std
from jragged._ops import exact
from jragged._ops.along.runs import piece_offsets, run_offsets
from jragged._ops.reducing.formulas import root

_STATISTICS = ("sum", "mean", "min", "max", "std")
_COMBINE = {"sum": jnp.add, "min": jnp.minimum, "max": jnp.maximum}


class _Windows:
    """Where the windows lie among the `blocks`, which are offsets."""

    blocks: Array

    def count(self, flags: Array) -> Array:
        """How many of each window's are true. Integers lose nothing in a difference."""
        raise NotImplementedError

    def earlier(self, values: Array, fill: Any = 0) -> Array:
        """What `values` has at the start of each window that lies in two blocks."""
        raise NotImplementedError

    def latest(self, values: Array) -> Array:
        """What `values` has at the end of each window."""
        return values

    def parts(self, op: str, values: Array, others: Array | None = None) -> tuple[Array, Array]:
        """`op` over each window's part in its last block, and over its part in the one before, of any `others`."""
        before = K.scan(values if others is None else others, self.blocks, op, reverse=True)
        return self.latest(K.scan(values, self.blocks, op)), self.earlier(before, dtypes.identity(op, values.dtype))


class _OfItems(_Windows):
    """Windows of `size` items."""

    def __init__(self, offsets: Array, capacity: int, size: int) -> None:
        self._offsets = offsets
        self._size = size
        self._position = K.positions(offsets, capacity)
        count = jax.core.min_dim(capacity // size + offsets.shape[0] - 1, capacity)
        self.blocks = piece_offsets(offsets, K.prefix(-(-jnp.diff(offsets) // size)), count, size)
        self._straddles = (self._position >= size) & (lax.rem(self._position, jnp.int32(size)) != size - 1)

    def count(self, flags: Array) -> Array:
        so_far = K.scan(flags.astype(jnp.int32), self._offsets, "sum")
        return so_far - K.keep(self._position >= self._size, jnp.roll(so_far, self._size, axis=0))

    def earlier(self, values: Array, fill: Any = 0) -> Array:
        return K.keep(self._straddles, jnp.roll(values, self._size - 1, axis=0), fill)


class _OfTime(_Windows):
    """The windows `(t - span, t]`. A block holds the items of a row whose `t // span` is the same."""

    def __init__(self, op: str, offsets: Array, times: Array, span: Array) -> None:
        capacity = times.shape[0]
        slot = K.iota(capacity)
        is_live = slot < offsets[-1]
        row_start = K.expand(offsets[:-1], offsets, capacity)
        times = K.keep(is_live, lax.stop_gradient(times))
        row_start += _require_sorted(op, times, is_live & (slot > row_start))
        if dtypes.is_inexact(times.dtype):
            # A span can be too short to change a large time, and the item must still be in its own window.
            since = jnp.minimum(times - span, jnp.nextafter(times, jnp.full_like(times, -jnp.inf)))
            skipped = K.search(times, offsets, since, offsets, "right")
            block = jnp.floor(times / span)
        else:
            since = times - span
            skipped = jnp.where(since < times, K.search(times, offsets, since, offsets, "right"), 0)  # It can wrap.
            block = times // span
        first = row_start + skipped
        is_head = is_live & ((first == slot) | (block != jnp.roll(block, 1)))
        self.blocks = run_offsets(is_head, K.ranks(is_head, offsets)[-1], offsets[-1], capacity)
        if dtypes.is_inexact(times.dtype):
            # Rounding can put an item at the very edge of a window in the wrong block. The blocks decide then.
            head = K.expand(self.blocks[:-1], self.blocks, capacity)
            first = jnp.clip(first, K.gather(head, head - 1), head)
            block = head
        self._offsets = offsets
        self._first = K.keep(is_live, first, -1)
        self._last = K.keep(is_live, row_start + K.search(times, offsets, times, offsets, "right") - 1, -1)
        self._straddles = is_live & (K.gather(block, first) != block)

    def count(self, flags: Array) -> Array:
        ones = flags.astype(jnp.int32)
        so_far = K.scan(ones, self._offsets, "sum")
        return K.gather(so_far, self._last) - K.gather(so_far - ones, self._first)

    def earlier(self, values: Array, fill: Any = 0) -> Array:
        return K.keep(self._straddles, K.gather(values, self._first), fill)

    def latest(self, values: Array) -> Array:
        return K.gather(values, self._last)


def _require_sorted(op: str, times: Array, follows: Array) -> Array | int:
    """A zero that raises when used unless `times` rise wherever a slot `follows` another of its row."""
    is_bad = follows & (times < jnp.roll(times, 1))
    if dtypes.is_inexact(times.dtype):
        is_bad |= ~jnp.isfinite(times)
    message = (
        f"jragged.{op}: the times in by= must be finite and sorted in each row, but the one in slot {{0}} is not. "
        "Order the rows first, with x[jragged.argsort(times)] or the sort_by= of jragged.group_by."
    )
    return checks.require(K.any_true(is_bad), ValueError, message, is_bad, explain=checks.at_first)


def _squared_deviations(windows: _Windows, values: Array, is_number: Array, count: Array) -> Array:
    """Each part is centered on a number of its own, so no difference of large sums is taken."""
    dtype = count.dtype
    in_last_block = windows.latest(K.scan(is_number.astype(jnp.int32), windows.blocks, "sum")).astype(dtype)
    counts = in_last_block, count - in_last_block
    slot = lax.broadcasted_iota(jnp.int32, values.shape, 0)

    def center(op: str) -> Array:
        chosen = K.reduce(jnp.where(is_number, slot, dtypes.identity(op, slot.dtype)), windows.blocks, op)
        return K.expand(K.gather_columns(lax.stop_gradient(values), chosen), windows.blocks, values.shape[0])

    first, last = center("min"), center("max")
    gaps = [jnp.where(is_number, exact.difference(values, own, dtype), 0) for own in (first, last)]
    sums = windows.parts("sum", *gaps)
    squares = windows.parts("sum", *(gap * gap for gap in gaps))
    means = [total / jnp.maximum(own, 1) for total, own in zip(sums, counts, strict=True)]
    weight = counts[0] * counts[1] / jnp.maximum(count, 1)
    apart = jnp.where(weight > 0, exact.difference(first, windows.earlier(last), dtype) + (means[0] - means[1]), 0)
    total = squares[0] - sums[0] * means[0] + (squares[1] - sums[1] * means[1]) + weight * apart * apart
    return jnp.where(total < 0, 0, total)


def _statistic(
    given: Array, live: Array, windows: _Windows, fill: Any, *, op: str, statistic: str, least: int, ddof: int
) -> Array:
    dtypes.require_real(op, given)
    dtype = dtypes.inexact(given.dtype)
    wide = dtypes.accumulator(dtype)
    keeps_integers = given.dtype.kind in "iu" and statistic in ("min", "max", "std")
    values = K.keep_live(given if keeps_integers else given.astype(wide), live)
    is_number = values == values
    count = windows.count(is_number)
    is_full = count >= max(least, {"sum": 0, "std": ddof + 1}.get(statistic, 1))
    count = count.astype(wide)
    if statistic == "std":
        result = root(_squared_deviations(windows, values, is_number, count) / jnp.maximum(count - ddof, 1))
    else:
        fold = "sum" if statistic == "mean" else statistic
        present = jnp.where(is_number, values, dtypes.identity(fold, values.dtype))
        result = _COMBINE[fold](*windows.parts(fold, present))
    if statistic == "mean":
        result /= jnp.maximum(count, 1)
    if result.dtype.kind in "iu":
        if fill is not None and not dtypes.is_inexact(jnp.result_type(fill)):
            return K.keep_live(jnp.where(is_full, result, jnp.full_like(result, fill)), live)
        fix = "Pass an integer fill_value= to get integers, or subtract an origin first."
        result = exact.as_floats(op, result, K.keep_live(is_full, live), fix)
    return jnp.where(is_full, result, jnp.full_like(result, jnp.nan if fill is None else fill)).astype(dtype)


def _std_of_items(values: Array, offsets: Array, fill: Array, *, size: int, **options: int) -> Array:
    windows = _OfItems(offsets, values.shape[0], size)
    return _statistic(values, offsets[-1], windows, fill[0], op="rolling", statistic="std", **options)


@rowwise
def _by_items(x: Ragged, fill: Any, *, op: str, size: int, **options: Any) -> Ragged:
    values, offsets = structure.numbers(op, x), levels(x)[-1].offsets
    size = max(min(size, values.shape[0]), 1)
    if options["statistic"] == "std" and jnp.issubdtype(values.dtype, jnp.floating) and not np.ndim(fill):
        filler = jnp.full(1, jnp.nan if fill is None else fill, values.dtype)
        counts = {"size": size, "least": options["least"], "ddof": options["ddof"]}
        return with_flat(x, rolling_std(values, offsets, filler, define=_std_of_items, **counts))
    windows = _OfItems(offsets, values.shape[0], size)
    return with_flat(x, _statistic(values, offsets[-1], windows, fill, op=op, **options))


@rowwise
def _by_time(x: Ragged, by: Ragged, span: Array, fill: Any, *, op: str, **options: Any) -> Ragged:
    structure.numbers(op, x)
    offsets, (values, times) = share_rows(op, [x, by], len(levels(x)))
    windows = _OfTime(op, offsets[-1], times.astype(span.dtype), span)
    return nest(offsets, _statistic(values, offsets[-1][-1], windows, fill, op=op, **options))


def _span(op: str, span: Any, times: Array) -> np.ndarray:
    """`span` in the dtype in which the `times` are compared."""
    dtypes.require_real(op, times)
    if not isinstance(span, numbers.Real) or isinstance(span, np.timedelta64):
        raise TypeError(
            f"jragged.{op}: the span must be a Python number, in the unit of by=, but is {span!r}. For six hours of "
            "times that were read with time_unit='s', pass 6 * 3600."
        )
    dtype = dtypes.accumulator(times.dtype)
    most = float(np.finfo(dtype).max) if dtype.kind == "f" else np.iinfo(dtype).max
    if not 0 < span <= most:  # type: ignore[operator]
        raise ValueError(f"jragged.{op}: the span is {span}, but must be positive and fit in {dtype}, as by= does.")
    return np.array(span if dtype.kind == "f" else math.ceil(span), dtype)


def rolling(
    x: Ragged,
    /,
    size: float,
    statistic: Literal["sum", "mean", "min", "max", "std"],
    *,
    min_items: int | None = None,
    ddof: int = 0,
    by: Ragged | None = None,
    fill_value: float | None = None,
) -> Ragged:
    """A statistic of the window that ends at each item, along the innermost ragged axis. The result is floats.

    It takes the same time whatever the size.

    Args:
        x: The rows.
        size: The number of items in a full window. With `by`, its span of time.
        statistic: What to compute.
        min_items: A window with fewer numbers gives `fill_value`. It is `size` by default, or 1 with `by`. As in
            pandas, a NaN is left out and does not count.
        ddof: For `"std"`, as in `jragged.std`. pandas and Polars use 1.
        by: The time of each item. The window of an item at time `t` is `(t - size, t]`, so as in Polars, items with
            equal times have the same window. Times that are not sorted in each row fail a check.
        fill_value: NaN by default. With an integer here, the `"min"` and `"max"` of integers stay integers. Without
            one, they fail a check if floats cannot hold them exactly.

    Examples:
        >>> x = jrg.asarray([[1, 2, 6, 4], [5]])
        >>> jrg.rolling(x, 2, "mean").tolist()
        [[nan, 1.5, 4.0, 5.0], [nan]]
        >>> jrg.rolling(x, 3, "max", min_items=1).tolist()
        [[1.0, 2.0, 6.0, 6.0], [5.0]]
        >>> jrg.rolling(x, 10, "sum", by=jrg.asarray([[0, 5, 10, 30], [7]])).tolist()
        [[1.0, 3.0, 8.0, 4.0], [5.0]]
    """
    op = "rolling"
    if statistic not in _STATISTICS:
        raise ValueError(
            f"jragged.{op}: statistic must be one of {_STATISTICS}, but is {statistic!r}. For another, reduce "
            "jragged.windows(x, size)."
        )
    dtype = structure.numbers(op, require_ragged(op, x)).dtype
    gives_integers = statistic in ("min", "max") and dtype.kind in "iu" and isinstance(fill_value, numbers.Integral)
    fill = dtypes.as_fill(op, fill_value, dtype if gives_integers else dtypes.inexact(dtype))
    least = None if min_items is None else dtypes.static_int(op, "min_items", min_items)
    options: dict[str, Any] = {"op": op, "statistic": statistic, "ddof": dtypes.static_int(op, "ddof", ddof)}
    if by is not None:
        times = structure.numbers(op, require_ragged(op, by, "by"))
        if len(levels(by)) != len(levels(x)) or times.ndim != 1 + stack_ndim(by):
            raise ValueError(f"jragged.{op}: by has shape {by.shape}, but needs one time for each item of {x.shape}.")
        return _by_time(x, by, _span(op, size, times), fill, least=1 if least is None else least, **options)
    size = dtypes.static_int(op, "size", size, 1)
    if least is not None and least > size:
        raise ValueError(f"jragged.{op}: min_items is {least}, but a window has only {size} items. Lower it.")
    return _by_items(x, fill, size=size, least=size if least is None else least, **options)
