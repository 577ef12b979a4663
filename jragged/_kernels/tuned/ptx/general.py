"""The two general kernels: `fold` writes something for each row, and `scan` something for each item.

Both start with a launch in which each tile notes its edges: the part of its first row that it holds, and the part that
it leaves open. In a second launch, the tile where a row ends combines all that row's parts. A fold is then done. A scan
reads only the edges in its first launch, and does its work in a third.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from jragged._core.kernel_sets import Spec
from jragged._kernels.tuned.ptx.launch import run
from jragged._kernels.tuned.ptx.program import Buffer, Program, State, Value, Variables
from jragged._kernels.tuned.ptx.tiles import Block, Monoid, Path, Tile, load_all, store_all

Buffers: TypeAlias = Sequence[Buffer]


class Job(NamedTuple):
    """What a kernel combines.

    Attributes:
        path: Its shape.
        operands: The offsets, and then any other arrays. The functions get a buffer for each.
        read: `read(buffers, slot, column)` gives an item's state, and then any other values that a scan will want.
        monoid: How states combine.
    """

    path: Path
    operands: Sequence[Array]
    read: Callable[[Buffers, Value, Value], State]
    monoid: Monoid

    def run(self, body: Callable[..., None], *groups: Sequence, **options: Sequence) -> list[list[Array]]:
        """Runs `body(block, buffers, *groups)`, for groups of further operands and then the groups of `results`."""

        def in_block(program: Program, buffers: Buffers, *others: Buffers) -> None:
            body(Block(program, self.path, self.monoid, buffers[0]), buffers, *others)

        return run(in_block, self.path.tiles * self.path.strips, [self.operands, *groups], **options)

    def states(self, count: int) -> list[Spec]:
        return [Spec((count, self.path.width), number.dtype) for number in self.monoid.identity]


class Item(NamedTuple):
    """What a scan knows of an item: where it is, what `read` gave, and the state of its row."""

    row: Value
    column: Value
    loaded: State
    state: State


class Row(NamedTuple):
    """What a fold knows of a row: its first slot, its length, and its state in one column."""

    start: Value
    length: Value
    total: State


Finish: TypeAlias = Callable[[Buffers, Row], State]
"""`finish(buffers, row)` gives a row's element of each result."""


def _find_edges(job: Job, finish: Finish | None = None, results: Sequence[Spec] = ()) -> list[list[Array]]:
    """The first launch. With `finish`, it also writes the results of each tile's rows after the first.

    Returns the results, each tile's first and open row, its part of the first, and the part that enters it.
    """

    def body(block: Block, buffers: Buffers, out: Buffers, bounds: Buffers, heads: Buffers, entering: Buffers) -> None:
        program = block.program
        rows = block.find_rows()
        tile = Tile(block, rows, only_edges=finish is None)
        tile.load(lambda slot: job.read(buffers, slot, block.column))
        left_open = tile.walk(block.identity)
        with program.when(block.has_column & block.group.equals(0)):
            store_all(heads, block.tile, block.column, tile.total(block.group))
            store_all(entering, block.tile + 1, block.column, left_open)
            with program.when(block.tile.equals(0)):
                store_all(entering, 0, block.column, block.identity)
            with program.when(block.column.equals(0)):
                store_all(bounds, block.tile, 0, rows)
        if finish is not None:
            with program.when(block.has_column), program.loop(block.group + 1, tile.nrows, job.path.groups) as own:
                start = tile.end(own - 1)
                row = Row(tile.on_path(start), tile.end(own) - start, tile.total(own))
                store_all(out, tile.first_row + own, block.column, finish(buffers, row))

    tiles = job.path.tiles
    return job.run(body, results=[results, [Spec((tiles,), jnp.int32)] * 2, job.states(tiles), job.states(tiles + 1)])


class _Crossing(NamedTuple):
    """The tiles that one row enters, of which this thread's group takes those from `start` to `stop`."""

    start: Value
    stop: Value
    before: State
    total: State


