"""Definitions that work on offsets, and that find each slot's row."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jragged._core.dtypes import MAX_SLOTS
from jragged._kernels import segments
from jragged._kernels.gather import gather
from jragged._kernels.slots import iota, keep_live, pick, put


def rounded_up(values: Array) -> Array:
    """`values` padded to a round length. XLA on CPU vectorises a loop only if its threads get equal shares of it."""
    extra = min(-len(values) % 64, MAX_SLOTS - len(values))
    return lax.pad(values, jnp.zeros((), values.dtype), [(0, extra, 0)] + [(0, 0, 0)] * (values.ndim - 1))


def at_heads(marks: Array, offsets: Array, capacity: int) -> Array:
    """Zeros, with each non-empty row's mark in its first slot."""
    return put(jnp.zeros(capacity, marks.dtype), offsets[1:] > offsets[:-1], offsets[:-1], marks)


def latest_row(offsets: Array, capacity: int) -> Array:
    """The last row that starts at or before each slot and is not empty."""
    return lax.cummax(at_heads(iota(len(offsets) - 1), offsets, capacity))


def row_ids(offsets: Array, *, capacity: int) -> Array:
    return keep_live(latest_row(offsets, capacity), offsets[-1], len(offsets) - 1)


def expand(rows: Array, offsets: Array, *, capacity: int, for_elementwise: bool) -> Array:
    return keep_live(pick(rows, segments.row_ids(offsets, capacity)), offsets[-1])


def prefix(lengths: Array) -> Array:
    offsets = jnp.pad(lax.cumsum(lengths), (1, 0))
    # Lengths are below 2**31, so the first sum to overflow is negative.
    return jnp.where((offsets.min() < 0) & (iota(len(offsets)) > 0), MAX_SLOTS, offsets)


def choose_rows(offsets: Array, index: Array) -> tuple[Array, Array]:
    return gather(offsets[:-1], index), segments.prefix(gather(jnp.diff(offsets), index))


def ranks(mask: Array, offsets: Array) -> Array:
    return segments.prefix(segments.reduce(mask, offsets, "count"))


def longest(offsets: Array) -> Array:
    return jnp.diff(offsets).max(initial=0)[None]


def any_true(flags: Array) -> Array:
    return flags.any(keepdims=True)
