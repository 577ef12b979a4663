"""Cuts each row into tiles of its own, so that rows stay sealed even through a matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jragged._core.dtypes import MAX_SLOTS
from jragged._kernels import slots
from jragged._kernels.along.segments import expand, prefix
from jragged._kernels.layers.pairs import Tile
from jragged._kernels.xla.offsets import latest_row


def tiles_for(count: Array | int, size: int) -> Any:
    """How many tiles of `size` slots hold `count` items."""
    return (count + (size - 1)) // size


class Side(NamedTuple):
    """Arrays of one capacity, their rows, and the number of slots in a tile.

    Attributes:
        chosen: Which rows get tiles, if not all do.
        most_rows: A bound on how many those are.
    """

    arrays: Sequence[Array]
    offsets: Array
    tile: int
    chosen: Array | None = None
    most_rows: int = MAX_SLOTS

    @property
    def capacity(self) -> int:
        return len(self.arrays[0])

    def load(self, row: Array, position: Array) -> tuple[Tile, Array]:
        """The tile that starts at `position` in `row`, and its slots. Both arguments may have leading axes."""
        start, stop = (slots.pick(self.offsets, bound)[..., None] for bound in (row, row + 1))
        at = position[..., None] + slots.iota(self.tile)
        live = at < stop - start
        slot = start + jnp.where(live, at, position[..., None])
        return Tile([slots.pick(array, slot) for array in self.arrays], at, live, row, (stop - start)[..., 0]), slot


class Tiling(NamedTuple):
    """All the tiles of a `Side`. Their number is a static bound, and those from `offsets[-1]` on are spare.

    Attributes:
        offsets: Which tiles each row has.
        rows: The row of each tile.
        positions: Where in its row each tile starts.
    """

    side: Side
    offsets: Array
    rows: Array
    positions: Array

    def to_slots(self, tiles: Array, fill: object = 0) -> Array:
        """`[tile, slot in tile, ...]` as a buffer with the side's slots, and `fill` where it has no tile."""
        side = self.side
        shift = expand(self.offsets[:-1] * side.tile - side.offsets[:-1], side.offsets, side.capacity)
        items = slots.pick(lax.collapse(tiles, 0, 2), slots.iota(side.capacity) + shift)
        if side.chosen is not None:
            items = slots.keep(expand(side.chosen, side.offsets, side.capacity), items, fill)
        return slots.keep_live(items, side.offsets[-1], fill)


def cut(side: Side, *, by_kernels: bool = False) -> Tiling:
    """The tiles of `side`. Each row wastes less than one. Kernels compile faster on a CPU, but launch more on a GPU."""
    nrows = min(len(side.offsets) - 1, side.most_rows)
    count = max(1, min(side.capacity, (side.capacity + nrows * (side.tile - 1)) // side.tile))
    lengths = jnp.clip(jnp.diff(side.offsets), 0, side.capacity)
    if side.chosen is not None:
        lengths = slots.keep(side.chosen, lengths)
    counts = tiles_for(lengths, side.tile)
    offsets = prefix(counts) if by_kernels else jnp.pad(lax.cumsum(counts), (1, 0))
    rows = expand(slots.iota(len(counts)), offsets, count) if by_kernels else latest_row(offsets, count)
    return Tiling(side, offsets, rows, (slots.iota(count) - slots.pick(offsets, rows)) * side.tile)
