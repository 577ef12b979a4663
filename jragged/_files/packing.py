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
_STRETCH = 2048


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


def _totals(tree: Any, count: int) -> Iterator[int]:
    for field in filter(is_ragged, host.fields(tree)):
        yield int(field.offsets[count])
        yield from _totals(field.values, int(field.offsets[count]))


def _names(tree: Any) -> list[str]:
    named = jax.tree.leaves_with_path(tree, is_leaf=is_ragged)
    return [f"data{jax.tree_util.keystr(path)}" for path, field in named for _ in host.ragged_axes(field)]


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

    def parts(self, order: Order, quotas: Sequence[int]) -> Iterator[list[np.ndarray]]:
        """For each batch, each part's real rows: the next in `order`, as many as its quota and its slots allow."""
        if not self.count:
            return
        filler = _filler_sizes(self.tree, self.filler)
        room = np.array(self.capacities, np.int64) - self.nrows * filler
        rows, extra, seen = np.zeros(0, np.int64), np.zeros((0, len(room)), np.int64), 0
        while len(rows) or seen < self.count:
            if len(rows) < sum(quotas) and seen < self.count:
                # Stretches begin short, so that the first batches touch few pages of a file.
                fresh = order(seen, min(seen + max(min(seen, _STRETCH), sum(quotas)), self.count))
                extra = np.concatenate([extra, host.sizes(_OP, self.tree, fresh) - filler])
                rows, seen = np.concatenate([rows, fresh]), seen + len(fresh)
            batch = []
            for quota in quotas:
                # Each real row takes the place of a filler, so an empty one can make room.
                fits = np.flatnonzero((extra[:quota].cumsum(0) <= room).all(1))
                if not len(fits) and len(rows) and quota:
                    raise ValueError(f"jragged.{_OP}: the offsets are damaged: row {rows[0]} is longer than recorded.")
                taken = fits[-1] + 1 if len(fits) else 0
                batch.append(rows[:taken])
                rows, extra = rows[taken:], extra[taken:]
            yield batch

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
