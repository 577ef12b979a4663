"""Reductions over pairs: each tile of a row meets the tiles that hold its partners.

With a bound on the rows, every tile meets its partners at once, and all loops are static. Without one, the list of tile
pairs is dealt out in equal runs to lanes that advance together, which keeps them all busy however skewed the rows are.
That loop's length follows the data, so a GPU waits for the host at each step, and gets many lanes and few steps.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.along.segments import prefix
from jragged._kernels.along.sort import search
from jragged._kernels.layers.pairs import LEFT, RIGHT, SHARED, Band, Job, Tile
from jragged._kernels.xla.combining import COMBINE
from jragged._kernels.xla.offsets import near_mean_length
from jragged._kernels.xla.scans import scan_by
from jragged._kernels.xla.tiling import Side, Tiling, cut, tiles_for

Visit = Callable[[Tile, Tile], tuple[list[Array], list[Array]]]
"""From a tile and a tile of its partners: arrays with an item for each slot of the first, and arrays to be summed."""

Sweep = Callable[[Visit, Side, Side, Band, str], tuple[list[Array], list[Array]]]
"""Combines the first results of `Visit` by an op, into buffers like those of the first side, and sums the others."""

# How many pairs of items are computed side by side: what fits a CPU's cache, and what keeps an accelerator busy.
_PAIRS_ON_CPU, _PAIRS_ON_ACCELERATOR = 2**15, 2**25

_WIDE, _ELEMENTS_ON_CPU = 16, 2**17  # From that many elements in a pair, it is the elements that must fit.

_FEW_TILES = 256  # So many terms may be summed one after another.

_LONG, _LARGE_TILE = 64, 128  # A row with more partners than the first gets tiles of the second.


FEW_PARTNERS = 32  # Up to here, gathering tiles for a matrix product moves more bytes than the product does.


def suits_single_items(capacity: int, offsets: Array, reach: int) -> bool:
    """Whether tiles of one item are best, given that an item has at most `reach` partners.

    XLA then reads the partners where they lie, and writes no padded copy. That pays if they are few, or if so few
    items share a row, as in decoding, that a larger tile would be mostly empty.
    """
    return reach <= FEW_PARTNERS or capacity <= 2 * (len(offsets) - 1)


def _level_partner(tiling: Tiling, other: Side, band: Band) -> Array:
    """For each tile, the position of the partner that is level with its first item."""
    if not band.from_end:
        return tiling.positions
    return tiling.positions + slots.pick(jnp.diff(other.offsets) - jnp.diff(tiling.side.offsets), tiling.rows)


def _first_partner(level: Array, band: Band) -> Array:
    return jnp.zeros_like(level) if band.before is None else jnp.maximum(level, band.before) - band.before


def _sweep_bounded(visit: Visit, own: Side, other: Side, band: Band, op: str, *, reach: int) -> Any:
    """For partners that lie within `reach` items of each tile's first one."""
    tiling = cut(own)
    count = len(tiling.rows)
    steps = tiles_for(reach, max(_PAIRS_ON_ACCELERATOR // (count * own.tile), other.tile))
    other = other._replace(tile=8 * tiles_for(tiles_for(reach, steps), 8))
    mine, _ = own.load(tiling.rows, tiling.positions)
    first = _first_partner(_level_partner(tiling, other, band), band)

    def meet(step: Any) -> tuple[list[Array], list[Array]]:
        theirs, _ = other.load(tiling.rows, first + step * other.tile)
        parts, wholes = jax.vmap(visit)(mine, theirs)
        # A tile that begins past its row's end holds another row's items.
        is_real = slots.keep_live(mine.live[:, 0] & theirs.live[:, 0], tiling.offsets[-1])
        parts = [slots.keep(is_real, part, dtypes.identity(op, part.dtype)) for part in parts]
        return parts, [slots.keep(is_real, whole).sum(0) for whole in wholes]

    def add(step: Array, so_far: Any) -> Any:
        parts, wholes = meet(step)
        return jax.tree.map(COMBINE[op], so_far[0], parts), jax.tree.map(jnp.add, so_far[1], wholes)

    if steps == 1:
        parts, wholes = meet(0)
    else:
        parts, wholes = lax.fori_loop(0, steps, add, _identities(op, *jax.eval_shape(meet, 0)))
    return [tiling.to_slots(part, dtypes.identity(op, part.dtype)) for part in parts], wholes


def _identities(op: str, parts: Sequence[Any], wholes: Sequence[Any]) -> tuple[list[Array], list[Array]]:
    return (
        [jnp.full(part.shape, dtypes.identity(op, part.dtype)) for part in parts],
        [jnp.zeros(whole.shape, whole.dtype) for whole in wholes],
    )


class _Jobs(NamedTuple):
    """The pairs of tiles that must meet, numbered tile by tile.

    Attributes:
        offsets: Which jobs each of the own side's tiles has.
        first: The position of each one's first partner.
    """

    tiling: Tiling
    other: Side
    offsets: Array
    first: Array

    @classmethod
    def of(cls, tiling: Tiling, other: Side, band: Band) -> _Jobs:
        level = _level_partner(tiling, other, band)
        first = _first_partner(level, band)
        stop = jnp.clip(slots.pick(jnp.diff(other.offsets), tiling.rows), 0, other.capacity)
        if band.after is not None:
            stop = jnp.minimum(stop - band.after, level + tiling.side.tile) + band.after
        counts = slots.keep_live(jnp.maximum(tiles_for(stop - first, other.tile), 0), tiling.offsets[-1])
        return cls(tiling, other, prefix(counts), first)

    def lanes(self, pairs: int) -> int:
        """How many to do side by side. Lanes also split one long row, so either side's tiles may set their number."""
        enough = 2 * max(len(self.first), tiles_for(self.other.capacity, self.other.tile))
        return max(min(pairs // (self.tiling.side.tile * self.other.tile), enough), 1)

    def load(self, tile: Array) -> tuple[Tile, Array]:
        return self.tiling.side.load(slots.pick(self.tiling.rows, tile), slots.pick(self.tiling.positions, tile))

    def meet(self, visit: Visit, job: Array, tile: Array) -> tuple[list[Array], list[Array]]:
        start = slots.pick(self.first, tile) + (job - slots.pick(self.offsets, tile)) * self.other.tile
        parts, wholes = jax.vmap(visit)(
            self.load(tile)[0], self.other.load(slots.pick(self.tiling.rows, tile), start)[0]
        )
        return parts, [slots.keep(job < self.offsets[-1], whole).sum(0) for whole in wholes]


def _sweep_in_order(visit: Visit, own: Side, other: Side, band: Band, op: str, *, pairs: int) -> Any:
    """For a CPU, whose scatters run in order. It leaves what it can to kernels, so that there is little to compile."""
    jobs = _Jobs.of(cut(own, by_kernels=True), other, band)
    lanes, count = jobs.lanes(pairs), len(jobs.first)
    scatter = getattr(lax, "scatter_add" if op == "sum" else f"scatter_{op}")

    def step(i: Array, state: Any) -> Any:
        job = i * lanes + slots.iota(lanes)
        tile = search(jobs.offsets[1:], jnp.int32([0, count]), job, jnp.int32([0, lanes]), "right")
        (parts, wholes), (mine, slot) = jobs.meet(visit, job, tile), jobs.load(tile)

        def written(buffer: Array, part: Array) -> Array:
            part = slots.keep(mine.live & (tile < count)[:, None], part, dtypes.identity(op, part.dtype))
            window = tuple(range(1, part.ndim))
            if op == "sum" and other.capacity > _FEW_TILES * other.tile:
                # A tile's lanes are summed in the first of them, or rounding would grow with a long row's length.
                first = jnp.maximum(slots.pick(jobs.offsets, tile) - i * lanes, 0)[:, None]
                part = scatter(jnp.zeros_like(part), first, part, lax.ScatterDimensionNumbers(window, (0,), (0,)))
            return scatter(buffer, slot[:, :1], part, lax.ScatterDimensionNumbers(window, (), (0,)))

        return [*map(written, state[0], parts)], [*map(jnp.add, state[1], wholes)]

    parts, wholes = jax.eval_shape(functools.partial(jobs.meet, visit), slots.iota(lanes), slots.iota(lanes))
    types = [jax.ShapeDtypeStruct((own.capacity + own.tile, *part.shape[2:]), part.dtype) for part in parts]
    buffers, totals = lax.fori_loop(0, tiles_for(jobs.offsets[-1], lanes), step, _identities(op, types, wholes))
    return [buffer[: own.capacity] for buffer in buffers], totals


def _sweep_in_lanes(visit: Visit, own: Side, other: Side, band: Band, op: str) -> Any:
    """For an accelerator and rows of any length. No two lanes write one slot at once."""
    jobs, combine = _Jobs.of(cut(own), other, band), COMBINE[op]
    lanes, count, total = jobs.lanes(_PAIRS_ON_ACCELERATOR), len(jobs.first), jobs.offsets[-1]
    steps, meet = tiles_for(total, lanes), functools.partial(jobs.meet, visit)
    begin = slots.iota(lanes) * steps

    def tile_of(job: Array) -> Array:
        method = "compare_all" if lanes * count <= _PAIRS_ON_ACCELERATOR else "scan_unrolled"
        return jnp.minimum(jnp.searchsorted(jobs.offsets, job, side="right", method=method) - 1, count - 1)

    def written(buffers: list[Array], tile: Array, flags: Array, parts: list[Array]) -> list[Array]:
        mine, slot = jobs.load(tile)
        flags, how = flags[:, None] & mine.live, "add" if op == "sum" else op
        return [slots.put(buffer, flags, slot, part, how) for buffer, part in zip(buffers, parts, strict=True)]

    # Earlier lanes may share a lane's first tile, so its part is kept apart until the end. Any other has one writer.
    head = tile_of(begin)

    def step(i: Array, state: Any) -> Any:
        buffers, apart, totals = state
        job = begin + i
        tile, is_busy = tile_of(job), job < total
        parts, wholes = meet(job, tile)
        on_head = is_busy & (tile == head)
        apart = [jnp.where(slots.column(on_head, a), combine(a, b), a) for a, b in zip(apart, parts, strict=True)]
        return written(buffers, tile, is_busy & ~on_head, parts), apart, jax.tree.map(jnp.add, totals, wholes)

    apart, totals = _identities(op, *jax.eval_shape(meet, begin, head))
    buffers = [jnp.full((own.capacity, *part.shape[2:]), dtypes.identity(op, part.dtype)) for part in apart]
    buffers, apart, totals = lax.fori_loop(0, steps, step, (buffers, apart, totals))
    if not buffers:
        return buffers, totals
    apart = [scan_by(op, part, head != jnp.roll(head, 1)) for part in apart]
    is_last = (head != jnp.roll(head, -1)) | (slots.iota(lanes) == lanes - 1)
    return written(buffers, head, is_last, apart), totals


def _run(job: Job, offsets: Sequence[Array], operands: Sequence[Array], tiles: tuple[int, int], sweep: Sweep) -> Any:
    """The job's results, by a sweep from each side that has some. `tiles` is the least and greatest size of a tile."""
    groups = [[x for x, kind in zip(operands, job.operands, strict=True) if kind == k] for k in (LEFT, RIGHT, SHARED)]
    sides = [
        Side(groups[k], offsets[k], near_mean_length(len(groups[k][0]), offsets[k], *tiles)) for k in (LEFT, RIGHT)
    ]
    results: dict[int, Array] = {}

    def from_side(own: int, with_shared: bool) -> None:
        mine = [i for i, (kind, _) in enumerate(job.results) if kind == own]
        shared = [i for i, (kind, _) in enumerate(job.results) if kind == SHARED and with_shared]

        def visit(*tiles: Tile) -> tuple[list[Array], list[Array]]:
            left, right = tiles if own == LEFT else tiles[::-1]
            arrays = [iter(left.arrays), iter(right.arrays), iter(groups[SHARED])]
            frame = left._replace(arrays=()), right._replace(arrays=())
            shares = job.function(frame, *(next(arrays[kind]) for kind in job.operands))
            return [shares[i] for i in mine], [shares[i] for i in shared]

        if mine or shared:
            band = job.band if own == LEFT else job.band.mirrored()
            found = sweep(visit, sides[own], sides[1 - own], band, job.op)
            results.update(zip(mine + shared, itertools.chain(*found), strict=True))

    # Shared results go with a sweep that is needed anyway.
    has_left = any(kind == LEFT for kind, _ in job.results)
    from_side(LEFT, has_left)
    from_side(RIGHT, not has_left)
    return [results[i] for i in range(len(job.results))]


def _sweep_on_accelerator(visit: Visit, own: Side, other: Side, band: Band, op: str, *, max_length: int | None) -> Any:
    def reach(tile: int) -> int | None:
        """How many partners a tile can have, if the call sets a bound."""
        bounds = [] if max_length is None else [max_length]
        if band.before is not None and band.after is not None:
            bounds.append(band.before + tile + band.after)
        return max(min(*bounds, other.capacity), 1) if bounds else None

    def sweep(own: Side, other: Side, reach: int | None) -> Any:
        if reach is None:
            return _sweep_in_lanes(visit, own, other, band, op)
        return _sweep_bounded(visit, own, other, band, op, reach=reach)

    partners = reach(1)
    if partners is not None and suits_single_items(own.capacity, own.offsets, partners):
        return sweep(own._replace(tile=1), other, partners)
    if own.tile >= _LONG or (reach(own.tile) or other.capacity) <= _LARGE_TILE:
        return sweep(own, other, reach(own.tile))
    # Small tiles suit most of the rows, but each would read all of a long row. So those rows get large tiles.
    is_long = jnp.diff(other.offsets) > _LONG
    short = sweep(own._replace(chosen=~is_long), other, _LONG)
    in_large_tiles = own._replace(tile=_LARGE_TILE, chosen=is_long, most_rows=other.capacity // _LONG)
    long = sweep(in_large_tiles, other._replace(tile=_LARGE_TILE), reach(_LARGE_TILE))
    return jax.tree.map(COMBINE[op], short[0], long[0]), jax.tree.map(jnp.add, short[1], long[1])


def pairs(left_offsets: Array, right_offsets: Array, *operands: Array, job: Job) -> list[Array]:
    sweep = functools.partial(_sweep_on_accelerator, max_length=job.max_length)
    return _run(job, (left_offsets, right_offsets), operands, (8, _LARGE_TILE), sweep)


def pairs_on_cpu(left_offsets: Array, right_offsets: Array, *operands: Array, job: Job) -> list[Array]:
    """A CPU loses nothing by a loop that follows the data, and so does only the work that the rows need."""
    # A wide pair fills the vectors by itself, so small tiles lose nothing, and they waste less at the ends of rows.
    tile, at_once = (32, _PAIRS_ON_CPU) if job.width < _WIDE else (8, _ELEMENTS_ON_CPU // job.width)
    return _run(
        job, (left_offsets, right_offsets), operands, (4, tile), functools.partial(_sweep_in_order, pairs=at_once)
    )