def _cross(block: Block, row: Value, heads: Buffers, entering: Buffers) -> _Crossing:
    """Combines the parts of `row`, which ends in the block's tile. All the groups share that, however long it is."""
    path = block.path
    first = ((block.boundary(row) + row + (path.steps - 1)) // path.steps).min(block.tile)
    share = (block.tile - first) // path.groups + 1
    start = first + block.group * share
    stop = (start + share).min(block.tile + 1)
    state = Variables(block.identity)
    with block.program.loop(start, stop) as tile:
        state.set(block.combine(state.get(), load_all(entering, tile, block.column)))
    before, total = block.scan_groups(state.get(), block.program.constant(False, "i1"))
    return _Crossing(start, stop, before, block.combine(total, load_all(heads, block.tile, block.column)))


def fold(job: Job, finish: Finish, results: Sequence[Spec]) -> list[Array]:
    """The results of `finish` on each row's total."""

    def body(block: Block, buffers: Buffers, bounds: Buffers, heads: Buffers, entering: Buffers, out: Buffers) -> None:
        row, open_row = load_all(bounds, block.tile, 0)
        with block.program.when(row < open_row):
            total = _cross(block, row, heads, entering).total
            with block.program.when(block.has_column & block.group.equals(0)):
                start = block.boundary(row)
                store_all(out, row, block.column, finish(buffers, Row(start, block.boundary(row + 1) - start, total)))

    unfinished, *edges = _find_edges(job, finish, results)
    return job.run(body, *edges, results=[results], updated=unfinished)[0]


def _carry(
    block: Block, _: Buffers, bounds: Buffers, heads: Buffers, entering: Buffers, carried: Buffers, *, whole_rows: bool
) -> None:
    """A scan's second launch. Each tile gets the state of the row that enters it: so far, or in all."""
    program = block.program
    row, open_row = load_all(bounds, block.tile, 0)
    with program.when(row < open_row):
        crossing = _cross(block, row, heads, entering)
        so_far = Variables(crossing.before)
        with program.when(block.has_column), program.loop(crossing.start, crossing.stop) as tile:
            so_far.set(block.combine(so_far.get(), load_all(entering, tile, block.column)))
            store_all(carried, tile, block.column, crossing.total if whole_rows else so_far.get())


def scan(
    job: Job, finish: Callable[[Buffers, Item], Value], result: Spec, *, whole_rows: bool = False, spare: int = 0
) -> Array:
    """The result of `finish` in each live slot, and `spare` in the others.

    An item's state is that of its row up to and including it, or with `whole_rows` that of all its row. A job with no
    state has nothing to carry, and takes one launch.
    """

    def body(block: Block, buffers: Buffers, bounds: Buffers, carried: Buffers, out: Buffers) -> None:
        program = block.program
        tile = Tile(block, load_all(bounds, block.tile, 0) if bounds else block.find_rows())
        first = load_all(carried, block.tile, block.column)
        last = load_all(carried, block.tile + 1, block.column)
        all_loaded = tile.load(lambda slot: job.read(buffers, slot, block.column))
        tile.walk(first, keep_prefixes=not whole_rows, keep_rows=whole_rows)

        def value_of(item: Value, loaded: State) -> State:
            if not whole_rows:
                return [finish(buffers, Item(tile.first_row, block.column, loaded, tile.prefix(item)))]
            row = tile.row(item)
            total = row.equals(0).choose_all(first, row.equals(tile.nrows).choose_all(last, tile.total(row)))
            return [finish(buffers, Item((tile.first_row + row).min(job.path.nrows - 1), block.column, loaded, total))]

        filler = program.constant(spare, "float" if jnp.issubdtype(result.dtype, jnp.floating) else "i32")
        # `finish` may load, and no load could be moved ahead of an earlier store. So all the stores come last.
        values = [
            program.only_if(tile.is_live(item), functools.partial(value_of, item, loaded), [filler])
            for item, loaded in zip(tile.own_items, all_loaded, strict=True)
        ]
        for item, value in zip(tile.own_items, values, strict=True):
            with program.when(tile.has(item)):
                store_all(out, block.slot(tile.on_path(item)), block.column, value)

    bounds: list[Array] = []
    carried: list[Array] = []
    if job.monoid.identity:
        _, bounds, *edges = _find_edges(job)
        carry = functools.partial(_carry, whole_rows=whole_rows)
        [carried] = job.run(carry, bounds, *edges, results=[job.states(job.path.tiles + 1)])
    return job.run(body, bounds, carried, results=[[result]])[0][0]
