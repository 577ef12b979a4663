"""Gives each block of threads an equal share of the work, and combines items within that share.

The items and the ends of rows are merged into one path, which is cut into tiles of equal length. So neither a long row
nor a run of empty ones makes more work for any block. With tiles of 6 steps, and `|` for the end of a row:

    path   a a | | b b   b b b b b b   b | c c | d   d | . .
    tile   0             1             2             3

The spare slots follow the last row. A block takes one tile, and a strip of columns if items are wide. Its threads form
groups, with a lane for each column, and each group walks an equal part of the tile.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jragged._kernels.tuned.ptx.program import (
    STORED_AS,
    THREADS,
    WARP,
    Buffer,
    Operand,
    Program,
    State,
    Value,
    Variables,
)

STEPS_A_THREAD = 15  # An odd number spreads threads over the banks of shared memory. With 17, argmax would not fit.
_MOST_LANES = 16


class Monoid(NamedTuple):
    """An associative `combine(earlier, later)` on states of float32 and int32 numbers, and its identity."""

    identity: Sequence[np.generic]
    combine: Callable[[State, State], State]


@dataclasses.dataclass(frozen=True)
class Path:
    """The static shape of a job. With `reverse`, the live items are walked from the last to the first."""

    nrows: int
    capacity: int
    width: int
    reverse: bool = False

    @property
    def lanes(self) -> int:
        return min(2 ** (self.width - 1).bit_length(), _MOST_LANES)

    @property
    def groups(self) -> int:
        return THREADS // self.lanes

    @property
    def steps(self) -> int:
        """The length of a tile."""
        return self.groups * STEPS_A_THREAD

    @property
    def tiles(self) -> int:
        return math.ceil((self.nrows + self.capacity) / self.steps)

    @property
    def strips(self) -> int:
        return math.ceil(self.width / self.lanes)


def load_all(buffers: Sequence[Buffer], row: Operand, column: Operand) -> State:
    return [buffer.load(row, column) for buffer in buffers]


def store_all(buffers: Sequence[Buffer], row: Operand, column: Operand, state: State) -> None:
    for buffer, value in zip(buffers, state, strict=True):
        buffer.store(row, column, value)


class Block:
    """Where one thread stands. Whatever the offsets hold, every index that comes from here is in bounds."""

    def __init__(self, program: Program, path: Path, monoid: Monoid, offsets: Buffer) -> None:
        self.program = program
        self.path = path
        self.combine = monoid.combine
        self.identity: State = [program.constant(x.item(), STORED_AS[x.dtype.name]) for x in monoid.identity]
        self.tile = program.block // path.strips
        self.group = program.thread // path.lanes
        self.lane = program.thread % path.lanes
        column = program.block % path.strips * path.lanes + self.lane
        self.has_column = column < path.width
        self.column = column.min(path.width - 1)
        self.live = offsets.load(path.nrows).clip(0, path.capacity)
        self._offsets = offsets

    def boundary(self, row: Value) -> Value:
        """How many items the path passes before `row`."""
        if self.path.reverse:
            return self.live - self._offsets.load(row.like(self.path.nrows) - row).clip(0, self.live)
        return self._offsets.load(row).clip(0, self.live)

    def slot(self, item: Value) -> Value:
        """Where the path's item of that number lies."""
        return (item < self.live).choose(self.live - 1 - item, item) if self.path.reverse else item

    def shared_states(self, count: int) -> list[Buffer]:
        return [self.program.shared(value.type, count, self.path.lanes) for value in self.identity]

    def _ends_before(self, row: Value, step: Value) -> Value:
        [end] = self.program.only_if(row < self.path.nrows, lambda: [self.boundary(row + 1) + row], [step])
        return end < step

    def find_rows(self) -> State:
        """How many rows end before the tile's start, and how many before its end.

        One warp looks for each. Its threads try 32 places at once, so a million rows take four loads in turn.
        """
        program = self.program
        nrows = self.path.nrows
        warp = program.thread // WARP
        found = program.shared("i32", 2)
        with program.when(warp < 2):
            target = (self.tile + warp) * self.path.steps
            count = program.constant(0)
            for level in reversed(range(math.ceil(nrows.bit_length() / 5))):
                row = count + (program.thread % WARP + 1) * WARP**level - 1
                count = (count + self._ends_before(row, target).count_in_warp() * WARP**level).min(nrows)
            with program.when((program.thread % WARP).equals(0)):
                found.store(warp, 0, count)
        program.barrier()
        first = found.load(0)
        return [first, found.load(1).clip(first, first + self.path.steps)]

    def scan_groups(self, state: State, has_end: Value) -> tuple[State, State]:
        """Combines the groups' states in order, starting again at each that `has_end`.

        Returns what the groups before this one leave open, and what the whole block does.
        """
        program = self.program
        lanes = self.path.lanes
        warp = program.thread // WARP
        place = program.thread % WARP
        nothing = [program.constant(0), *self.identity]

        def join(earlier: State, later: State) -> State:
            joined = later[0].equals(0).choose_all(self.combine(earlier[1:], later[1:]), later[1:])
            return [earlier[0] | later[0], *joined]

        def before(own: State, distance: int) -> State:
            return (place >= distance).choose_all([value.from_earlier_thread(distance) for value in own], nothing)

        own: State = [has_end.cast("zext", "i32"), *state]
        for level in range((WARP // lanes).bit_length() - 1):
            own = join(before(own, lanes << level), own)
        by_warp = [program.shared(value.type, THREADS // WARP, lanes) for value in own]
        with program.when(place >= WARP - lanes):
            store_all(by_warp, warp, self.lane, own)
        program.barrier()
        total: State = nothing
        entering: State = nothing
        for other in range(THREADS // WARP):
            entering = warp.equals(other).choose_all(total, entering)
            total = join(total, load_all(by_warp, other, self.lane))
        return join(entering, before(own, lanes))[1:], total[1:]


class Tile:
    """A tile's items and rows in shared memory, both numbered from 0. Row `nrows` is the one that it leaves open.

    Together they number at most the tile's steps. So `_states` holds the items from its start and the rows' totals from
    its end, and `_places` the rows' ends from its start and each item's row from its end.
    """

    def __init__(self, block: Block, rows: State, *, only_edges: bool = False) -> None:
        """With `only_edges`, the rows between the first and the open one are left out."""
        path = block.path
        self._block = block
        self._steps = block.program.constant(path.steps)
        self._states = block.shared_states(path.steps + 1)
        self._places = block.program.shared("i32", path.steps + 1)
        self.first_row, open_row = rows
        self.nrows = open_row - self.first_row
        self._first_item = (block.tile * path.steps - self.first_row).clip(0, path.capacity)
        self.nitems = (self._steps - self.nrows).min(self._steps.like(path.capacity) - self._first_item)
        self._gap_start = self._gap = self.nrows.like(0)
        if only_edges:
            self._gap_start = self._start_of((self.first_row + 1).min(open_row))
            self._gap = (self._start_of(open_row) - self._gap_start).max(0)
            self.nitems = self.nitems - self._gap
            self.nrows = self.nrows.min(1)
        # Neighbouring threads take neighbouring elements, so that a warp's loads and stores are contiguous.
        self.own_items = [block.group + i * path.groups for i in range(STEPS_A_THREAD)]

    def _start_of(self, row: Value) -> Value:
        return (self._block.boundary(row) - self._first_item).clip(0, self.nitems)

    def on_path(self, item: Value) -> Value:
        """The item's number among all those of the path."""
        return self._first_item + item + (item >= self._gap_start).choose(self._gap, 0)

    def has(self, item: Value) -> Value:
        """Whether this thread has an element of the item, which may be a spare slot."""
        return (item < self.nitems) & self._block.has_column

    def is_live(self, item: Value) -> Value:
        return self.has(item) & (self.on_path(item) < self._block.live)

    def load(self, read: Callable[[Value], State]) -> list[State]:
        """Reads the items by their slots, and the rows' ends. Returns what was read for each of `own_items`."""
        block = self._block
        program = block.program

        def read_item(item: Value) -> State:
            return program.only_if(self.is_live(item), lambda: read(block.slot(self.on_path(item))), block.identity)

        # All the loads come before any use, so that they are in flight together.
        loaded = [read_item(item) for item in self.own_items]
        with program.loop(program.thread, self.nrows + 1, THREADS) as row:
            end = program.only_if(row < self.nrows, lambda: [self._start_of(self.first_row + row + 1)], [self._steps])
            store_all([self._places], row, 0, end)
        for item, state in zip(self.own_items, loaded, strict=True):
            store_all(self._states, item, block.lane, state[: len(self._states)])
        program.barrier()
        return loaded

    def _row_at(self, step: Value) -> Value:
        """How many rows end before `step`, by bisection."""
        count = step.like(0)
        for level in reversed(range(self._block.path.steps.bit_length())):
            row = (count + (2**level - 1)).min(self.nrows)
            count = (self.end(row) + row < step).choose(row + 1, count)
        return count

    def walk(self, entering: State, *, keep_prefixes: bool = False, keep_rows: bool = False) -> State:
        """Finds each row's `total`, and if asked each item's `prefix` and `row`. Returns the open row's state.

        Each group first works as if a row began with its part. Then it learns what the groups before it left open,
        and mends its first row.
        """
        block = self._block
        program = block.program
        start = block.group * STEPS_A_THREAD
        stop = (start + STEPS_A_THREAD).min(self.nrows + self.nitems)
        first_row = self._row_at(start)
        cursor = Variables([first_row, *block.group.equals(0).choose_all(entering, block.identity)])
        with program.loop(start, stop) as step:
            row, *state = cursor.get()
            item = step - row
            end = self.end(row)
            with program.when(end <= item):
                store_all(self._states, self._steps - row, block.lane, state)
                cursor.set([row + 1, *block.identity])
            with program.when(end > item):
                so_far = block.combine(state, self.prefix(item))
                cursor.set([row, *so_far])
                if keep_prefixes:
                    store_all(self._states, item, block.lane, so_far)
                if keep_rows:
                    with program.when(block.lane.equals(0) & (item < self.nitems)):
                        self._places.store(self._steps - item, 0, row)
        row, *state = cursor.get()
        left_open: State = []
        if state:
            earlier, left_open = block.scan_groups(state, row > first_row)
            if keep_prefixes:
                with program.loop(start - first_row, self.end(first_row).min(stop - first_row)) as item:
                    store_all(self._states, item, block.lane, block.combine(earlier, self.prefix(item)))
            with program.when(row > first_row):
                total = block.combine(earlier, self.total(first_row))
                store_all(self._states, self._steps - first_row, block.lane, total)
        program.barrier()
        return left_open

    def end(self, row: Value) -> Value:
        return self._places.load(row)

    def prefix(self, item: Value) -> State:
        return load_all(self._states, item, self._block.lane)

    def total(self, row: Value) -> State:
        return load_all(self._states, self._steps - row, self._block.lane)

    def row(self, item: Value) -> Value:
        return self._places.load(self._steps - item).clip(0, self.nrows)
