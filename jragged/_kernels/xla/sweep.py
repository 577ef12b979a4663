"""A loop over the tiles of each row's pairs, whose length follows the data.

A tile holds items of one row only, so rows stay sealed even through a matmul. The list of tile pairs is dealt out in
equal runs to a fixed number of lanes that advance together, which keeps them all busy however skewed the rows are.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.pairs import LEFT, RIGHT, SHARED, Band, Job, Tile
from jragged._kernels.segments import prefix
from jragged._kernels.xla.offsets import latest_row
from jragged._kernels.xla.tiles import COMBINE, scan_from_heads


class Side(NamedTuple):
    """One of the two sequences of rows that are paired."""

    arrays: Sequence[Array]
    offsets: Array
    tile: int


def _tiles_for(count: Array, size: int) -> Array:
    return (count + (size - 1)) // size


def _load(side: Side, row: Array, number: Array) -> tuple[Tile, Array]:
    start = slots.pick(side.offsets, row)
    positions = number * side.tile + slots.iota(side.tile)
    live = positions < slots.pick(side.offsets, row + 1) - start
    slot = start + jnp.where(live, positions, positions[0])
    return Tile([slots.pick(array, slot) for array in side.arrays], positions, live), slot


def _plan(own: Side, other: Side, band: Band) -> tuple[Array, Array, Array, Array]:
    """For each tile of `own`: its row, its number in the row, its first partner, and the offsets of its work."""
    capacity = len(own.arrays[0])
    size = max(1, min(capacity, len(own.offsets) - 1 + capacity // own.tile))
    tiles = prefix(_tiles_for(jnp.maximum(jnp.diff(own.offsets), 0), own.tile))
    row = latest_row(tiles, size)
    number = slots.iota(size) - tiles[row]
    length = jnp.clip(slots.pick(jnp.diff(other.offsets), row), 0, len(other.arrays[0]))
    low = jnp.zeros_like(number) if band[0] is None else jnp.maximum(number * own.tile - band[0], 0)
    high = length if band[1] is None else jnp.minimum(length - band[1], (number + 1) * own.tile) + band[1]
    first = low // other.tile
    count = slots.keep_live(jnp.maximum(_tiles_for(high, other.tile) - first, 0), tiles[-1])
    return row, number, first, prefix(count)


def sweep(
    function: Callable[[Tile, Tile], tuple[Sequence[Array], Sequence[Array]]],
    own: Side,
    other: Side,
    *,
    band: Band,
    op: str,
    lanes: int,
) -> tuple[list[Array], list[Array]]:
    """Combine `function` over all pairs of tiles of the same row.

    `function` returns arrays with an item for each slot of its first tile, which are combined by `op` into arrays
    with an item for each slot of `own`, and arrays that are summed over everything. Tiles that hold no pair with
    `-band[0] <= other position - own position <= band[1]` are skipped.
    """
    rows, numbers, firsts, work = _plan(own, other, band)
    # Lanes also split one long row, which sums it in blocks, so the bound is on tile pairs and not on tiles.
    lanes = min(lanes, len(rows) * (1 + len(other.arrays[0]) // other.tile))
    steps = _tiles_for(work[-1], lanes)
    begin = slots.iota(lanes) * steps
    head = jnp.minimum(jnp.searchsorted(work, begin, side="right", method="scan_unrolled") - 1, len(rows) - 1)
    combine = COMBINE[op]
    how = "add" if op == "sum" else op

    def visit(tile: Array, job: Array) -> tuple[Sequence[Array], Sequence[Array], Array, Array]:
        mine, slot = _load(own, rows[tile], numbers[tile])
        theirs, _ = _load(other, rows[tile], firsts[tile] + job - work[tile])
        return *function(mine, theirs), slot, mine.live

    def step(i: Array, state: tuple[list[Array], ...]) -> tuple[list[Array], ...]:
        job = begin + i
        tile = jnp.minimum(jnp.searchsorted(work, job, side="right", method="scan_unrolled") - 1, len(rows) - 1)
        parts, wholes, slot, live = jax.vmap(visit)(tile, job)
        busy = job < work[-1]
        # Earlier lanes may share a lane's first tile, so that one is kept apart. Every other tile has one owner.
        apart, owned = busy & (tile == head), (busy & (tile != head))[:, None] & live
        return (
            [slots.put(out, owned, slot, part, how) for out, part in zip(state[0], parts, strict=True)],
            [jnp.where(slots.column(apart, a), combine(a, b), a) for a, b in zip(state[1], parts, strict=True)],
            [total + slots.keep(busy, whole).sum(0) for total, whole in zip(state[2], wholes, strict=True)],
        )

    parts, wholes, _, _ = jax.eval_shape(jax.vmap(visit), head, begin)
    start = (
        [jnp.full((len(own.arrays[0]), *p.shape[2:]), dtypes.identity(op, p.dtype)) for p in parts],
        [jnp.full(p.shape, dtypes.identity(op, p.dtype)) for p in parts],
        [jnp.zeros(whole.shape[1:], whole.dtype) for whole in wholes],
    )
    outs, heads, totals = lax.fori_loop(0, steps, step, start)
    if not outs:
        return outs, totals
    heads = scan_from_heads(lambda a, b: jax.tree.map(combine, a, b), heads, head != jnp.roll(head, 1))
    mine, slot = jax.vmap(lambda tile: _load(own, rows[tile], numbers[tile]))(head)
    is_last = (head != jnp.roll(head, -1)) | (slots.iota(lanes) == lanes - 1)
    flags = is_last[:, None] & mine.live
    return [slots.put(out, flags, slot, part, how) for out, part in zip(outs, heads, strict=True)], totals


def pairs(left_offsets: Array, right_offsets: Array, *operands: Array, job: Job) -> list[Array]:
    groups = [[x for x, kind in zip(operands, job.operands, strict=True) if kind == k] for k in (LEFT, RIGHT, SHARED)]
    sides = [Side(groups[LEFT], left_offsets, job.tiles[0]), Side(groups[RIGHT], right_offsets, job.tiles[1])]
    results: dict[int, Array] = {}

    def run(own: int, with_shared: bool) -> None:
        mine = [i for i, (kind, _) in enumerate(job.results) if kind == own]
        shared = [i for i, (kind, _) in enumerate(job.results) if kind == SHARED and with_shared]

        def visit(*tiles: Tile) -> tuple[list[Array], list[Array]]:
            left, right = tiles if own == LEFT else tiles[::-1]
            arrays = [iter(left.arrays), iter(right.arrays), iter(groups[SHARED])]
            frame = left._replace(arrays=()), right._replace(arrays=())
            shares = job.function(frame, *(next(arrays[kind]) for kind in job.operands))
            return [shares[i] for i in mine], [shares[i] for i in shared]

        if mine or shared:
            band = job.band if own == LEFT else job.band[::-1]
            found = sweep(visit, sides[own], sides[1 - own], band=band, op=job.op, lanes=job.lanes)
            results.update(zip(mine + shared, itertools.chain(*found), strict=True))

    # Shared results go with a sweep that is needed anyway.
    has_left = any(kind == LEFT for kind, _ in job.results)
    run(LEFT, has_left)
    run(RIGHT, not has_left)
    return [results[i] for i in range(len(job.results))]
