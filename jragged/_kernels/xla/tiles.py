"""Segmented scans and reductions in tiles.

The buffer is cut into tiles of a fixed size. All tiles are scanned side by side, restarting at each row's first slot,
and the tiles' totals are scanned in the same way. Work is linear in capacity whatever the lengths, nothing is
scattered twice to one place, and every sum has a fixed order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.xla.offsets import at_heads

Combine = Callable[[Any, Any], Any]

_TILE = 64
_WIDE = 16  # Elements that fill a cache line.
COMBINE: dict[str, Combine] = {"sum": jnp.add, "prod": jnp.multiply, "max": jnp.maximum, "min": jnp.minimum}


def _choose(flags: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(slots.column(flags, a), a, b), chosen, other)


def _combine_where(flags: Array, combine: Combine, left: Any, right: Any) -> Any:
    # Where the result is unused, another row's item must not enter: its NaN would reach this row's gradient.
    return _choose(flags, combine(_choose(flags, left, lax.stop_gradient(right)), right), right)


def _tiled(array: Array, size: int) -> Array:
    """`[slot in tile, tile, ...]`, padded with copies of the last slot."""
    padding = -len(array) % size
    if array.ndim == 1:
        # XLA on CPU is twice as fast at this gather as at padding and transposing.
        slot = slots.iota(size)[:, None] + slots.iota((len(array) + padding) // size)[None] * size
        tiles = slots.pick(array, slot)
        return jnp.where(slot < len(array), tiles, lax.stop_gradient(tiles))
    if padding:
        array = jnp.concatenate([array, jnp.broadcast_to(lax.stop_gradient(array[-1:]), (padding, *array.shape[1:]))])
    return array.reshape(len(array) // size, size, *array.shape[1:]).swapaxes(0, 1)


def _scan_tiles(combine: Combine, values: Any, heads: Array) -> tuple[Any, Array, Any]:
    """Each tile's own scan, each tile's first head, and the finished scan at the slot before each tile."""
    size = min(_TILE, len(heads))
    tiles, heads = jax.tree.map(lambda array: _tiled(array, size), (values, heads))
    both = jax.vmap(combine)

    def step(carry: tuple[Any, Array], now: tuple[Any, Array, Array]) -> tuple[Any, Any]:
        items, head, position = now
        total = _combine_where(~head & (position > 0), both, carry[0], items)
        return (total, jnp.where(head, jnp.minimum(carry[1], position), carry[1])), total

    start = jax.tree.map(lambda array: array[0], tiles), jnp.full_like(heads[0], size, jnp.int32)
    (totals, first_head), local = lax.scan(step, start, (tiles, heads, slots.iota(size)))
    return local, first_head, _carries(combine, totals, first_head < size)


def _carries(combine: Combine, totals: Any, has_head: Array) -> Any:
    """The finished scan at the slot before each tile, from each tile's own scan at its last slot."""
    if len(has_head) > 1:
        totals = scan_from_heads(combine, totals, has_head)
    return jax.tree.map(lambda array: jnp.roll(array, 1, axis=0), totals)


def scan_from_heads(combine: Combine, values: Any, heads: Array) -> Any:
    """The inclusive scan of a pytree of items by `combine`, restarted wherever `heads` is true."""
    if len(heads) == 0:
        return values
    local, first_head, before = _scan_tiles(combine, values, heads)
    size = min(_TILE, len(heads))
    if len(first_head) > 1:
        continues = (slots.iota(size)[:, None] < first_head[None]) & (slots.iota(len(first_head)) > 0)[None]
        before = jax.tree.map(lambda a, b: jnp.broadcast_to(a, b.shape), before, local)
        local = _combine_where(continues, jax.vmap(jax.vmap(combine)), before, local)
    return jax.tree.map(
        lambda a, b: a.swapaxes(0, 1).reshape(size * len(first_head), *b.shape[1:])[: len(b)], local, values
    )


def head_flags(offsets: Array, capacity: int) -> Array:
    """True in the first slot of each row."""
    return at_heads(jnp.ones(len(offsets) - 1, bool), offsets, capacity)


