"""Definitions that move items."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.along.segments import expand, prefix, reduce, row_ids, scan
from jragged._kernels.moving.copy import copy_ranges
from jragged._kernels.moving.gather import gather, gather_columns, group, scatter_add
from jragged._kernels.moving.rows import interleaved


def gather_items(values: Array, index: Array, *, unique: bool) -> Array:
    return slots.keep((index >= 0) & (index < values.shape[0]), slots.pick(values, index))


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


def add_ranges(starts: Array, counts: Array, offsets: Array, values: Array, *, size: int, step: int) -> Array:
    return scatter_add(values, _source_slots(starts, counts, offsets, len(values), step), size)


def compress(values: Array, mask: Array) -> Array:
    return slots.put(jnp.zeros_like(values), mask, lax.cumsum(mask.astype(jnp.int32)) - 1, values)


def pair_members(values: Array, offsets: Array, paired: Array, *, capacity: int) -> tuple[Array, Array]:
    seconds = slots.iota(len(values)) + 1
    runs = prefix(jnp.maximum(expand(offsets[1:], offsets, len(values)) - seconds, 0)) + paired[0]
    return expand(values, runs, capacity), copy_ranges([values], seconds, runs, capacity)


def pair_sums(firsts: Array, seconds: Array, offsets: Array, paired: Array, *, size: int) -> Array:
    items = jax.ShapeDtypeStruct((size, *firsts.shape[1:]), firsts.dtype)
    members = functools.partial(pair_members, offsets=offsets, paired=paired, capacity=len(firsts))
    return jax.linear_transpose(members, items)((firsts, seconds))[0]


def partners(values: Array, left: Array, right: Array, runs: Array, _: Array, *, capacity: int) -> Array:
    return copy_ranges([values], expand(right[:-1], left, runs.shape[0] - 1), runs, capacity)


def partner_sums(values: Array, *offsets: Array, size: int) -> Array:
    items = jax.ShapeDtypeStruct((size, *values.shape[1:]), values.dtype)
    return jax.linear_transpose(lambda x: partners(x, *offsets, capacity=len(values)), items)(values)[0]


def _source_slots(starts: Array, counts: Array, offsets: Array, capacity: int, step: int) -> Array:
    """For each slot of the copy, the slot that it comes from, or -1."""
    slot, row = slots.iota(capacity), row_ids(offsets, capacity)
    position = slot - slots.pick(offsets, row)
    is_copied = (slot >= offsets[0]) & (slot < offsets[-1])
    if len(counts) == len(starts):
        is_copied &= position < slots.pick(counts, row)
    return jnp.where(is_copied, slots.pick(starts, row) + position * step, -1)


def ranges(starts: Array, counts: Array, offsets: Array, *sources: Array, capacity: int, step: int) -> Array:
    return gather(jnp.concatenate(sources), _source_slots(starts, counts, offsets, capacity, step))


def shift(values: Array, old: Array, new: Array, starts: Array, *, capacity: int, step: int) -> Array:
    sizes, lengths = jnp.diff(old), jnp.diff(new)
    # Counted in the direction of the copy, a row is read from `ahead` on, after a `blank` if that is before it.
    ahead = starts if step > 0 else sizes - 1 - starts
    skipped, blank = jnp.clip(ahead, 0, sizes), -jnp.clip(ahead, -lengths, 0)
    first = old[:-1] + skipped if step > 0 else old[1:] - 1 - skipped
    counts = jnp.minimum(sizes - skipped, lengths - blank)
    return copy_ranges([values], first, new + jnp.pad(blank, (0, 1)), capacity, counts=counts, step=step)


def roll(values: Array, offsets: Array, by: Array, *, step: int) -> Array:
    begin, end = offsets[:-1], offsets[1:]
    moved = by % jnp.maximum(end - begin, 1)
    moved = moved if step > 0 else end - begin - moved
    starts = jnp.stack([end - moved, begin], axis=1).ravel()
    parts = jnp.append(jnp.stack([begin, begin + moved], axis=1).ravel(), offsets[-1])
    return copy_ranges([values], starts, parts, values.shape[0])


def _slots_at(offsets: Array, index: Array) -> Array:
    return jnp.where((index >= 0) & (index < jnp.diff(offsets)), offsets[:-1] + index, -1)


def pick(values: Array, offsets: Array, index: Array) -> Array:
    return gather(values, _slots_at(offsets, index), unique=True)


def place(items: Array, offsets: Array, index: Array, *, capacity: int) -> Array:
    return scatter_add(items, _slots_at(offsets, index), capacity, unique=True)


def hold(values: Array, flags: Array, offsets: Array) -> Array:
    source = scan(jnp.where(flags, lax.broadcasted_iota(jnp.int32, values.shape, 0), 0), offsets, "max")
    return slots.keep_live(gather_columns(values, source), offsets[-1])


def hold_back(values: Array, flags: Array, offsets: Array) -> Array:
    return jax.vjp(lambda own: hold(own, flags, offsets), values)[1](values)[0]


def diff(values: Array, old: Array, new: Array) -> Array:
    """Differences that straddle two rows are computed, and then left behind."""
    return copy_ranges([jnp.diff(values, min(values.shape[0], 1), axis=0)], old[:-1], new, values.shape[0])


def join(joined: Array, *parts: Array, capacity: int) -> Array:
    sources, offsets = parts[::2], parts[1::2]
    starts, runs = interleaved(offsets, [*map(len, sources)])
    return copy_ranges(sources, starts, runs + joined[0], capacity)


def join_in_one_pass(joined: Array, *parts: Array, capacity: int) -> Array:
    """Each slot looks in every source, which suits a few sources and writes out no pool of them."""
    if len(parts) > 8:
        return join(joined, *parts, capacity=capacity)
    row = row_ids(joined, capacity)
    position = slots.iota(capacity) - slots.pick(joined, row)
    result = jnp.zeros((capacity, *parts[0].shape[1:]), parts[0].dtype)
    for source, offsets in zip(parts[::2], parts[1::2], strict=True):
        start, stop = slots.pick(offsets, row), slots.pick(offsets, row + 1)
        is_here = (position >= 0) & (position < stop - start)
        result = jnp.where(slots.column(is_here, result), slots.pick(source, start + position), result)
        position -= stop - start
    return result


def pair_members_by_formula(values: Array, offsets: Array, paired: Array, *, capacity: int) -> tuple[Array, Array]:
    """Counted from a row's last pair, the first members come in runs of 1, 2, 3 and so on: triangular numbers."""
    row = row_ids(paired, capacity)
    from_end = (slots.pick(paired, row + 1) - 1 - slots.iota(capacity)).astype(jnp.uint32)

    def triangle(n: Array) -> Array:
        return (n >> 1) * (n + 1) + (n & 1) * ((n + 1) >> 1)

    # The square root, in float32, is off by one at most.
    run = (jnp.sqrt(2 * from_end.astype(jnp.float32) + 0.25) - 0.5).astype(jnp.uint32)
    run = run + (triangle(run + 1) <= from_end) - (triangle(run) > from_end)
    last = slots.pick(offsets, row + 1) - 1
    first, second = (last - back.astype(jnp.int32) for back in (run + 1, from_end - triangle(run)))
    return tuple(slots.keep_live(slots.pick(values, slot), paired[-1]) for slot in (first, second))  # type: ignore[return-value]


def pad(values: Array, offsets: Array, *, width: int, left: bool) -> Array:
    counts = jnp.minimum(jnp.diff(offsets), width)[:, None]
    position = slots.iota(width)[None] - (width - counts if left else 0)
    padded = slots.keep((position >= 0) & (position < counts), slots.pick(values, offsets[:-1, None] + position))
    return lax.collapse(padded, 0, 2)
