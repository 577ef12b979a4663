"""Decides the capacities of batches, and which rows go in each."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jragged._array import capacity as capacities, is_ragged
from jragged._core import dtypes
from jragged._files.shuffle import Order
from jragged._ops import host

_OP = "batches"
_RUN = 64  # The sample is this many runs of this many rows: few pages of a file, spread over all of it.
_STRETCH = 2**15


def _sample(count: int) -> np.ndarray:
    if count <= _RUN * _RUN:
        return np.arange(count)
    return (np.arange(_RUN)[:, None] * (count - _RUN) // (_RUN - 1) + np.arange(_RUN)).ravel()


def _filler(tree: Any, count: int, longest: np.ndarray) -> int:
    """A short row that is empty on as few ragged axes as can be."""
    rest = (np.arange(start, min(start + 2**16, count)) for start in range(0, count, 2**16))
    best = (math.inf, 0)
    for rows in itertools.chain([_sample(count)], rest):
        sizes = host.sizes(_OP, tree, rows)[:, longest > 0]
        # An empty axis costs more than any lengths do.
        cost = (sizes == 0).sum(1) + (sizes / longest[longest > 0]).sum(1) / (len(longest) + 1)
        best = min(best, (cost.min(), int(rows[cost.argmin()])))
        if best[0] < 1:
            break
    return best[1]


def _filler_sizes(tree: Any, filler: int | None) -> np.ndarray:
    """The slots that one filler row takes on each ragged axis."""
    return host.sizes(_OP, tree, np.array([] if filler is None else [filler], np.int64)).sum(0)


def _rows_for(budget: int, mean: float, sample: np.ndarray) -> float:
    """So many rows that they nearly always have `budget` items or more, whether shuffled or in their stored order."""
    if not mean:
        return math.inf
    shuffled = budget / mean + 3 * sample.std() / mean * math.sqrt(budget / mean)
    # Sorted data has stretches of short rows. A stretch of empty ones must not ask for rows without end.
    shortest_run = min(run.mean() for run in np.array_split(sample, math.ceil(len(sample) / _RUN)))
    return max(shuffled, budget / max(shortest_run, min(mean, 1)))


def _given(tree: Any, capacity: Any) -> list[int | None]:
    """The caller's capacity for each ragged axis."""
    if isinstance(capacity, Mapping):
        columns = list(tree) if isinstance(tree, dict) else []
        if unknown := [name for name in capacity if name not in columns]:
            raise ValueError(f"jragged.{_OP}: capacity names {unknown}, but the columns are {columns}.")
        named = jax.tree.leaves_with_path(tree, is_leaf=lambda part: part is not tree)
        return [size for path, part in named for size in _given(part, capacity.get(path[0].key) if path else None)]
    parsed, depths = capacities.parse(_OP, capacity), [depth for _, depth in host.ragged_axes(tree)]
    sizes = parsed if isinstance(parsed, tuple) else () if parsed is None else (parsed,)
    if len(sizes) > max(depths, default=-1) + 1:
        raise ValueError(f"jragged.{_OP}: capacity={capacity} has more entries than there are ragged axes.")
    return [sizes[depth] if depth < len(sizes) else None for depth in depths]


def require_capacities(tree: Any, capacity: Any) -> None:
    """Refuse a `capacity` that leaves a ragged axis open, for data of which `tree` is only a part."""
    sizes = zip(_names(tree), _given(tree, capacity), strict=True)
    if names := sorted({name for name, size in sizes if size is None}):
        raise TypeError(
            f"jragged.{_OP}: an iterator's longest row is not known ahead, so every ragged axis needs a capacity, but "
            f"{', '.join(names)} lacks one. Pass capacity=: an int, a tuple for nested axes, or a dict by column."
        )


def _totals(tree: Any, count: int) -> Iterator[int]:
    for field in filter(is_ragged, host.fields(tree)):
        yield int(field.offsets[count])
        yield from _totals(field.values, int(field.offsets[count]))


def _names(tree: Any) -> list[str]:
    named = jax.tree.leaves_with_path(tree, is_leaf=is_ragged)
    return [f"data{jax.tree_util.keystr(path)}" for path, field in named for _ in host.ragged_axes(field)]


def _furthest(totals: np.ndarray, room: np.ndarray, quota: int) -> np.ndarray:
    """Where a part that begins at each position ends, or -1 where `_last_fit` must find that.

    `totals` are running totals of the rows' extra slots, one line for each ragged axis. They can fall, since a row may
    be shorter than the filler whose place it takes. Their least value from each position on never falls, so it can be
    searched, and no part ends after the position that is found. Nearly all parts end there.
    """
    size = totals.shape[1]
    ends = np.minimum(np.arange(quota, size + quota), size - 1)
    limits = totals + room[:, None]
    for total, limit in zip(totals, limits, strict=True):
        over = np.flatnonzero(total[ends] > limit)
        floor = np.minimum.accumulate(total[::-1])[::-1]
        ends[over] = np.minimum(ends[over], floor.searchsorted(limit[over], "right") - 1)
    for total, limit in zip(totals, limits, strict=True):
        ends[total[ends] > limit] = -1
    return ends


def _last_fit(totals: np.ndarray, room: np.ndarray, quota: int, begin: int) -> int:
    """Where the part that begins at `begin` ends."""
    window = totals[:, begin : begin + quota + 1]
    fits = (window - window[:, :1] <= room[:, None]).all(0)
    return begin + int(np.flatnonzero(fits).max(initial=0))


