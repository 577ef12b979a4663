"""Definitions that move items."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.copy import copy_ranges
from jragged._kernels.gather import gather, group, scatter_add
from jragged._kernels.rows import interleaved
from jragged._kernels.segments import expand, prefix, reduce


def gather_items(values: Array, index: Array, *, unique: bool) -> Array:
    return slots.keep((index >= 0) & (index < len(values)), slots.pick(values, index))


def scatter_add_items(updates: Array, index: Array, *, size: int, unique: bool) -> Array:
    """With no atomics: sort by destination, and then sum each run."""
    if unique or size == 0:
        return slots.put(jnp.zeros((size, *updates.shape[1:]), updates.dtype), index >= 0, index, updates)
    order, offsets = group(index, size)
    return reduce(slots.pick(updates, order), offsets, "sum")


def scatter_add_in_sequence(updates: Array, index: Array, *, size: int, unique: bool) -> Array:
    """A CPU scatters in sequence, so its sums repeat already, and it sorts slowly."""
    if unique or size == 0:
        return scatter_add_items(updates, index, size=size, unique=unique)
    total = jnp.zeros((size, *updates.shape[1:]), dtypes.accumulator(updates.dtype))
    total = total.at[index].add(updates.astype(total.dtype), mode="drop", wrap_negative_indices=False)
    return total.astype(updates.dtype)


def zero_spares_by_copying(values: Array, count: Array) -> Array:
    """`keep_live` for the end of a small eager call on CPU.

    XLA hands a program of 1,000 operations or more to another thread, and waking that takes several times as long as
    a small op. A mask counts as two operations an element, and a copy as none.
    """
    if values.size > 4096 or values.dtype == jnp.bool_:
        return slots.keep_live(values, count)
    zeros = jnp.zeros_like(values)
    return lax.dynamic_update_slice_in_dim(lax.concatenate([values, zeros], 0), zeros, count, 0)[: len(values)]


def _source_slots(starts: Array, counts: Array, offsets: Array, capacity: int, step: int) -> Array:
    """For each slot of the copy, the slot that it comes from, or -1."""
    slot = slots.iota(capacity)
    ends = expand(offsets[:-1] + counts, offsets, capacity) if len(counts) == len(starts) else offsets[-1]
    index = expand(starts - offsets[:-1] * step, offsets, capacity) + slot * step
    return jnp.where((slot >= offsets[0]) & (slot < ends), index, -1)


def ranges(starts: Array, counts: Array, offsets: Array, *sources: Array, capacity: int, step: int) -> Array:
    return gather(jnp.concatenate(sources), _source_slots(starts, counts, offsets, capacity, step))


def add_ranges(starts: Array, counts: Array, offsets: Array, values: Array, *, size: int, step: int) -> Array:
    return scatter_add(values, _source_slots(starts, counts, offsets, len(values), step), size)


def compress(values: Array, mask: Array) -> Array:
    return slots.put(jnp.zeros_like(values), mask, lax.cumsum(mask.astype(jnp.int32)) - 1, values)


def join(joined: Array, *parts: Array, capacity: int) -> Array:
    sources, offsets = parts[::2], parts[1::2]
    starts, runs = interleaved(offsets, [*map(len, sources)])
    return copy_ranges(sources, starts, runs + joined[0], capacity)


def pair_members(values: Array, offsets: Array, paired: Array, *, capacity: int) -> tuple[Array, Array]:
    seconds = slots.iota(len(values)) + 1
    runs = prefix(jnp.maximum(expand(offsets[1:], offsets, len(values)) - seconds, 0)) + paired[0]
    return expand(values, runs, capacity), copy_ranges([values], seconds, runs, capacity)
