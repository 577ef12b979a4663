"""Which slots are live, and which row each belongs to."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jragged._core.dtypes import MAX_SLOTS


def iota(size: int) -> Array:
    """The int32 numbers below `size`."""
    return lax.iota(jnp.int32, size)


def column(vector: Array, like: Array) -> Array:
    """`vector` with trailing axes of size 1, to broadcast against the items of `like`."""
    return lax.expand_dims(vector, range(vector.ndim, like.ndim))


def keep(flags: Array, values: Array, fill: object = 0) -> Array:
    """`values` where its leading axes are flagged, and `fill` elsewhere. No gradient passes an unflagged slot."""
    return jnp.where(column(flags, values), values, lax.full_like(values, fill, shape=()))  # type: ignore[arg-type]


def keep_live(values: Array, count: Array, fill: object = 0) -> Array:
    """`values` with `fill` from slot `count` on."""
    return keep(iota(len(values)) < count, values, fill)


def rounded_up(values: Array) -> Array:
    """`values` padded to a round length. XLA on CPU vectorises a loop only if its threads get equal shares of it."""
    extra = min(-len(values) % 64, MAX_SLOTS - len(values))
    return lax.pad(values, jnp.zeros((), values.dtype), [(0, extra, 0)] + [(0, 0, 0)] * (values.ndim - 1))


def pick(values: Array, index: Array) -> Array:
    """`values[index]`, clamped. An empty buffer gives zeros."""
    if len(values) == 0:
        values = jnp.zeros((1, *values.shape[1:]), values.dtype)
    return values.at[index].get(mode="clip", wrap_negative_indices=False)


def put(target: Array, flags: Array, index: Array, updates: Array, how: str = "set") -> Array:
    """`target` with the flagged `updates` at `index`. No two of those may meet, so the scatter is deterministic."""
    if len(target) == 0:
        return target
    # Dropped updates get distinct positions too: some backends write them to a scratch slot.
    index = jnp.where(flags, index, -1 - iota(index.size).reshape(index.shape))
    return getattr(target.at[index], how)(updates, mode="drop", unique_indices=True, wrap_negative_indices=False)


def at_heads(marks: Array, offsets: Array, capacity: int) -> Array:
    """Zeros, with each non-empty row's mark in its first slot."""
    return put(jnp.zeros(capacity, marks.dtype), offsets[1:] > offsets[:-1], offsets[:-1], marks)


def row_ids(offsets: Array, capacity: int) -> Array:
    """The row of each slot. Spare slots get the last non-empty row."""
    return lax.cummax(at_heads(iota(len(offsets) - 1), offsets, capacity))


def expand(rows: Array, offsets: Array, *, capacity: int) -> Array:
    """Each row's item in each of its slots."""
    return keep_live(pick(rows, row_ids(offsets, capacity)), offsets[-1])


def prefix(lengths: Array) -> Array:
    """Offsets from lengths."""
    offsets = jnp.pad(lax.cumsum(lengths), (1, 0))
    # Lengths are below 2**31, so the first sum to overflow is negative.
    return jnp.where((offsets.min() < 0) & (iota(len(offsets)) > 0), MAX_SLOTS, offsets)
