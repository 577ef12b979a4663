"""Definitions that work on offsets, and that find each slot's row."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged._core.dtypes import MAX_SLOTS
from jragged._kernels.along import segments
from jragged._kernels.moving.gather import gather
from jragged._kernels.slots import iota, keep, keep_live, pick, put


def rounded_up(values: Array) -> Array:
    """`values` padded to a round length. XLA on CPU vectorises a loop only if its threads get equal shares of it."""
    extra = min(-len(values) % 64, MAX_SLOTS - len(values))
    return lax.pad(values, jnp.zeros((), values.dtype), [(0, extra, 0)] + [(0, 0, 0)] * (values.ndim - 1))


def near_mean_length(capacity: int, offsets: Array, least: int, most: int) -> int:
    """The greatest power of two that the slots for each row reach, kept between `least` and `most`."""
    mean = capacity // max(len(offsets) - 1, 1)
    return min(max(least, 2 ** mean.bit_length() // 2), most)


def at_heads(marks: Array, offsets: Array, capacity: int) -> Array:
    """Zeros, with each non-empty row's mark in its first slot."""
    return put(jnp.zeros(capacity, marks.dtype), offsets[1:] > offsets[:-1], offsets[:-1], marks)


def cuts_of_tiles(offsets: Array, size: int, count: int) -> Array:
    """For `count` tiles: where the row that runs to each one's end starts, or -1 if that is in an earlier tile."""
    first, tail = (bound >> (size.bit_length() - 1) for bound in (offsets[:-1], offsets[1:]))
    return put(jnp.full(count, -1, jnp.int32), first < tail, first, offsets[:-1])


def latest_row(offsets: Array, capacity: int) -> Array:
    """The last row that starts at or before each slot and is not empty."""
    return lax.cummax(at_heads(iota(len(offsets) - 1), offsets, capacity))


def row_ids(offsets: Array, *, capacity: int) -> Array:
    return keep_live(latest_row(offsets, capacity), offsets[-1], len(offsets) - 1)


def expand(rows: Array, offsets: Array, *, capacity: int, for_elementwise: bool) -> Array:
    return keep_live(pick(rows, segments.row_ids(offsets, capacity)), offsets[-1])


def choose_rows(offsets: Array, index: Array) -> tuple[Array, Array]:
    return gather(offsets[:-1], index), segments.prefix(gather(jnp.diff(offsets), index))


def ranks(mask: Array, offsets: Array) -> Array:
    # `compress` takes the same running count, so XLA computes it once for both.
    return keep(offsets > 0, pick(lax.cumsum(mask.astype(jnp.int32)), offsets - 1))


def longest(offsets: Array) -> Array:
    return jnp.diff(offsets).max(initial=0)[None]


def any_true(flags: Array) -> Array:
    return flags.any(keepdims=True)


def any_true_by_position(flags: Array) -> Array:
    """A check also looks for its first true flag, to name it. Asking the same here lets XLA do both in one pass."""
    return flags[jnp.argmax(flags)][None] if flags.size else any_true(flags)


def prefix(lengths: Array) -> Array:
    offsets = lax.cumsum(jnp.pad(lengths, (1, 0)))
    # Lengths are below 2**31, so the first sum to overflow is negative.
    return jnp.where((offsets.min() < 0) & (iota(len(offsets)) > 0), MAX_SLOTS, offsets)


def prefix_by_saturating(lengths: Array) -> Array:
    """XLA rewrites this window into tiles, as it does for `cumsum`, and no second pass looks for an overflow."""
    counts, most = jnp.pad(lengths, (1, 0)).astype(jnp.uint32), np.uint32(MAX_SLOTS)
    size = len(counts)
    sums = lax.reduce_window(counts, np.uint32(0), lambda a, b: lax.min(a + b, most), [size], [1], [(size - 1, 0)])
    return sums.astype(jnp.int32)
