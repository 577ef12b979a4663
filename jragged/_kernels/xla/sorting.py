"""Sorting inside rows, as one sort keyed by row."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jragged._kernels import segments, slots
from jragged._kernels.copy import copy_ranges
from jragged._kernels.sort import argsort as argsort_kernel, read_rows


def _sorted_by_row(offsets: Array, keys: Array, *payload: Array, descending: bool) -> Array:
    rows = segments.row_ids(offsets, len(keys))
    operands = [jnp.broadcast_to(slots.column(rows, keys), keys.shape), keys, *payload]
    if descending:
        # The result is mirrored, which puts NaN first. As in jnp, that reverses the ties of a sort, and argsort keeps
        # them in order by sorting the mirror image.
        operands = [operand[::-1] if payload else operand for operand in (-operands[0], *operands[1:])]
    result = lax.sort(operands, dimension=0, is_stable=True, num_keys=2)[-1]
    return slots.keep_live(result[::-1] if descending else result, offsets[-1])


def sort(values: Array, offsets: Array, *, descending: bool) -> Array:
    """Each row in order."""
    return _sorted_by_row(offsets, values, descending=descending)


def argsort(values: Array, offsets: Array, *, descending: bool) -> Array:
    """The positions that put each row in stable order."""
    positions = segments.positions(offsets, len(values))
    payload = jnp.broadcast_to(slots.column(positions, values), values.shape)
    return _sorted_by_row(offsets, values, payload, descending=descending)


def group(ids: Array, *, nrows: int) -> tuple[Array, Array]:
    """The stable order of `ids`, with those outside `[0, nrows)` last, and the offsets of the groups."""
    size = len(ids)
    ids, order = lax.sort([jnp.where((ids < 0) | (ids > nrows), nrows, ids), slots.iota(size)], is_stable=True)
    is_first = (slots.iota(size) == 0) | (ids != jnp.roll(ids, 1))
    starts = slots.put(jnp.full(nrows + 1, size, jnp.int32), is_first, ids, slots.iota(size))
    return order, lax.cummin(starts, reverse=True)


def top(values: Array, offsets: Array, kept: Array) -> tuple[Array, Array]:
    positions = copy_ranges([argsort_kernel(values, offsets, descending=True)], offsets[:-1], kept, len(values))
    return read_rows(values, positions, offsets, kept), positions
