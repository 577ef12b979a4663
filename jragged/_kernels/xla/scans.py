"""Segmented scans, in tiles.

The buffer is cut into tiles, and all are scanned side by side in a few steps: each slot takes in the slot one before
it, then the one two before it, then four, unless its row starts in between. The tiles' last items are scanned in the
same way, and carried into the next tiles. There is no loop, work is linear in capacity whatever the lengths, and every
sum has a fixed order.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.along import segments
from jragged._kernels.xla import sequential
from jragged._kernels.xla.combining import COMBINE, Combine, Join, choose, joining
from jragged._kernels.xla.offsets import at_heads

_TILE = 16  # XLA fuses the four steps into one launch, and would split five.


def _tiled(array: Array, size: int) -> Array:
    """`[tile, slot in tile, ...]`, padded with ones. Zeros could make NaN in the gradient of a user's function."""
    widths = [(0, -array.shape[0] % size, 0)] + [(0, 0, 0)] * (array.ndim - 1)
    padded = lax.pad(array, jnp.ones((), array.dtype), widths)
    return padded.reshape(padded.shape[0] // size, size, *array.shape[1:])


def _shifted(array: Array, distance: int, axis: int) -> Array:
    """`array` moved `distance` places along `axis`, with zeros coming in."""
    widths = [(distance, -distance, 0) if i == axis else (0, 0, 0) for i in range(array.ndim)]
    return lax.pad(array, jnp.zeros((), array.dtype), widths)


def _scan_tiles(join: Join, values: Any, heads: Array) -> list[tuple[Any, Array]]:
    """Each tile's own scan, and whether each slot's row starts in its tile; then the same for the tiles' last items.

    The list ends with the level that is a single tile.
    """
    size = min(_TILE, heads.shape[0])
    tiles, heads = jax.tree.map(lambda array: _tiled(array, size), (values, heads))
    position = slots.iota(size)[None]
    for distance in (2**step for step in range((size - 1).bit_length())):
        earlier = jax.tree.map(lambda array, by=distance: _shifted(array, by, 1), tiles)
        tiles = join(~heads & (position >= distance), earlier, tiles)
        heads = heads | _shifted(heads, distance, 1)
    if heads.shape[0] == 1:
        return [(tiles, heads)]
    return [(tiles, heads), *_scan_tiles(join, jax.tree.map(lambda array: array[:, -1], tiles), heads[:, -1])]


def _carried(above: Any, shape: tuple[int, ...]) -> Any:
    """For each slot of a level of that `shape`, the entry of the level above for the tile before the slot's own."""

    def one(array: Array) -> Array:
        before = _shifted(lax.collapse(array, 0, 2)[: shape[0]], 1, 0)
        return jnp.broadcast_to(before[:, None], (*shape, *array.shape[2:]))

    return jax.tree.map(one, above)


def _scan(join: Join, values: Any, heads: Array) -> Any:
    # A slot is open if its row started in an earlier tile.
    (done, is_open), *levels = [
        (tiles, ~has_head & (slots.iota(has_head.shape[0]) > 0)[:, None])
        for tiles, has_head in _scan_tiles(join, values, heads)
    ]
    if levels:
        # All the levels are brought down to the second and joined there, which XLA does in one launch.
        shares: list[Any] = []
        for level in reversed(levels):
            shares = [level, *_carried(shares, level[1].shape)]
        carry, goes_on = shares[0]
        for share, is_share_open in shares[1:]:
            carry, goes_on = join(goes_on, share, carry), goes_on & is_share_open
        done = join(is_open, _carried(carry, is_open.shape), done)
    return jax.tree.map(lambda array: lax.collapse(array, 0, 2)[: heads.shape[0]], done)


def scan_from_heads(combine: Combine, values: Any, heads: Array) -> Any:
    """The inclusive scan of a pytree of items by any associative function, restarted wherever `heads` is true."""
    if heads.shape[0] == 0:
        return values
    on_cpu, elsewhere = functools.partial(sequential.scan, combine), functools.partial(_scan, joining(combine, 2))
    return lax.platform_dependent(values, heads, cpu=on_cpu, default=elsewhere)


def head_flags(offsets: Array, capacity: int) -> Array:
    """True in the first slot of each row."""
    return at_heads(jnp.ones(offsets.shape[0] - 1, bool), offsets, capacity)


def scan_rows(combine: Combine, values: Any, offsets: Array, reverse: bool) -> Any:
    """`scan_from_heads` in each row, from either end."""
    capacity = jax.tree.leaves(values)[0].shape[0]
    flip = (lambda array: array[::-1]) if reverse else (lambda array: array)
    # Each spare slot starts afresh, so that nothing builds up there to overflow.
    is_spare = flip(slots.iota(capacity) >= offsets[-1])
    heads = head_flags(capacity - offsets[::-1] if reverse else offsets, capacity) | is_spare
    return jax.tree.map(flip, scan_from_heads(combine, jax.tree.map(flip, values), heads))


def scan_by(op: str, values: Array, heads: Array, *, on_cpu: bool = False) -> Array:
    """`scan_from_heads` for a `"sum"`, `"prod"`, `"max"` or `"min"`, whose identity saves a selection in each step."""
    if len(heads) == 0:
        return values
    if on_cpu:
        return sequential.scan(COMBINE[op], values, heads)
    identity = jnp.asarray(dtypes.identity(op, values.dtype))
    return _scan(lambda flags, earlier, later: COMBINE[op](choose(flags, earlier, identity), later), values, heads)


def scan(values: Array, offsets: Array, *, op: str, on_cpu: bool = False) -> Array:
    wide = values.astype(dtypes.accumulator(values.dtype))
    running = scan_by(op, wide, head_flags(offsets, len(values)), on_cpu=on_cpu)
    return slots.keep_live(running.astype(values.dtype), offsets[-1])


def scan_back(values: Array, offsets: Array, *, op: str) -> Array:
    return segments.mirrored(functools.partial(segments.scan, op=op), values, offsets)


def scan_as_a_tree(values: Array, offsets: Array, *, op: str, longest: int) -> Array:
    """A running `"max"` or `"min"` that groups each row's items as `lax.associative_scan` does.

    That combines blocks of 2, 4, 8 and more items into their last slots, and then the blocks into prefixes. Which
    slots meet depends only on their positions, so all rows can take each step together.
    """
    values = slots.keep_live(values, offsets[-1])
    counts = slots.keep_live(segments.positions(offsets, len(values)) + 1, offsets[-1], -1)
    widths = [2**level for level in range(max(longest - 1, 0).bit_length())]
    ends_a_block = [(width, counts % (2 * width) == 0) for width in widths]
    follows_a_prefix = [(width, counts % (2 * width) == width) for width in reversed(widths)]
    for width, flags in ends_a_block + follows_a_prefix:
        meets = slots.column(flags & (counts > width), values)
        # The inner `where` keeps a NaN in one row out of the gradient of the row before it.
        earlier = jnp.where(meets, jnp.roll(values, width, axis=0), 0)
        values = jnp.where(meets, getattr(lax, op)(earlier, values), values)
    return values


def tie_jvp(tangent: Array, values: Array, offsets: Array, *, op: str, longest: int, transposed: bool) -> Array:
    tree = functools.partial(scan_as_a_tree, offsets=offsets, op=op, longest=longest)
    return jax.vjp(tree, values)[1](tangent)[0] if transposed else jax.jvp(tree, [values], [tangent])[1]
