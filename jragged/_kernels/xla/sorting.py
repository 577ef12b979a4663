"""Sorting inside rows.

The definition is one sort with the row as its first key. A GPU compares two keys slowly, in dozens of launches, but
has a radix sort for one integer key. So there the items are sorted by value, and then stably by row.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged._core.dtypes import MAX_SLOTS
from jragged._kernels import slots
from jragged._kernels.along import segments
from jragged._kernels.along.sort import argsort as argsort_kernel, read_rows, sort as sort_kernel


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


def sort_at(values: Array, offsets: Array, ranks: Array, *, descending: bool) -> Array:
    """All of each row in order, whichever ranks are wanted."""
    return sort_kernel(values, offsets, descending=descending)


def argsort(values: Array, offsets: Array, *, descending: bool) -> Array:
    """The positions that put each row in stable order."""
    positions = segments.positions(offsets, len(values))
    payload = jnp.broadcast_to(slots.column(positions, values), values.shape)
    return _sorted_by_row(offsets, values, payload, descending=descending)


def _radix_keys(values: Array) -> Array:
    """Unsigned integers in the order of `lax.sort`, in which zeros are equal and NaN is last."""
    unsigned = np.dtype(f"uint{8 * values.dtype.itemsize}")
    top = unsigned.type(2 ** (8 * unsigned.itemsize - 1))
    if jnp.issubdtype(values.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(values, unsigned)
        # A negative float falls as its bits rise.
        keys = jnp.where(values == 0, top, jnp.where(bits >= top, ~bits, bits | top))
        return jnp.where(values != values, ~unsigned.type(0), keys)
    keys = values.astype(unsigned)
    return keys ^ top if jnp.issubdtype(values.dtype, jnp.signedinteger) else keys


def _has_radix_keys(values: Array, offsets: Array) -> bool:
    is_plain = values.dtype.kind in "biuf" and not values.dtype.name.startswith("float8")
    fits = 0 < values.size < MAX_SLOTS and len(offsets) * values[:1].size < MAX_SLOTS
    return (is_plain or values.dtype == jnp.bfloat16) and fits


def _radix_order(values: Array, offsets: Array, descending: bool, reverses_ties: bool = False) -> Array:
    """For each element of the sorted rows, the flat position in `values` that it comes from."""
    capacity, width = len(values), values[:1].size
    keys = _radix_keys(values).ravel()
    operands = [~keys if descending else keys, slots.iota(values.size)]
    _, order = lax.sort([operand[::-1] if reverses_ties else operand for operand in operands], is_stable=True)
    slot, column = lax.div(order, np.int32(width)), lax.rem(order, np.int32(width))
    groups = column * len(offsets) + slots.pick(segments.row_ids(offsets, capacity), slot)
    _, order = lax.sort([groups, order], is_stable=True)
    return order.reshape(width, capacity).T.reshape(values.shape)


def sort_by_radix(values: Array, offsets: Array, *, descending: bool) -> Array:
    if not _has_radix_keys(values, offsets):
        return sort(values, offsets, descending=descending)
    order = _radix_order(values, offsets, descending, reverses_ties=descending)  # As in `jnp.sort`.
    return slots.keep_live(slots.pick(values.ravel(), order), offsets[-1])


def argsort_by_radix(values: Array, offsets: Array, *, descending: bool) -> Array:
    if not _has_radix_keys(values, offsets):
        return argsort(values, offsets, descending=descending)
    slot = lax.div(_radix_order(values, offsets, descending), np.int32(values[:1].size))
    starts = segments.expand(offsets[:-1], offsets, len(values))
    return slots.keep_live(slot - slots.column(starts, slot), offsets[-1])


def group(ids: Array, *, nrows: int) -> tuple[Array, Array]:
    """The stable order of `ids`, with those outside `[0, nrows)` last, and the offsets of the groups."""
    size = len(ids)
    ids, order = lax.sort([jnp.where((ids < 0) | (ids > nrows), nrows, ids), slots.iota(size)], is_stable=True)
    is_first = (slots.iota(size) == 0) | (ids != jnp.roll(ids, 1))
    starts = slots.put(jnp.full(nrows + 1, size, jnp.int32), is_first, ids, slots.iota(size))
    return order, lax.cummin(starts, reverse=True)


def top(values: Array, offsets: Array, kept: Array) -> tuple[Array, Array]:
    order = argsort_kernel(values, offsets, descending=True)
    # Moving the first items of each sorted row to their places needs only the row ids that the sort has found.
    row = segments.row_ids(offsets, len(values))
    position = slots.iota(len(values)) - slots.pick(offsets, row)
    to = slots.pick(kept, row) + position
    is_kept = to < slots.pick(kept, row + 1)
    largest = read_rows(values, order, offsets, offsets)
    return tuple(slots.put(jnp.zeros_like(array), is_kept, to, array) for array in (largest, order))  # type: ignore[return-value]


def search(
    values: Array, offsets: Array, queries: Array, query_offsets: Array, *, side: str, unroll: bool = False
) -> Array:
    starts, stops = (segments.expand(bound, query_offsets, len(queries)) for bound in (offsets[:-1], offsets[1:]))
    low, high = (jnp.broadcast_to(slots.column(bound, queries), queries.shape) for bound in (starts, stops))

    def is_less(a: Array, b: Array) -> Array:
        return (a < b) | ((b != b) & (a == a))

    def step(_: Array | int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        found = slots.pick(values, middle)
        goes_right = (low < high) & (is_less(found, queries) if side == "left" else ~is_less(queries, found))
        return jnp.where(goes_right, middle + 1, low), jnp.where(goes_right, high, middle)

    found, _ = lax.fori_loop(0, len(values).bit_length(), step, step(0, (low, high)), unroll=unroll)
    return slots.keep_live(found - low, query_offsets[-1])