@dataclasses.dataclass(frozen=True)
class Packing:
    """Packs `count` rows into parts of `nrows` rows: a whole batch, or one shard of it.

    Attributes:
        filler: The row whose copies fill a part up, or None for empty rows.
        capacities: A part's slots on each ragged axis.
    """

    tree: Any
    count: int
    nrows: int
    filler: int | None
    capacities: list[int]

    def _stretches(self, order: Order, quotas: Sequence[int]) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Stretches of `order` that hold whole batches, each with the bounds of its parts. It reads only offsets."""
        if not self.count:
            return
        filler = _filler_sizes(self.tree, self.filler)
        room = np.array(self.capacities, np.int64) - self.nrows * filler
        batch_size = sum(quotas)
        done = 0
        while done < self.count:
            # Stretches begin short, so that the first batches touch few pages of a file.
            stop = min(done + batch_size + min(done, max(_STRETCH, batch_size)), self.count)
            rows = order(done, stop)
            totals = np.zeros((len(room), len(rows) + 1), np.int64)
            np.cumsum((host.sizes(_OP, self.tree, rows) - filler).T, axis=1, out=totals[:, 1:])
            ends = {quota: _furthest(totals, room, quota).data for quota in set(quotas)}
            # A batch that might take rows from beyond this stretch is left to the next.
            last_begin = len(rows) - (1 if stop == self.count else batch_size)
            bounds = [0]
            begin = 0
            while begin <= last_begin:
                for quota in quotas:
                    end = ends[quota][begin]
                    if end <= begin:
                        end = _last_fit(totals, room, quota, begin)
                        if end == begin < len(rows) and quota:
                            raise ValueError(
                                f"jragged.{_OP}: the offsets are damaged: row {rows[begin]} is longer than recorded."
                            )
                    bounds.append(end)
                    begin = end
            yield rows, bounds
            done += begin

    def batch_count(self, order: Order, quotas: Sequence[int]) -> int:
        """How many batches there are."""
        return sum(len(bounds) - 1 for _, bounds in self._stretches(order, quotas)) // len(quotas)

    def parts(self, order: Order, quotas: Sequence[int], start: int = 0) -> Iterator[list[np.ndarray]]:
        """For each batch from `start` on, each part's real rows: the next in `order` that its quota and slots allow."""
        skipped = start * len(quotas)
        for rows, bounds in self._stretches(order, quotas):
            for first in range(skipped, len(bounds) - 1, len(quotas)):
                yield [rows[a:b] for a, b in itertools.pairwise(bounds[first : first + len(quotas) + 1])]
            skipped = max(skipped - (len(bounds) - 1), 0)

    def read(self, real: np.ndarray) -> tuple[Any, np.ndarray]:
        """The part that has these real rows, and which of its rows they are."""
        copies = [] if self.filler is None else [np.full(self.nrows - len(real), self.filler)]
        rows = np.concatenate([real, *copies])
        part = host.take_ranges(_OP, self.tree, rows, rows + 1, self.nrows, self.capacities)
        return part, np.arange(self.nrows) < len(real)


def plan(tree: Any, longest: Sequence[int], nrows: int | None, capacity: Any, *, copies: bool) -> Packing:
    """The packing of a host tree. Of large data it reads only a sample of the offsets.

    Args:
        tree: The rows.
        longest: The longest row on each ragged axis.
        nrows: The rows in a part, or None for as many as fill its capacity.
        capacity: What the caller passed.
        copies: Whether filler rows are copies of a short row, and not empty.
    """
    count, given = host.row_count(_OP, tree), _given(tree, capacity)
    if nrows is None and all(size is None for size in given):
        raise TypeError(
            f"jragged.{_OP}: pass batch_size, the number of rows in a batch, or for ragged data capacity=, "
            "the number of items."
        )
    if not count:
        return Packing(tree, 0, nrows or 0, None, [size or 0 for size in given])
    totals, sample = list(_totals(tree, count)), host.sizes(_OP, tree, _sample(count))
    if nrows is None:
        budgets = [(axis, size) for axis, size in enumerate(given) if size is not None]
        enough = min(_rows_for(size, totals[axis] / count, sample[:, axis]) for axis, size in budgets)
        nrows = math.ceil(np.clip(enough, 1, count))
    filler = _filler(tree, count, np.array(longest, np.int64)) if copies else None
    short, spread = _filler_sizes(tree, filler).tolist(), sample.std(0)
    chosen = []
    for axis, (size, total, name) in enumerate(zip(given, totals, _names(tree), strict=True)):
        least = longest[axis] + (nrows - 1) * short[axis]
        if size is None:
            # One deviation above the mean: most batches have all their rows, and few slots are spare.
            usual = math.ceil(total * nrows / count + spread[axis] * math.sqrt(nrows))
            usual = total + (nrows - count) * short[axis] if count <= nrows else min(usual, nrows * longest[axis])
            size = dtypes.static_int(_OP, "the capacity of a batch", max(usual, least))
        elif size < least:
            needs = f" and needs {least} slots with {nrows - 1} filler rows" if copies else ""
            other_fix = ", or filler='empty'" if size >= longest[axis] else ""
            raise ValueError(
                f"jragged.{_OP}: the longest row of {name} has {longest[axis]} items{needs}, but capacity is {size}. "
                f"Pass capacity={least} or more{other_fix}."
            )
        chosen.append(size)
    return Packing(tree, count, nrows, filler, chosen)
