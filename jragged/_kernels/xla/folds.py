"""Reduces each row, without writing anything of the values' size.

The buffer is cut into tiles about as long as the mean row. A row is then some tiles that it runs to the end of, and a
tail in one more tile. Each tile is reduced from the start of the row that runs to its end, a segmented scan adds those
up along each row, and the tails are read a second time. With tiles of 4:

    slots   a a b b | b b b b | b c c d | d
    tiles       b b   b b b b         d
    tails   a a                 b c c     d

The scan is a few masked reductions too, over groups of tiles and then groups of groups, so that each level is one or
two launches. Nothing is scattered twice to one place, so every sum has a fixed order, and no row reads another's
items.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._kernels import slots
from jragged._kernels.xla.combining import Combine, Read, choose
from jragged._kernels.xla.offsets import cuts_of_tiles, near_mean_length


def _reduced(flags: Array, items: Any, combine: Combine, identity: Any) -> Any:
    """The flagged `items`, combined along the last axis of `flags`."""
    return lax.reduce(choose(flags, items, identity), identity, combine, [flags.ndim - 1])


def _groups(count: int, span: int) -> list[int]:
    """How many parts form a group at each level of a scan of `count` parts, each of which stands for `span` items.

    A level's work is its parts times the size of a group, and that is kept near the number of items.
    """
    if count <= 2 * span:
        return [count]
    group = min(span, 2 ** (count.bit_length() // 2))
    return [group, *_groups(-(-count // group), span * group)]


def _running(parts: Any, cuts: Array, group: int, combine: Combine, identity: Any) -> tuple[Any, Array]:
    """In groups: each part combined with those before it in its row, and that row's start if it lies in the group."""

    def squared(array: Array) -> Array:
        """`[group, part, other part of the group, ...]`."""
        grouped = array.reshape(len(cuts) // group, 1, group, *array.shape[1:])
        return jnp.broadcast_to(grouped, (len(grouped), group, *grouped.shape[2:]))

    so_far = jnp.broadcast_to(jnp.tri(group, dtype=bool), (len(cuts) // group, group, group))
    starts = _reduced(so_far, squared(cuts), jnp.maximum, jnp.int32(-1))
    in_row = so_far & (starts[:, None] == starts[..., None])
    return _reduced(in_row, jax.tree.map(squared, parts), combine, identity), starts


def fold(read: Read, capacity: int, offsets: Array, combine: Combine, identity: Any) -> Any:
    """Each row's items, which are pytrees, combined by a commutative function. An empty row gets `identity`."""
    # XLA fuses a read of wide items into a reduction over 16 slots, but writes out one of more.
    is_scalar = jax.tree.leaves(jax.eval_shape(read, slots.iota(1)))[0].size == 1
    size = near_mean_length(capacity, offsets, 16 if capacity > 4096 else 8, 128 if is_scalar else 16)
    starts, ends = offsets[:-1], offsets[1:]

    def between(tile: Array, first: Array, stop: Array | None = None) -> Any:
        slot = tile[:, None] * size + slots.iota(size)[None]
        flags = slot >= first[:, None]
        return _reduced(flags if stop is None else flags & (slot < stop[:, None]), read(slot), combine, identity)

    first, tail = (bound >> (size.bit_length() - 1) for bound in (starts, ends))
    totals = between(tail, starts, ends)
    if capacity < size:
        return totals
    groups = _groups(capacity // size, size)
    cuts = cuts_of_tiles(offsets, size, math.prod(groups))
    parts, last = between(slots.iota(len(cuts)), cuts), tail - 1
    for group in groups:
        running, cuts = _running(parts, cuts, group, combine, identity)
        # The scan is needed at one tile of each row only, so each row collects its own share of every level.
        share = jax.tree.map(lambda array, at=last: slots.pick(lax.collapse(array, 0, 2), at), running)
        totals = combine(choose(first <= last, share, identity), totals)
        parts, cuts = jax.tree.map(lambda array: array[:, -1], (running, cuts))
        first, last = first // group, last // group - 1
    return totals
