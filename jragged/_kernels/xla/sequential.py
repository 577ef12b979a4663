"""The scan and the fold for a CPU, which loses nothing by a loop, and whose compiler fuses the other forms badly.

All tiles advance side by side, one slot in each step of a loop.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._kernels import slots
from jragged._kernels.xla.combining import Combine, Read, choose, joining
from jragged._kernels.xla.offsets import cuts_of_tiles, near_mean_length

_TILE = 64


def _tiled(array: Array, size: int) -> Array:
    """`[slot in tile, tile, ...]`, padded with copies of the last slot."""
    padding = -array.shape[0] % size
    if array.ndim == 1:
        # XLA on CPU is twice as fast at this gather as at padding and transposing.
        slot = slots.iota(size)[:, None] + slots.iota((array.shape[0] + padding) // size)[None] * size
        tiles = slots.pick(array, slot)
        return jnp.where(slot < array.shape[0], tiles, lax.stop_gradient(tiles))
    if padding:
        array = jnp.concatenate([array, jnp.broadcast_to(lax.stop_gradient(array[-1:]), (padding, *array.shape[1:]))])
    return array.reshape(len(array) // size, size, *array.shape[1:]).swapaxes(0, 1)


def scan(combine: Combine, values: Any, heads: Array) -> Any:
    """The inclusive scan of a pytree of items, restarted wherever `heads` is true. `combine` takes single items."""
    count, size = heads.shape[0], min(_TILE, heads.shape[0])
    tiles, heads = jax.tree.map(lambda array: _tiled(array, size), (values, heads))

    def step(carry: tuple[Any, Array], now: tuple[Any, Array, Array]) -> tuple[Any, Any]:
        items, head, position = now
        total = joining(combine, 1)(~head & (position > 0), carry[0], items)
        return (total, jnp.where(head, jnp.minimum(carry[1], position), carry[1])), total

    start = jax.tree.map(lambda array: array[0], tiles), jnp.full_like(heads[0], size, jnp.int32)
    (totals, first_head), tiles = lax.scan(step, start, (tiles, heads, slots.iota(size)))
    if count > size:
        totals = scan(combine, totals, first_head < size)
        before = jax.tree.map(lambda a, like: jnp.broadcast_to(jnp.roll(a, 1, axis=0), like.shape), totals, tiles)
        is_open = (slots.iota(size)[:, None] < first_head[None]) & (slots.iota(first_head.shape[0]) > 0)[None]
        tiles = joining(combine, 2)(is_open, before, tiles)
    return jax.tree.map(lambda array: lax.collapse(array.swapaxes(0, 1), 0, 2)[:count], tiles)


def fold(read: Read, capacity: int, offsets: Array, combine: Combine, identity: Any) -> Any:
    """What `folds.fold` gives, from the same tiles and tails."""
    size = near_mean_length(capacity, offsets, 4, 256)
    starts, ends = offsets[:-1], offsets[1:]

    def between(tile: Array, first: Array, stop: Array | int) -> Any:
        def step(position: Array, total: Any) -> Any:
            slot = tile * size + position
            return choose((slot >= first) & (slot < stop), combine(total, read(slot)), total)

        start = jax.tree.map(lambda like, fill: jnp.full(like.shape, fill), jax.eval_shape(read, tile), identity)
        return lax.fori_loop(jnp.int32(0), jnp.int32(size), step, start)

    tails = between(ends // size, starts, ends)
    if capacity < size:
        return tails
    cuts = cuts_of_tiles(offsets, size, capacity // size)
    running = scan(combine, between(slots.iota(len(cuts)), cuts, capacity), cuts >= 0)
    earlier = jax.tree.map(lambda array: slots.pick(array, ends // size - 1), running)
    return choose(starts // size < ends // size, combine(earlier, tails), tails)