def _tails_of_wide(combine: Combine, values: Any, offsets: Array, size: int) -> tuple[Any, Any]:
    """What `_tails` gives, for items wide enough to be read in place: nothing of the values' size is written."""
    capacity, nrows = len(jax.tree.leaves(values)[0]), len(offsets) - 1
    starts = slots.iota(-(-capacity // size)) * size
    heads = _tiled(head_flags(offsets, capacity), size)
    ends = slots.put(
        jnp.full(heads.size, -1, jnp.int32), offsets[1:] > offsets[:-1], offsets[1:] - 1, slots.iota(nrows)
    )

    def read(position: Any) -> Any:
        return jax.tree.map(lambda array: slots.pick(array, starts + position), values)

    def step(carry: tuple[Any, Any], now: tuple[Array, Array, Array]) -> tuple[Any, None]:
        head, row, position = now
        total = _combine_where(~head & (position > 0), jax.vmap(combine), carry[0], read(position))
        return (total, jax.tree.map(lambda out, item: slots.put(out, row >= 0, row, item), carry[1], total)), None

    empty = jax.tree.map(lambda array: jnp.zeros_like(array, shape=(nrows, *array.shape[1:])), values)
    (totals, tails), _ = lax.scan(step, (read(0), empty), (heads, _tiled(ends, size), slots.iota(size)))
    return tails, _carries(combine, totals, heads.any(0))


def _tails(combine: Combine, values: Any, offsets: Array, size: int) -> tuple[Any, Any]:
    """The part of each row that lies in its last tile, combined, and the finished scan before each tile."""
    local, _, before = _scan_tiles(combine, values, head_flags(offsets, len(jax.tree.leaves(values)[0])))
    last = jnp.maximum(offsets[1:] - 1, 0)
    tile, position = lax.div(last, np.int32(size)), lax.rem(last, np.int32(size))
    return jax.tree.map(lambda array: array.at[position, tile].get(mode="clip"), local), before


def _fold(combine: Combine, values: Any, offsets: Array) -> Any:
    """Each row combined into one item. Empty rows get anything."""
    leaf = jax.tree.leaves(values)[0]
    if len(leaf) == 0:
        return jax.tree.map(lambda array: slots.pick(array, offsets[1:]), values)
    size = min(_TILE, len(leaf))
    tails, before = (_tails_of_wide if leaf.size >= _WIDE * len(leaf) else _tails)(combine, values, offsets, size)
    tile = lax.div(jnp.maximum(offsets[1:] - 1, 0), np.int32(size))
    earlier = jax.tree.map(lambda array: slots.pick(array, tile), before)
    return _combine_where(offsets[:-1] < tile * size, jax.vmap(combine), earlier, tails)


def reduce(values: Array, offsets: Array, *, op: str, dtype: np.dtype) -> Array:
    """Each row's sum, product, maximum, minimum or count of non-zeros."""
    if op == "count":
        values, op = values != 0, "sum"
    if op in ("sum", "prod"):
        values = values.astype(dtypes.accumulator(dtype))
    totals = _fold(COMBINE[op], values, offsets)
    return slots.keep(offsets[1:] > offsets[:-1], totals, dtypes.identity(op, values.dtype)).astype(dtype)


def argreduce(values: Array, offsets: Array, *, op: str) -> Array:
    """The position of each row's first NaN, or else of its first extreme."""

    def combine(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        a, b = left[0], right[0]
        wins = ((b > a) if op == "max" else (b < a)) | ((b != b) & (a == a))
        return jnp.where(wins, b, a), jnp.where(wins, right[1], left[1])

    _, slot = _fold(combine, (values, lax.broadcasted_iota(jnp.int32, values.shape, 0)), offsets)
    return slots.keep(offsets[1:] > offsets[:-1], slot - slots.column(offsets[:-1], slot), -1)


def scan(values: Array, offsets: Array, *, op: str) -> Array:
    """Each row's running sum, product, maximum or minimum."""
    wide = values.astype(dtypes.accumulator(values.dtype))
    running = scan_from_heads(COMBINE[op], wide, head_flags(offsets, len(values)))
    return slots.keep_live(running.astype(values.dtype), offsets[-1])
