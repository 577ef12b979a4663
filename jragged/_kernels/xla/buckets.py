"""Pads bounded rows to a few static widths, so that a function can see whole rows.

No row is longer than the bound, and the row of rank `i`, longest first, has at most `capacity / i` items. So the rows
are sorted, and each run of ranks is padded only to the length that it can have. Where plain padding would waste
little there is one such bucket, and nothing is sorted. However skewed the rows are, the pairs of slots number about
three times the capacity times the bound at most.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._kernels import slots
from jragged._kernels.layers.pairs import Tile
from jragged._kernels.xla.tiling import Side, Tiling, tiles_for

_ROUND = 8  # Tensor cores want a multiple of this.


class Shares(NamedTuple):
    """What a tile of queries and all the keys of its row add to the results.

    Attributes:
        of_queries: Arrays with an item for each query, which are final.
        of_keys: Arrays with an item for each key, to be summed over the row's tiles.
        totals: Arrays to be summed over all the tiles.
    """

    of_queries: Sequence[Array]
    of_keys: Sequence[Array] = ()
    totals: Sequence[Array] = ()


Visit = Callable[[Tile, Tile], Shares]


class _Bucket(NamedTuple):
    """The rows whose ranks are from `start` to `stop`, and the most queries and keys that one of them can have."""

    start: int
    stop: int
    queries: int
    keys: int


def _buckets(nrows: int, capacities: tuple[int, int], max_length: int, is_self: bool) -> Iterator[_Bucket]:
    # With two sets of rows, each side's long rows may be different ones, so each gets half of the ranks.
    sides = 1 if is_self else 2

    def widths(rank: int) -> list[int]:
        longest = [min(max_length, capacity // (rank // sides + 1)) for capacity in capacities]
        return [tiles_for(max(length, 1), _ROUND) * _ROUND for length in longest]

    # Each bucket starts where the widths can halve. Narrow buckets hold little of the work but cost as many launches,
    # so those take longer runs. The rows past `count` are empty.
    count = min(nrows, sides * max(capacities))
    start = 0
    while start < count:
        queries, keys = widths(start)
        stop = max(sides * 2 * max(capacities) // max(queries, keys), 2 * start)
        if 4 * max(queries, keys) <= max(widths(0)) + 4 * _ROUND and start:
            stop = max(stop, 4 * start)
        if max(queries, keys) == _ROUND or 8 * count <= 9 * stop:
            stop = count
        yield _Bucket(start, stop, queries, keys)
        start = stop


def _ranked(queries: Side, keys: Side, buckets: Sequence[_Bucket]) -> Array:
    """The rows, with those first that fit the fewest buckets."""
    query_lengths = jnp.diff(queries.offsets)
    key_lengths = jnp.diff(keys.offsets)
    fits = ((query_lengths == 0) & (key_lengths == 0)).astype(jnp.int32)
    for bucket in buckets[1:]:
        fits += (query_lengths <= bucket.queries) & (key_lengths <= bucket.keys)
    return lax.sort_key_val(fits, slots.iota(len(fits)))[1]


def _shares(visit: Visit, queries: Tile, keys: Tile) -> Shares:
    """Visits tiles side by side, and sums their totals."""
    shares = jax.vmap(visit)(queries, keys)
    # A tile that begins past its row's end holds another row's items.
    is_real = queries.live[:, 0] & keys.live[:, 0]
    return shares._replace(totals=[slots.keep(is_real, part).sum(0) for part in shares.totals])


def _put(buffers: Sequence[Array], tile: Tile, slot: Array, parts: Sequence[Array]) -> list[Array]:
    pairs = zip(buffers, parts, strict=True)
    return [slots.put(buffer, tile.live, slot, part.astype(buffer.dtype)) for buffer, part in pairs]


def _visit_all(visit: Visit, queries: Side, keys: Side, results: Shares) -> Shares:
    """Plain padding. Each result is gathered, which spares the pass that zeroes a buffer for a scatter."""
    tiles = slots.iota(len(queries.offsets))
    rows = tiles[:-1]
    starts = jnp.zeros_like(rows)
    shares = _shares(visit, queries.load(rows, starts)[0], keys.load(rows, starts)[0])

    def unpadded(side: Side, parts: Sequence[Array], buffers: Sequence[Array]) -> list[Array]:
        tiling = Tiling(side, tiles, rows, starts)
        return [tiling.to_slots(part.astype(buffer.dtype)) for part, buffer in zip(parts, buffers, strict=True)]

    return Shares(
        of_queries=unpadded(queries, shares.of_queries, results.of_queries),
        of_keys=unpadded(keys, shares.of_keys, results.of_keys),
        totals=shares.totals,
    )


def _loop(count: int, step: Callable[[Array, Shares], Shares], state: Shares) -> Shares:
    """XLA shares nothing between a loop and what lies outside it, so a single step is left out of one."""
    if count == 1:
        return step(jnp.int32(0), state)
    return lax.fori_loop(0, count, step, state)


def _visit_bucket(visit: Visit, queries: Side, keys: Side, rows: Array, most_pairs: int, results: Shares) -> Shares:
    """Visits as many rows at once as `most_pairs` allows. If one row is too many, its queries are cut into tiles."""
    tiles = tiles_for(queries.tile * keys.tile, max(most_pairs, _ROUND * keys.tile))
    queries = queries._replace(tile=tiles_for(queries.tile, tiles * _ROUND) * _ROUND)
    fewest = tiles_for(len(rows), max(most_pairs // (queries.tile * keys.tile), 1))
    # One more step may share the rows out more evenly.
    steps = min(fewest, fewest + 1, key=lambda count: count * tiles_for(len(rows), count))
    size = tiles_for(len(rows), steps)
    # The row after the last has no items.
    rows = jnp.pad(rows, (0, steps * size - len(rows)), constant_values=len(queries.offsets) - 1).reshape(steps, size)

    def visit_rows(step: Array, results: Shares) -> Shares:
        own = rows[step]
        key_tiles, key_slots = keys.load(own, jnp.zeros_like(own))

        def visit_tile(tile: Array, so_far: Shares) -> Shares:
            query_tiles, query_slots = queries.load(own, jnp.full_like(own, tile * queries.tile))
            shares = _shares(visit, query_tiles, key_tiles)
            return Shares(
                of_queries=_put(so_far.of_queries, query_tiles, query_slots, shares.of_queries),
                of_keys=[*map(jnp.add, so_far.of_keys, shares.of_keys)],
                totals=[*map(jnp.add, so_far.totals, shares.totals)],
            )

        parts = jax.eval_shape(jax.vmap(visit), queries.load(own, own)[0], key_tiles).of_keys
        zeros = [jnp.zeros(part.shape, part.dtype) for part in parts]
        found = _loop(tiles, visit_tile, results._replace(of_keys=zeros))
        return found._replace(of_keys=_put(results.of_keys, key_tiles, key_slots, found.of_keys))

    return _loop(steps, visit_rows, results)


def over_whole_rows(
    visit: Visit, queries: Side, keys: Side, results: Shares, *, max_length: int, is_self: bool, most_pairs: int
) -> Shares:
    """Calls `visit` on each row, and puts its shares in `results`.

    Args:
        visit: Takes a tile of queries, and a tile of all their keys. It must leave out the slots that are not live.
        queries: The first side. Its `tile` is ignored.
        keys: The second side, likewise.
        results: Zeros, with the capacity of each side and the dtypes that are wanted.
        max_length: A bound on the rows of both sides, which the caller has checked.
        is_self: Whether both sides have the same rows.
        most_pairs: How many pairs of slots may be held at once.
    """
    nrows = len(queries.offsets) - 1
    if nrows == 0:
        return results
    buckets = list(_buckets(nrows, (queries.capacity, keys.capacity), max_length, is_self))
    first = buckets[0]
    if first.stop == nrows and nrows * first.queries * first.keys <= most_pairs:
        return _visit_all(visit, queries._replace(tile=first.queries), keys._replace(tile=first.keys), results)
    ranked = slots.iota(nrows) if first.stop == nrows else _ranked(queries, keys, buckets)
    for bucket in buckets:
        sides = queries._replace(tile=bucket.queries), keys._replace(tile=bucket.keys)
        results = _visit_bucket(visit, *sides, ranked[bucket.start : bucket.stop], most_pairs, results)
    return results
